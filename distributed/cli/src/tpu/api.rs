//! The Cloud TPU API of one zone, as blocking calls that outlast passing failures.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use google_cloud_gax::error::rpc::Code;
use google_cloud_gax::retry_policy::NeverRetry;
use google_cloud_tpu_v2::model::{GuestAttributes, Node, QueuedResource};
use google_cloud_tpu_v2::{Error, client};
use gradlo_core::bytes::is_plain;
use tokio::runtime::{Builder, Runtime};

use crate::launch::interrupt;

/// The waits between them double, and come to about a minute.
const TRIES: u32 = 9;

#[derive(clap::Args)]
pub struct Place {
    /// The Google Cloud project
    #[arg(long, global = true, env = "CLOUDSDK_CORE_PROJECT")]
    project: Option<String>,
    /// The zone, such as us-central2-b
    #[arg(long, global = true, env = "CLOUDSDK_COMPUTE_ZONE")]
    zone: Option<String>,
    /// Another address of the API
    #[arg(long, global = true, value_name = "URL", env = "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU")]
    endpoint: Option<String>,
}

pub struct Api {
    client: client::Tpu,
    runtime: Runtime,
    /// `projects/…/locations/…`
    pub parent: String,
    /// The options that name this place to another command.
    pub options: String,
}

/// The API has refused a call, or an operation has failed.
#[derive(Debug)]
pub struct Refusal(pub Code, pub String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let advice = match self.0 {
            Code::ResourceExhausted => {
                ". Ask for more quota, choose another zone, or wait in line with --queued"
            }
            Code::Unauthenticated => ". Run `gcloud auth application-default login`",
            _ => "",
        };
        write!(f, "{}: {}{advice}", self.0.name(), self.1.trim_end_matches('.'))
    }
}

impl std::error::Error for Refusal {}

pub fn code(error: &anyhow::Error) -> Option<Code> {
    error.downcast_ref().map(|Refusal(code, _)| *code)
}

pub fn if_found<T>(outcome: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    match outcome {
        Err(error) if code(&error) == Some(Code::NotFound) => Ok(None),
        other => other.map(Some),
    }
}

/// For a creation, status 429 means a lack of quota, and else only too many calls.
fn is_passing(error: &Error, is_creation: bool) -> bool {
    let is_busy = |status| status >= 500 || status == 429 && !is_creation;
    error.is_transient_and_before_rpc()
        || error.is_io()
        || error.is_connect()
        || error.is_timeout()
        || error.http_status_code().is_some_and(is_busy)
}

impl Api {
    pub fn new(Place { project, zone, endpoint }: Place) -> anyhow::Result<Self> {
        let (project, zone) = project
            .zip(zone)
            .context("name the project and the zone, with --project and --zone")?;
        for name in [&project, &zone] {
            ensure!(
                name.starts_with(char::is_alphanumeric) && is_plain(name, "-.:"),
                "{name:?} is no project or zone"
            );
        }
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let builder = client::Tpu::builder()
            .with_retry_policy(NeverRetry)
            .with_attempt_timeout(Duration::from_secs(30));
        let builder = endpoint
            .iter()
            .fold(builder, |builder, at| builder.with_endpoint(at.trim_end_matches('/')));
        let client = runtime.block_on(builder.build())?;
        let (parent, options) = (
            format!("projects/{project}/locations/{zone}"),
            format!("--project {project} --zone {zone}"),
        );
        Ok(Self { client, runtime, parent, options })
    }

    /// Each call is safe to send twice: a second creation finds its name taken.
    fn call<T, F: Future<Output = Result<T, Error>>>(
        &self,
        is_creation: bool,
        call: impl Fn(&client::Tpu) -> F,
    ) -> anyhow::Result<T> {
        let mut tries = 1;
        loop {
            match self.runtime.block_on(async { call(&self.client).await }) {
                Ok(answer) => return Ok(answer),
                Err(error) if tries < TRIES && is_passing(&error, is_creation) => {
                    interrupt::pause(Duration::from_millis(125 << tries))?;
                    tries += 1;
                }
                Err(error) => match error.status() {
                    Some(status) => bail!(Refusal(status.code, status.message.clone())),
                    None if error.is_authentication() => {
                        bail!("{error}. Run `gcloud auth application-default login`")
                    }
                    None => bail!("the Cloud TPU API: {error}"),
                },
            }
        }
    }

