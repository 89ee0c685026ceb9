//! The Rust signatures that can be compiled.
//!
//! Each mix of `T`, `&T` and `&mut T` has impls of its own. One generic impl would move a `&mut`
//! that the caller holds in a variable, where a plain parameter reborrows it.

// `fn(&T)` and `fn(T)` are different types, since only the first has a lifetime of its own.
#![allow(coherence_leak_check)]

use std::any::Any;
use std::marker::PhantomData;

use super::{Argument, Body, Compiled, Cost};
use crate::tree::AnyTree;
use crate::{Result, Tree};

/// Marks an argument that is taken by value.
pub struct Owned<T>(PhantomData<T>);
/// Marks an argument that is taken as `&T`.
pub struct Shared<T>(PhantomData<T>);
/// Marks an argument that is taken as `&mut T`.
pub struct Mutable<T>(PhantomData<T>);

/// A function that can be compiled. `A` is a tuple of markers for its arguments.
#[diagnostic::on_unimplemented(
    message = "gradlo cannot compile this function",
    note = "it must be `Fn + Send + Sync`, take at most five trees, each as `T`, `&T` or `&mut \
            T`, and return a tree",
    note = "a closure must state the types of its arguments, and a type of your own needs \
            `#[derive(Tree)]`"
)]
pub trait Traceable<A, R>: Send + Sync {
    #[doc(hidden)]
    fn erase<'f>(self) -> Box<Body<'f>>
    where
        Self: 'f;
}

/// A function pointer type, as a name for a signature.
pub trait Signature {
    /// A tuple of markers.
    type Arguments;
    /// What the function returns.
    type Result;
}

type Slot = Option<Box<dyn AnyTree>>;

fn unboxed<T: Tree>(tree: Box<dyn AnyTree>) -> T {
    *(tree as Box<dyn Any>).downcast().expect("the signature fixes the type")
}

fn lent<T: Tree>(slot: &mut Slot) -> &mut T {
    slot.as_mut()
        .and_then(|tree| (&mut **tree as &mut dyn Any).downcast_mut())
        .expect("the signature fixes the type")
}

/// What differs between the three ways to pass an argument.
macro_rules! passing {
    (Owned type $T:ident) => { $T };
    (Shared type $T:ident) => { &$T };
    (Mutable type $T:ident) => { &mut $T };
    (Owned parameter $T:ident) => { impl Into<$T> };
    ($mode:ident parameter $T:ident) => { passing!($mode type $T) };
    (Owned argument $name:ident $T:ident) => { Argument::Owned(&Into::<$T>::into($name)) };
    ($mode:ident argument $name:ident $T:ident) => { Argument::$mode($name) };
    (Owned take $slot:ident) => { unboxed($slot.take().expect("each slot is taken once")) };
    ($mode:ident take $slot:ident) => { lent($slot) };
}

macro_rules! signature {
    ($($mode:ident $name:ident $T:ident,)*) => {
        #[doc(hidden)]
        impl<F, $($T: Tree,)* R: Tree> Traceable<($($mode<$T>,)*), R> for F
        where
            F: Fn($(passing!($mode type $T)),*) -> R + Send + Sync,
        {
            fn erase<'f>(self) -> Box<Body<'f>> where Self: 'f {
                Box::new(move |slots| {
                    let [$($name),*] = slots else { unreachable!("the signature fixes the count") };
                    Box::new(self($(passing!($mode take $name)),*))
                })
            }
        }

        #[doc(hidden)]
        impl<$($T,)* R> Signature for fn($(passing!($mode type $T)),*) -> R {
            type Arguments = ($($mode<$T>,)*);
            type Result = R;
        }

        #[doc(hidden)]
        impl<$($T: Tree,)* R: Tree> Compiled<'_, ($($mode<$T>,)*), R> {
            /// Starts a run, and returns its result without waiting for it.
            pub fn call(&self, $($name: passing!($mode parameter $T)),*) -> Result<R> {
                self.function.call(&mut [$(passing!($mode argument $name $T)),*]).map(unboxed)
            }

            /// Compiles for arguments of these shapes, and runs nothing.
            pub fn compile(&self, $($name: passing!($mode parameter $T)),*) -> Result<Cost> {
                self.function.compile(&[$(passing!($mode argument $name $T)),*])
            }

            /// The program for arguments of these shapes, as StableHLO text.
            pub fn stablehlo(&self, $($name: passing!($mode parameter $T)),*) -> Result<String> {
                self.function.stablehlo(&[$(passing!($mode argument $name $T)),*])
            }
        }
    };
}

/// Implements the signature so far, and all that go on from it.
macro_rules! signatures {
    ([$($done:tt)*]) => { signature!($($done)*); };
    ([$($done:tt)*] $name:ident $T:ident $($rest:tt)*) => {
        signature!($($done)*);
        signatures!([$($done)* Owned $name $T,] $($rest)*);
        signatures!([$($done)* Shared $name $T,] $($rest)*);
        signatures!([$($done)* Mutable $name $T,] $($rest)*);
    };
}
signatures!([] a A b B c C d D e E);
