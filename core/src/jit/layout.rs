//! How a function's arguments and results are spread over devices: what `replicate` and `pmap` add
//! to `jit`.

use crate::{Mesh, Result, Tensor};

/// How one tensor lies on the mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// Each device has all of it.
    Whole,
    /// Each device has its own run of the first axis.
    Rows,
    /// The first axis has one entry for each device, which sees it without that axis.
    Stack,
}

/// A tensor of an argument or of the result.
#[derive(Debug)]
#[non_exhaustive]
pub struct Leaf<'a> {
    /// Its shape outside the function for an argument, and inside for a result.
    pub shape: &'a [usize],
    /// Whether it is passed by value.
    pub is_owned: bool,
    /// Whether it is a [`Param`](crate::Param).
    pub is_param: bool,
    /// Whether it is the key of an [`Rng`](crate::Rng), which must stay whole.
    pub is_key: bool,
    /// Whether it can differ between devices. No argument does.
    pub is_per_replica: bool,
    path: &'a str,
    tensor: &'a Tensor,
}

impl<'a> Leaf<'a> {
    pub(super) fn new(leaf: &'a crate::tree::Leaf, is_owned: bool) -> Self {
        let crate::tree::Leaf { tensor, param, is_key, path } = leaf;
        let is_per_replica = !tensor.ty().varying.is_empty();
        Self {
            shape: tensor.shape(),
            is_owned,
            is_param: param.is_some(),
            is_key: *is_key,
            is_per_replica,
            path,
            tensor,
        }
    }
}

/// Names the tensor by its path and type.
impl std::fmt::Display for Leaf<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&crate::tree::describe(self.path, self.tensor))
    }
}

/// A way to run one function on many devices. It is asked each time the function is traced.
pub trait Layout: Send + Sync + 'static {
    /// What messages call it.
    fn name(&self) -> &'static str;

    /// The mesh to run on, given the tensors of all arguments.
    fn mesh(&self, arguments: &[Leaf]) -> Result<Mesh>;

    /// How an argument's tensor is handed in. Those of a `&mut` argument must be whole.
    fn argument(&self, leaf: &Leaf) -> Split;

    /// How a result's tensor is put together. One that differs between devices cannot be whole.
    fn result(&self, leaf: &Leaf) -> Split;
}
