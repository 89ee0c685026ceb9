//! Applies a layout to the tensors that enter and leave a trace.

use std::rc::Rc;

use super::layout::{Layout, Leaf, Split};
use crate::error::ensure;
use crate::graph::{self, Scope};
use crate::mesh::AxisSet;
use crate::ops::Cut;
use crate::runtime::Sharding;
use crate::tree::{Walk, describe};
use crate::{Error, Mesh, Result, Runtime, Tensor, Tree};

/// For a smaller tensor, gathering would cost more than its parts save.
const LEAST_STORED: usize = 1 << 10;

/// A tensor that leaves the trace, how the function sees it lie, and how it is cut besides.
pub(super) struct Output {
    pub tensor: Tensor,
    pub sharding: Sharding,
    pub stored: Option<Cut>,
}

impl Output {
    fn new(tensor: Tensor, split: &Split, sharding: Sharding) -> Self {
        Self { stored: stored_cut(split, &sharding, &tensor), tensor, sharding }
    }
}

pub(super) struct Stager<'a> {
    layout: Option<&'a dyn Layout>,
    pub mesh: Mesh,
    /// For each tensor of the arguments.
    pub inputs: Vec<(Split, Sharding)>,
}

impl<'a> Stager<'a> {
    pub fn new(
        layout: Option<&'a dyn Layout>,
        arguments: &[Leaf],
        runtime: Runtime,
    ) -> Result<Self> {
        let mesh = layout.map_or(Ok(runtime.default_mesh().clone()), |own| own.mesh(arguments))?;
        let input = |leaf: &Leaf| {
            let split = layout.map_or(Ok(Split::Whole), |layout| layout.argument(leaf))?;
            let sharding = sharding(&mesh, &split, leaf)?;
            sharding.check(leaf.leaf.tensor, &leaf.leaf.path).map(|()| (split, sharding))
        };
        let inputs = arguments.iter().map(input).collect::<Result<_>>()?;
        Ok(Self { layout, mesh, inputs })
    }

    pub fn scope(&self, arguments: &[Leaf]) -> Option<Rc<Scope>> {
        self.layout?;
        let all = arguments.iter().zip(&self.inputs).map(|(leaf, (_, at))| (leaf, at.varying()));
        let data = all.filter(|(leaf, _)| leaf.is_owned && !leaf.is_param);
        let batch_axes: AxisSet = data.map(|(_, axes)| axes).collect();
        // Each entry of a stack is a parameter of its own, and no shard.
        let shards =
            arguments.iter().zip(&self.inputs).filter(|(_, (split, _))| *split != Split::Stack);
        let cuts = shards.filter_map(|(Leaf { leaf, shape, .. }, (_, sharding))| {
            let cut = |&(axis, over): &(usize, AxisSet)| {
                (shape.len() - 1 - axis, shape[axis] / self.mesh.count(over), over)
            };
            Some((leaf.param?, sharding.cuts.iter().map(cut).collect()))
        });
        Some(Rc::new(Scope {
            mesh: self.mesh.clone(),
            batch_axes: if batch_axes.is_empty() { self.mesh.batch_axes() } else { batch_axes },
            cuts: std::cell::RefCell::new(cuts.collect()),
            reductions: Default::default(),
            doubts: Default::default(),
        }))
    }

    /// Declares the inputs of the open trace.
    pub fn tracers(&self, arguments: &[Leaf]) -> Vec<Tensor> {
        let tracer = |(leaf, (split, sharding)): (&Leaf, &(Split, Sharding))| {
            let part = graph::input(sharding.local(leaf.leaf.tensor.ty()));
            if *split == Split::Stack { part.reshaped(&part.shape()[1..]) } else { part }
        };
        arguments.iter().zip(&self.inputs).map(tracer).collect()
    }

    /// How each input is cut without the function seeing it.
    pub fn stored(&self, tracers: &[Tensor]) -> Vec<Option<Cut>> {
        self.inputs
            .iter()
            .zip(tracers)
            .map(|((split, sharding), seen)| stored_cut(split, sharding, seen))
            .collect()
    }

    pub fn results(&self, result: &dyn Tree) -> Result<Vec<Output>> {
        let leaves = Walk::named(result).leaves;
        let described =
            leaves.iter().enumerate().map(|(at, leaf)| Leaf::new(leaf, at, leaves.len()));
        described.map(|leaf| self.result(&leaf)).collect()
    }

