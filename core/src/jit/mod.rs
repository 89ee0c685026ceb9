//! Compiles functions of trees.

mod function;
pub mod layout;
pub mod signature;
mod stage;

use std::marker::PhantomData;
use std::panic::Location;

use crate::tree::AnyTree;
use function::Function;
use layout::Layout;
use signature::{Signature, Traceable};

/// Compiles a function of up to five trees, each taken as `T`, `&T` or `&mut T`, that returns a
/// tree.
///
/// The function runs only to be traced: once for each new combination of shapes, dtypes and
/// structure of its arguments. Tensors that it captures are hidden arguments; anything else that it
/// reads is fixed when it is traced. A closure must state its argument types.
///
/// Tensors of a `&mut` argument that the function replaces are updated in place, unless something
/// else still holds them.
///
/// ```
/// # use gradlo::prelude::*;
/// let accumulate = jit(|total: &mut Tensor, x: Tensor| *total += x);
/// let mut total = Tensor::from(0.0);
/// for x in [1.0, 2.0, 3.0] {
///     accumulate.call(&mut total, x)?; // a number for a tensor compiles nothing new
/// }
/// assert_eq!(total.item::<f32>()?, 6.0);
/// assert!(accumulate.stablehlo(&mut total, 0.0)?.contains("stablehlo.add"));
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn jit<'f, A, R>(function: impl Traceable<A, R> + 'f) -> Compiled<'f, A, R> {
    Compiled::new(function, None)
}

/// The type of a compiled function, named by its signature.
///
/// ```
/// # use gradlo::prelude::*;
/// struct Server { predict: Jit<'static, fn(&Linear, Tensor) -> Tensor> }
///
/// let server = Server { predict: jit(|model: &Linear, x: Tensor| model.forward(&x)) };
/// ```
pub type Jit<'f, F> = Compiled<'f, <F as Signature>::Arguments, <F as Signature>::Result>;

/// What [`jit`], `replicate` and `pmap` return. Name its type with [`Jit`]. It may be shared
/// between threads, and lives as long as what its function borrows.
///
/// It has three methods, which take the function's arguments. For an argument by value they take
/// anything that converts into it, such as a number or a reference for a tensor.
///
/// - `call(…) -> Result<R>` starts a run and returns without waiting for it. Inside another
///   transformation, a `jit` function simply becomes part of that.
/// - `compile(…) -> Result<()>` prepares for such a call and runs nothing, so
///   [placeholders](crate::Tensor::placeholder) will do.
/// - `stablehlo(…) -> Result<String>` gives the program's text, with the source line of each
///   operation.
pub struct Compiled<'f, A, R> {
    function: Function<'f>,
    signature: PhantomData<fn(A) -> R>,
}

impl<'f, A, R> Compiled<'f, A, R> {
    /// Compiles a function to run on many devices, as `layout` says.
    #[track_caller]
    pub fn with_layout(layout: impl Layout, function: impl Traceable<A, R> + 'f) -> Self {
        Self::new(function, Some(Box::new(layout)))
    }

    #[track_caller]
    fn new(function: impl Traceable<A, R> + 'f, layout: Option<Box<dyn Layout>>) -> Self {
        Self {
            function: Function::new(function.erase(), layout, Location::caller()),
            signature: PhantomData,
        }
    }
}

/// The user's function on trees of any type. It takes those that it owns out of their slots.
type Body<'f> = dyn Fn(&mut [Option<Box<dyn AnyTree>>]) -> Box<dyn AnyTree> + Send + Sync + 'f;

/// One argument of a call.
enum Argument<'a> {
    Owned(&'a dyn AnyTree),
    Shared(&'a dyn AnyTree),
    Mutable(&'a mut dyn AnyTree),
}

impl Argument<'_> {
    fn tree(&self) -> &dyn AnyTree {
        match self {
            Self::Owned(tree) | Self::Shared(tree) => *tree,
            Self::Mutable(tree) => *tree,
        }
    }
}
