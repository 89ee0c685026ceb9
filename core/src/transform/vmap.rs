//! Maps a function of one example over an axis, by the batching rule of each operation.

use super::{Returned, transform};
use crate::error::ensure;
use crate::graph::{self, Mapped, trace_nested};
use crate::tree::{self, Leaf, Walk, describe};
use crate::{Borrowed, Tensor, Tree, random};

/// Applies `function` to each entry along the first axis of all tensors of `over`, at once, and
/// stacks the results along a new first axis. What the function captures is shared by all entries.
///
/// An [`Rng`](crate::Rng) in `over` is split, so that each entry draws its own numbers.
///
/// ```
/// # use gradlo::prelude::*;
/// let (weight, x, y) = (Tensor::new([1.0f32, 1.0]), Tensor::eye(2), Tensor::new([3.0f32, 5.0]));
/// let per_example = vmap((&x, &y), |(x, y)| grad(&weight, |w| (x.matmul(w) - y).square()));
/// assert_eq!(per_example.to_vec::<f32>()?, [-4.0, 0.0, 0.0, -8.0]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn vmap<B: Borrowed, R: Tree>(over: B, function: impl Fn(B::Lent<'_>) -> R) -> R {
    vmap_along(over, 0, 0, function)
}

/// As [`vmap`], with the axis of each tensor of the input and of the result, as [`MapAxes`] says.
///
/// A tensor without an axis is shared: in a result or in `&mut` state, it must be the same for all
/// entries.
///
/// ```
/// # use gradlo::prelude::*;
/// let (columns, scale) = (Tensor::ones([3, 5]), Tensor::ones([3]));
/// let scaled = vmap_along((&columns, &scale), (1, None), -1, |(column, scale)| column * scale);
/// assert_eq!(scaled.shape(), [3, 5]);
/// ```
#[track_caller]
pub fn vmap_along<B: Borrowed, R: Tree>(
    mut over: B,
    in_axes: impl MapAxes<B::Tree>,
    out_axes: impl MapAxes<R>,
    function: impl Fn(B::Lent<'_>) -> R,
) -> R {
    transform("vmap", || {
        let (like, returned) = (over.copy(), Returned::new());
        let inputs = Inputs::new(&like, &in_axes.of(&like))?;
        let mut unchanged = Vec::new();
        let outputs = map_examples(&inputs.mapped, inputs.size, |example| {
            let (result, after) = tree::lend::<B, R>(&like, example, function)?;
            unchanged.extend(after.iter().zip(example).map(|(a, b)| a.identity() == b.identity()));
            Ok(returned.flatten((result, after)))
        })?;
        let (state, results) = outputs.split_at(unchanged.len());
        let mut tensors = inputs.state_after(state, &unchanged)?;
        if let Some(result) = &*returned.0.borrow() {
            let leaves = Walk::named(result).leaves.into_iter().zip(out_axes.of(result));
            for ((leaf, axis), output) in leaves.zip(results) {
                tensors.push(placed(output, axis, inputs.size, "result", &leaf)?);
            }
        }
        Ok(returned.finish(&mut over, tensors))
    })
}

/// The mapped axis of each tensor of a tree `T`, where negative axes count from the end:
///
/// - an axis, or an `Option` of one, for all its tensors;
/// - for a tuple, a tuple of these;
/// - [`ByPath`], for any tree.
pub trait MapAxes<T>: AxisOfEach<T> {}

impl<T, A: AxisOfEach<T>> MapAxes<T> for A {}

pub trait AxisOfEach<T> {
    fn of(&self, tree: &T) -> Vec<Option<isize>>;
}

/// Chooses the mapped axis of each tensor by its path, such as `layers.0.weight`.
#[derive(Clone, Copy, Debug)]
pub struct ByPath<F: Fn(&str) -> Option<isize>>(pub F);

impl<T: Tree, F: Fn(&str) -> Option<isize>> AxisOfEach<T> for ByPath<F> {
    fn of(&self, tree: &T) -> Vec<Option<isize>> {
        tree.named_tensors().iter().map(|(path, _)| self.0(path)).collect()
    }
}

impl<T: Tree> AxisOfEach<T> for Option<isize> {
    fn of(&self, tree: &T) -> Vec<Option<isize>> {
        vec![*self; tree::tensors(tree).len()]
    }
}

impl<T: Tree> AxisOfEach<T> for isize {
    fn of(&self, tree: &T) -> Vec<Option<isize>> {
        Some(*self).of(tree)
    }
}

macro_rules! tuples {
    ($(($($axes:ident $tree:ident $index:tt),*)),*) => {$(
        impl<$($tree, $axes: MapAxes<$tree>),*> AxisOfEach<($($tree,)*)> for ($($axes,)*) {
            fn of(&self, tree: &($($tree,)*)) -> Vec<Option<isize>> {
                [$(self.$index.of(&tree.$index)),*].concat()
            }
        }
    )*};
}
tuples!((A T 0, B U 1), (A T 0, B U 1, C V 2), (A T 0, B U 1, C V 2, D W 3),
    (A T 0, B U 1, C V 2, D W 3, E X 4));

/// Traces `function` on one example, and records it for `size` of them.
pub(crate) fn map_examples(
    inputs: &[Mapped],
    size: usize,
    function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>, String>,
) -> Result<Vec<Mapped>, String> {
    let example = |Mapped { tensor, is_mapped }: &Mapped| match is_mapped {
        true => graph::input(tensor.ty().with_shape(&tensor.shape()[1..])),
        false => tensor.clone(),
    };
    let traced = trace_nested(|| function(&inputs.iter().map(example).collect::<Vec<_>>()))?;
    let mapped = inputs.iter().filter(|input| input.is_mapped).cloned();
    let inputs: Vec<_> = mapped.chain(traced.captures.into_iter().map(Mapped::shared)).collect();
    Ok(traced.graph.call_mapped(&inputs, size))
}

/// The tensors that are mapped over.
struct Inputs<'a> {
    leaves: Vec<Leaf<'a>>,
    axes: Vec<Option<isize>>,
    size: usize,
    mapped: Vec<Mapped>,
    /// For a key that was split among the examples, the one that takes its place.
    next_keys: Vec<Option<Tensor>>,
}

