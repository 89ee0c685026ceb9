//! Derivatives of functions of trees.
//!
//! The function is recorded into the open trace like any other code, from marked copies of its
//! inputs. Forward mode then pushes tangents along that stretch. Reverse mode records those
//! tangents as a linear graph, and transposes it. Both only apply more operations, so they nest.

mod forward;
mod jacobian;
mod reverse;

use forward::Path;
pub(crate) use forward::{Tangents, or_zeros, tangent_of, with_tangents};
pub use jacobian::{hessian, jacfwd, jacrev};
pub(crate) use reverse::{Backward, Linear, Pull, Reverse, only, spread};

use crate::error::ensure;
use crate::graph::{self, Tape};
use crate::mesh::AxisSet;
use crate::ops::Fixed;
use crate::transform::transform;
use crate::tree::{self, Walk};
use crate::{Borrowed, Tensor, Tree};

/// The value of a scalar function at `at`, and its gradient: a tree like `at`, with zeros for
/// frozen parameters and for tensors that are not floats.
///
/// Pass `&at`, `&mut at` if the function changes it, or a tuple of those; the changes are kept. The
/// function may return `(loss, more)`, of which only the loss is differentiated.
///
/// Inside `replicate` or `pmap`, a loss that differs between devices stands for its mean over
/// them, so `gradient.pmean()` is the gradient for the whole batch. A loss that is the same on all
/// devices gives that gradient directly, and `pmean` then leaves it alone. For a device's own data,
/// the gradient of a loss that differs is that of the sum of the devices' losses, as in JAX.
///
/// ```
/// # use gradlo::prelude::*;
/// let (value, gradient) = value_and_grad(&Tensor::new([1.0f32, 2.0]), |x| (x * x).sum());
/// assert_eq!((value.item::<f32>()?, gradient.to_vec::<f32>()?), (5.0, vec![2.0, 4.0]));
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn value_and_grad<B: Borrowed, L: Loss>(
    at: B,
    function: impl FnOnce(B::Lent<'_>) -> L,
) -> (L, B::Tree) {
    transform("grad", || differentiate(at, function))
}

/// The gradient alone. See [`value_and_grad`].
///
/// ```
/// # use gradlo::prelude::*;
/// let slope = |x: &Tensor| grad(x, |x| x * x * x);
/// assert_eq!(grad(&Tensor::from(2.0), slope).item::<f32>()?, 12.0);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn grad<B: Borrowed>(at: B, function: impl FnOnce(B::Lent<'_>) -> Tensor) -> B::Tree {
    transform("grad", || Ok(differentiate(at, function)?.1))
}

