//! Data parallelism on tensors that keep their one-device shapes.

use gradlo_core::layout::{Layout, Leaf, Split};
use gradlo_core::signature::Traceable;
use gradlo_core::{Compiled, Error, ErrorKind, Mesh, Result, Spec};

/// Compiles `function`, as `jit` does, to run on every device of `mesh` at once.
///
/// | Argument or result | On the devices |
/// |---|---|
/// | Taken by value | The batch: split along its first axis, which must divide evenly. Scalars and `Rng`s stay whole, and a `Param` is an error |
/// | Taken as `&T` | Whole on each device |
/// | Taken as `&mut T` | State: whole on each device, and must stay the same on all |
/// | A result that is the same on all devices, as after `pmean` | That value |
/// | A result that differs | The parts, joined along the first axis. A scalar or a `Param` is an error |
///
/// ```
/// # use gradlo::prelude::*;
/// let mesh = Mesh::all(&gradlo::init(Options::default().host_device_count(8))?);
/// let step = replicate(&mesh, |total: &mut Tensor, batch: Tensor| {
///     *total += batch.sum().psum();
///     batch * 2
/// });
/// let mut total = Tensor::from(0);
/// let doubled = step.call(&mut total, Tensor::arange(16))?;
/// assert_eq!((total.item::<i32>()?, doubled.shape()), (120, &[16][..]));
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn replicate<'f, A, R>(mesh: &Mesh, function: impl Traceable<A, R> + 'f) -> Compiled<'f, A, R> {
    Compiled::with_layout(Replicate { mesh: mesh.clone(), state: None }, function)
}

/// As [`replicate`], but each device stores only its own part of the arguments that are taken by
/// reference, such as the parameters and the optimizer's state. The function stays as it is, and
/// sees them whole. See [`Spec::fully_sharded`], with which `shard_map` does this along some axes.
///
/// ```
/// # use gradlo::prelude::*;
/// let mesh = Mesh::all(&gradlo::init(Options::default().host_device_count(8))?);
/// let step = fully_shard(&mesh, |total: &mut Tensor, batch: Tensor| *total += batch.sum().psum());
/// let mut total = Tensor::zeros([64, 64]);
/// step.call(&mut total, Tensor::ones([16]))?;
/// assert_eq!(total.local_shards()?[0].values()?.shape(), [8, 64]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn fully_shard<'f, A, R>(
    mesh: &Mesh,
    function: impl Traceable<A, R> + 'f,
) -> Compiled<'f, A, R> {
    let state = mesh.axis_names().into_iter().fold(Spec::whole(), Spec::fully_sharded);
    Compiled::with_layout(Replicate { mesh: mesh.clone(), state: Some(state) }, function)
}

struct Replicate {
    mesh: Mesh,
    /// How the arguments by reference are stored, unless that is whole.
    state: Option<Spec>,
}

fn has_batch_axis(leaf: &Leaf) -> bool {
    leaf.is_owned && !leaf.is_param && !leaf.is_key && !leaf.shape.is_empty()
}

impl Layout for Replicate {
    fn name(&self) -> &'static str {
        if self.state.is_some() { "fully_shard" } else { "replicate" }
    }

    fn mesh(&self, arguments: &[Leaf]) -> Result<Mesh> {
        // The other tensors of a model that is taken by value would be split like a batch.
        let Some(param) = arguments.iter().find(|leaf| leaf.is_owned && leaf.is_param) else {
            return Ok(self.mesh.clone());
        };
        let mistake = format!(
            "the Param {param} is taken by value, as the batch is. Take the model as `&` or `&mut`"
        );
        Err(Error::new(ErrorKind::Usage, mistake))
    }

    fn argument(&self, leaf: &Leaf) -> Result<Split> {
        Ok(match &self.state {
            Some(state) if !leaf.is_owned => Split::of(state, leaf),
            _ if has_batch_axis(leaf) => Split::Rows,
            _ => Split::Whole,
        })
    }

    fn result(&self, leaf: &Leaf) -> Result<Split> {
        Ok(if leaf.is_per_replica && has_batch_axis(leaf) { Split::Rows } else { Split::Whole })
    }
}