impl<'a> Inputs<'a> {
    fn new(tree: &'a dyn Tree, axes: &[Option<isize>]) -> Result<Self, String> {
        let leaves = Walk::named(tree).leaves;
        let is_one_key = |leaf: &Leaf| leaf.is_key && leaf.tensor.ndim() == 1;
        let mut first: Option<(usize, String)> = None;
        let mut mapped = Vec::new();
        for (leaf, axis) in leaves.iter().zip(axes) {
            let Some(axis) = axis.filter(|_| !is_one_key(leaf)) else {
                mapped.push(Mapped::shared(leaf.tensor.clone()));
                continue;
            };
            let name = describe(&leaf.path, leaf.tensor);
            let at = leaf.tensor.ty().axis(axis).map_err(|_| {
                format!(
                    "{name} has no axis {axis} to map. To share it, let the function capture it"
                )
            })?;
            let size = leaf.tensor.shape()[at];
            let (expected, other) = first.get_or_insert_with(|| (size, name.clone()));
            ensure!(
                size == *expected,
                "the mapped axes of {other} and {name} have the sizes {expected} and {size}"
            );
            mapped.push(Mapped::each(leaf.tensor.moved(at, 0)));
        }
        let (size, _) = first.ok_or("there is no axis to map: pass a tensor that has one")?;
        let mut next_keys = vec![None; leaves.len()];
        for at in (0..leaves.len()).filter(|&at| is_one_key(&leaves[at]) && axes[at].is_some()) {
            let (next, keys) = random::split_key(leaves[at].tensor, size);
            (next_keys[at], mapped[at]) = (Some(next), Mapped::each(keys));
        }
        Ok(Self { leaves, axes: axes.into(), size, mapped, next_keys })
    }

    /// What the input's tensors become, from what the function left in them.
    fn state_after(&self, after: &[Mapped], unchanged: &[bool]) -> Result<Vec<Tensor>, String> {
        let each = |(at, leaf): (usize, &Leaf)| match &self.next_keys[at] {
            Some(next) => Ok(next.clone()),
            None if unchanged[at] => Ok(leaf.tensor.clone()),
            None => placed(&after[at], self.axes[at], self.size, "state", leaf),
        };
        self.leaves.iter().enumerate().map(each).collect()
    }
}

/// An output with its examples along `axis`.
fn placed(
    output: &Mapped,
    axis: Option<isize>,
    size: usize,
    role: &str,
    leaf: &Leaf,
) -> Result<Tensor, String> {
    let name = || describe(&leaf.path, leaf.tensor);
    let Some(axis) = axis else {
        ensure!(
            !output.is_mapped,
            "the {role} {} differs between the entries, but has no axis for them",
            name()
        );
        return Ok(output.tensor.clone());
    };
    let all = output.for_each(size);
    let at = all.ty().axis(axis);
    Ok(all.moved(0, at.map_err(|_| format!("the {role} {} cannot gain an axis {axis}", name()))?))
}
