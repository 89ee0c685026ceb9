//! `install`, `devices` and `doctor`.

use std::fs;
use std::path::Path;

use crate::{gradlo, parts, succeed};

#[test]
fn a_sound_machine_passes_with_real_sums() {
    assert!(succeed(&mut gradlo("install cpu mpi")).lines().all(|path| Path::new(path).is_file()));
    let report = succeed(gradlo("doctor").env("GRADLO_HOST_DEVICE_COUNT", "3"));
    assert!(
        report.contains("the psum of 1 is 3") && report.contains("the psum of 1 is 6"),
        "{report}"
    );
    let devices = succeed(&mut gradlo("devices --host-devices 2"));
    assert_eq!(devices.lines().nth(2), Some("cpu:1  cpu  process 0 (this one)"));
}

#[test]
fn each_fault_comes_with_its_remedy() {
    let root = tempfile::tempdir().unwrap();
    let write = |file: &str, text: &str| {
        fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
        fs::write(root.path().join(file), text).unwrap();
    };
    let fails = |variables: &[(&str, &str)], remedies: &[&str]| {
        let mut doctor = gradlo("doctor");
        doctor.env("GRADLO_SYSTEM_ROOT", root.path()).env("GRADLO_CACHE_DIR", root.path());
        doctor
            .env_remove("VIRTUAL_ENV")
            .env("TPU_SKIP_MDS_QUERY", "1")
            .envs(variables.iter().copied());
        let (code, report, _) = parts(doctor.output().unwrap());
        let failures: Vec<_> = report.lines().filter(|line| line.starts_with("FAILED")).collect();
        assert!(code == 1 && failures.len() == remedies.len(), "{report}");
        assert!(
            failures.iter().zip(remedies).all(|(line, remedy)| line.contains(remedy)),
            "{report}"
        );
    };
    fails(&[], &["gradlo install cpu"]);
    fails(&[("GRADLO_PLUGIN", "/absent.so")], &["cannot load the PJRT plugin /absent.so"]);
    fails(&[("GRADLO_CACHE_DIR", "/dev/null/cache")], &["Set GRADLO_CACHE_DIR", "install cpu"]);
    write("programs/entry", "");
    succeed(std::process::Command::new("chmod").arg("g+w").arg(root.path().join("programs")));
    fails(&[], &["until you delete it", "install cpu"]);
    fs::remove_dir_all(root.path().join("programs")).unwrap();
    write("dev/nvidia0", "");
    fails(
        &[("CUDA_VISIBLE_DEVICES", "1")],
        &["names none", "none is loaded", "gradlo install cuda"],
    );
    write(
        "proc/driver/nvidia/version",
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5",
    );
    fails(&[("CUDA_VISIBLE_DEVICES", "0")], &["550.54.15 is too old", "gradlo install cuda"]);
    write("dev/accel0", "");
    fails(&[], &["gradlo install tpu"]);
}
