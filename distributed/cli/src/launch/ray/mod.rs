//! The back end that runs each rank as a job of Ray's Jobs API.
//!
//! Ray starts jobs one by one. So each rank's job takes its resources and then waits at a gate,
//! which a small job on each node opens once all stand there.

mod api;
mod follow;
mod package;
mod place;

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
pub use api::{Api, Node};
use follow::{Rank, STARTED, TICK};
use package::{OWN, Package};
pub use place::Request;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::interrupt;
use super::meeting::{Meeting, port, random_name};
use super::output::say;
use super::program::{DESCRIBE_HOST, Needs, System};
use super::script::{RUN_ENCODED, SWEEP, Script};
use super::supervisor::{Backend, Ends};
use super::task::Task;

/// Ray's account of what is in use can be this old.
const STALE: Duration = Duration::from_secs(12);
/// How long a job may take to start, besides a second for each megabyte.
const STARTING: Duration = Duration::from_secs(60);
/// A rank at its gate prints a line that starts with this, and goes on with its system.
const WAITING: &str = "gradlo: waiting on ";
/// Linux gives one variable 128 KiB.
const LONGEST_SCRIPT: usize = 120_000;

pub struct Ray<'a> {
    pub api: Api,
    pub request: Request,
    pub processes: usize,
    /// How long to wait for enough nodes, at the first start and at later ones.
    patience: [Duration; 2],
    task: &'a Task,
    needs: Needs,
    package: Package,
    /// The jobs of the ranks, and those that open the gates.
    jobs: [Vec<String>; 2],
    has_stopped: bool,
    follower: Option<JoinHandle<Vec<String>>>,
}

impl<'a> Ray<'a> {
    pub fn new(
        task: &'a Task,
        address: &str,
        processes: usize,
        request: Request,
        patience: [Duration; 2],
    ) -> anyhow::Result<Self> {
        let (api, needs) = (Api::new(address)?, task.program.needs()?);
        api.nodes()?;
        let package = Package::new(task)?;
        Ok(Self {
            api,
            request,
            processes,
            patience,
            task,
            needs,
            package,
            jobs: Default::default(),
            has_stopped: false,
            follower: None,
        })
    }

    fn place(&self, patience: Duration) -> anyhow::Result<Vec<Node>> {
        let (start, ranks, mut has_said) = (Instant::now(), self.processes, false);
        let each =
            Vec::from_iter(self.request.iter().map(|(name, amount)| format!("{amount} {name}")))
                .join(" and ");
        loop {
            let nodes = self.api.nodes()?;
            let place = |usage| place::place(nodes.clone(), &usage, &self.request, ranks);
            let (room, when, patience) = match (place(self.api.usage()), place(Default::default()))
            {
                (Ok(nodes), _) => return Ok(nodes),
                (_, Err(room)) => (room, "", patience),
                (Err(room), _) => (room, " beside what runs now", patience.max(STALE)),
            };
            let lack = format!(
                "the cluster's {} nodes have room for {room} of {ranks} processes with {each} \
                 each{when}",
                nodes.len()
            );
            ensure!(start.elapsed() < patience, "{lack}. Ask for less, or add nodes");
            if patience > STALE && !std::mem::replace(&mut has_said, true) {
                say(format_args!("{lack}. Waiting up to {} s", patience.as_secs()));
            }
            interrupt::pause(2 * TICK)?;
        }
    }

    fn submit(&self, id: &str, node: &Node, package: &str, mut job: Value) -> anyhow::Result<()> {
        job["submission_id"] = id.into();
        job["entrypoint_label_selector"] = json!({ "ray.io/node-id": node.node_id });
        job["runtime_env"] =
            json!({ "working_dir": package, "env_vars": { "RAY_JOB_STOP_WAIT_TIME_S": "30" } });
        interrupt::check()?;
        self.api.call("POST", "/api/jobs/", job.to_string().as_bytes()).map(drop)
    }

    /// The script is in the job's metadata, which reaches the shell in a variable. Ray logs the
    /// entrypoint, and puts `env_vars` on a command line and expands the `$` in them.
    fn job(&self, gate: &str, meeting: &Meeting, rank: usize) -> anyhow::Result<Value> {
        let script = Script::default()
            .code(format!("gradlo_run() {{\necho '{STARTED}'\n"))
            .export(&meeting.variables(rank))
            .export(&self.task.variables);
        let script =
            script.code("exec ").then(&self.package.program).arguments(self.task).code("}\n");
        let script =
            script.code(format!("gradlo_gate={gate}\necho \"{WAITING}{DESCRIBE_HOST}\"\n"));
        let script = script.code(SWEEP).code(include_str!("keep.sh")).encoded();
        ensure!(script.len() < LONGEST_SCRIPT, "Ray takes about 80 kB of arguments and variables");
        let entrypoint = format!(
            r#"gradlo_script=${{RAY_JOB_CONFIG_JSON_ENV_VAR#*\"gradlo\": \"}}; gradlo_script=${{gradlo_script%%\"*}}; {RUN_ENCODED}"#
        );
        let mut others = self.request.clone();
        Ok(json!({
            "entrypoint": entrypoint,
            "metadata": { "gradlo": script },
            "entrypoint_num_cpus": others.remove("CPU"),
            "entrypoint_num_gpus": others.remove("GPU"),
            "entrypoint_memory": others.remove("memory").map(|bytes| bytes as u64),
            "entrypoint_resources": others,
        }))
    }

