//! The general way to run on a mesh: any axis of any tensor, split along any named axes.

use gradlo_core::layout::{Layout, Leaf, Split};
use gradlo_core::signature::Traceable;
use gradlo_core::{Compiled, Error, ErrorKind, Mesh, Result, Spec};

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
        Ok(Split::of(spec(&self.arguments, leaf, "arguments")?, leaf))
    }

    fn result(&self, leaf: &Leaf) -> Result<Split> {
        match &self.results[..] {
            [all] => Ok(Split::of(all, leaf)),
            each => Ok(Split::of(spec(each, leaf, "tensors of the result")?, leaf)),
        }
    }
}
