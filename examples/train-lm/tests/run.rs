//! Runs the example, and interrupts it in every way.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

const SMALL: &str = "--host-devices 2 --batch 4 --seq 16 --width 32 --layers 1 --dropout 0.1";

fn command(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_train-lm"));
    command.args(arguments.split(' ')).arg("--checkpoints").arg(folder);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// The step, the seconds, the rate and the loss.
fn figures(line: &str) -> [f64; 4] {
    let names = ["completed step: ", "seconds: ", "TFLOP/s/device: ", "loss: "];
    let mut fields = line.split(", ");
    names.map(|name| fields.next().unwrap().strip_prefix(name).unwrap().parse().unwrap())
}

/// All tensors after the last step: the model, the optimizer and the generator.
fn final_state(folder: &Path, steps: usize) -> Vec<u8> {
    std::fs::read(folder.join(format!("step-{steps:08}/state-0.safetensors"))).unwrap()
}

fn unbroken(arguments: &str, steps: usize) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut command(folder.path(), arguments));
    final_state(folder.path(), steps)
}

/// Returns how many of the kills came in the middle of a save.
fn kill_and_resume(kills: u64, model: &str, steps: usize) -> usize {
    let (arguments, folder) = (format!("{model} --steps {steps}"), tempfile::tempdir().unwrap());
    let (expected, mut reached, mut in_saves) = (unbroken(&arguments, steps), 0.0, 0);
    let is_unfinished = |entry: std::fs::DirEntry| {
        entry.path().is_dir() && !entry.path().join("manifest.json").exists()
    };
    let is_saving = || folder.path().read_dir().unwrap().flatten().any(is_unfinished);
    for kill in 0..kills {
        let mut child =
            command(folder.path(), &arguments).arg("--checkpoint-every=1").spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        // One in five comes during the start, and the others after a few steps.
        let (random, is_early) =
            ((kill + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40, kill % 5 == 4);
        for line in lines.by_ref().take(if is_early { 0 } else { 3 }) {
            let step = figures(&line.unwrap())[0];
            assert!(step >= reached - 1.0, "it went back from step {reached} to {step}");
            reached = step.max(reached);
        }
        std::thread::sleep(Duration::from_micros(random % if is_early { 400_000 } else { 20_000 }));
        // Two in five wait for a save to begin.
        let is_aimed = kill % 5 < 2;
        while is_aimed && !is_saving() && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(100));
        }
        child.kill().unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), None, "{output:?}");
        assert!(!String::from_utf8_lossy(&output.stderr).contains("damaged"), "{output:?}");
        in_saves += usize::from(is_saving());
    }
    let rest = succeed(&mut command(folder.path(), &arguments));
    assert!(figures(rest.lines().next().unwrap())[0] >= kills as f64 / 2.0, "it did not resume");
    assert!(final_state(folder.path(), steps) == expected, "the bits differ");
    assert_eq!(folder.path().read_dir().unwrap().count(), 4, "three checkpoints and the lock");
    in_saves
}

#[test]
fn killed_a_few_times_it_ends_with_the_bits_of_an_unbroken_run() {
    kill_and_resume(5, SMALL, 1000);
}

#[test]
#[ignore = "it takes a minute, and CI runs it"]
fn killed_fifty_times_it_ends_with_the_bits_of_an_unbroken_run() {
    let in_saves = kill_and_resume(50, "--host-devices 8 --batch 8 --seq 16 --dropout 0.1", 1000);
    println!("{in_saves} of 50 kills left an unfinished save");
    assert!(in_saves >= 5);
}

#[test]
fn sigterm_saves_and_exits_and_a_second_run_is_refused() {
    let (arguments, folder) =
        (format!("{SMALL} --steps 1200 --checkpoint-every 5000"), tempfile::tempdir().unwrap());
    let mut child = command(folder.path(), &arguments).spawn().unwrap();
    // It cannot end meanwhile, since its lines do not all fit into the pipe.
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.next();
    let second = command(folder.path(), &arguments).output().unwrap();
    succeed(Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]));
    assert!(
        !second.status.success() && String::from_utf8_lossy(&second.stderr).contains("another run")
    );
    let done = 1 + lines.count();
    assert_eq!(child.wait().unwrap().code(), Some(143));
    let rest = succeed(&mut command(folder.path(), &arguments));
    assert_eq!(figures(rest.lines().next().unwrap())[0], done as f64);
    assert!(final_state(folder.path(), 1200) == unbroken(&arguments, 1200), "the bits differ");
}

#[test]
#[ignore = "it mounts a small file system in a namespace of its own, and CI runs it"]
fn a_full_disk_is_an_error_that_leaves_the_checkpoints_whole() {
    // A checkpoint takes 370 kB, so the third does not fit.
    let script = r#"mount -t tmpfs -o size=900k none "$1" || exit
        disk=$1; copy=$2; shift 2; "$@" --checkpoints "$disk"; echo "status $?"; cp -r "$disk/." "$copy""#;
    let ([disk, copy], arguments) =
        ([(); 2].map(|()| tempfile::tempdir().unwrap()), format!("{SMALL} --steps 200"));
    let mut unshare = Command::new("unshare");
    unshare
        .args(["--map-root-user", "--mount", "sh", "-c", script, "sh"])
        .args([disk.path(), copy.path()]);
    let output =
        unshare.arg(env!("CARGO_BIN_EXE_train-lm")).args(arguments.split(' ')).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.stdout.ends_with(b"status 1\n")
            && stderr.contains("step 150 failed")
            && stderr.contains("No space left"),
        "{stderr}"
    );
    assert!(succeed(&mut command(copy.path(), &arguments)).starts_with("completed step: 100,"));
    assert!(final_state(copy.path(), 200) == unbroken(&arguments, 200), "the bits differ");
}

#[test]
fn it_learns_a_text_and_fine_tunes_what_it_exported() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    std::fs::write(path("text"), "the quick brown fox jumps over the lazy dog. ".repeat(100))
        .unwrap();
    let mut first = command(&path("first"), &format!("{SMALL} --steps 200"));
    let log = succeed(first.arg("--data").arg(path("text")).arg("--export").arg(path("model")));
    let losses: Vec<_> = log.lines().map(|line| figures(line)[3]).collect();
    assert!((losses[0] - 256f64.ln()).abs() < 0.1 && losses[199] < 0.5, "{log}");

    let bytes = std::fs::read(path("text")).unwrap();
    std::fs::write(
        path("tokens.BIN"),
        bytes.iter().flat_map(|&byte| [byte, 0]).collect::<Vec<_>>(),
    )
    .unwrap();
    let mut second = command(&path("second"), "--steps 1 --seq 16 --bf16");
    let log =
        succeed(second.arg("--data").arg(path("tokens.BIN")).arg("--model").arg(path("model")));
    assert!(figures(log.trim())[3] < 0.6, "{log}");
}
