//! `launch --ssh`.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::job::*;
use crate::sshd::{Sshd, keygen};
use crate::*;

struct Hosts {
    keys: TempDir,
    public: String,
    all: Vec<Sshd>,
}

impl Hosts {
    fn new(count: usize) -> Self {
        let keys = tempfile::tempdir().unwrap();
        let mut hosts = Self { public: keygen(keys.path().join("key")), keys, all: Vec::new() };
        (0..count).for_each(|_| hosts.add());
        hosts
    }

    fn add(&mut self) {
        self.all.push(Sshd::start(self.all.len() + 1, &self.public, &[]));
    }

    /// Its ssh would send all variables, if it had them.
    fn launch(&self, more: &str) -> Command {
        let names =
            Vec::from_iter(self.all.iter().map(|host| format!("node{}", host.node))).join(",");
        let own = format!("IdentityFile={}/key", self.keys.path().display());
        let options = [
            &own,
            "UserKnownHostsFile=/dev/null",
            "StrictHostKeyChecking=no",
            "LogLevel=ERROR",
            "SendEnv=GRADLO_*",
        ];
        let mut command = launcher(&format!("launch --ssh {names} {more}"));
        command.args(options.map(|option| format!("--ssh-option={option}")));
        command
    }
}

#[test]
fn mnist() {
    promises::four_processes_of_mnist_are_a_pod_of_32_devices(Hosts::new(4).launch(""));
}

#[test]
fn text_secrets_and_ctrl_c() {
    promises::text_stays_text_secrets_stay_secret_and_ctrl_c_ends_all(
        Hosts::new(2).launch(""),
        &[],
        7,
    );
}

#[test]
fn failures() {
    let hosts = Hosts::new(1);
    promises::the_status_is_the_failing_ranks_after_the_last_restart(hosts.launch("-n 2"));
    promises::a_program_for_another_processor_is_refused(hosts.launch(""));
    assert!(!hosts.all[0].home.path().join(".cache").exists());
    Job::fails_with(hosts.launch("--ssh node2").args(["echo", "started"]), "`ssh node2` must work");
}

#[test]
fn resuming() {
    promises::train_lm_outlives_a_kill_and_a_preemption(Hosts::new(2).launch(""), 2);
}

#[test]
fn a_restart_waits_for_a_host_that_comes_back_empty() {
    let (mut hosts, folder) = (Hosts::new(2), tempfile::tempdir().unwrap());
    let mut job = Job::start(train_lm(&mut hosts.launch("--max-restarts 30 --wait 1"), &folder));
    job.once_saved(&folder, 20, |_| drop(hosts.all.pop()));
    job.until_it_says("waiting up to 1 s for ssh node2", 2);
    hosts.add();
    assert_resumed(&job.end(0));
}

#[test]
fn ranks_save_and_end_when_the_launcher_is_killed() {
    let (hosts, folder) = (Hosts::new(2), tempfile::tempdir().unwrap());
    let mut launch = hosts.launch("");
    launch.arg(program("train-lm")).args(SMALL.split(' ')).arg("--checkpoints").arg(folder.path());
    let mut job = Job::start(launch.args(["--steps=1000000", "--checkpoint-every=1000000"]));
    job.until_it_says("[0] completed step: 1,", 1);
    job.launcher.kill().and_then(|()| job.launcher.wait()).unwrap();
    eventually(|| job.processes("train-lm").is_empty());
    assert!((2..10_000).any(|step| manifest(&folder, step).exists()));
}

#[test]
fn the_folder_comes_without_what_is_ignored_and_keeps_the_results() {
    let (hosts, folder) = (Hosts::new(1), tempfile::tempdir().unwrap());
    let make = "mkdir .git target a; touch .git/x target/CACHEDIR.TAG .env a/.b; ln -s a/.b link; \
                echo .env >.gitignore";
    succeed(shell(make).current_dir(&folder));
    let mut launch = hosts.launch(&format!("--workdir {}", folder.path().display()));
    Job::start(launch.args(["sh", "-c", "all=$(find . -type f | sort); echo $all >result"])).end(0);
    let job = hosts.all[0].home.path().join("gradlo-jobs").read_dir().unwrap().next().unwrap();
    assert_eq!(
        fs::read_to_string(job.unwrap().path().join("result")).unwrap(),
        "./.gitignore ./a/.b ./link\n"
    );
}

/// A stock sshd turns logins away from the eleventh on.
#[test]
fn many_ranks_start_on_one_host_and_a_slow_reader_misses_nothing() {
    let hosts = Hosts::new(1);
    let script =
        "case $GRADLO_PROCESS_INDEX in 0) seq 30000;; 1) sleep 8; exit 3;; *) echo ran;; esac";
    let mut launch = hosts.launch("-n 24");
    launch.args(["sh", "-c", script]).env("TEST_MARK", "").stdout(std::process::Stdio::piped());
    let launcher = launch.spawn().unwrap();
    std::thread::sleep(std::time::Duration::from_secs(15));
    let (code, output, _) = parts(launcher.wait_with_output().unwrap());
    assert_eq!((code, output.matches("ran").count(), lines_of(0, &output).len()), (3, 22, 30000));
}
