//! Trees: structs, enums and collections that hold tensors. Transformations take and return them.

mod borrowed;
mod containers;
mod param;
mod select;
mod summary;
mod walk;

use std::any::Any;

pub use borrowed::Borrowed;
pub use param::Param;
pub use select::Select;
pub use walk::{Setting, Walk, WalkMut};

pub(crate) use borrowed::lend;
pub(crate) use param::ParamId;
pub(crate) use walk::{Leaf, Outline, describe};

use crate::error::OrPanic;
use crate::{DType, Result, Tensor};

/// A value that gradlo can look into. Derive it for your own types.
///
/// Its tensors are run-time values. All else in it (numbers, strings, lengths, enum variants and
/// fields marked `#[tree(static)]`) is structure: a compiled function is traced anew for each
/// structure, and may not change it. A tensor's path is the field names that lead to it.
///
/// ```
/// # use gradlo::prelude::*;
/// #[derive(Tree)]
/// struct Norm { gains: Vec<Param>, steps: Tensor, epsilon: f32 }
///
/// let norm = Norm { gains: vec![Param::new(Tensor::ones([4]))], steps: 0.into(), epsilon: 1e-5 };
/// let paths: Vec<String> = norm.named_tensors().into_iter().map(|(path, _)| path).collect();
/// assert_eq!(paths, ["gains.0", "steps"]);
/// ```
#[diagnostic::on_unimplemented(note = "add `#[derive(Tree)]` to a type of your own, or mark a \
                                       field without tensors `#[tree(static)]`")]
