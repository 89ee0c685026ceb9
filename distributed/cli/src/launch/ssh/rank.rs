//! The connection to one rank's parent on its host, which is `keep.sh`.

use std::io::{Read, Write};
use std::process::{Child, ChildStdin};
use std::sync::{Arc, Mutex};

use anyhow::Context;

use super::host::{Host, despite_crowding};
use crate::launch::output::{self, ENDED, say};
use crate::launch::script::{SWEEP, Script};
use crate::launch::supervisor::{GRACE, LOST};
use crate::launch::tool::{self, Complaint};

const READY: &str = "gradlo: ready";

/// The way to a rank's parent. Once all are dropped, it ends the rank.
#[derive(Clone)]
pub struct Orders(Arc<Mutex<ChildStdin>>);

impl Orders {
    /// If the connection has failed, its output says why.
    pub fn send(&self, line: &str) {
        let _ = writeln!(self.0.lock().expect("none panics"), "{line}");
    }
}

pub struct Rank {
    ssh: Child,
    host: String,
    pub orders: Orders,
}

impl Rank {
    /// Returns when the host waits for the order to start. `run` must end in `exec "$gradlo_setsid"
    /// PROGRAM`.
    pub fn connect(host: &Host, run: &Script) -> anyhow::Result<Self> {
        let script =
            Script::default().code(format!("gradlo_ready='{READY}' gradlo_ended='{ENDED}'\n"));
        let script = script
            .code("gradlo_run() {\n")
            .then(run)
            .code("}\n")
            .code(SWEEP)
            .code(include_str!("keep.sh"));
        despite_crowding(|| {
            let mut ssh = tool::spawn(&mut host.shell())?;
            let orders = Orders(Arc::new(ssh.stdin.take().expect("it is piped").into()));
            orders.send(&script.encoded());
            // Nothing follows this line until the rank starts.
            if output::lines(ssh.stdout.as_mut().expect("it is piped"))
                .any(|line| line.ends_with(READY.as_bytes()))
            {
                return Ok(Self { ssh, host: host.name.clone(), orders });
            }
            let failed = ssh.wait_with_output()?;
            Err(Complaint {
                status: failed.status.code(),
                text: String::from_utf8_lossy(&failed.stderr).trim().into(),
            }
            .into())
        })
        .with_context(|| format!("ssh {}", host.name))
    }

    /// Shows its output until it has ended, and returns its status.
    pub fn follow(mut self, index: usize) -> u8 {
        let relay = |from: &mut dyn Read, to: &mut dyn Write| {
            output::lines(from).find_map(|line| output::show_or_status(index, &line, &mut *to))
        };
        let (stdout, stderr) =
            self.ssh.stdout.as_mut().zip(self.ssh.stderr.as_mut()).expect("they are piped");
        let status = std::thread::scope(|scope| {
            scope.spawn(|| relay(stderr, &mut std::io::stderr()));
            relay(stdout, &mut std::io::stdout())
        });
        // This ends what it has left running. A daemon would keep the connection open.
        self.orders.send("KILL");
        for _ in 0..200 {
            if !matches!(self.ssh.try_wait(), Ok(None)) {
                break;
            }
            std::thread::sleep(GRACE / 200);
        }
        let _ = self.ssh.kill().and_then(|()| self.ssh.wait());
        status.unwrap_or_else(|| {
            say(format_args!("the connection to process {index} on {} is lost", self.host));
            LOST
        })
    }
}
