//! The back end that submits a batch job, from a machine that shares its files with the nodes.

mod batch;
mod follow;

use std::io::Write;
use std::thread::JoinHandle;

use anyhow::{Context, ensure};
pub use batch::SlurmArgs;
use follow::Follower;
use gradlo_job::Secret;
use rustix::process::Signal;

use super::output::say;
use super::program::System;
use super::script::Script;
use super::supervisor::{Backend, Ends};
use super::task::Task;
use super::tool::{self, Wait};
use super::{Resources, interrupt};

pub struct Slurm<'a> {
    task: &'a Task,
    processes: usize,
    partition: Option<String>,
    options: Vec<String>,
    pub script: Script,
    id: String,
    /// It returns whether the job was cancelled.
    follower: Option<JoinHandle<bool>>,
}

impl<'a> Slurm<'a> {
    pub fn new(
        task: &'a Task,
        processes: usize,
        args: &SlurmArgs,
        resources: &Resources,
    ) -> anyhow::Result<Self> {
        task.program.needs()?;
        let options = args.options(task, processes, resources)?;
        let (script, partition) = (batch::script(task, &options), args.partition.clone());
        Ok(Self { task, processes, partition, options, script, id: String::new(), follower: None })
    }

    /// Some node of the partition must be able to run the program.
    fn check_nodes(&self) -> anyhow::Result<()> {
        let mut scontrol = tool::command("scontrol");
        let nodes = tool::call(
            scontrol.args(["--oneliner", "show", "nodes"]),
            Wait::UntilInterrupted,
            |_| Ok(()),
        );
        let nodes = nodes.context("--slurm runs on a login node of the cluster")?;
        let (needs, mut outcome) = (self.task.program.needs()?, Ok(()));
        for node in String::from_utf8_lossy(&nodes).lines() {
            let field = |name| node.split(' ').find_map(|word| word.strip_prefix(name));
            let is_in = |asked: &str| {
                field("Partitions=").is_some_and(|own| own.split(',').any(|own| own == asked))
            };
            if self.partition.as_ref().is_none_or(|asked| asked.split(',').any(is_in)) {
                // A node that is switched off does not tell.
                let Some(processor) = field("Arch=") else { return Ok(()) };
                outcome = needs.check(
                    field("NodeName=").unwrap_or("a node"),
                    &System::parse(&format!("Linux {processor}")),
                );
                if outcome.is_ok() {
                    break;
                }
            }
        }
        outcome
    }
}

impl Backend for Slurm<'_> {
    fn start(&mut self, restarts: usize, ends: Ends) -> anyhow::Result<usize> {
        self.check_nodes()?;
        let mut sbatch = tool::command("sbatch");
        for name in ["SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_OUTPUT", "SBATCH_WAIT"] {
            sbatch.env_remove(name);
        }
        // On the command line they also win over the SBATCH_* variables.
        sbatch.args(["--parsable", "--export=ALL"]).args(&self.options);
        sbatch
            .env("GRADLO_SECRET", Secret::generate())
            .env("GRADLO_RESTART_COUNT", restarts.to_string());
        sbatch.envs(
            self.task.variables.iter().filter(|it| it.is_secret).map(|it| (&it.name, &it.value)),
        );
        let answer =
            tool::call(&mut sbatch, Wait::ToTheEnd, |input| input.write_all(&self.script.0))?;
        let answer = String::from_utf8_lossy(&answer);
        self.id = answer
            .lines()
            .last()
            .and_then(|line| line.split(';').next())
            .unwrap_or_default()
            .into();
        ensure!(self.id.parse::<u32>().is_ok(), "sbatch has given no job's number, but {answer:?}");
        let follower = Follower::new(&self.id, self.processes);
        follower.check_can_start().inspect_err(|_| self.signal(Signal::TERM))?;
        self.follower = Some(std::thread::spawn(move || {
            let (statuses, was_cancelled) = follower.run();
            statuses.into_iter().for_each(|(rank, status)| ends.report(rank, status));
            was_cancelled
        }));
        Ok(self.processes)
    }

    /// Cancelling sends SIGTERM, and SIGKILL after the cluster's `KillWait`. Nothing hastens that.
    fn signal(&mut self, signal: Signal) {
        let mut scancel = tool::command("scancel");
        if interrupt::is_users(signal) {
            scancel.arg(format!("--signal={}", signal.as_raw()));
        }
        match tool::call(scancel.arg(&self.id), Wait::ToTheEnd, |_| Ok(())) {
            Err(error) if !error.to_string().contains("already completing") => say(error),
            _ => {}
        }
    }

    fn finish(&mut self) -> anyhow::Result<()> {
        let was_cancelled =
            self.follower.take().is_some_and(|thread| thread.join().is_ok_and(|it| it));
        ensure!(!was_cancelled, "a job that was cancelled is not started again");
        Ok(())
    }

    fn unattended(&self) -> Option<String> {
        Some(format!("the job goes on, until `scancel {}`", self.id))
    }
}