    /// Asks about a job until `look` finds something.
    fn wait<T>(
        &self,
        id: &str,
        node: &Node,
        since: Instant,
        look: impl Fn(&api::Job) -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<T> {
        let patience = STARTING + Duration::from_secs(self.package.megabytes());
        loop {
            let job = self.api.job(id)?;
            if let Some(found) = look(&job)? {
                return Ok(found);
            }
            if job.has_ended() || since.elapsed() > patience {
                bail!(
                    "the job {id} has not started on {}: {}",
                    node.node_ip,
                    job.message.unwrap_or(job.status)
                );
            }
            interrupt::pause(TICK)?;
        }
    }

    fn start_all(&mut self, nodes: Vec<Node>, restarts: usize) -> anyhow::Result<Vec<Rank>> {
        let package = self.package.upload(&self.api)?;
        let run = format!("gradlo-{}-{}", self.task.program.title(), random_name());
        let (gate, meeting) = (
            format!("{OWN}/{run}"),
            Meeting::new(&nodes[0].node_ip, port(), nodes.len(), restarts),
        );
        let rank = |(index, node)| Rank { index, id: format!("{run}-{index}"), node };
        let ranks: Vec<_> = nodes.into_iter().enumerate().map(rank).collect();
        for Rank { index, id, node } in &ranks {
            self.jobs[0].push(id.clone());
            self.submit(id, node, &package, self.job(&gate, &meeting, *index)?)?;
        }
        let since = Instant::now();
        for Rank { id, node, .. } in &ranks {
            let system = self.wait(id, node, since, |job| {
                let log = (job.status == "RUNNING")
                    .then(|| self.api.get(&format!("/api/jobs/{id}/logs"), "/logs"));
                let log: String = log.transpose()?.unwrap_or_default();
                Ok(log.lines().find_map(|line| line.strip_prefix(WAITING)).map(System::parse))
            })?;
            self.needs.check(&format!("the node {}", node.node_ip), &system)?;
        }
        let firsts = || ranks.chunk_by(|a, b| a.node.node_id == b.node.node_id).map(|all| &all[0]);
        for Rank { id, node, .. } in firsts() {
            self.jobs[1].push(format!("{id}-gate"));
            self.submit(
                &format!("{id}-gate"),
                node,
                &package,
                json!({ "entrypoint": format!("touch {gate}") }),
            )?;
        }
        let since = Instant::now();
        for (rank, id) in firsts().zip(&self.jobs[1]) {
            self.wait(id, &rank.node, since, |job| Ok((job.status == "SUCCEEDED").then_some(())))?;
        }
        say(format_args!("the job runs on Ray as {run}-0 to -{}", ranks.len() - 1));
        Ok(ranks)
    }

    /// Stops the jobs of a start that has failed, and waits for that.
    fn withdraw(&self) {
        let since = Instant::now();
        let mut jobs = self.jobs.concat();
        jobs.retain(|id| !self.api.stop(id).is_err_and(|error| api::is_absent(&error)));
        for id in jobs {
            while !self.api.job(&id).is_ok_and(|job| job.has_ended()) {
                if since.elapsed() > STALE {
                    say(format_args!(
                        "the job {id} has been told to stop, and has not done so yet"
                    ));
                    break;
                }
                std::thread::sleep(TICK);
            }
        }
    }
}

impl Backend for Ray<'_> {
    fn start(&mut self, restarts: usize, ends: Ends) -> anyhow::Result<usize> {
        (self.jobs, self.has_stopped) = Default::default();
        let nodes = self.place(self.patience[restarts.min(1)])?;
        let (ranks, api) =
            (self.start_all(nodes, restarts).inspect_err(|_| self.withdraw())?, self.api.clone());
        self.follower = Some(std::thread::spawn(move || follow::follow(&api, ranks, &ends)));
        Ok(self.processes)
    }

    /// Ray knows one way: SIGTERM, and SIGKILL 30 seconds later.
    fn signal(&mut self, signal: Signal) {
        if !interrupt::is_users(signal) {
            // A job that was stopped before this has been stopped by someone else.
            if !std::mem::replace(&mut self.has_stopped, true) {
                self.jobs[0].retain(|id| !self.api.job(id).is_ok_and(|job| job.has_ended()));
            }
            for error in self.jobs[0].iter().filter_map(|id| self.api.stop(id).err()) {
                say(format_args!("cannot stop a process: {error:#}"));
            }
        }
    }

    fn finish(&mut self) -> anyhow::Result<()> {
        let stopped =
            self.follower.take().and_then(|thread| thread.join().ok()).unwrap_or_default();
        match stopped.iter().find(|id| !self.has_stopped || !self.jobs[0].contains(id)) {
            Some(id) => bail!("{id} was stopped from elsewhere, so the job is not started again"),
            None => Ok(()),
        }
    }

    fn unattended(&self) -> Option<String> {
        Some(format!("the job goes on, until `ray job stop {}`", self.jobs[0].first()?))
    }
}
