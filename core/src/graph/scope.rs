//! What a trace knows of the devices that it is for.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashMap;

use crate::mesh::AxisSet;
use crate::tree::{Leaf, ParamId};
use crate::{Mesh, Tensor};

type Cuts = Vec<(usize, usize, AxisSet)>;

pub(crate) struct Scope {
    pub mesh: Mesh,
    /// The axes that split the batch, along which random draws differ.
    pub batch_axes: AxisSet,
    /// For each parameter that is split: the axis from the end, a shard's size along it, and the
    /// mesh axes that cut it.
    pub cuts: RefCell<FxHashMap<ParamId, Cuts>>,
    /// How many reductions over devices have been asked for, whether or not they did anything.
    pub reductions: Cell<usize>,
    /// For each loop whose step is being traced, the first mistake that a wider carry might mend.
    pub doubts: RefCell<Vec<Option<String>>>,
}

impl Scope {
    /// The mesh axes along which a leaf is a shard of a parameter, or of its gradient.
    pub fn sharded_along(&self, leaf: &Leaf) -> AxisSet {
        let cuts = leaf.param.into_iter().flat_map(|id| self.cuts_of(id, leaf.tensor));
        cuts.map(|(_, _, over)| over).collect()
    }

    /// The parameter's cuts, by their axes from the start, that a tensor still has. One that has
    /// been gathered or reduced no longer has a shard's size.
    pub fn cuts_of(
        &self,
        id: ParamId,
        tensor: &Tensor,
    ) -> impl Iterator<Item = (usize, usize, AxisSet)> {
        self.cuts.borrow().get(&id).cloned().into_iter().flatten().filter_map(
            |(from_end, len, over)| {
                let axis = tensor.ndim().checked_sub(from_end + 1)?;
                (tensor.shape()[axis] == len).then_some((axis, len, over))
            },
        )
    }

    /// Notes that a new parameter is split as `old` is.
    pub fn copy_cuts(&self, old: ParamId, new: ParamId) {
        let cuts = self.cuts.borrow().get(&old).cloned();
        self.cuts.borrow_mut().extend(cuts.map(|cuts| (new, cuts)));
    }

    /// Checks that a mean over `axes` is one over parts of the batch, or over copies. Along an axis
    /// that splits only the model, values that differ are parts of a sum.
    pub fn check_mean(&self, what: impl Fn() -> String, axes: AxisSet) -> Result<(), String> {
        match &self.mesh.names(axes - self.batch_axes - self.mesh.batch_axes())[..] {
            [] => Ok(()),
            names => Err(format!(
                "{} differs between the devices along {names:?}, which splits the model and not \
                 the batch, so a part of it comes from one shard alone. Finish what is summed \
                 over a split weight with psum_over, or ask for the mean with pmean_over",
                what()
            )),
        }
    }

    /// Reports that a value is the same on all devices where it must differ. Inside a loop that
    /// waits until the carries have widened.
    pub fn doubt(&self, mistake: String) -> Result<(), String> {
        let mut doubts = self.doubts.borrow_mut();
        let Some(first) = doubts.last_mut() else { return Err(mistake) };
        first.get_or_insert_with(|| format!("at {}, {mistake}", super::site()));
        Ok(())
    }
}
