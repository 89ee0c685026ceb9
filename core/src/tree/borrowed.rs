//! Trees that a transformation borrows, and lends on to the user's function.

use super::{Tree, check_unchanged, cloned, refilled};
use crate::Tensor;
use crate::graph::SiteGuard;

/// What a transformation hands to its function: `&T` or `&mut T` for a tree `T`, or a tuple of
/// those. What the function does to a `&mut T` is kept.
///
/// ```
/// # use gradlo::prelude::*;
/// let (x, y) = (Tensor::from(2.0), Tensor::from(3.0));
/// let (dx, dy) = grad((&x, &y), |(x, y)| x * y);
/// assert_eq!((dx.item::<f32>()?, dy.item::<f32>()?), (3.0, 2.0));
/// # Ok::<(), gradlo::Error>(())
/// ```
#[diagnostic::on_unimplemented(note = "pass `&tree`, `&mut tree`, or a tuple of those")]
pub trait Borrowed: Sealed {
    /// The tree, or the tuple of trees.
    type Tree: Tree;
    /// The same kinds of reference, as the function receives them.
    type Lent<'a>;
    #[doc(hidden)]
    fn copy(&self) -> Self::Tree;
    #[doc(hidden)]
    fn store(&mut self, tree: Self::Tree);
    #[doc(hidden)]
    fn lend(tree: &mut Self::Tree) -> Self::Lent<'_>;
}

pub trait Sealed {}

impl<T> Sealed for &T {}

impl<T> Sealed for &mut T {}

impl<T: Tree> Borrowed for &T {
    type Tree = T;
    type Lent<'a> = &'a T;

    fn copy(&self) -> T {
        T::duplicate(self)
    }

    fn store(&mut self, _: T) {}

    fn lend(tree: &mut T) -> &T {
        tree
    }
}

impl<T: Tree> Borrowed for &mut T {
    type Tree = T;
    type Lent<'a> = &'a mut T;

    fn copy(&self) -> T {
        T::duplicate(self)
    }

    fn store(&mut self, tree: T) {
        **self = tree;
    }

    fn lend(tree: &mut T) -> &mut T {
        tree
    }
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),*)),*) => {$(
        impl<$($name),*> Sealed for ($($name,)*) {}

        #[allow(clippy::unused_unit, unused_variables, reason = "for the empty tuple")]
        impl<$($name: Borrowed),*> Borrowed for ($($name,)*) {
            type Tree = ($($name::Tree,)*);
            type Lent<'a> = ($($name::Lent<'a>,)*);

            fn copy(&self) -> Self::Tree {
                ($(self.$index.copy(),)*)
            }

            fn store(&mut self, tree: Self::Tree) {
                $(self.$index.store(tree.$index);)*
            }

            fn lend(tree: &mut Self::Tree) -> Self::Lent<'_> {
                ($($name::lend(&mut tree.$index),)*)
            }
        }
    )*};
}
tuples!((), (A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3), (A 0, B 1, C 2, D 3, E 4));

/// Calls the user's function on a tree like `like` that holds `given`. Returns its result, and the
/// tensors that it left in the tree.
pub(crate) fn lend<B: Borrowed, R>(
    like: &B::Tree,
    given: &[Tensor],
    function: impl FnOnce(B::Lent<'_>) -> R,
) -> Result<(R, Vec<Tensor>), String> {
    let mut lent = refilled(like, given.iter().cloned());
    let result = {
        let _site = SiteGuard::lifted();
        function(B::lend(&mut lent))
    };
    check_unchanged(like, &lent)?;
    Ok((result, cloned(&lent)))
}
