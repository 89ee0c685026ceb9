//! `gradlo tpu run`: the back end that keeps a pod under SSH or Ray.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use google_cloud_tpu_v2::model::Node;
use gradlo_job::ENDED_BY_PEER;
use rustix::process::Signal;

use super::api::Api;
use super::login::{Login, LoginArgs};
use super::pod::{self, Phase, Pod};
use super::shape::Shape;
use crate::launch::interrupt;
use crate::launch::output::say;
use crate::launch::program::System;
use crate::launch::ray::{Ray, Request};
use crate::launch::script::Script;
use crate::launch::ssh::{self, Host, Ssh};
use crate::launch::supervisor::{self, Backend, Ends, LOST, TERMINATED};
use crate::launch::task::{TaskArgs, Variable};

/// How long a worker of a ready pod may take to admit a login.
const BOOT: Duration = Duration::from_secs(300);
/// How long the API may take to show a preemption.
const LAG: Duration = Duration::from_secs(90);
/// By a part of the runtime version. Of any other, the workers are asked.
const GLIBC: [(&str, &str); 5] = [
    ("ubuntu2004", "2.31"),
    ("ubuntu2204", "2.35"),
    ("v2-alpha-tpuv5", "2.35"),
    ("v2-alpha-tpuv6e", "2.35"),
    ("ubuntu2404", "2.39"),
];

#[derive(clap::Args)]
pub struct Run {
    /// The pod
    name: String,
    /// Do not delete the pod at the end
    #[arg(long)]
    keep: bool,
    /// Join the workers to the Ray cluster whose dashboard is at this address, and run through
    /// that
    #[arg(long, value_name = "URL")]
    ray: Option<String>,
    /// Where the workers reach Ray's head [default: its address, at port 6379]
    #[arg(long, value_name = "HOST:PORT", requires = "ray")]
    ray_head: Option<String>,
    /// After a preemption, how long to try again while the zone has no capacity
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    wait: u32,
    #[command(flatten)]
    task: TaskArgs,
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    login: LoginArgs,
}

enum Engine<'a> {
    Ssh(Ssh<'a>),
    Ray(Ray<'a>),
}

struct OnPod<'a> {
    args: &'a Run,
    pod: Pod<'a>,
    login: Login,
    engine: Engine<'a>,
}

impl Run {
    /// Whatever can be refused is refused before a pod is ordered.
    pub fn run(&self, api: &Api) -> anyhow::Result<u8> {
        let mut task = self.task.task()?;
        // The program installs the libtpu that it was made for, and never falls back on the CPU.
        task.variables.splice(
            0..0,
            [Variable::new("GRADLO_AUTO_INSTALL", "all"), Variable::new("GRADLO_PLATFORM", "tpu")],
        );
        let runtime = self.shape.runtime_version.as_deref().unwrap_or_default();
        let glibc = GLIBC.iter().find(|(name, _)| runtime.contains(name)).map_or("", |it| it.1);
        task.program
            .needs()?
            .check("a TPU's worker", &System::parse(&format!("Linux x86_64 glibc {glibc}")))?;
        let (login, mut order) = (self.login.login()?, self.shape.order()?);
        login.check()?;
        order.iter_mut().for_each(|order| {
            _ = order.node.metadata.insert("ssh-keys".into(), login.admission.clone())
        });
        let engine = match &self.ray {
            Some(address) => Engine::Ray(Ray::new(&task, address, 0, Request::new(), [BOOT; 2])?),
            None => Engine::Ssh(Ssh::new(&task, Vec::new(), None, [BOOT; 2])?),
        };
        let mut backend =
            OnPod { args: self, pod: Pod::new(api, self.name.clone(), order)?, login, engine };
        let outcome = supervisor::run(&mut backend, self.task.max_restarts);

        let pod = &mut backend.pod;
        interrupt::clear_up();
        if pod.has_ordered && self.keep {
            pod.say_bill();
        } else if pod.has_ordered
            && let Err(error) = pod.delete(true)
        {
            let status = outcome.inspect_err(|error| say(format_args!("{error:#}"))).unwrap_or(1);
            say(format_args!("the deletion has failed: {error:#}"));
            say(pod.bill());
            return Ok(status.max(1));
        }
        outcome
    }
}

