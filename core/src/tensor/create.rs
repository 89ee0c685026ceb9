//! Making tensors from Rust values.

use std::sync::LazyLock;

use bytemuck::Pod;

use super::{Data, Host, Tensor};
use crate::dtype::{Scalar, Sealed, with_element};
use crate::error::OrPanic;
use crate::shape::Type;
use crate::{DType, Element, Error, graph, ops};

/// A number, or nested arrays of numbers: what [`Tensor::new`] takes.
pub trait Values: Nested {}

impl<T: Nested> Values for T {}

pub trait Nested {
    type Element: Element;
    fn shape() -> Vec<usize>;
    fn append_to(self, values: &mut Vec<Self::Element>);
}

impl<T: Element> Nested for T {
    type Element = T;

    fn shape() -> Vec<usize> {
        Vec::new()
    }

    fn append_to(self, values: &mut Vec<T>) {
        values.push(self);
    }
}

impl<T: Nested, const N: usize> Nested for [T; N] {
    type Element = T::Element;

    fn shape() -> Vec<usize> {
        [vec![N], T::shape()].concat()
    }

    fn append_to(self, values: &mut Vec<T::Element>) {
        self.into_iter().for_each(|item| item.append_to(values));
    }
}

impl Tensor {
    /// A tensor of a number, or of nested arrays. The Rust type gives the dtype, so write
    /// `1.0f32` once for an f32 tensor.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let x = Tensor::new([[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]]);
    /// assert_eq!((x.shape(), x.dtype()), (&[2, 3][..], DType::F32));
    /// ```
    #[track_caller]
    pub fn new<V: Values>(values: V) -> Self {
        let mut flat = Vec::new();
        values.append_to(&mut flat);
        Self::from_vec(flat, V::shape())
    }

    /// A tensor of `shape` that takes over `values`, which are in row-major order.
    #[track_caller]
    pub fn from_vec<T: Element>(values: Vec<T>, shape: impl AsRef<[usize]>) -> Self {
        let ty = Type::new(T::DTYPE, shape.as_ref());
        ty.check_limits().or_panic("from_vec");
        assert!(
            ty.len() == values.len(),
            "from_vec: {ty} needs {} values, not {}",
            ty.len(),
            values.len()
        );
        Self::from_host(ty, Host::new(values))
    }

    /// Values that are written inside a trace are part of the traced function.
    fn from_host(ty: Type, host: Host) -> Self {
        Self::from_parts(ty, Data::Host(Host { is_literal: graph::is_tracing(), ..host }))
    }

    /// A tensor of `shape` whose values, zeros at first, `fill` writes in row-major order.
    ///
    /// This is the fastest way to make a large batch, since CPU devices read its memory in place.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let x = Tensor::from_fill([3], |values: &mut [f32]| values[1] = 1.0);
    /// assert_eq!(x.to_vec::<f32>()?, [0.0, 1.0, 0.0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[track_caller]
    pub fn from_fill<T: Element + Pod>(
        shape: impl AsRef<[usize]>,
        fill: impl FnOnce(&mut [T]),
    ) -> Self {
        let ty = Type::new(T::DTYPE, shape.as_ref());
        ty.check_limits().or_panic("from_fill");
        Self::written(ty, fill)
    }

    fn written<T: Pod>(ty: Type, fill: impl FnOnce(&mut [T])) -> Self {
        let host = Host::written(&ty, |bytes| {
            fill(bytemuck::cast_slice_mut(bytes));
            Ok(())
        });
        match host {
            Ok(host) => Self::from_host(ty, host),
            Err(error) => Self::failed(ty, error),
        }
    }

    /// A tensor of `shape` that holds `value` everywhere, and has its dtype.
    #[track_caller]
    pub fn full<T: Element>(shape: impl AsRef<[usize]>, value: T) -> Self {
        Self::filled(shape.as_ref(), Scalar::of(value))
    }

    /// An f32 tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: impl AsRef<[usize]>) -> Self {
        Self::full(shape, 0f32)
    }

    /// An f32 tensor of ones.
    #[track_caller]
    pub fn ones(shape: impl AsRef<[usize]>) -> Self {
        Self::full(shape, 1f32)
    }

    /// Zeros of this tensor's shape and dtype.
    #[track_caller]
    pub fn zeros_like(&self) -> Self {
        Self::filled(self.shape(), Scalar::zero(self.dtype())).widen(self.ty().varying)
    }

    /// The i32 values `0, 1, …, len - 1`.
    #[track_caller]
    pub fn arange(len: usize) -> Self {
        let end = i32::try_from(len).map_err(|_| format!("{len} is out of the range of i32"));
        let end = end.or_panic("arange");
        match graph::is_tracing() {
            true => ops::iota(DType::I32, &[len], 0),
            false => Self::from_vec((0..end).collect(), [len]),
        }
    }

    /// A tensor with a shape and a dtype but no values, to compile a function ahead of its data.
    #[track_caller]
    pub fn placeholder(shape: impl AsRef<[usize]>, dtype: DType) -> Self {
        let ty = Type::new(dtype, shape.as_ref());
        ty.check_limits().or_panic("placeholder");
        let site = std::panic::Location::caller();
        Self::failed(ty, Error::usage(format!("the placeholder from {site} has no values")))
    }

    /// A tensor of the same type without the values, to stand in a tree that is kept for its
    /// structure.
    pub(crate) fn hollow(&self) -> Self {
        static NO_VALUES: LazyLock<Error> =
            LazyLock::new(|| Error::usage("the tensor has no values"));
        Self::failed(self.ty().clone(), NO_VALUES.clone())
    }

    /// A user's number: written into a compiled function, and an argument of an eager operation.
    pub(crate) fn scalar(value: Scalar) -> Self {
        Self::from_host(Type::new(value.dtype, &[]), Host::new(value.bytes().to_vec()))
    }

    /// Outside a trace this fills host memory, which spares a compilation for each shape.
    #[track_caller]
    pub(crate) fn filled(shape: &[usize], value: Scalar) -> Self {
        let ty = Type::new(value.dtype, shape);
        ty.check_limits().or_panic("full");
        if graph::is_tracing() {
            return ops::constant(value).broadcast_to(shape);
        }
        with_element!(value.dtype, T => Self::written(ty, |values: &mut [<T as Sealed>::Bits]| {
            // Pages that stay untouched cost no memory.
            if value.bytes().iter().any(|&byte| byte != 0) {
                values.fill(bytemuck::pod_read_unaligned(value.bytes()));
            }
        }))
    }
}

/// With these alone, a bare `0.5` becomes f32 and a bare `1` becomes i32.
macro_rules! from_number {
    ($($type:ty),*) => {$(
        impl From<$type> for Tensor {
            #[track_caller]
            fn from(value: $type) -> Self {
                Self::new(value)
            }
        }
    )*};
}
from_number!(bool, i32, f32);

impl From<&Tensor> for Tensor {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone()
    }
}
