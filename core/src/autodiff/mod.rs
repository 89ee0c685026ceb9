//! Derivatives of functions of trees.
//!
//! The function is recorded into the open trace like any other code, from marked copies of its
//! inputs. Forward mode then pushes tangents along that stretch. Reverse mode records those
//! tangents as a linear graph, and transposes it. Both only apply more operations, so they nest.

mod forward;
mod reverse;

pub(crate) use forward::tangents_of;
use reverse::Linear;

use crate::error::{OrPanic, ensure};
use crate::graph::{Fusion, SiteGuard, Tape};
use crate::mesh::AxisSet;
use crate::tree::{self, WalkMut};
use crate::{Tensor, Tree};

/// The value of a scalar function at `at`, and its gradient: a tree like `at`, with zeros for
/// tensors that are not floats.
///
/// Pass `&at`, or `&mut at` if the function changes it; the changes are kept. The function may
/// return `(loss, more)`, of which only the loss is differentiated.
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
    let fusion = Fusion::open_remembering();
    let (value, gradient) = differentiate(at, function);
    fusion.close_all();
    (value, gradient)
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
    let fusion = Fusion::open_remembering();
    let (_, gradient) = differentiate(at, function);
    fusion.close_all();
    gradient
}

#[track_caller]
fn differentiate<B: Borrowed, L: Loss>(
    at: B,
    function: impl FnOnce(B::Lent<'_>) -> L,
) -> (L, B::Tree) {
    let Recorded { tape, sources, like, result } = record("grad", at, function);
    let loss = result.loss();
    check_loss(loss).or_panic("grad");
    let _site = SiteGuard::caller();
    let one = crate::ops::constant(crate::dtype::Scalar::of(1)).cast(loss.dtype());
    let gradient = Linear::new(&tape, &sources, &[loss], loss.ty().varying).transpose(&[&one]);
    (result, tree::refilled(&like, gradient))
}

fn check_loss(loss: &Tensor) -> Result<(), String> {
    ensure!(loss.ndim() == 0, "the loss is {}, not a scalar: take its mean or sum", loss.ty());
    loss.ty().check_float()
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
    check_direction(at.tree(), tangent, "tangent", "point").or_panic("jvp");
    let directions = tree::tensors(tangent);
    let fusion = Fusion::open_remembering();
    let (result, derivative) = {
        let Recorded { tape, sources, result, .. } = record("jvp", at, function);
        let _site = SiteGuard::caller();
        let directions =
            sources.iter().zip(directions).map(|(at, to)| Some(to.widen(at.ty().varying)));
        let outputs = tree::tensors(&result);
        let tangents = forward::push(&tape, &sources, directions.collect(), &outputs);
        let or_zeros = |(tangent, output): (Option<Tensor>, &Tensor)| {
            tangent.unwrap_or_else(|| output.zeros_like())
        };
        let derivative = tree::refilled(&result, tangents.into_iter().zip(outputs).map(or_zeros));
        (result, derivative)
    };
    fusion.close_all();
    (result, derivative)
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
    let fusion = Fusion::open_remembering();
    let (result, pullback) = {
        let Recorded { tape, sources, like, result } = record("vjp", at, function);
        let _site = SiteGuard::caller();
        let linear = Linear::new(&tape, &sources, &tree::tensors(&result), AxisSet::NONE);
        let pullback = Pullback { linear, input: like, output: result.map_tensors(Tensor::hollow) };
        (result, pullback)
    };
    fusion.close_all();
    (result, pullback)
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
        check_direction(&self.output, cotangent, "cotangent", "result").or_panic("vjp");
        let cotangents = tree::tensors(cotangent);
        let (_site, fusion) = (SiteGuard::caller(), Fusion::open_remembering());
        let pulled = tree::refilled(&self.input, self.linear.transpose(&cotangents));
        fusion.close_all();
        pulled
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

#[track_caller]
fn record<B: Borrowed, R>(
    name: &str,
    mut at: B,
    function: impl FnOnce(B::Lent<'_>) -> R,
) -> Recorded<B::Tree, R> {
    tree::check_params(at.tree()).or_panic(name);
    let tape = Tape::start();
    let mut sources = Vec::new();
    for tensor in tree::tensors(at.tree()) {
        sources.push(tensor.marked());
    }
    let mut lent = tree::refilled(at.tree(), sources.iter().cloned());
    let result = function(B::lend(&mut lent));
    if let Some(original) = at.tree_mut() {
        write_back(original, &sources, &lent).or_panic(name);
    }
    Recorded { tape, sources, like: lent.map_tensors(Tensor::hollow), result }
}

/// Keeps what the function assigned, and leaves the other tensors as they were.
fn write_back(original: &mut dyn Tree, sources: &[Tensor], lent: &dyn Tree) -> Result<(), String> {
    tree::check_unchanged(original, lent)?;
    let mut pairs = sources.iter().zip(tree::tensors(lent));
    WalkMut::run(original, |tensor, _| {
        if let Some((_, new)) =
            pairs.next().filter(|(source, new)| source.identity() != new.identity())
        {
            *tensor = new.clone();
        }
    });
    Ok(())
}

/// `&T` or `&mut T` for a tree `T`: the point where a function is differentiated.
pub trait Borrowed {
    /// The tree.
    type Tree: Tree;
    /// The same kind of reference, as the function receives it.
    type Lent<'a>;
    #[doc(hidden)]
    fn tree(&self) -> &Self::Tree;
    #[doc(hidden)]
    fn tree_mut(&mut self) -> Option<&mut Self::Tree>;
    #[doc(hidden)]
    fn lend(tree: &mut Self::Tree) -> Self::Lent<'_>;
}

impl<T: Tree> Borrowed for &T {
    type Tree = T;
    type Lent<'a> = &'a T;

    fn tree(&self) -> &T {
        self
    }

    fn tree_mut(&mut self) -> Option<&mut T> {
        None
    }

    fn lend(tree: &mut T) -> &T {
        tree
    }
}

impl<T: Tree> Borrowed for &mut T {
    type Tree = T;
    type Lent<'a> = &'a mut T;

    fn tree(&self) -> &T {
        self
    }

    fn tree_mut(&mut self) -> Option<&mut T> {
        Some(self)
    }

    fn lend(tree: &mut T) -> &mut T {
        tree
    }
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
