//! Traces a function on the shapes of its arguments, into a program and a plan for calling it.

use super::layout::{self, Layout, Split};
use super::{Argument, Body};
use crate::graph::{self, Module, Site, SiteGuard, Trace};
use crate::runtime::{Interface, Sharding};
use crate::tensor::WeakTensor;
use crate::tree::{self, AnyTree, Leaf, Walk, describe};
use crate::{Error, Mesh, Result, Runtime, Tensor};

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
    let runtime = Runtime::get()?;
    let leaves = walk(arguments, true).leaves;
    let holders: Vec<&Argument> = arguments
        .iter()
        .flat_map(|argument| tree::tensors(argument.tree()).into_iter().map(move |_| argument))
        .collect();
    let describe = |(leaf, holder)| layout::Leaf::new(leaf, matches!(holder, &&Argument::Owned(_)));
    let described: Vec<_> = leaves.iter().zip(&holders).map(describe).collect();
    let mesh = layout.map(|layout| layout.mesh(&described)).transpose()?;
    let stager =
        Stager { layout, mesh: mesh.clone().unwrap_or_else(|| runtime.default_mesh().clone()) };

    let trace = Trace::open_staged(mesh);
    let (mut inputs, mut tracers) = (Vec::new(), Vec::new());
    for (leaf, described) in leaves.iter().zip(&described) {
        let _site = SiteGuard::new(site);
        let (sharding, tracer) = stager.input(leaf, described)?;
        inputs.push(sharding);
        tracers.push(tracer);
    }
    let (mut result, after) = run_body(body, arguments, &mut tracers.iter().cloned())?;

    let _site = SiteGuard::new(site);
    let outputs = Walk::named(&*result).leaves.into_iter().map(|leaf| stager.output(&leaf));
    let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
    let (mut aliases, mut updates) = (vec![None; leaves.len()], Vec::new());
    let mutable = (0..leaves.len()).filter(|&at| matches!(holders[at], Argument::Mutable(_)));
    for (at, new) in mutable.zip(after) {
        updates.push(new.identity() != tracers[at].identity());
        if updates.last() == Some(&true) {
            stager.check_replicated(&leaves[at].path, &new)?;
            aliases[at] = new.ty().fits(tracers[at].ty()).then_some(outputs.len());
            outputs.push((stager.sharding(Split::Whole), new));
        }
    }

    let traced = trace.close(outputs.iter().map(|(_, tensor)| tensor));
    let outputs = outputs
        .into_iter()
        .map(|(sharding, tensor)| (sharding.clone(), sharding.global(tensor.ty())))
        .collect();
    tree::WalkMut::run(&mut *result, |tensor, _| *tensor = tensor.hollow());
    inputs.resize(traced.graph.inputs.len(), stager.sharding(Split::Whole));
    let capture = |tensor: &Tensor| match tensor.has_clones() {
        true => Capture::Foreign(tensor.downgrade()),
        false => Capture::Own(tensor.clone()),
    };
    Ok(Staged {
        module: traced.graph.lower(&runtime.target(&stager.mesh), &aliases),
        interface: Interface { mesh: stager.mesh, inputs, outputs, aliases },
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
            after.extend(tree::tensors(&**copy).into_iter().cloned());
        }
    }
    Ok((result, after))
}

/// Applies a layout to the tensors that enter and leave a trace.
struct Stager<'a> {
    layout: Option<&'a dyn Layout>,
    mesh: Mesh,
}

impl Stager<'_> {
    fn sharding(&self, split: Split) -> Sharding {
        Sharding { mesh: self.mesh.clone(), split: split != Split::Whole }
    }

    fn input(&self, leaf: &Leaf, described: &layout::Leaf) -> Result<(Sharding, Tensor)> {
        let split = self.layout.map_or(Split::Whole, |layout| layout.argument(described));
        let sharding = self.sharding(split);
        sharding.check(leaf.tensor, &leaf.path)?;
        let varying =
            if sharding.split { self.mesh.all_axes() } else { crate::mesh::AxisSet::NONE };
        let part = graph::input(sharding.local(leaf.tensor.ty()).with_varying(varying));
        Ok((sharding, if split == Split::Stack { part.reshaped(&part.shape()[1..]) } else { part }))
    }

    fn output(&self, leaf: &Leaf) -> Result<(Sharding, Tensor)> {
        let split = self
            .layout
            .map_or(Split::Whole, |layout| layout.result(&layout::Leaf::new(leaf, true)));
        let (tensor, same) = (leaf.tensor, self.mesh.all_axes() - leaf.tensor.ty().varying);
        let name = || format!("the result {}", describe(&leaf.path, tensor));
        let part = match split {
            Split::Whole if !tensor.ty().varying.is_empty() => {
                return Err(Error::usage(format!(
                    "{} differs between devices, and has no batch axis to be joined along. Return \
                     its pmean or psum",
                    name()
                )));
            }
            Split::Rows if !same.is_empty() => {
                let axes = self.mesh.names(same);
                return Err(Error::usage(format!(
                    "{} is the same along {axes:?} and differs along the other axes. Reduce it \
                     over those too",
                    name()
                )));
            }
            Split::Whole | Split::Rows => tensor.clone(),
            Split::Stack => tensor.reshaped(&[&[1], tensor.shape()].concat()),
        };
        Ok((self.sharding(split), part))
    }

    fn check_replicated(&self, path: &str, tensor: &Tensor) -> Result<()> {
        match &self.mesh.names(tensor.ty().varying)[..] {
            [] => Ok(()),
            axes => Err(Error::usage(format!(
                "the state {} is given a value that differs between devices along {axes:?}, but \
                 all of them must hold the same state. Take the pmean of what it is made from, \
                 such as the gradients",
                describe(path, tensor)
            ))),
        }
    }
}