    fn name(&self, kind: &str, name: &str) -> String {
        format!("{}/{kind}/{name}", self.parent)
    }

    pub fn node(&self, name: &str) -> anyhow::Result<Option<Node>> {
        if_found(self.call(false, |api| api.get_node().set_name(self.name("nodes", name)).send()))
    }

    pub fn request(&self, name: &str) -> anyhow::Result<Option<QueuedResource>> {
        let name = self.name("queuedResources", name);
        if_found(self.call(false, |api| api.get_queued_resource().set_name(&name).send()))
    }

    pub fn nodes(&self) -> anyhow::Result<Vec<Node>> {
        pages(|token| {
            let page = self.call(false, |api| {
                api.list_nodes().set_parent(&self.parent).set_page_token(token).send()
            })?;
            Ok((page.nodes, page.unreachable, page.next_page_token))
        })
    }

    pub fn requests(&self) -> anyhow::Result<Vec<QueuedResource>> {
        pages(|token| {
            let page = self.call(false, |api| {
                api.list_queued_resources().set_parent(&self.parent).set_page_token(token).send()
            })?;
            Ok((page.queued_resources, page.unreachable, page.next_page_token))
        })
    }

    /// The public keys that each worker's sshd has published so far.
    pub fn host_keys(&self, name: &str) -> anyhow::Result<Vec<GuestAttributes>> {
        let name = self.name("nodes", name);
        let call = |api: &client::Tpu| {
            api.get_guest_attributes().set_name(&name).set_query_path("hostkeys/").send()
        };
        Ok(self.call(false, call)?.guest_attributes)
    }

    /// Returns the name of an operation, as the next three do.
    pub fn create_node(&self, name: &str, node: &Node) -> anyhow::Result<String> {
        let call = |api: &client::Tpu| {
            api.create_node()
                .set_parent(&self.parent)
                .set_node_id(name)
                .set_node(node.clone())
                .send()
        };
        Ok(self.call(true, call)?.name)
    }

    pub fn create_request(&self, name: &str, request: &QueuedResource) -> anyhow::Result<String> {
        let call = |api: &client::Tpu| {
            api.create_queued_resource()
                .set_parent(&self.parent)
                .set_queued_resource_id(name)
                .set_queued_resource(request.clone())
                .send()
        };
        Ok(self.call(true, call)?.name)
    }

    pub fn delete_node(&self, name: &str) -> anyhow::Result<String> {
        Ok(self
            .call(false, |api| api.delete_node().set_name(self.name("nodes", name)).send())?
            .name)
    }

    /// With its nodes.
    pub fn delete_request(&self, name: &str) -> anyhow::Result<String> {
        let name = self.name("queuedResources", name);
        Ok(self
            .call(false, |api| api.delete_queued_resource().set_name(&name).set_force(true).send())?
            .name)
    }

    /// How an operation has ended, if it has.
    pub fn outcome(&self, operation: &str) -> anyhow::Result<Option<Result<(), Refusal>>> {
        let operation = self.call(false, |api| api.get_operation().set_name(operation).send())?;
        let failure =
            operation.error().map(|error| Refusal(error.code.into(), error.message.clone()));
        Ok(operation.done.then(|| failure.map_or(Ok(()), Err)))
    }
}

/// A page is its items, the places that did not answer, and the token of the next.
fn pages<T>(
    page: impl Fn(&str) -> anyhow::Result<(Vec<T>, Vec<String>, String)>,
) -> anyhow::Result<Vec<T>> {
    let (mut all, mut token) = (Vec::new(), String::new());
    loop {
        let (items, unreachable, next) = page(&token)?;
        ensure!(
            unreachable.is_empty(),
            "the list is incomplete, since {unreachable:?} cannot be reached"
        );
        all.extend(items);
        if next.is_empty() {
            return Ok(all);
        }
        token = next;
    }
}