pub trait Tree: Any + Send + Sync {
    /// Shows each field to `walk`, always in the same order.
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>);

    /// Shows `walk` the fields that `visit` shows as children, in the same order.
    fn visit_mut(&mut self, walk: &mut WalkMut);

    /// A copy that shares the tensors. Unlike `Clone`, every tree has it.
    #[must_use]
    fn duplicate(&self) -> Self
    where
        Self: Sized;

    /// Every tensor, with its path.
    fn named_tensors(&self) -> Vec<(String, &Tensor)>
    where
        Self: Sized,
    {
        Walk::named(self).leaves.into_iter().map(|leaf| (leaf.path, leaf.tensor)).collect()
    }

    /// Every [`Param`], with its path. Panics if one of them stands at two paths.
    #[track_caller]
    fn named_params(&self) -> Vec<(String, &Tensor)>
    where
        Self: Sized,
    {
        let walk = Walk::named(self);
        param::check_distinct(&walk.leaves).or_panic("parameters");
        let params = walk.leaves.into_iter().filter(|leaf| leaf.param.is_some());
        params.map(|leaf| (leaf.path, leaf.tensor)).collect()
    }

    /// The same structure with `function` applied to every tensor.
    #[must_use]
    fn map_tensors(&self, mut function: impl FnMut(&Tensor) -> Tensor) -> Self
    where
        Self: Sized,
    {
        let mut copy = self.duplicate();
        WalkMut::run(&mut copy, |tensor, _| *tensor = function(tensor));
        copy
    }

    /// The same structure with `function` applied to each tensor and its partner in `other`, which
    /// must have this structure, but may have other shapes.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let layer = Linear::new(&mut Rng::new(0), 3, 2);
    /// let grads = grad(&layer, |layer| layer.forward(&Tensor::ones([3])).sum());
    /// let adapted = layer.zip_tensors(&grads, |value, slope| value - 0.5 * slope);
    /// assert_eq!(adapted.bias.unwrap().to_vec::<f32>()?, [-0.5, -0.5]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[track_caller]
    #[must_use]
    fn zip_tensors(
        &self,
        other: &Self,
        mut function: impl FnMut(&Tensor, &Tensor) -> Tensor,
    ) -> Self
    where
        Self: Sized,
    {
        structure_change(self, other).map_or(Ok(()), Err).or_panic("zip_tensors");
        refilled(self, tensors(self).into_iter().zip(tensors(other)).map(|(a, b)| function(a, b)))
    }

    /// Every part of type `T`, which is a [`Param`] or derives `Tree`, with its path.
    fn named_parts<T: Tree>(&self) -> Vec<(String, &T)>
    where
        Self: Sized,
    {
        let parts = Walk::named(self).parts.into_iter();
        parts.filter_map(|part| Some((part.path, part.value.downcast_ref()?))).collect()
    }

    /// Lets `function` change each of the [`named_parts`](Tree::named_parts), in their order.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let mut model = vec![Linear::new(&mut Rng::new(0), 3, 2)];
    /// model.update_parts(|_path, layer: &mut Linear| layer.bias = None);
    /// model.update_parts(|_path, param: &mut Param| param.set(param.clip(-0.1, 0.1)));
    /// ```
    fn update_parts<T: Tree>(&mut self, mut function: impl FnMut(&str, &mut T))
    where
        Self: Sized,
    {
        let paths: Vec<_> = self.named_parts::<T>().into_iter().map(|(path, _)| path).collect();
        let mut paths = paths.iter();
        WalkMut::run_on_parts(self, &mut |part| {
            if let Some(part) = part.downcast_mut() {
                function(paths.next().expect("both visits show the same parts"), part);
            }
        });
    }

    /// Stops the training of the chosen [`Param`]s: derivatives treat them as constants, and an
    /// optimizer that is made afterwards neither changes them nor keeps state for them.
    #[track_caller]
    fn freeze(&mut self, which: impl Into<Select>)
    where
        Self: Sized,
    {
        param::set_frozen(self, "freeze", &which.into(), true);
    }

    /// Undoes [`Tree::freeze`] for the chosen [`Param`]s.
    #[track_caller]
    fn unfreeze(&mut self, which: impl Into<Select>)
    where
        Self: Sized,
    {
        param::set_frozen(self, "unfreeze", &which.into(), false);
    }

    /// A copy whose [`Param`]s are new ones with the same values, such as a target network. Those
    /// of a clone are the same parameters.
    #[must_use]
    fn independent(&self) -> Self
    where
        Self: Sized,
    {
        let mut copy = self.duplicate();
        WalkMut::run(&mut copy, |_, param| {
            if let Some(id) = param {
                let old = std::mem::replace(id, ParamId::new());
                crate::graph::scope().inspect(|scope| scope.copy_cuts(old, *id));
            }
        });
        copy
    }

    /// A copy whose [`Param`]s have another float dtype. Inside `grad` this gives mixed precision:
    /// the weights and their gradients stay f32, and the layers compute in `dtype`.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let (layer, x) = (Linear::new(&mut Rng::new(0), 3, 2), Tensor::ones([3]).cast(DType::Bf16));
    /// let grads = grad(&layer, |layer| layer.cast_params(DType::Bf16).forward(&x).sum());
    /// assert_eq!(grads.weight.dtype(), DType::F32);
    /// ```
    #[must_use]
    #[track_caller]
    fn cast_params(&self, dtype: DType) -> Self
    where
        Self: Sized,
    {
        assert!(dtype.is_float(), "cast_params: a Param is a float, and cannot be {dtype}");
        let mut copy = self.duplicate();
        WalkMut::run(&mut copy, |tensor, param| {
            if param.is_some() {
                *tensor = tensor.cast(dtype);
            }
        });
        copy
    }

    /// The number of elements in all [`Param`]s, frozen or not.
    fn param_count(&self) -> usize
    where
        Self: Sized,
    {
        summary::params(Walk::unnamed(self).leaves.iter())
    }

    /// A table of the layers with their tensors, and the number of parameters. It reads no values,
    /// so it works on the result of [`eval_shape`](crate::eval_shape).
    fn summary(&self) -> String
    where
        Self: Sized,
    {
        summary::summary(self)
    }

    /// Whether [`Tree::wait`] would return at once.
    fn is_ready(&self) -> bool
    where
        Self: Sized,
    {
        tensors(self).into_iter().all(Tensor::has_ended)
    }

    /// Waits until every tensor has been computed, and returns the first failure.
    fn wait(&self) -> Result<()>
    where
        Self: Sized,
    {
        tensors(self).into_iter().try_for_each(Tensor::wait_for_values)
    }

    /// As [`Tree::wait`], for async code under any executor. Reading the values afterwards does not
    /// wait for the computation.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// async fn total(x: &Tensor) -> gradlo::Result<f32> {
    ///     let sum = x.sum();
    ///     sum.ready().await?;
    ///     sum.item()
    /// }
    /// ```
    fn ready(&self) -> impl Future<Output = Result<()>> + Send + 'static
    where
        Self: Sized,
    {
        crate::tensor::ready(cloned(self))
    }
}

impl Tree for Tensor {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        walk.leaf(self, None);
    }

    fn visit_mut(&mut self, walk: &mut WalkMut) {
        walk.leaf(self, None);
    }

    fn duplicate(&self) -> Self {
        self.clone()
    }
}