fn differentiate<B: Borrowed, L: Loss>(
    at: B,
    function: impl FnOnce(B::Lent<'_>) -> L,
) -> Result<(L, B::Tree), String> {
    let Recorded { tape, sources, like, result } = record(at, function)?;
    let gradient = gradient(&tape, &sources, &like, result.loss())?;
    Ok((result, tree::refilled(&like, gradient)))
}

fn gradient(
    tape: &Tape,
    sources: &[Tensor],
    like: &dyn Tree,
    loss: &Tensor,
) -> Result<Vec<Tensor>, String> {
    ensure!(loss.ndim() == 0, "the loss is {}, not a scalar: take its mean or sum", loss.ty());
    loss.ty().check_float()?;
    graph::scope()
        .map_or(Ok(()), |scope| scope.check_mean(|| "the loss".into(), loss.ty().varying))?;
    let linear = Linear::new(tape, sources, &[loss], loss.ty().varying)?;
    let gradient = linear.transpose(&[Some(loss.ones_like())]);
    let Some(scope) = graph::scope() else { return Ok(gradient) };
    // A shard has been given the sum over the devices' losses, and no pmean will touch it.
    let finish = |(part, leaf): (Tensor, tree::Leaf)| match scope
        .mesh
        .count(scope.sharded_along(&leaf) & loss.ty().varying)
    {
        1 => part,
        devices => part / Fixed(devices as u64),
    };
    Ok(gradient.into_iter().zip(Walk::unnamed(like).leaves).map(finish).collect())
}

/// The value of a function at `at`, and its derivative in the direction `tangent`, a tree like
/// `at`. Tensors that are not floats have no tangent, and give zeros.
///
/// ```
/// # use gradlo::prelude::*;
/// let (value, slope) = jvp(&Tensor::from(3.0), &Tensor::from(1.0), |x| x * x);
/// assert_eq!((value.item::<f32>()?, slope.item::<f32>()?), (9.0, 6.0));
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn jvp<B: Borrowed, R: Tree>(
    at: B,
    tangent: &B::Tree,
    function: impl FnOnce(B::Lent<'_>) -> R,
) -> (R, R) {
    transform("jvp", || {
        check_direction(&at.copy(), tangent, "tangent", "point")?;
        let Recorded { tape, sources, result, .. } = record(at, function)?;
        let directions = sources.iter().zip(tree::tensors(tangent));
        let directions = directions.map(|(at, to)| Some(to.widen(at.ty().varying))).collect();
        let outputs = tree::tensors(&result);
        let tangents = Path::new(&tape, &sources, &outputs)?.forward(directions);
        let tangents = tangents.iter().zip(outputs).map(|(dy, y)| or_zeros(dy, y));
        let derivative = tree::refilled(&result, tangents);
        Ok((result, derivative))
    })
}

/// The value of a function at `at`, and the [`Pullback`] that multiplies by its Jacobian from the
/// left.
///
/// Inside `replicate` or `pmap`, that is the Jacobian of the whole batch: the cotangent of an input
/// that is the same on all devices is already summed over them.
///
/// ```
/// # use gradlo::prelude::*;
/// let (_, pullback) = vjp(&Tensor::new([1.0f32, 2.0]), |x| x * x);
/// assert_eq!(pullback.call(&Tensor::new([1.0f32, 10.0])).to_vec::<f32>()?, [2.0, 40.0]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn vjp<B: Borrowed, R: Tree>(
    at: B,
    function: impl FnOnce(B::Lent<'_>) -> R,
) -> (R, Pullback<B::Tree, R>) {
    transform("vjp", || {
        let Recorded { tape, sources, like, result } = record(at, function)?;
        let linear = Linear::new(&tape, &sources, &tree::tensors(&result), AxisSet::NONE)?;
        let pullback = Pullback { linear, input: like, output: result.map_tensors(Tensor::hollow) };
        Ok((result, pullback))
    })
}

/// Maps a cotangent of a function's result `R` to one of its input `T`. Made by [`vjp`].
pub struct Pullback<T, R> {
    linear: Linear,
    input: T,
    output: R,
}

impl<T: Tree, R: Tree> Pullback<T, R> {
    /// The cotangent of the input, for one that is like the result.
    #[track_caller]
    pub fn call(&self, cotangent: &R) -> T {
        transform("vjp", || {
            check_direction(&self.output, cotangent, "cotangent", "result")?;
            let given: Tangents = tree::cloned(cotangent).into_iter().map(Some).collect();
            Ok(tree::refilled(&self.input, self.linear.transpose(&given)))
        })
    }
}

/// Checks that a tangent or cotangent fits the tree that it belongs to.
fn check_direction(
    base: &dyn Tree,
    direction: &dyn Tree,
    name: &str,
    base_name: &str,
) -> Result<(), String> {
    tree::check_alike(base, direction)
        .map_err(|how| format!("the {name} must be like the {base_name}, but {how}"))?;
    for (base, direction) in tree::tensors(base).into_iter().zip(tree::tensors(direction)) {
        ensure!(
            (direction.ty().varying - base.ty().varying).is_empty(),
            "the {name} {} differs between devices where the {base_name} does not: take its pmean \
             or psum",
            direction.ty()
        );
    }
    Ok(())
}

/// A call of the user's function, on the tape.
struct Recorded<T, R> {
    tape: Tape,
    /// The marked input of each leaf.
    sources: Vec<Tensor>,
    /// The structure of the input.
    like: T,
    result: R,
}

fn record<B: Borrowed, R>(
    mut at: B,
    function: impl FnOnce(B::Lent<'_>) -> R,
) -> Result<Recorded<B::Tree, R>, String> {
    let point = at.copy();
    tree::check_params(&point)?;
    let (tape, originals) = (Tape::start(), tree::tensors(&point));
    let sources: Vec<_> = originals.iter().map(|tensor| tensor.marked()).collect();
    let lend = |(source, leaf): (&Tensor, tree::Leaf)| match leaf.is_frozen {
        true => source.stop_gradient(),
        false => source.clone(),
    };
    let lent: Vec<_> = sources.iter().zip(Walk::unnamed(&point).leaves).map(lend).collect();
    let (result, after) = tree::lend::<B, R>(&point, &lent, function)?;
    // What the function assigned is kept, and the other tensors stay as they were.
    let kept = after.into_iter().zip(&lent).zip(originals).map(|((new, lent), original)| {
        if new.identity() == lent.identity() { original.clone() } else { new }
    });
    at.store(tree::refilled(&point, kept));
    Ok(Recorded { tape, sources, like: point.map_tensors(Tensor::hollow), result })
}

/// What [`value_and_grad`] differentiates: a scalar tensor, or a pair of one and anything else.
pub trait Loss {
    /// The scalar.
    fn loss(&self) -> &Tensor;
}

impl Loss for Tensor {
    fn loss(&self) -> &Tensor {
        self
    }
}

impl<More> Loss for (Tensor, More) {
    fn loss(&self) -> &Tensor {
        &self.0
    }
}

impl<T, R> std::fmt::Debug for Pullback<T, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Pullback(..)")
    }
}
