//! The life of a pod: creating it, waiting for it, and deleting it.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use google_cloud_gax::error::rpc::Code;
use google_cloud_tpu_v2::model::node::State;
use google_cloud_tpu_v2::model::queued_resource_state::{State as Queue, StateInitiator};
use google_cloud_tpu_v2::model::{Node, QueuedResource};
use gradlo_core::bytes::is_plain;

use super::api::{self, Api};
use super::shape::Order;
use crate::launch::interrupt;
use crate::launch::meeting::random_name;
use crate::launch::output::say;

/// The label that tells a pod of this process from any other of the same name.
const MAKER: &str = "gradlo-maker";
/// How long a pod may stay in one state, other than waiting in line.
const PATIENCE: Duration = Duration::from_secs(3600);

pub struct Pod<'a> {
    pub api: &'a Api,
    pub name: String,
    order: Option<Order>,
    maker: String,
    /// Whether a creation has been sent, whatever came of it.
    pub has_ordered: bool,
    /// If it is absent all the same, someone else has deleted it.
    was_ready: bool,
    /// The operation of a creation that is under way.
    creation: Option<String>,
}

/// What has the pod's name.
pub struct Found {
    pub node: Option<Node>,
    pub request: Option<QueuedResource>,
}

#[derive(PartialEq)]
pub enum Phase {
    Absent,
    /// It will become ready by itself.
    Coming,
    Ready,
    Preempted,
    /// It has failed, or someone has stopped it or is deleting it.
    Unusable,
}

impl Found {
    pub fn phase(&self) -> Phase {
        let queue = self.request.as_ref().and_then(|request| request.state.as_ref());
        match (
            self.node.as_ref().map(|node| &node.state),
            queue.map(|it| (&it.state, &it.state_initiator)),
        ) {
            (_, Some((Queue::Suspending | Queue::Suspended, StateInitiator::User))) => {
                Phase::Unusable
            }
            (_, Some((Queue::Suspending | Queue::Suspended, _))) => Phase::Preempted,
            (_, Some((Queue::Failed | Queue::Deleting, _))) => Phase::Unusable,
            (Some(State::Ready), _) => Phase::Ready,
            (Some(State::Preempted | State::Terminated), _) => Phase::Preempted,
            (Some(State::Stopped | State::Stopping | State::Hidden | State::Hiding), _)
            | (Some(State::Deleting), None) => Phase::Unusable,
            (None, _) if self.request.is_none() => Phase::Absent,
            _ => Phase::Coming,
        }
    }

    /// In the API's words.
    pub fn state(&self) -> String {
        let queue = self.request.as_ref().and_then(|request| request.state.as_ref());
        let cause =
            queue.and_then(|it| Some(format!(" ({})", it.failed_data()?.error.as_ref()?.message)));
        let own = self.node.as_ref().map(|node| node.state.to_string());
        own.or(queue.map(|it| format!("{}{}", it.state, cause.unwrap_or_default())))
            .unwrap_or("absent".into())
    }

    /// The node, or else the one that is asked for.
    pub fn described(&self) -> Option<&Node> {
        self.node
            .as_ref()
            .or_else(|| self.request.as_ref()?.tpu()?.node_spec.first()?.node.as_ref())
    }
}

/// The last part of a resource's name.
pub fn short(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or_default()
}

/// The node that it asks for, unless those are several.
fn only_node(request: &QueuedResource) -> Option<&String> {
    match &request.tpu()?.node_spec[..] {
        [spec] => spec.node_id(),
        _ => None,
    }
}

/// Asks less often as time passes.
pub fn pause(since: Instant) -> anyhow::Result<()> {
    Ok(interrupt::pause(
        (since.elapsed() / 10).clamp(Duration::from_millis(100), Duration::from_secs(15)),
    )?)
}

impl<'a> Pod<'a> {
    pub fn new(api: &'a Api, name: String, mut order: Option<Order>) -> anyhow::Result<Self> {
        ensure!(
            name.starts_with(char::is_alphanumeric) && is_plain(&name, "-_"),
            "a pod's name has letters, digits and dashes, unlike {name:?}"
        );
        let maker = random_name();
        order
            .iter_mut()
            .for_each(|order| _ = order.node.labels.insert(MAKER.into(), maker.clone()));
        Ok(Self { api, name, order, maker, has_ordered: false, was_ready: false, creation: None })
    }

    /// A node's queued resource counts only if it asks for no other node.
    pub fn look(&self) -> anyhow::Result<Found> {
        let node = self.api.node(&self.name)?;
        let name = node.as_ref().map_or(&self.name[..], |node| short(&node.queued_resource));
        let request = (!name.is_empty()).then(|| self.api.request(name)).transpose()?.flatten();
        let request = request.filter(|request| node.is_none() || only_node(request).is_some());
        Ok(Found { node, request })
    }

    pub fn is_own(&self, found: &Found) -> bool {
        found.described().is_some_and(|node| node.labels.get(MAKER) == Some(&self.maker))
    }

    fn create(&mut self) -> anyhow::Result<()> {
        let (api, name) = (self.api, &self.name);
        let order = self.order.as_ref().with_context(|| {
            format!("there is no pod {name}. Give --type and --runtime-version to create it")
        })?;
        interrupt::check()?;
        say(format_args!("creating the pod {name}"));
        self.has_ordered = true;
        let created = match order.request(&api.parent, name) {
            Some(request) => api.create_request(name, &request),
            None => api.create_node(name, &order.node),
        };
        self.creation = match created {
            // An earlier try has arrived after all.
            Err(error)
                if api::code(&error) == Some(Code::AlreadyExists) && self.is_own(&self.look()?) =>
            {
                None
            }
            created => Some(created?),
        };
        Ok(())
    }

