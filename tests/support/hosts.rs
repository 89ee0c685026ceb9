//! Hosts on one machine: network namespaces with their own names, joined by a bridge, with no route
//! out. They need `unshare`, `nsenter` and `ip`, and no root.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// Host `i` is `host{i}`, at 10.79.0.(i + 1). Each lasts until its input is closed.
pub struct Hosts {
    switch: Child,
    hosts: Vec<Child>,
}

/// Runs `script` in new namespaces, and keeps those open.
fn hold(mut command: Command, script: &str) -> Child {
    command.args(["sh", "-ec", &format!("{script}; echo; read -r _")]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let is_ready = BufReader::new(child.stdout.take().unwrap()).lines().next().is_some();
    assert!(is_ready, "{command:?} has failed");
    child
}

fn enter(holder: &Child) -> Command {
    let mut command = Command::new("nsenter");
    command.args(["--user", "--net", "--mount", "--uts", "--preserve-credentials", "--wd"]);
    command
        .arg(format!("--target={}", holder.id()))
        .env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
    command
}

impl Hosts {
    pub fn new(count: usize) -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--net", "--mount", "--uts"]);
        let names: String = (0..count).map(|at| format!("10.79.0.{} host{at}\n", at + 1)).collect();
        let switch = hold(
            unshare,
            &format!(
                "PATH=$PATH:/usr/sbin; ip link add switch up type bridge; names=$(mktemp); echo \
                 '127.0.0.1 localhost\n{names}' >$names; mount --bind $names /etc/hosts; rm $names"
            ),
        );
        let host = |at: usize| {
            let mut unshare = enter(&switch);
            unshare.args(["unshare", "--net", "--mount", "--uts"]);
            hold(
                unshare,
                &format!(
                    "hostname host{at}; mount -t tmpfs none /dev/shm; ip link set lo up; ip link \
                     add eth0 up type veth peer name port{at} netns {switch}; ip address add \
                     10.79.0.{}/24 dev eth0; nsenter --net --target {switch} ip link set port{at} \
                     master switch up",
                    at + 1,
                    switch = switch.id()
                ),
            )
        };
        Self { hosts: (0..count).map(host).collect(), switch }
    }

    /// The same command, on a host.
    pub fn run(&self, host: usize, command: &Command) -> Command {
        let mut there = enter(&self.hosts[host]);
        there.arg(command.get_program()).args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => there.env(name, value),
                None => there.env_remove(name),
            };
        }
        there
    }

    /// Takes a host's cable out of the switch, of which it notices nothing.
    #[allow(dead_code, reason = "not every test does")]
    pub fn cut_off(&self, host: usize) {
        let mut ip = enter(&self.switch);
        assert!(
            ip.args(["ip", "link", "set", &format!("port{host}"), "nomaster"])
                .status()
                .unwrap()
                .success()
        );
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.hosts.iter_mut().chain([&mut self.switch]).for_each(|holder| _ = holder.wait());
    }
}
