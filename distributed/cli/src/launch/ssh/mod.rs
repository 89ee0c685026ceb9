//! The back end that runs each rank through the user's own `ssh`.

mod host;
mod parcel;

use std::io::{Read, Write};
use std::process::{Child, ChildStdin};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::ensure;
pub use host::{Host, on_all};
use parcel::Parcel;
use rustix::process::Signal;

use super::output::{self, ENDED, say};
use super::program::Needs;
use super::script::Script;
use super::supervisor::{Backend, Ends, GRACE, KILLED, LOST};
use super::task::{Meeting, Task, port};
use super::tool;

pub struct Ssh<'a> {
    pub hosts: Vec<Host>,
    /// How long a host may take to come up, at the first start and at later ones.
    patience: [Duration; 2],
    /// By default, one for each host.
    processes: Option<usize>,
    task: &'a Task,
    needs: Needs,
    parcel: Parcel,
    ranks: Vec<Arc<Mutex<Connection>>>,
}

struct Connection {
    ssh: Child,
    orders: ChildStdin,
    is_killed: bool,
}

impl<'a> Ssh<'a> {
    pub fn new(
        task: &'a Task,
        hosts: Vec<Host>,
        processes: Option<usize>,
        patience: [Duration; 2],
    ) -> anyhow::Result<Self> {
        let (needs, parcel) = (task.program.needs()?, Parcel::new(task)?);
        Ok(Self { hosts, patience, processes, task, needs, parcel, ranks: Vec::new() })
    }

    fn connect(&self, host: &Host, meeting: &Meeting, rank: usize) -> anyhow::Result<Connection> {
        let script = Script::default().code("gradlo_ended=").word(ENDED).code("\ngradlo_run() {\n");
        let script = script.then(&self.parcel.enter(self.task)).export(&meeting.variables(rank));
        let script = script.export(&self.task.variables).code("exec \"$1\"").arguments(self.task);
        let script = script.code("}\n").code(include_str!("keep.sh"));
        let mut ssh = tool::spawn(&mut host.shell("setsid -w"))?;
        let mut orders = ssh.stdin.take().expect("it is piped");
        // If it has failed already, its output says why.
        let _ = writeln!(orders, "{}", script.encoded());
        Ok(Connection { ssh, orders, is_killed: false })
    }
}

impl Backend for Ssh<'_> {
    fn start(&mut self, restarts: usize, ends: Ends) -> anyhow::Result<usize> {
        let (hosts, processes) = (self.hosts.len(), self.processes.unwrap_or(self.hosts.len()));
        ensure!(
            processes.is_multiple_of(hosts) && hosts > 0,
            "{processes} processes do not divide among {hosts} hosts"
        );
        let (needs, parcel, patience) = (&self.needs, &self.parcel, self.patience[restarts.min(1)]);
        let addresses = on_all(&self.hosts, |host| {
            let report = host.report(patience)?;
            needs.check(&host.name, &report.system).map(|()| report.address)
        })?;
        on_all(&self.hosts, |host| parcel.deliver(host))?;
        if let Some(folder) = parcel.workdir().filter(|_| restarts == 0) {
            say(format_args!("the job runs in ~/{folder} on each host, which stays there"));
        }
        let meeting = Meeting::new(&addresses[0], port(), processes, restarts);
        let host = |rank: usize| &self.hosts[rank / (processes / hosts)];
        let connect = |rank| Ok(Arc::new(Mutex::new(self.connect(host(rank), &meeting, rank)?)));
        let ranks = (0..processes).map(connect).collect::<anyhow::Result<Vec<_>>>()?;
        for (rank, connection) in ranks.iter().cloned().enumerate() {
            let (ends, host) = (ends.clone(), host(rank).name.clone());
            std::thread::spawn(move || ends.report(rank, follow(rank, &host, &connection)));
        }
        self.ranks = ranks;
        Ok(processes)
    }

    fn signal(&mut self, signal: Signal) {
        let name = signal_hook::low_level::signal_name(signal.as_raw()).unwrap_or("SIGTERM");
        for connection in &self.ranks {
            let mut connection = connection.lock().expect("none panics");
            let _ = writeln!(connection.orders, "{}", &name[3..]);
            connection.is_killed |= signal == Signal::KILL;
        }
        // Only the connection to a host that has gone is still open by then.
        let ranks = self.ranks.clone();
        (signal == Signal::KILL).then(|| {
            std::thread::spawn(move || {
                std::thread::sleep(GRACE);
                for connection in &ranks {
                    let mut connection = connection.lock().expect("none panics");
                    connection.is_killed = false;
                    let _ = connection.ssh.kill();
                }
            })
        });
    }
}

/// Shows a rank's output until it has ended, and returns its status.
fn follow(rank: usize, host: &str, connection: &Mutex<Connection>) -> u8 {
    let lock = || connection.lock().expect("none panics");
    let stdout = lock().ssh.stdout.take().expect("it is piped");
    let stderr = lock().ssh.stderr.take().expect("it is piped");
    let relay = |from: &mut dyn Read, to: &mut dyn Write| {
        let mut lines = output::lines(from);
        lines.find_map(|line| output::show_or_status(rank, &line, &mut *to))
    };
    let (mut stdout, mut stderr) = (stdout, stderr);
    let status = std::thread::scope(|scope| {
        scope.spawn(|| relay(&mut stderr, &mut std::io::stderr()));
        relay(&mut stdout, &mut std::io::stdout())
    });
    // This ends what the rank has left running.
    let _ = writeln!(lock().orders, "KILL");
    for _ in 0..200 {
        if !matches!(lock().ssh.try_wait(), Ok(None)) {
            break;
        }
        std::thread::sleep(GRACE / 200);
    }
    let mut connection = lock();
    let _ = connection.ssh.kill().and_then(|()| connection.ssh.wait());
    status.or(connection.is_killed.then_some(KILLED)).unwrap_or_else(|| {
        say(format_args!("the connection to process {rank} on {host} is lost"));
        LOST
    })
}
