//! Runs a part of a test in a process of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use gradlo::prelude::*;

const ROLE: &str = "GRADLO_TEST_CHILD";

/// A command that runs `body` and ends as `main` would.
///
/// It starts this test again, which then goes no further than this call. So call it first.
pub fn child(body: fn() -> gradlo::Result<()>) -> impl Fn() -> Command {
    if std::env::var_os(ROLE).is_some() {
        println!("\n{ROLE}");
        let result = body().inspect_err(|error| eprintln!("Error: {error:?}"));
        std::process::exit(result.is_err().into());
    }
    let test = std::thread::current().name().unwrap().to_string();
    installed_plugin();
    move || {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &test, "--nocapture", "--include-ignored"]).env(ROLE, "1");
        let settings =
            ["GRADLO_HOST_DEVICE_COUNT", "GRADLO_PLUGIN", "GRADLO_AUTO_INSTALL", "XLA_FLAGS"];
        for name in settings.into_iter().chain([
            "TF_CPP_MIN_LOG_LEVEL",
            "GRADLO_PLATFORM",
            "VIRTUAL_ENV",
            "CONDA_PREFIX",
        ]) {
            command.env_remove(name);
        }
        // On one thread, the harness does not report a slow test in the middle of its output.
        command.env("CUDA_VISIBLE_DEVICES", "").arg("--test-threads=1");
        command
    }
}

/// What a child has printed after the test harness.
pub fn own_output(stdout: &str) -> Option<String> {
    Some(stdout.split_once(ROLE)?.1.trim().into())
}

pub fn installed_plugin() -> PathBuf {
    gradlo_pjrt::install::CPU.get(gradlo_pjrt::install::cache_dir().as_deref(), true).unwrap()
}

/// Prints the number of devices, from a `psum` on all of them.
pub fn count_devices() -> gradlo::Result<()> {
    let ones = Tensor::full([gradlo::device_count()?], 1);
    println!("{}", pmap(|one: Tensor| one.psum()).call(ones)?.to_vec::<i32>()?[0]);
    Ok(())
}

pub trait Outcome {
    /// The exit code, the child's own stdout, and stderr. Death by a signal fails the test.
    fn outcome(&mut self) -> (i32, String, String);

    /// Has the plugin, and an empty cache in `folder`.
    fn with_cache(&mut self, folder: &Path) -> &mut Self;

    /// Checks for success with nothing on stderr, and returns stdout.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let (code, stdout, stderr) = self.outcome();
        assert_eq!((code, stderr.as_str()), (0, ""));
        stdout
    }

    /// Checks for this exit code, and one line on stderr that has all `parts`. Returns stdout.
    #[track_caller]
    fn says(&mut self, expected: i32, parts: &[&str]) -> String {
        let (code, stdout, stderr) = self.outcome();
        assert_eq!((code, stderr.lines().count()), (expected, 1), "{stderr}");
        assert!(
            parts.iter().all(|part| stderr.contains(part)),
            "{stderr:?} lacks some of {parts:?}"
        );
        stdout
    }
}

impl Outcome for Command {
    #[track_caller]
    fn outcome(&mut self) -> (i32, String, String) {
        let output = self.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let code = output.status.code().unwrap_or_else(|| panic!("{}: {stderr}", output.status));
        (code, own_output(&stdout).expect("the child has not run"), stderr)
    }

    fn with_cache(&mut self, folder: &Path) -> &mut Self {
        self.env("GRADLO_PLUGIN", installed_plugin()).env("GRADLO_CACHE_DIR", folder)
    }
}
