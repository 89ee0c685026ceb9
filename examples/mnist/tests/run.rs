//! Runs the example on the real data.

use std::process::Command;

fn run(arguments: &str) -> String {
    let output =
        Command::new(env!("CARGO_BIN_EXE_mnist")).args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Each number that follows `name`.
fn figures(output: &str, name: &str) -> Vec<f64> {
    let fields = output
        .split([',', '\n'])
        .filter_map(|field| field.trim().strip_prefix(name)?.strip_prefix(": "));
    fields.map(|number| number.parse().unwrap()).collect()
}

/// JAX ends this run at a loss of 0.40, 89.0% in training and 89.9% on the test set.
fn assert_reference_run(output: &str) {
    assert!(
        figures(output, "train_loss")[9] < 0.42 && figures(output, "train_accuracy")[9] > 88.5,
        "{output}"
    );
    assert!((89.0..91.0).contains(&figures(output, "test_accuracy")[0]), "{output}");
    assert!(output.ends_with("\n[8, 8, 8, 8, 8, 8, 8, 8]\n"), "{output}");
}

#[test]
fn eight_devices_reproduce_the_reference_run() {
    assert_reference_run(&run("--host-devices 8"));
}

#[test]
fn any_number_of_devices_gives_the_same_figures() {
    let run = |devices: usize| run(&format!("--host-devices {devices} --epochs 2"));
    let one = run(1);
    for many in [2, 8, 32].map(run) {
        for (name, count, tolerance) in [("train_loss", 2, 1e-3), ("test_accuracy", 1, 0.03)] {
            let (one, many) = (figures(&one, name), figures(&many, name));
            assert!(
                (0..count).all(|at| (one[at] - many[at]).abs() <= tolerance),
                "{name}: {one:?} and {many:?}"
            );
        }
    }
}

#[test]
#[ignore = "an endurance run of two minutes"]
fn twenty_runs_neither_hang_nor_abort() {
    (0..20).for_each(|_| assert_reference_run(&run("--host-devices 8")));
}

fn cnn_accuracy(more: &str) -> f64 {
    let output = run(&format!("--model cnn --host-devices 8{more}"));
    println!("{output}");
    figures(&output, "test_accuracy")[0]
}

#[test]
#[ignore = "it trains for minutes, and CI runs it"]
fn the_cnn_passes_99_percent_on_mnist() {
    assert!(cnn_accuracy("") > 99.0);
}

#[test]
#[ignore = "it trains for minutes and needs Debian's dataset-fashion-mnist, and CI runs it"]
fn the_cnn_passes_90_percent_on_fashion_mnist() {
    assert!(cnn_accuracy(" --data /usr/share/datasets/fashion-mnist") > 90.0);
}