    fn check_creation(&mut self) -> anyhow::Result<Result<(), api::Refusal>> {
        let outcome = self
            .creation
            .as_ref()
            .map(|operation| self.api.outcome(operation))
            .transpose()?
            .flatten();
        self.creation.take_if(|_| outcome.is_some());
        Ok(outcome.unwrap_or(Ok(())))
    }

    /// Waits until it is ready. It is created if it is absent, and anew if it is this process's own
    /// and has been preempted. For `patience`, a lack of capacity is no error.
    pub fn ready(&mut self, patience: Duration) -> anyhow::Result<Node> {
        let (start, name) = (Instant::now(), self.name.clone());
        let (mut shown, mut changed, mut may_create) = (String::new(), start, true);
        loop {
            let mut created = self.check_creation()?.map_err(anyhow::Error::from);
            let found = self.look()?;
            ensure!(
                found.request.as_ref().is_none_or(|request| only_node(request) == Some(&name)),
                "{name} is a queued resource for pods of other names"
            );
            match (found.phase(), &self.creation) {
                _ if created.is_err() => {}
                (Phase::Ready, _) => {
                    (self.creation, self.was_ready) = (None, true);
                    return found.node.context("a ready pod has a node");
                }
                (Phase::Absent, None) => {
                    ensure!(
                        std::mem::take(&mut may_create) && !self.was_ready,
                        "the pod {name} has been deleted"
                    );
                    created = self.create();
                }
                (Phase::Preempted, _) if self.is_own(&found) => {
                    self.delete(true)?;
                    may_create = true;
                }
                (Phase::Preempted, _) => bail!(
                    "the pod {name} is {}, and this run has not created it. Remove it with `{}`, \
                     and run again",
                    found.state(),
                    self.delete_command()
                ),
                // One whose creation has failed is deleted before that says why.
                (Phase::Unusable, None) => bail!("the pod {name} is {}", found.state()),
                (Phase::Coming, _) if found.state() != shown => {
                    (shown, changed) = (found.state(), Instant::now());
                    say(format_args!("the pod {name} is {shown}"));
                }
                _ => ensure!(
                    changed.elapsed() < PATIENCE || found.node.is_none() && found.request.is_some(),
                    "the pod {name} is still {}",
                    found.state()
                ),
            }
            match created {
                Err(error)
                    if api::code(&error) == Some(Code::ResourceExhausted)
                        && start.elapsed() < patience =>
                {
                    say(format_args!("{error}. Trying again, for up to {} s", patience.as_secs()));
                    self.delete(true)?;
                    may_create = true;
                    interrupt::pause(start.elapsed().min(Duration::from_secs(30)))?;
                }
                other => other.with_context(|| format!("cannot create the pod {name}"))?,
            }
            pause(changed)?;
        }
    }

    /// Deletes it with its queued resource, and waits until both are gone.
    pub fn delete(&mut self, only_own: bool) -> anyhow::Result<()> {
        let (start, api, name) = (Instant::now(), self.api, self.name.clone());
        let (mut deletion, mut has_said) = (None::<String>, false);
        let (mut failures, mut has_waited) = (0, false);
        loop {
            let _ = self.check_creation();
            let found = self.look()?;
            let is_there = found.phase() != Phase::Absent && (!only_own || self.is_own(&found));
            if !is_there && (self.creation.is_none() || has_said) {
                has_said.then(|| say(format_args!("the pod {name} is deleted")));
                (self.creation, self.was_ready) = (None, false);
                return Ok(());
            }
            if is_there && !std::mem::replace(&mut has_said, true) {
                say(format_args!("deleting the pod {name}"));
            }
            if let Some(operation) = &deletion {
                if let Some(outcome) = api.outcome(operation)? {
                    (deletion, failures) = (None, failures + usize::from(outcome.is_err()));
                    outcome.or_else(|error| if failures < 3 { Ok(()) } else { Err(error) })?;
                }
            } else if is_there {
                let sent = match &found.request {
                    Some(request) => api.delete_request(short(&request.name)),
                    None => api.delete_node(&name),
                };
                let is_busy = |error| {
                    matches!(api::code(error), Some(Code::Aborted | Code::FailedPrecondition))
                };
                match &sent {
                    // Another operation on it, such as its creation, has to end first.
                    Err(error) if is_busy(error) && start.elapsed() < PATIENCE / 2 => {
                        if !std::mem::replace(&mut has_waited, true) {
                            say(format_args!("{error}. Trying again, for up to half an hour"));
                        }
                    }
                    _ => deletion = api::if_found(sent)?,
                }
            }
            ensure!(start.elapsed() < PATIENCE, "it is still {}", found.state());
            pause(start)?;
        }
    }

    fn delete_command(&self) -> String {
        format!("gradlo tpu delete {} {}", self.name, self.api.options)
    }

    /// Says what stays, unless it is known that nothing does.
    pub fn say_bill(&self) {
        if !self.look().is_ok_and(|found| found.phase() == Phase::Absent) {
            say(self.bill());
        }
    }

    /// What to say of a pod that stays.
    pub fn bill(&self) -> String {
        let kind = self.order.as_ref().map(|order| format!(" ({})", super::kind(&order.node)));
        format!(
            "the pod {}{} is billed until it is deleted: `{}`",
            self.name,
            kind.unwrap_or_default(),
            self.delete_command()
        )
    }
}
