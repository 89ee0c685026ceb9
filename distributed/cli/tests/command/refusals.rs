//! What `launch` refuses or prints before it asks any cluster.

use std::process::Command;

use crate::{gradlo, parts, program, succeed};

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let (code, stdout, stderr) = parts(command.output().unwrap());
    assert!(
        [1, 2].contains(&code) && stdout.is_empty() && stderr.contains(cause),
        "{command:?}: {stderr}"
    );
}

#[test]
fn a_program_for_another_system_is_refused_by_every_back_end() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (start, cause) in [
        (&b"\xcf\xfa\xed\xfe\x0c"[..], "macOS"),
        (b"MZ\x90\0", "Windows"),
        (b"\x7fELF\x01", "64-bit"),
        (b"", "neither"),
        (b"#!/bin/sh\r\n", "dos2unix"),
    ] {
        std::fs::write(&file, start).unwrap();
        for place in ["-n 1", "-n 1 --slurm", "--ssh absent.invalid", "-n 1 --ray 127.0.0.1:9"] {
            assert_refused(gradlo(&format!("launch {place} --")).arg(file.path()), cause);
        }
    }
}

#[test]
fn options_that_cannot_work_are_refused() {
    for (options, cause) in [
        ("-n 1 --env 1A=hidden", "a name has letters"),
        ("-n 1 --env NOT_SET_ANYWHERE", "is not set here"),
        ("-n 1 --workdir /absent", "cannot use the folder /absent"),
        ("-n 1 --gpus 1", "--ray"),
        ("-n 1 --partition a", "--slurm"),
        ("-n 1 --dry-run --ssh 127.0.0.1", "cannot be used with"),
        ("-n 1 --dry-run --ray 127.0.0.1:9", "cannot be used with"),
        ("-n 1 --gpus 1 --ssh 127.0.0.1", "cannot be used with"),
        ("-n 1 --slurm --ssh-option Port=9", "cannot be used with"),
        ("-n 1 --slurm --ssh a", "cannot be used with"),
        ("-n 3 --ssh a,b", "3 processes do not divide among 2 hosts"),
        ("-n 1 --ray ray://127.0.0.1:10001", "address of the dashboard"),
        ("-n 1 --ray 127.0.0.1:9 --gpus 1.5", "a whole number, or a fraction of one"),
        ("-n 1 --slurm --gpus 0.5", "whole CPUs and GPUs"),
        ("-n 1 --slurm --time 1\nreboot", "on one line"),
        ("-n 1 --slurm --sbatch=--ntasks=2", "cannot follow a job with --ntasks"),
        ("-n 1 --slurm --sbatch=--output=%N.log", "no other pattern"),
        ("-n 1 --slurm --sbatch=--array=1-3", "cannot follow a job with --array"),
    ] {
        assert_refused(&mut gradlo(&format!("launch {options} -- true")), cause);
    }
}

#[test]
fn a_dry_run_shows_the_options_and_no_secret() {
    let options = "--slurm -n 8 --partition gpu --time 2:00:00 --gpus 1 --sbatch=--account=lab \
                   --env A=1 --env KEY";
    let script =
        succeed(gradlo(&format!("launch {options} --dry-run -- python3 -V")).env("KEY", "hidden"));
    for option in ["ntasks=8", "partition=gpu", "time=2:00:00", "gpus-per-task=1", "account=lab"] {
        assert!(script.contains(&format!("\n#SBATCH --{option}\n")), "{script}");
    }
    assert!(
        script.contains("export A=1\nexec python3 -V\n") && !script.contains("hidden"),
        "{script}"
    );
}

#[test]
fn an_address_never_becomes_a_local_folder() {
    let folder = tempfile::tempdir().unwrap();
    for option in [
        "--checkpoints=az://b/run",
        "--checkpoints=s3:/b/run",
        "--tensorboard=gs://b/run",
        "--export=s3://b/run",
    ] {
        let mut train = Command::new(program("train-lm"));
        train
            .args(crate::SMALL.split(' '))
            .args(["--steps=1", "--host-devices=1", option])
            .current_dir(&folder);
        let (code, stdout, stderr) = parts(train.output().unwrap());
        assert!(
            code != 0 && stdout.is_empty() && stderr.contains("gs://") && stderr.contains("s3://"),
            "{stderr}"
        );
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
