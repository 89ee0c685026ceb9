//! The general way to run on a mesh: any axis of any tensor, split along any named axes.

use std::sync::Arc;

use gradlo_core::layout::{Layout, Leaf, Split};
use gradlo_core::signature::Traceable;
use gradlo_core::{Compiled, Error, ErrorKind, Mesh, Result};

/// Compiles `function`, as `jit` does, to run on every device of `mesh` with its own part of each
/// argument, as that argument's [`Spec`] says. `results` has one spec for all tensors of the
/// result, or one for each, by which the parts are joined.
///
/// A result must be the same along the mesh axes that its spec does not name. A `&mut` argument
/// keeps its spec, and stays split on the devices between calls. Random draws differ along the
/// mesh axes that split the arguments taken by value.
///
/// ```
/// # use gradlo::prelude::*;
/// # gradlo::init(Options::default().host_device_count(8))?;
/// let mesh = Mesh::new(&gradlo::devices()?, &[("data", 2), ("model", 4)])?;
/// let product = shard_map(
///     &mesh,
///     [Spec::split(0, "data").and(1, "model"), Spec::split(0, "model")],
///     [Spec::split(0, "data")],
///     |x: Tensor, weight: &Tensor| x.matmul(weight).psum_over("model"),
/// );
/// let y = product.call(Tensor::ones([2, 8]), &Tensor::ones([8, 1]))?;
/// assert_eq!(y.to_vec::<f32>()?, [8.0, 8.0]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn shard_map<'f, A, R>(
    mesh: &Mesh,
    arguments: impl Into<Vec<Spec>>,
    results: impl Into<Vec<Spec>>,
    function: impl Traceable<A, R> + 'f,
) -> Compiled<'f, A, R> {
    let (arguments, results) = (arguments.into(), results.into());
    Compiled::with_layout(ShardMap { mesh: mesh.clone(), arguments, results }, function)
}

/// How the tensors of a tree are split over a mesh. Scalars and `Rng`s are never split.
#[derive(Clone, Default)]
pub struct Spec {
    by_path: Option<Arc<Choose>>,
    cuts: Vec<(isize, String)>,
}

type Choose = dyn Fn(&str) -> Spec + Send + Sync;

impl Spec {
    /// Each device has all of each tensor.
    pub fn whole() -> Self {
        Self::default()
    }

    /// Splits `axis` of each tensor along the mesh axis `over`.
    pub fn split(axis: isize, over: &str) -> Self {
        Self::whole().and(axis, over)
    }

    /// Splits along one more mesh axis. Several that split one axis go in the mesh's order.
    #[must_use]
    pub fn and(mut self, axis: isize, over: &str) -> Self {
        self.cuts.push((axis, over.into()));
        self
    }

    /// Chooses a spec for each tensor by its path, such as `layers.0.weight`.
    pub fn by_path(choose: impl Fn(&str) -> Spec + Send + Sync + 'static) -> Self {
        Self { by_path: Some(Arc::new(choose)), cuts: Vec::new() }
    }

    fn cuts(&self, path: &str) -> Vec<(isize, String)> {
        let chosen = self.by_path.iter().flat_map(|choose| choose(path).cuts(path));
        chosen.chain(self.cuts.iter().cloned()).collect()
    }

    fn of(&self, leaf: &Leaf) -> Split {
        match leaf.is_key || leaf.shape.is_empty() {
            true => Split::Whole,
            false => Split::Named(self.cuts(leaf.path)),
        }
    }
}

struct ShardMap {
    mesh: Mesh,
    arguments: Vec<Spec>,
    results: Vec<Spec>,
}

fn spec<'a>(specs: &'a [Spec], leaf: &Leaf, what: &str) -> Result<&'a Spec> {
    specs.get(leaf.position).filter(|_| specs.len() == leaf.positions).ok_or_else(|| {
        let mistake = format!("there are {} specs for {} {what}", specs.len(), leaf.positions);
        Error::new(ErrorKind::Usage, mistake)
    })
}

impl Layout for ShardMap {
    fn name(&self) -> &'static str {
        "shard_map"
    }

    fn mesh(&self, _: &[Leaf]) -> Result<Mesh> {
        Ok(self.mesh.clone())
    }

    fn argument(&self, leaf: &Leaf) -> Result<Split> {
        Ok(spec(&self.arguments, leaf, "arguments")?.of(leaf))
    }

    fn result(&self, leaf: &Leaf) -> Result<Split> {
        match &self.results[..] {
            [all] => Ok(all.of(leaf)),
            each => Ok(spec(each, leaf, "tensors of the result")?.of(leaf)),
        }
    }
}