impl OnPod<'_> {
    fn engine(&mut self) -> &mut dyn Backend {
        match &mut self.engine {
            Engine::Ssh(ssh) => ssh,
            Engine::Ray(ray) => ray,
        }
    }

    fn start_on(&mut self, node: &Node, restarts: usize, ends: Ends) -> anyhow::Result<usize> {
        let hosts = self.login.hosts(&self.pod, node, self.args.shape.internal_ips)?;
        match &mut self.engine {
            Engine::Ssh(ssh) => ssh.hosts = hosts,
            // The id tells its workers from those of an earlier pod that Ray still lists.
            Engine::Ray(ray) => join(
                ray,
                &hosts,
                &format!("{}-{}-host", self.pod.name, node.id),
                self.args.ray_head.clone(),
            )?,
        }
        self.engine().start(restarts, ends)
    }

    /// Looks for `patience`. It is an error if someone has stopped or deleted the pod.
    fn is_taken_away(&self, patience: Duration) -> anyhow::Result<bool> {
        let (start, name) = (Instant::now(), &self.pod.name);
        loop {
            let found = self.pod.look()?;
            match found.phase() {
                Phase::Ready if start.elapsed() < patience => pod::pause(start)?,
                Phase::Ready => return Ok(false),
                Phase::Absent | Phase::Unusable => {
                    anyhow::bail!("the pod {name} is {}", found.state())
                }
                Phase::Coming | Phase::Preempted => {
                    say(format_args!(
                        "the pod {name} has been taken away, and is {}",
                        found.state()
                    ));
                    return Ok(true);
                }
            }
        }
    }
}

impl Backend for OnPod<'_> {
    fn start(&mut self, restarts: usize, ends: Ends) -> anyhow::Result<usize> {
        let mut is_first = restarts == 0;
        loop {
            let patience = if std::mem::take(&mut is_first) { 0 } else { self.args.wait };
            let node = self.pod.ready(Duration::from_secs(patience.into()))?;
            if restarts == 0 && !self.pod.has_ordered {
                say(format_args!(
                    "using the pod that is there ({}), which stays",
                    super::kind(&node)
                ));
            }
            match self.start_on(&node, restarts, ends.clone()) {
                Err(_) if interrupt::check().is_ok() && self.is_taken_away(Duration::ZERO)? => {}
                outcome => return outcome,
            }
        }
    }

    fn signal(&mut self, signal: Signal) {
        self.engine().signal(signal);
    }

    fn finish(&mut self) -> anyhow::Result<()> {
        self.engine().finish()
    }

    /// A program that has failed by itself is not waited on.
    fn was_preempted(&mut self, statuses: &[u8]) -> anyhow::Result<bool> {
        let first = statuses.iter().find(|status| ![0, ENDED_BY_PEER].contains(status));
        let is_likely =
            statuses.contains(&LOST) || first.is_none_or(|status| *status == TERMINATED);
        self.is_taken_away(if is_likely { LAG } else { Duration::ZERO })
    }
}

/// Makes the workers nodes of the cluster that have one `resource` each, and asks for those. It
/// goes over SSH, since all who see the pod could read the token in a start-up script.
fn join(ray: &mut Ray, hosts: &[Host], resource: &str, head: Option<String>) -> anyhow::Result<()> {
    let (api, nodes) = (&ray.api, ray.api.nodes()?);
    let usual =
        nodes.iter().find(|node| node.is_head_node).map(|node| format!("{}:6379", node.node_ip));
    let settings = [
        ("version", api.get("/api/version", "/ray_version")?),
        ("head", head.or(usual).context("the cluster shows no head: name it with --ray-head")?),
        ("resource", resource.into()),
        ("token", api.token.clone().unwrap_or_default()),
    ];
    let set = |script: Script, (name, value): (&str, String)| {
        script.code(format!("{name}=")).word(value).code("\n")
    };
    let script = settings.into_iter().fold(Script::default(), set).code(include_str!("join.sh"));
    let is_worker = |node: &crate::launch::ray::Node| node.resources_total.contains_key(resource);
    ssh::on_all(hosts, |host| {
        let address = host.report(&Script::default(), BOOT)?.address;
        if !nodes.iter().any(|node| is_worker(node) && node.node_ip == address) {
            host.call(&script, |_| Ok(())).context("a worker cannot join Ray")?;
        }
        Ok(())
    })?;
    let workers: Vec<_> = api.nodes()?.into_iter().filter(is_worker).collect();
    ensure!(
        !workers.is_empty(),
        "the workers have joined another cluster than that at {}",
        api.address
    );
    let chips = workers[0].resources_total.get("TPU").map(|&chips| ("TPU".into(), chips));
    (ray.processes, ray.request) =
        (hosts.len(), chips.into_iter().chain([(resource.into(), 1.0)]).collect());
    Ok(())
}
