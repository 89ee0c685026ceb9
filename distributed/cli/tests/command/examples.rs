//! The examples as jobs, against their runs in one process.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::hosts::Hosts;
use crate::*;

fn launch(processes: usize, name: &str, arguments: &str) -> Command {
    let mut command = gradlo(&format!("launch --processes {processes} --"));
    command.arg(program(name)).args(arguments.split(' '));
    command
}

#[test]
fn four_processes_of_mnist_are_a_pod_of_32_devices() {
    let arguments = "--host-devices 8 --epochs 2";
    let output = succeed(&mut launch(4, "mnist", arguments));
    assert_pod_of_32([0, 1, 2, 3].map(|rank| lines_of(rank, &output)), arguments);
}

/// They are given torchrun's variables, and find their secret in the home folder that they share.
#[test]
#[ignore = "it makes network namespaces, and CI runs it"]
fn four_hosts_of_mnist_are_a_pod_of_32_devices() {
    succeed(&mut gradlo("install cpu mpi"));
    let (hosts, config) = (Hosts::new(4), tempfile::tempdir().unwrap());
    let ranks = [0, 1, 2, 3].map(|rank| {
        let mut mnist = Command::new(program("mnist"));
        mnist
            .args(["--host-devices", "8"])
            .env("RANK", rank.to_string())
            .env("XDG_CONFIG_HOME", config.path());
        mnist.envs([("WORLD_SIZE", "4"), ("MASTER_ADDR", "host0"), ("MASTER_PORT", "29500")]);
        hosts.run(rank, &mnist).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    });
    let ended = ranks.map(|rank| parts(rank.wait_with_output().unwrap()));
    assert!(ended.iter().all(|rank| rank.0 == 0), "{ended:?}");
    assert_pod_of_32(ended.each_ref().map(|rank| rank.1.lines().collect()), "--host-devices 8");
}

fn train_lm(processes: usize, devices: usize, more: &str) -> Command {
    launch(processes, "train-lm", &format!("{SMALL} --host-devices {devices} {more}"))
}

#[test]
#[ignore = "it compiles a dozen programs, and CI runs it"]
fn train_lm_gives_the_losses_of_one_device_on_every_mesh() {
    let expected = losses(&lines_of(0, &succeed(&mut train_lm(1, 1, "--steps 8"))));
    for (mesh, size) in [("data=8", 8), ("fsdp=8", 8), ("model=4", 4), ("data=2,fsdp=2,model=2", 8)]
    {
        for processes in [1, 2] {
            let output = succeed(&mut train_lm(
                processes,
                size / processes,
                &format!("--steps 8 --mesh {mesh}"),
            ));
            (0..processes)
                .for_each(|rank| assert_same_losses(&losses(&lines_of(rank, &output)), &expected));
        }
    }
}

#[test]
fn train_lm_stops_on_one_ranks_signal_and_resumes_on_another_mesh() {
    let folder = tempfile::tempdir().unwrap();
    let more = |mesh| format!("--steps 60 --mesh {mesh} --checkpoints {}", folder.path().display());
    let expected = losses(&lines_of(0, &succeed(&mut train_lm(1, 1, "--steps 60"))));

    // The shell prints its pid and becomes the program.
    let mut first = gradlo("launch --processes 2 -- sh -c");
    first.arg(r#"echo "pid $$"; exec "$0" "$@""#).arg(program("train-lm"));
    first.args(format!("{SMALL} --host-devices 4 {}", more("fsdp=8")).split(' '));
    let mut first = first.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut output = String::new();
    for line in BufReader::new(first.stdout.take().unwrap()).lines().map(Result::unwrap) {
        if line.starts_with("[1] completed step: 1,") {
            signal("TERM", &lines_of(1, &output)[0][4..]);
        }
        output += &format!("{line}\n");
    }
    assert_eq!(first.wait().unwrap().code(), Some(143));
    let done = losses(&lines_of(0, &output)).len();
    assert!(done < 60 && done == losses(&lines_of(1, &output)).len());
    for file in [0, 1].map(|rank| format!("step-{done:08}/state-{rank}.safetensors")) {
        // Each has half of 3 times 1.1 MB.
        assert!(
            (1_600_000..1_800_000).contains(&folder.path().join(file).metadata().unwrap().len())
        );
    }

    let export =
        format!("{} --export {}/model", more("data=2,fsdp=2,model=2"), folder.path().display());
    output += &succeed(&mut train_lm(2, 4, &export));
    assert_same_losses(&losses(&lines_of(1, &output)), &expected);
    assert!(folder.path().join("model/model.safetensors").exists());
    let (code, _, stderr) = parts(train_lm(1, 4, "--mesh fsdp=2").output().unwrap());
    assert!(code == 1 && stderr.contains("uses 2 of the 4 devices"), "{stderr}");
}
