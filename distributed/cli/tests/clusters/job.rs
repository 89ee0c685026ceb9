//! A launcher that runs, and the processes that it has started.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::*;

/// The launching machine has virtual devices, and the nodes have no way to install a plugin.
pub fn launcher(arguments: &str) -> Command {
    let mut command = gradlo(arguments.trim());
    let cache = gradlo_pjrt::install::cache_dir().unwrap();
    command
        .args(["--env", "GRADLO_CACHE_DIR", "--env", "TEST_MARK"])
        .env("GRADLO_CACHE_DIR", cache);
    command
        .env("GRADLO_HOST_DEVICE_COUNT", "3")
        .env("XLA_FLAGS", "--xla_force_host_platform_device_count=3");
    command
}

pub struct Job {
    pub launcher: Child,
    /// The launcher's own folder.
    pub folder: TempDir,
}

impl Job {
    pub fn start(command: &mut Command) -> Self {
        let folder = tempfile::Builder::new().prefix("a %j 'folder'\n").tempdir().unwrap();
        let output = std::fs::File::create(folder.path().join("output")).unwrap();
        command.current_dir(&folder).env("TEST_MARK", folder.path()).process_group(0);
        Self {
            launcher: command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap(),
            folder,
        }
    }

    /// Both streams.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.folder.path().join("output")).unwrap()).into()
    }

    #[track_caller]
    pub fn until(&mut self, holds: impl Fn(&Self) -> bool) {
        eventually(|| {
            let has_ended = self.launcher.try_wait().unwrap().is_some();
            holds(self) || (has_ended && panic_as_ended())
        });
    }

    #[track_caller]
    pub fn until_it_says(&mut self, text: &str, times: usize) {
        self.until(|job| job.output().matches(text).count() >= times);
    }

    /// Waits for a checkpoint of this step or a later one, and gives `act` the pids of the ranks.
    /// They stand still meanwhile, since they would be through in a second or two.
    #[track_caller]
    pub fn once_saved(&mut self, folder: &TempDir, step: usize, act: impl FnOnce(&[String])) {
        self.until(|_| (step..STEPS).any(|step| manifest(folder, step).exists()));
        self.holding(act);
    }

    /// Stops the ranks of train-lm while `act` has their pids.
    pub fn holding(&self, act: impl FnOnce(&[String])) {
        let ranks = self.processes("train-lm");
        signal("STOP", ranks.join(" "));
        act(&ranks);
        // Some may be gone.
        shell(&format!("kill -CONT {}", ranks.join(" "))).output().unwrap();
    }

    /// As the terminal sends it, to the whole group.
    pub fn ctrl_c(&self) {
        signal("INT", format!("-{}", self.launcher.id()));
    }

    /// The pids of the processes that have this job's mark, and whose names start with `name`.
    pub fn processes(&self, name: &str) -> Vec<String> {
        let mark = format!("TEST_MARK={}\0", self.folder.path().display());
        let read = |pid: &str, file| {
            String::from_utf8_lossy(
                &std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default(),
            )
            .into_owned()
        };
        let all = std::fs::read_dir("/proc")
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        all.filter(|pid| {
            read(pid, "comm").starts_with(name) && read(pid, "environ").contains(&mark)
        })
        .collect()
    }

    /// Checks the exit status, and that no process is left. Returns the output.
    #[track_caller]
    pub fn end(&mut self, status: i32) -> String {
        eventually(|| self.launcher.try_wait().unwrap().is_some());
        assert_eq!(self.launcher.wait().unwrap().code(), Some(status));
        assert_eq!([self.processes("train-lm"), self.processes("odd")].concat(), [""; 0]);
        eventually(|| self.processes("").is_empty());
        self.output()
    }

    #[track_caller]
    pub fn fails_with(command: &mut Command, cause: &str) -> String {
        let output = Self::start(command).end(1);
        assert!(output.contains(cause) && !output.contains("[0]"), "{output}");
        output
    }
}

fn panic_as_ended() -> bool {
    panic!("the launcher has ended")
}

impl Drop for Job {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let output = self.output();
            let is_news =
                |line: &&str| !line.contains("completed step") || line.contains("0, seconds");
            output.lines().filter(is_news).for_each(|line| println!("{line}"));
            let _ = shell(&format!("kill -KILL {}", self.processes("").join(" "))).output();
        }
    }
}

pub const STEPS: usize = 200;

/// Adds train-lm, which saves every 20 steps.
pub fn train_lm<'a>(command: &'a mut Command, checkpoints: impl AsRef<Path>) -> &'a mut Command {
    let arguments =
        format!("{SMALL} --host-devices 1 --steps {STEPS} --checkpoint-every 20 --checkpoints");
    command.arg(program("train-lm")).args(arguments.split(' ')).arg(checkpoints.as_ref())
}

/// The file that commits a checkpoint.
pub fn manifest(checkpoints: impl AsRef<Path>, step: usize) -> PathBuf {
    checkpoints.as_ref().join(format!("step-{step:08}/manifest.json"))
}

/// The number after each `prefix`.
pub fn numbers(output: &str, prefix: &str) -> Vec<usize> {
    let after = output.split(prefix).skip(1);
    after.map(|rest| rest.split([' ', ',', '\n']).next().unwrap().parse().unwrap()).collect()
}

/// Checks that a run went on from a checkpoint, and has all the losses of an unbroken one from
/// there.
#[track_caller]
pub fn assert_resumed(output: &str) {
    static UNBROKEN: LazyLock<Vec<f64>> = LazyLock::new(|| {
        let mut alone = Command::new(program("train-lm"));
        let output =
            succeed(alone.args(format!("{SMALL} --host-devices 1 --steps {STEPS}").split(' ')));
        losses(&Vec::from_iter(output.lines()))
    });
    let first = *numbers(output, "resuming after ").last().unwrap_or_else(|| panic!("{output}"));
    assert!((1..STEPS).contains(&first), "it has resumed at {first}");
    let lines = output.lines().filter(|line| !line.starts_with('[') || line.starts_with("[0]"));
    let by_step = BTreeMap::from_iter(
        lines.flat_map(|line| numbers(line, "completed step: ").into_iter().zip(losses(&[line]))),
    );
    assert_same_losses(
        &Vec::from_iter(by_step.range(first..).map(|(_, loss)| *loss)),
        &UNBROKEN[first..],
    );
}
