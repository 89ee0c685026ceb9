//! Traces a function on the shapes of its arguments, into a program and a plan for calling it.

use super::layout::{self, Layout};
use super::stager::{Output, Stager};
use super::{Argument, Body};
use crate::graph::{self, Module, Site, SiteGuard, Trace};
use crate::profile::{Kind, Timed};
use crate::runtime::{Interface, Pact, Sharding};
use crate::tensor::WeakTensor;
use crate::tree::{self, AnyTree, Walk};
use crate::{Error, Result, Runtime, Tensor};

/// What a call needs besides the program, whose inputs are the arguments' tensors and then the
/// captures, and whose outputs are the result's tensors and then the updates.
pub(super) struct Plan {
    pub captures: Vec<Capture>,
    /// The result, without its tensors.
    pub result: Box<dyn AnyTree>,
    /// For each tensor of the `&mut` arguments, whether the function replaces it.
    pub updates: Vec<bool>,
}

/// A tensor that the function uses and is not passed.
pub(super) enum Capture {
    /// The function made it.
    Own(Tensor),
    /// Something else holds it. If that lets go, the function may be using another by now.
    Foreign(WeakTensor),
}

impl Capture {
    pub fn get(&self) -> Option<Tensor> {
        match self {
            Self::Own(tensor) => Some(tensor.clone()),
            Self::Foreign(weak) => weak.upgrade(),
        }
    }
}

/// Walks all arguments. Their paths start with their position, if there are several.
pub(super) fn walk<'a>(arguments: &'a [Argument], named: bool) -> Walk<'a> {
    let mut walk = Walk::new(named);
    for (index, argument) in arguments.iter().enumerate() {
        match arguments.len() {
            1 => argument.tree().visit(&mut walk),
            _ => walk.child(&format_args!("argument{}", index + 1), argument.tree()),
        }
    }
    walk
}

pub(super) struct Staged {
    pub module: Module,
    pub interface: Interface,
    pub plan: Plan,
    /// Keeps the captured tensors alive for the first call.
    pub captures: Vec<Tensor>,
}

pub(super) fn stage(
    body: &Body,
    layout: Option<&dyn Layout>,
    arguments: &[Argument],
    site: Site,
) -> Result<Staged> {
    let (runtime, _span) =
        (Runtime::get()?, tracing::info_span!("trace", function = %site).entered());
    let _timed = Timed::start(Kind::Host, || format!("tracing the function at {site}"));
    let leaves = walk(arguments, true).leaves;
    let holders = arguments.iter().enumerate().flat_map(|(position, argument)| {
        std::iter::repeat_n(position, tree::tensors(argument.tree()).len())
    });
    let describe = |(leaf, position): (_, usize)| {
        let mut described = layout::Leaf::new(leaf, position, arguments.len());
        described.is_result = false;
        described.is_owned = matches!(arguments[position], Argument::Owned(_));
        if arguments.len() > 1 {
            described.path = described.path.split_once('.').map_or("", |(_, own)| own);
        }
        described
    };
    let described: Vec<_> = leaves.iter().zip(holders).map(describe).collect();
    let stager = Stager::new(layout, &described, runtime)?;

    let scope = stager.scope(&described);
    let (trace, guard) = (Trace::open_staged(scope.clone()), SiteGuard::new(site));
    let tracers = stager.tracers(&described);
    drop(guard);
    let (mut result, after) = run_body(body, arguments, &mut tracers.iter().cloned())?;

    let _site = SiteGuard::new(site);
    let mut outputs = stager.results(&*result)?;
    let (mut aliases, mut updates) = (vec![None; leaves.len()], Vec::new());
    let is_mutable =
        |&at: &usize| matches!(arguments[described[at].position], Argument::Mutable(_));
    for (at, new) in (0..leaves.len()).filter(is_mutable).zip(after) {
        updates.push(new.identity() != tracers[at].identity());
        if updates.last() == Some(&true) {
            // A run that finds a NaN leaves the state as it was.
            let is_in_place = new.ty().fits(tracers[at].ty()) && !graph::is_finding_nans();
            aliases[at] = is_in_place.then_some(outputs.len());
            outputs.push(stager.state(at, &leaves[at], &new)?);
        }
    }

    let mut traced =
        trace.close(outputs.iter().map(|output| &output.tensor)).map_err(Error::usage)?;
    let mut stored =
        [stager.stored(&tracers), outputs.iter().map(|output| output.stored).collect()];
    let mut target = runtime.target(&stager.mesh);
    match scope {
        Some(scope) if stored.iter().flatten().any(Option::is_some) => {
            traced.graph = traced.graph.on_parts(scope, &stored[0], &stored[1], &[]);
        }
        Some(scope) => traced.graph.share_updates(scope, &aliases, &mut stored, &mut target),
        None => {}
    }
    // In XLA's collectives, the other devices would wait for one whose kernel has panicked.
    target.is_bridged |= target.can_meet_locally() && traced.graph.holds(&crate::kernel::is_users);
    let output = |(Output { tensor, sharding, .. }, &stored)| {
        let whole = Sharding::global(&sharding, Tensor::ty(&tensor));
        (sharding.with(stored), whole)
    };
    let outputs = outputs.into_iter().zip(&stored[1]).map(output).collect();
    tree::WalkMut::run(&mut *result, |tensor, _| *tensor = tensor.hollow());
    let seen = stager.inputs.into_iter().zip(&stored[0]);
    let mut inputs: Vec<_> = seen.map(|((_, sharding), &stored)| sharding.with(stored)).collect();
    inputs.resize(traced.graph.inputs.len(), Sharding::whole(&stager.mesh));
    let pact = Pact::new(&traced.graph, (&stager.mesh, &inputs), || {
        let captured = traced.captures.iter().map(|tensor| format!("the captured {}", tensor.ty()));
        let names = described.iter().map(ToString::to_string).chain(captured);
        (graph::label(layout.map_or("jit", Layout::name), site), names.collect())
    });
    let capture = |tensor: &Tensor| match tensor.has_clones() {
        true => Capture::Foreign(tensor.downgrade()),
        false => Capture::Own(tensor.clone()),
    };
    Ok(Staged {
        module: traced.graph.lower(&target, &aliases),
        interface: Interface { mesh: stager.mesh, inputs, outputs, aliases, pact },
        plan: Plan { captures: traced.captures.iter().map(capture).collect(), result, updates },
        captures: traced.captures,
    })
}

/// Calls the function on copies of the arguments that hold `tensors`. Returns its result, and the
/// tensors that it left in the `&mut` arguments.
pub(super) fn run_body(
    body: &Body,
    arguments: &[Argument],
    tensors: &mut dyn Iterator<Item = Tensor>,
) -> Result<(Box<dyn AnyTree>, Vec<Tensor>)> {
    let copy = |argument: &Argument| {
        let mut copy = argument.tree().boxed();
        tree::fill(&mut *copy, tensors);
        Some(copy)
    };
    let mut copies: Vec<_> = arguments.iter().map(copy).collect();
    let result = body(&mut copies);
    let mut after = Vec::new();
    for (argument, copy) in arguments.iter().zip(&copies) {
        if let (Argument::Mutable(before), Some(copy)) = (argument, copy) {
            tree::check_unchanged(&**before, &**copy).map_err(Error::usage)?;
            after.extend(tree::cloned(&**copy));
        }
    }
    Ok((result, after))
}
