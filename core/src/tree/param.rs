//! The mark of what is trained.

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;

use super::containers::Shown;
use super::{Leaf, Select, Tree, Walk, WalkMut};
use crate::Tensor;
use crate::error::{OrPanic, ensure};

/// A tensor that optimizers train. A model's other tensors are state, which they leave alone.
///
/// It is used like the tensor that it holds. To tie weights, store the parameter once and use it
/// twice: a clone is the same parameter, and a model that holds one at two paths is refused, since
/// training would let the two drift apart.
#[derive(Clone)]
pub struct Param {
    tensor: Tensor,
    id: ParamId,
    is_frozen: bool,
}

/// Equal for a parameter and its clones.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ParamId(pub u64);

impl ParamId {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl Param {
    /// A new parameter, which starts from the values of a float tensor.
    #[track_caller]
    pub fn new(tensor: Tensor) -> Self {
        tensor.ty().check_float().or_panic("Param::new");
        Self { tensor, id: ParamId::new(), is_frozen: false }
    }

    /// The current values.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// Whether it has been [frozen](Tree::freeze).
    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    pub(crate) fn id(&self) -> ParamId {
        self.id
    }

    /// Replaces the values by others of the same shape and dtype.
    #[track_caller]
    pub fn set(&mut self, tensor: Tensor) {
        check_replacement(&self.tensor, &tensor).or_panic("Param::set");
        self.tensor = tensor;
    }
}

impl Deref for Param {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl From<&Param> for Tensor {
    fn from(param: &Param) -> Self {
        param.tensor.clone()
    }
}

impl std::fmt::Debug for Param {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.tensor.fmt(f)
    }
}

impl std::fmt::Display for Param {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.tensor.fmt(f)
    }
}

impl Tree for Param {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        walk.plain(&Shown(self.is_frozen, ["trained", "frozen"][usize::from(self.is_frozen)]));
        walk.leaf(&self.tensor, Some(self.id));
        walk.leaves.last_mut().expect("it was just added").is_frozen = self.is_frozen;
        walk.part(self);
    }

    fn visit_mut(&mut self, walk: &mut WalkMut) {
        walk.leaf(&mut self.tensor, Some(&mut self.id));
        walk.part(self);
    }

    fn duplicate(&self) -> Self {
        self.clone()
    }
}

#[track_caller]
pub(super) fn set_frozen(tree: &mut impl Tree, name: &str, which: &Select, is_frozen: bool) {
    let params = tree.named_parts::<Param>();
    let chosen = which.among(name, params.iter().map(|(path, param)| (&path[..], param.tensor())));
    let mut chosen = chosen.into_iter();
    tree.update_parts(|_, param: &mut Param| {
        if chosen.next() == Some(true) {
            param.is_frozen = is_frozen;
        }
    });
}

fn check_replacement(old: &Tensor, new: &Tensor) -> Result<(), String> {
    let (old, new) = (old.ty(), new.ty());
    ensure!(
        old.fits(new),
        "cannot put {new} in the place of {old}. For another shape or dtype, make a new Param"
    );
    Ok(())
}

pub(super) fn check_distinct(leaves: &[Leaf]) -> Result<(), String> {
    let mut paths = FxHashMap::default();
    for Leaf { param, path, .. } in leaves {
        if let Some(first) = param.and_then(|id| paths.insert(id, path)) {
            return Err(format!(
                "`{first}` and `{path}` are clones of one Param. To tie them, store it once and \
                 use it twice. To train them apart, make each with Param::new or `independent`"
            ));
        }
    }
    Ok(())
}
