//! The back end that runs all ranks on this machine, each under a [keeper](super::keeper).

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::thread::JoinHandle;

use anyhow::Context;
use rustix::process::Signal;

use super::meeting::{Meeting, port};
use super::supervisor::{Backend, Ends};
use super::task::Task;
use super::{keeper, output};

pub struct Local<'a> {
    task: &'a Task,
    processes: usize,
    orders: Vec<ChildStdin>,
    relays: Vec<JoinHandle<()>>,
}

impl<'a> Local<'a> {
    pub fn new(task: &'a Task, processes: usize) -> anyhow::Result<Self> {
        task.program.check_runs_here()?;
        keeper::adopt_orphans()?;
        Ok(Self { task, processes, orders: Vec::new(), relays: Vec::new() })
    }

    fn relay(
        &mut self,
        rank: usize,
        from: impl Read + Send + 'static,
        mut to: impl Write + Send + 'static,
    ) {
        self.relays.push(std::thread::spawn(move || {
            output::lines(from).for_each(|line| output::show(rank, &line, &mut to));
        }));
    }
}

impl Backend for Local<'_> {
    fn start(&mut self, restarts: usize, ends: Ends) -> anyhow::Result<usize> {
        let is_free = |port: &u16| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok();
        let port = std::iter::repeat_with(port).take(4096).find(is_free);
        let port = port.context("there is no free port on the loopback interface")?;
        let (task, meeting) =
            (self.task, Meeting::new("127.0.0.1", port, self.processes, restarts));
        self.orders.clear();
        for rank in 0..self.processes {
            // This stays the same file when `gradlo` is built anew during a job.
            let mut keeper = Command::new("/proc/self/exe");
            keeper
                .arg0("gradlo")
                .args(["keep", "--"])
                .arg(task.program.here())
                .args(&task.arguments);
            keeper.envs(
                meeting
                    .variables(rank)
                    .iter()
                    .chain(&task.variables)
                    .map(|at| (&at.name, &at.value)),
            );
            if let Some(folder) = &task.workdir {
                keeper.current_dir(folder);
            }
            // In a group of its own it gets the terminal's Ctrl-C once, from here.
            keeper
                .process_group(0)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped());
            let mut child =
                keeper.spawn().with_context(|| format!("cannot start process {rank}"))?;
            self.orders.extend(child.stdin.take());
            self.relay(rank, child.stdout.take().expect("it is piped"), std::io::stdout());
            self.relay(rank, child.stderr.take().expect("it is piped"), std::io::stderr());
            let ends = ends.clone();
            std::thread::spawn(move || ends.report(rank, child.wait().map_or(1, keeper::code)));
        }
        Ok(self.processes)
    }

    fn signal(&mut self, signal: Signal) {
        if signal == Signal::KILL {
            self.orders.clear();
        }
        self.orders.iter_mut().for_each(|order| _ = order.write_all(&[signal.as_raw() as u8]));
    }

    fn finish(&mut self) -> anyhow::Result<()> {
        keeper::end_descendants();
        self.relays.drain(..).for_each(|relay| _ = relay.join());
        Ok(())
    }
}