    fn result(&self, leaf: &Leaf) -> Result<Output> {
        let split = self.layout.map_or(Ok(Split::Whole), |layout| layout.result(leaf))?;
        let (mut tensor, sharding) =
            (leaf.leaf.tensor.clone(), sharding(&self.mesh, &split, leaf)?);
        tensor.check_not_escaped().map_err(Error::usage)?;
        if matches!(split, Split::Named { is_whole_inside: true, .. }) {
            tensor = sharding.cuts.iter().fold(tensor, |whole, &cut| whole.own_part(cut));
        }
        let (varying, mut shape) = (tensor.ty().varying, tensor.ty().shape.clone());
        let mistake = match split {
            _ if !(varying - sharding.varying()).is_empty() => format!(
                "differs between devices along {:?}, and has no batch axis or spec to be joined \
                 by. Return its pmean or psum",
                self.mesh.names(varying - sharding.varying())
            ),
            Split::Rows if varying != self.mesh.batch_axes() => format!(
                "is the same along {:?} and differs along the other axes. Reduce it over those too",
                self.mesh.names(self.mesh.batch_axes() - varying)
            ),
            _ => {
                shape.insert_many(0, (split == Split::Stack).then_some(1));
                match sharding.global(&tensor.ty().with_shape(&shape)).check_limits() {
                    Ok(()) => return Ok(Output::new(tensor.reshaped(&shape), &split, sharding)),
                    Err(why) => format!("cannot be joined: {why}"),
                }
            }
        };
        Err(Error::usage(format!("the result {leaf} {mistake}")))
    }

    /// How the new value of the `&mut` arguments' tensor `at` comes back.
    pub fn state(&self, at: usize, leaf: &crate::tree::Leaf, new: &Tensor) -> Result<Output> {
        let ((split, sharding), name) = (&self.inputs[at], || describe(&leaf.path, new));
        if sharding.cuts.iter().any(|&(axis, _)| axis >= new.ndim()) {
            return Err(Error::usage(format!(
                "the state {} has lost an axis that is split",
                name()
            )));
        }
        match &self.mesh.names(new.ty().varying - sharding.varying())[..] {
            [] => Ok(Output::new(new.clone(), split, sharding.clone())),
            axes if leaf.is_key => Err(Error::usage(format!(
                "the Rng {} moves on under a condition that differs between devices along \
                 {axes:?}. Lend the branch or the loop `&mut rng.split()` instead",
                name()
            ))),
            axes => Err(Error::usage(format!(
                "the state {} is given a value that differs between devices along {axes:?}, but \
                 all of them must hold the same state. Take the pmean of what it is made from, \
                 such as the gradients",
                name()
            ))),
        }
    }
}

fn sharding(mesh: &Mesh, split: &Split, leaf: &Leaf) -> Result<Sharding> {
    match split {
        Split::Whole => Ok(Sharding::whole(mesh)),
        Split::Rows => Ok(Sharding::rows(mesh)),
        Split::Stack => Ok(Sharding::stack(mesh)),
        Split::Named { is_batch, cuts, stored_over, .. } => stored_over
            .iter()
            .try_for_each(|name| mesh.axis(name).map(drop))
            .and_then(|()| {
                named(
                    if *is_batch { Sharding::rows(mesh) } else { Sharding::whole(mesh) },
                    cuts,
                    leaf,
                )
            })
            .map_err(|why| Error::usage(format!("in the spec of {leaf}, {why}"))),
    }
}

/// The axis along which a tensor is stored in parts, if any. The function sees it as `seen`.
fn stored_cut(split: &Split, sharding: &Sharding, seen: &Tensor) -> Option<Cut> {
    let (Split::Named { stored_over, .. }, mesh) = (split, &sharding.mesh) else { return None };
    let over = stored_over.iter().flat_map(|name| mesh.axis(name)).collect::<AxisSet>()
        - sharding.varying();
    let parts = Some(mesh.count(over)).filter(|&parts| parts > 1 && seen.size() >= LEAST_STORED)?;
    let is_free = |axis: usize| sharding.cuts.iter().all(|cut| cut.0 != axis);
    let axis =
        (0..seen.ndim()).find(|&axis| is_free(axis) && seen.shape()[axis].is_multiple_of(parts))?;
    Some((axis, over))
}

fn named(
    mut sharding: Sharding,
    cuts: &[(isize, String)],
    leaf: &Leaf,
) -> Result<Sharding, String> {
    let mesh = sharding.mesh.clone();
    for (axis, name) in cuts {
        let (axis, over) = (leaf.leaf.tensor.ty().axis(*axis)?, mesh.axis(name)?);
        ensure!((sharding.varying() & over).is_empty(), "the mesh axis {name:?} is used twice");
        match sharding.cuts.binary_search_by_key(&axis, |cut| cut.0) {
            Ok(at) => {
                let earlier = &mut sharding.cuts[at].1;
                ensure!(
                    earlier.precedes(over),
                    "{name:?} is not named in the mesh's order ({mesh})"
                );
                *earlier = *earlier | over;
            }
            Err(at) => sharding.cuts.insert(at, (axis, over)),
        }
    }
    Ok(sharding)
}
