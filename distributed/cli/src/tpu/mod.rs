//! `gradlo tpu`.

mod api;
mod login;
mod pod;
mod run;
mod shape;

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, ensure};
use api::{Api, Place};
use google_cloud_tpu_v2::model::{Node, SchedulingConfig};
use pod::{Found, Phase, Pod, short};

use crate::launch::interrupt;
use crate::launch::output::say;

#[derive(clap::Args)]
pub struct Tpu {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a pod, and wait until it is ready
    Create(Create),
    /// List the pods of the zone, and those that wait in line
    List,
    /// Show a pod and its workers
    Describe {
        /// The pod
        name: String,
    },
    /// Delete a pod with its queued resource, and wait until it is gone
    Delete {
        /// The pod
        name: String,
    },
    /// Run a program on each worker. A pod that is absent is created, and deleted at the end
    Run(run::Run),
}

#[derive(clap::Args)]
#[command(mut_arg("kind", |kind| kind.required(true)))]
struct Create {
    /// The pod
    name: String,
    #[command(flatten)]
    shape: shape::Shape,
    #[command(flatten)]
    login: login::LoginArgs,
}

impl Tpu {
    /// Returns the exit status.
    pub fn run(self) -> anyhow::Result<u8> {
        let api = Api::new(self.place)?;
        let existing = |name: String| {
            let pod = Pod::new(&api, name, None)?;
            let found = pod.look()?;
            ensure!(
                found.phase() != Phase::Absent,
                "there is no pod {} in {}",
                pod.name,
                api.parent
            );
            Ok((pod, found))
        };
        match self.action {
            Action::Create(create) => create.run(&api)?,
            Action::List => list(&api)?,
            Action::Describe { name } => {
                existing(name).and_then(|(pod, found)| describe(&pod.name, &found))?
            }
            Action::Delete { name } => {
                let (mut pod, _) = existing(name)?;
                pod.delete(false)
                    .inspect_err(|_| say(pod.bill()))
                    .context("the deletion has failed")?;
            }
            Action::Run(run) => return run.run(&api),
        }
        Ok(0)
    }
}

impl Create {
    fn run(self, api: &Api) -> anyhow::Result<()> {
        let mut order = self.shape.order()?;
        // Without a key, it is reached as any other machine of the project is.
        let admission = self.login.login().map(|login| ("ssh-keys".into(), login.admission));
        let admission =
            admission.inspect_err(|error| say(format_args!("for `tpu run`, {error:#}"))).ok();
        order.iter_mut().for_each(|order| order.node.metadata.extend(admission.clone()));
        let mut pod = Pod::new(api, self.name, order)?;
        ensure!(pod.look()?.phase() == Phase::Absent, "there is a pod {} already", pod.name);
        interrupt::listen(drop)?;
        let outcome = pod.ready(Duration::ZERO);
        interrupt::clear_up();
        pod.say_bill();
        describe(&pod.name, &Found { node: Some(outcome?), request: None })
    }
}

/// Such as `v4-16, 2x2x2, spot`.
fn kind(node: &Node) -> String {
    let config = node.accelerator_config.as_ref();
    let name = Some(node.accelerator_type.clone())
        .filter(|name| !name.is_empty())
        .or(config.map(|it| it.r#type.to_string()));
    let tier = match node.scheduling_config {
        Some(SchedulingConfig { spot: true, .. }) => "spot",
        Some(SchedulingConfig { preemptible: true, .. }) => "preemptible",
        Some(SchedulingConfig { reserved: true, .. }) => "reserved",
        _ => "on demand",
    };
    Vec::from_iter(
        name.into_iter().chain(config.map(|it| it.topology.clone())).chain([tier.into()]),
    )
    .join(", ")
}

fn list(api: &Api) -> anyhow::Result<()> {
    let (nodes, mut requests) = (api.nodes()?, api.requests()?);
    requests.retain(|request| {
        !nodes.iter().any(|node| short(&node.queued_resource) == short(&request.name))
    });
    let nodes = nodes
        .into_iter()
        .map(|node| (short(&node.name).to_string(), Found { node: Some(node), request: None }));
    let requests = requests
        .into_iter()
        .map(|it| (short(&it.name).to_string(), Found { node: None, request: Some(it) }));
    for (name, found) in nodes.chain(requests) {
        writeln!(
            std::io::stdout(),
            "{name:24} {:22} {}",
            found.state(),
            found.described().map(kind).unwrap_or_default()
        )?;
    }
    Ok(())
}

/// The metadata is left out, since a start-up script may hold secrets.
fn describe(name: &str, found: &Found) -> anyhow::Result<()> {
    let (node, mut out) = (found.described().cloned().unwrap_or_default(), std::io::stdout());
    let facts = [
        ("name", name.into()),
        ("state", found.state()),
        ("health", node.health_description.clone()),
        ("type", kind(&node)),
        ("runtime version", node.runtime_version),
        ("service account", node.service_account.map(|it| it.email).unwrap_or_default()),
        (
            "queued resource",
            found.request.as_ref().map(|it| it.name.clone()).unwrap_or(node.queued_resource),
        ),
        ("created", node.create_time.map(String::from).unwrap_or_default()),
    ];
    for (name, value) in facts.iter().filter(|(_, value)| !value.is_empty()) {
        writeln!(out, "{name}: {value}")?;
    }
    for (worker, endpoint) in node.network_endpoints.into_iter().enumerate() {
        let public = endpoint.access_config.map(|it| it.external_ip).unwrap_or_default();
        writeln!(
            out,
            "worker {worker}: {}",
            format!("{} {public}", endpoint.ip_address).trim_end()
        )?;
    }
    Ok(())
}
