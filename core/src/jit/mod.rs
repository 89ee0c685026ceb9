//! Compiles functions of trees.

mod function;
pub mod layout;
pub mod signature;
mod spec;
mod stage;
mod stager;

use std::marker::PhantomData;
use std::panic::Location;

use crate::tree::AnyTree;
use function::Function;
use layout::Layout;
use signature::{Signature, Traceable};
pub use spec::Spec;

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

/// What [`jit`], `replicate`, `pmap` and `shard_map` return. Name its type with [`Jit`]. It may be
/// shared between threads, and lives as long as what its function borrows.
///
/// Three of its methods take the function's arguments. For an argument by value they take
/// anything that converts into it, such as a number or a reference for a tensor.
///
/// - `call(…) -> Result<R>` starts a run and returns without waiting for it. Inside another
///   transformation, a `jit` function simply becomes part of that.
/// - `compile(…) -> Result<Cost>` prepares for such a call and says what it will [`Cost`]. It runs
///   nothing, so [placeholders](crate::Tensor::placeholder) will do.
/// - `stablehlo(…) -> Result<String>` gives the program's text, with the source line of each
///   operation.
#[must_use]
pub struct Compiled<'f, A, R> {
    function: Function<'f>,
    signature: PhantomData<fn(A) -> R>,
}

/// What one call of a compiled function needs on each device.
///
/// ```
/// # use gradlo::prelude::*;
/// let x = Tensor::placeholder([100, 100], DType::F32);
/// let cost = jit(|x: &Tensor| x.matmul(x)).compile(&x)?;
/// assert_eq!((cost.flops, cost.result_bytes), (2_000_000, 40_000));
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// The arithmetic operations on floats, before XLA simplifies them. A multiply-add is two, and
    /// a function such as `exp` is one. It counts every step of a `scan`, one step of a
    /// `while_loop`, and the dearer branch of a `cond`.
    pub flops: u64,
    /// The memory of the arguments.
    pub argument_bytes: u64,
    /// The memory of the results, apart from state that is updated in place.
    pub result_bytes: u64,
    /// The memory that XLA has planned for all values in between.
    pub temporary_bytes: u64,
}

impl<'f, A, R> Compiled<'f, A, R> {
    /// How often the function has been traced and compiled, or fetched from a cache of programs.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let double = jit(|x: Tensor| x * 2);
    /// for len in [3, 3, 4] {
    ///     double.call(Tensor::ones([len]))?;
    /// }
    /// assert_eq!(double.compile_count(), 2);
    /// assert_eq!(double.recompile_reason().unwrap(), "f32[3] has become f32[4]");
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    pub fn compile_count(&self) -> usize {
        self.function.history().count
    }

    /// How the arguments of the latest compilation differ from those of the one before it.
    pub fn recompile_reason(&self) -> Option<String> {
        self.function.history().reason.clone()
    }

    /// For a function that is meant to be traced for many shapes.
    #[doc(hidden)]
    pub fn without_warning(mut self) -> Self {
        self.function.warns = false;
        self
    }

    /// Compiles a function to run on many devices, as `layout` says.
    #[track_caller]
    #[doc(hidden)]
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

impl<A, R> std::fmt::Debug for Compiled<'_, A, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the {} at {}", self.function.name(), self.function.site)
    }
}
