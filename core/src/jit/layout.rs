//! How a function's arguments and results are spread over devices: what `replicate`, `pmap` and
//! `shard_map` add to `jit`.

use crate::{Mesh, Result};

/// How one tensor lies on the mesh.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Split {
    /// Each device has all of it.
    Whole,
    /// The first axis is cut along the mesh's batch axes.
    Rows,
    /// The first axis has one entry for each device of this process, which sees it without that
    /// axis.
    Stack,
    /// As a [`Spec`](crate::Spec) says.
    Named {
        /// Whether the first axis is cut as for `Rows`.
        is_batch: bool,
        /// Whether a result is whole, and has yet to be cut.
        is_whole_inside: bool,
        /// Each of these axes is cut along the mesh axis that is named with it.
        cuts: Vec<(isize, String)>,
        /// The mesh axes along which it is cut without the function seeing it.
        stored_over: Vec<String>,
    },
}

/// A tensor of an argument or of the result.
#[non_exhaustive]
pub struct Leaf<'a> {
    /// Its shape outside the function for an argument, and inside for a result.
    pub shape: &'a [usize],
    /// Whether it is a part of the result.
    pub is_result: bool,
    /// Whether it is passed by value.
    pub is_owned: bool,
    /// Whether it is a [`Param`](crate::Param).
    pub is_param: bool,
    /// Whether it is the key of an [`Rng`](crate::Rng), which must stay whole.
    pub is_key: bool,
    /// Whether it can differ between devices. No argument does.
    pub is_per_replica: bool,
    /// Its path in its argument, or in the result.
    pub path: &'a str,
    /// Which argument holds it, or which of the result's tensors it is.
    pub position: usize,
    /// How many of those there are.
    pub positions: usize,
    pub(super) leaf: &'a crate::tree::Leaf<'a>,
}

impl<'a> Leaf<'a> {
    /// A tensor of the result.
    pub(super) fn new(leaf: &'a crate::tree::Leaf, position: usize, positions: usize) -> Self {
        Self {
            shape: leaf.tensor.shape(),
            is_result: true,
            is_owned: true,
            is_param: leaf.param.is_some(),
            is_key: leaf.is_key,
            is_per_replica: !leaf.tensor.ty().varying.is_empty(),
            path: &leaf.path,
            position,
            positions,
            leaf,
        }
    }
}

/// Names the tensor by its path and type.
impl std::fmt::Display for Leaf<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&crate::tree::describe(&self.leaf.path, self.leaf.tensor))
    }
}

/// A way to run one function on many devices. It is asked each time the function is traced.
pub trait Layout: Send + Sync + 'static {
    /// What messages call it.
    fn name(&self) -> &'static str;

    /// The mesh to run on, given the tensors of all arguments.
    fn mesh(&self, arguments: &[Leaf]) -> Result<Mesh>;

    /// How an argument's tensor is handed in. One of a `&mut` argument comes back the same way, and
    /// cannot be a stack.
    fn argument(&self, leaf: &Leaf) -> Result<Split>;

    /// How a result's tensor is put together. One that differs between devices cannot be whole.
    fn result(&self, leaf: &Leaf) -> Result<Split>;
}
