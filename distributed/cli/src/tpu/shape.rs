//! What a new pod is to be.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use google_cloud_tpu_v2::model::accelerator_config::Type;
use google_cloud_tpu_v2::model::queued_resource::{self, Guaranteed, Spot, tpu::NodeSpec};
use google_cloud_tpu_v2::model::{
    AcceleratorConfig, NetworkConfig, Node, QueuedResource, SchedulingConfig, ServiceAccount,
};

/// The most that a value of a machine's metadata holds.
const LONGEST_SCRIPT: u64 = 256 << 10;

#[derive(clap::Args)]
#[command(next_help_heading = "A new pod")]
pub struct Shape {
    /// A size such as v4-16 or v5litepod-32, or with --topology a generation such as V4
    #[arg(long = "type", value_name = "TYPE", requires = "runtime_version")]
    kind: Option<String>,
    /// The chips along each axis, such as 2x2x2
    #[arg(long, requires = "kind")]
    topology: Option<String>,
    /// The workers' system, such as tpu-ubuntu2204-base
    #[arg(long, value_name = "NAME", requires = "kind")]
    pub runtime_version: Option<String>,
    /// A script that each worker runs as root when it boots
    #[arg(long, value_name = "FILE")]
    startup_script: Option<PathBuf>,
    /// The account that the workers act as, towards buckets too
    #[arg(long, value_name = "EMAIL")]
    service_account: Option<String>,
    /// It is cheaper, may be taken away, and lasts at most a day
    #[arg(long, group = "tier", conflicts_with = "queued")]
    preemptible: bool,
    /// It is cheaper, and may be taken away
    #[arg(long, group = "tier")]
    spot: bool,
    /// It comes from your reservation
    #[arg(long, group = "tier")]
    reserved: bool,
    /// Wait in line for it, as a queued resource of the same name
    #[arg(long)]
    queued: bool,
    /// Its network [default: default]
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    /// Its subnetwork [default: default]
    #[arg(long, value_name = "NAME")]
    subnetwork: Option<String>,
    /// It has no public addresses, and is reached at its internal ones
    #[arg(long)]
    pub internal_ips: bool,
}

/// What the API is asked for.
pub struct Order {
    pub node: Node,
    is_queued: bool,
}

impl Shape {
    /// Without a type there is none.
    pub fn order(&self) -> anyhow::Result<Option<Order>> {
        let Some((kind, runtime)) = self.kind.as_ref().zip(self.runtime_version.as_ref()) else {
            return Ok(None);
        };
        let node = match &self.topology {
            Some(topology) => Node::new().set_accelerator_config(config(kind, topology)?),
            None => {
                ensure!(
                    kind.contains('-'),
                    "--type {kind} needs a --topology, or a size as in v4-16"
                );
                Node::new().set_accelerator_type(kind.to_lowercase())
            }
        };
        let mut metadata = HashMap::new();
        if let Some(path) = &self.startup_script {
            let read = || {
                ensure!(path.metadata()?.len() <= LONGEST_SCRIPT, "it has more than 256 KiB");
                Ok(std::fs::read_to_string(path)?)
            };
            let script =
                read().with_context(|| format!("cannot use the script {}", path.display()))?;
            // A shell would stumble over what Windows' editors add.
            metadata.insert(
                "startup-script",
                script.trim_start_matches('\u{feff}').replace("\r\n", "\n"),
            );
        }
        let network = NetworkConfig::new()
            .set_network(self.network.clone().unwrap_or_default())
            .set_subnetwork(self.subnetwork.clone().unwrap_or_default())
            .set_enable_external_ips(!self.internal_ips);
        let scheduling = SchedulingConfig::new()
            .set_preemptible(self.preemptible)
            .set_spot(self.spot)
            .set_reserved(self.reserved);
        let account =
            self.service_account.as_ref().map(|email| ServiceAccount::new().set_email(email));
        let node =
            node.set_runtime_version(runtime).set_metadata(metadata).set_network_config(network);
        let node = node.set_scheduling_config(scheduling).set_or_clear_service_account(account);
        Ok(Some(Order { node, is_queued: self.queued }))
    }
}

fn config(kind: &str, topology: &str) -> anyhow::Result<AcceleratorConfig> {
    let generation = match &kind.to_uppercase()[..] {
        "V5E" | "V5LITEPOD" => Type::V5LitePod,
        name => Type::from(name),
    };
    ensure!(
        generation.value().is_some_and(|known| known > 0),
        "with --topology, --type is V2, V3, V4, V5E, V5P or V6E, and not {kind}"
    );
    let topology = topology.to_lowercase();
    let sizes: Option<Vec<std::num::NonZeroU16>> =
        topology.split('x').map(|size| size.parse().ok()).collect();
    ensure!(
        sizes.is_some_and(|sizes| (2..=3).contains(&sizes.len())),
        "write the topology as in 2x4 or 2x2x2, and not {topology}"
    );
    Ok(AcceleratorConfig::new().set_type(generation).set_topology(topology))
}

impl Order {
    /// The queued resource, if one is asked for.
    pub fn request(&self, parent: &str, name: &str) -> Option<QueuedResource> {
        let scheduling = self.node.scheduling_config.as_ref().filter(|_| self.is_queued)?;
        let spec = NodeSpec::new().set_parent(parent).set_node_id(name).set_node(self.node.clone());
        let request =
            QueuedResource::new().set_tpu(queued_resource::Tpu::new().set_node_spec([spec]));
        Some(match scheduling {
            SchedulingConfig { spot: true, .. } => request.set_spot(Spot::new()),
            SchedulingConfig { reserved: true, .. } => request.set_guaranteed(Guaranteed::new()),
            _ => request,
        })
    }
}