/// One tree whose tensors are those of all `trees` along a new first axis, for `scan` or `vmap`.
/// Its [`Param`]s are new ones.
///
/// ```
/// # use gradlo::prelude::*;
/// let layers = [0, 1].map(|seed| Linear::new(&mut Rng::new(seed), 4, 4));
/// let (stacked, mut x) = (gradlo::tree::stack(&layers), Tensor::ones([4]));
/// let expected = layers[1].forward(&layers[0].forward(&x));
/// scan(&mut x, &stacked, |x, layer| *x = layer.forward(x));
/// assert!((x - expected).abs().max().item::<f32>()? < 1e-5);
/// assert_eq!(stacked.param_count(), 40);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[must_use]
#[track_caller]
pub fn stack<T: Tree>(trees: &[T]) -> T {
    let first = trees.first().ok_or_else(|| "needs at least one tree".to_string());
    let first = first.or_panic("tree::stack");
    trees.iter().try_for_each(|tree| check_alike(first, tree)).or_panic("tree::stack");
    let all: Vec<_> = trees.iter().map(|tree| tensors(tree)).collect();
    let stacked = |at: usize| Tensor::stack(all.iter().map(|own| own[at]), 0);
    refilled(first, (0..all[0].len()).map(stacked)).independent()
}

/// A tree of any type that can still be duplicated. Transformations work on these, so that little
/// of them is compiled anew for each user's type.
#[doc(hidden)]
pub trait AnyTree: Tree {
    fn boxed(&self) -> Box<dyn AnyTree>;
}

impl<T: Tree> AnyTree for T {
    fn boxed(&self) -> Box<dyn AnyTree> {
        Box::new(self.duplicate())
    }
}

pub(crate) fn tensors(tree: &dyn Tree) -> Vec<&Tensor> {
    Walk::unnamed(tree).leaves.into_iter().map(|leaf| leaf.tensor).collect()
}

pub(crate) fn cloned(tree: &dyn Tree) -> Vec<Tensor> {
    tensors(tree).into_iter().cloned().collect()
}

/// Puts the next of `tensors` at each leaf.
pub(crate) fn fill(tree: &mut dyn Tree, tensors: &mut dyn Iterator<Item = Tensor>) {
    WalkMut::run(tree, |tensor, _| *tensor = tensors.next().expect("one tensor for each leaf"));
}

/// A duplicate of `tree` that holds `tensors`.
pub(crate) fn refilled<T: Tree>(tree: &T, tensors: impl IntoIterator<Item = Tensor>) -> T {
    let mut copy = tree.duplicate();
    fill(&mut copy, &mut tensors.into_iter());
    copy
}

/// Checks that no parameter of the tree stands at two paths.
pub(crate) fn check_params(tree: &dyn Tree) -> Result<(), String> {
    // Paths are made only to report a mistake.
    param::check_distinct(&Walk::unnamed(tree).leaves)
        .or_else(|_| param::check_distinct(&Walk::named(tree).leaves))
}

/// How the structure of `after` differs from that of `before`, if it does.
fn structure_change(before: &dyn Tree, after: &dyn Tree) -> Option<String> {
    let outline = |tree| Walk::named(tree).outline(false);
    let differs = !Walk::unnamed(before).has_structure_of(&Walk::unnamed(after));
    differs.then(|| outline(before).change_to(&outline(after)))
}

/// Checks that a function changed nothing of `before` but its tensors.
pub(crate) fn check_unchanged(before: &dyn Tree, after: &dyn Tree) -> Result<(), String> {
    let advice =
        "Only tensors can change inside a transformation: make it a tensor, or change it outside";
    structure_change(before, after).map_or(Ok(()), |change| Err(format!("{change}. {advice}")))
}

/// Checks that two trees agree in structure, shapes and dtypes.
pub(crate) fn check_alike(a: &dyn Tree, b: &dyn Tree) -> Result<(), String> {
    let (plain_a, plain_b) = (Walk::unnamed(a), Walk::unnamed(b));
    let fit = |(a, b): (&Leaf, &Leaf)| a.tensor.ty().fits(b.tensor.ty());
    if plain_a.has_structure_of(&plain_b) && plain_a.leaves.iter().zip(&plain_b.leaves).all(fit) {
        return Ok(());
    }
    Err(Walk::named(a).outline(true).change_to(&Walk::named(b).outline(true)))
}
