//! Runs the example.

use std::process::Command;

fn run(devices: &str) -> (Option<i32>, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_pmap"))
        .args(["--host-devices", devices])
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), stdout, stderr)
}

#[test]
fn squares_on_eight_devices_and_explains_too_few() {
    let (code, stdout, _) = run("8");
    assert_eq!((code, stdout.as_str()), (Some(0), "[0, 1, 4, 9, 16, 25, 36, 49]\n"));
    let (code, _, stderr) = run("2");
    assert_eq!(code, Some(1));
    assert!(stderr.contains("needs 8 devices, but the cpu platform has 2"), "{stderr}");
}
