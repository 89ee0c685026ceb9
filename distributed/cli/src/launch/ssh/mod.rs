//! The back end that runs each rank through the user's own `ssh`.

mod host;
mod parcel;
mod rank;

use std::time::Duration;

use anyhow::ensure;
pub use host::{Host, on_all};
use parcel::Parcel;
use rank::{Orders, Rank};
use rustix::process::Signal;

use super::interrupt;
use super::meeting::{Meeting, port};
use super::output::say;
use super::program::Needs;
use super::supervisor::{Backend, Ends};
use super::task::Task;

pub struct Ssh<'a> {
    pub hosts: Vec<Host>,
    /// How long a host may take to come up, at the first start and at later ones.
    patience: [Duration; 2],
    /// By default, one for each host.
    processes: Option<usize>,
    task: &'a Task,
    needs: Needs,
    parcel: Parcel,
    orders: Vec<Orders>,
}

impl<'a> Ssh<'a> {
    pub fn new(
        task: &'a Task,
        hosts: Vec<Host>,
        processes: Option<usize>,
        patience: [Duration; 2],
    ) -> anyhow::Result<Self> {
        let (needs, parcel) = (task.program.needs()?, Parcel::new(task)?);
        Ok(Self { hosts, patience, processes, task, needs, parcel, orders: Vec::new() })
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
        let reports = on_all(&self.hosts, |host| {
            let report = host.report(&parcel.questions(), patience)?;
            needs.check(&host.name, &report.system).map(|()| report)
        })?;
        on_all(&Vec::from_iter(self.hosts.iter().zip(&reports)), |(host, report)| {
            parcel.deliver(host, &report.answers)
        })?;
        if let Some(folder) = parcel.workdir().filter(|_| restarts == 0) {
            say(format_args!("the job runs in ~/{folder} on each host, which stays there"));
        }
        let meeting = Meeting::new(&reports[0].address, port(), processes, restarts);
        let ranks = on_all(&Vec::from_iter(0..processes), |&rank| {
            let run = parcel
                .enter(self.task)
                .export(&meeting.variables(rank))
                .export(&self.task.variables);
            let run = run.code(r#"exec "$gradlo_setsid" "$1""#).arguments(self.task);
            Rank::connect(&self.hosts[rank / (processes / hosts)], &run)
        })?;
        interrupt::check()?;
        self.orders = ranks.iter().map(|rank| rank.orders.clone()).collect();
        self.orders.iter().for_each(|orders| orders.send("GO"));
        for (index, rank) in ranks.into_iter().enumerate() {
            let ends = ends.clone();
            std::thread::spawn(move || ends.report(index, rank.follow(index)));
        }
        Ok(processes)
    }

    fn signal(&mut self, signal: Signal) {
        let name = signal_hook::low_level::signal_name(signal.as_raw()).unwrap_or("SIGTERM");
        self.orders.iter().for_each(|orders| orders.send(&name["SIG".len()..]));
    }
}
