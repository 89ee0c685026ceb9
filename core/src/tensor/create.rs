//! Making tensors from Rust values.

use std::sync::LazyLock;

use bytemuck::Pod;

use super::{Data, Host, Tensor};
use crate::dtype::{Scalar, Sealed, with_element};
use crate::error::OrPanic;
use crate::shape::Type;
use crate::{DType, Element, Error, Operand, graph, ops};

/// A number, or nested arrays of numbers: what [`Tensor::new`] takes.
pub trait Values: Nested {}

impl<T: Nested> Values for T {}

pub trait Nested {
    type Element: Element;
    fn shape() -> Vec<usize>;
    fn append_to(self, values: &mut Vec<Self::Element>);
    fn from_flat(values: &[Self::Element]) -> Self;
}

impl<T: Element> Nested for T {
    type Element = T;

    fn shape() -> Vec<usize> {
        Vec::new()
    }

    fn append_to(self, values: &mut Vec<T>) {
        values.push(self);
    }

    fn from_flat(values: &[T]) -> Self {
        values[0]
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

    fn from_flat(values: &[T::Element]) -> Self {
        std::array::from_fn(|at| {
            T::from_flat(&values[at * (values.len() / N)..][..values.len() / N])
        })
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

    /// As [`Tensor::from_vec`], with a copy of `values`.
    #[track_caller]
    pub fn from_slice<T: Element>(values: &[T], shape: impl AsRef<[usize]>) -> Self {
        Self::from_vec(values.to_vec(), shape)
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
        if graph::is_tracing() && !graph::is_staging() {
            return Self::new(value).broadcast_to(shape);
        }
        Self::filled(shape.as_ref(), Scalar::of(value))
    }

    /// An f32 tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: impl AsRef<[usize]>) -> Self {
        Self::filled(shape.as_ref(), Scalar::of(0f32))
    }

    /// An f32 tensor of ones.
    #[track_caller]
    pub fn ones(shape: impl AsRef<[usize]>) -> Self {
        Self::filled(shape.as_ref(), Scalar::of(1f32))
    }

    /// Zeros of this tensor's shape and dtype.
    #[must_use]
    #[track_caller]
    pub fn zeros_like(&self) -> Self {
        Self::zeros_of(self.ty())
    }

    /// Ones of this tensor's shape and dtype.
    #[must_use]
    #[track_caller]
    pub fn ones_like(&self) -> Self {
        Self::filled(self.shape(), Scalar::one(self.dtype())).widen(self.ty().varying)
    }

    /// A tensor of this one's shape and dtype that holds `value`, which broadcasts to it.
    #[must_use]
    #[track_caller]
    pub fn full_like(&self, value: impl Operand) -> Self {
        let value = value.to_tensor(self.dtype()).or_panic("full_like");
        self.ty().check_same_dtype(value.ty()).or_panic("full_like");
        value.broadcast_to(self.shape())
    }

    /// The f32 identity matrix of `size` rows and columns.
    #[track_caller]
    pub fn eye(size: usize) -> Self {
        Type::new(DType::I64, &[size, size]).check_limits().or_panic("eye");
        let along = |axis| ops::iota(DType::I64, &[size, size], axis);
        let _site = graph::SiteGuard::caller();
        graph::fused!(along(0).equal(along(1)).cast(DType::F32))
    }

    /// `len` f32 values at equal distances, from `first` to `last`.
    #[track_caller]
    pub fn linspace(first: f64, last: f64, len: usize) -> Self {
        Type::new(DType::F32, &[len]).check_limits().or_panic("linspace");
        Self::from_fill([len], |values: &mut [f32]| {
            for (at, value) in values.iter_mut().enumerate() {
                let share = at as f64 / (len - 1).max(1) as f64;
                *value = (first * (1.0 - share) + last * share) as f32;
            }
        })
    }

    #[track_caller]
    pub(crate) fn zeros_of(ty: &Type) -> Self {
        Self::filled(&ty.shape, Scalar::zero(ty.dtype)).widen(ty.varying)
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
        Self::without_values(ty, std::panic::Location::caller())
    }

    pub(crate) fn without_values(ty: Type, site: graph::Site) -> Self {
        let ty = Type::new(ty.dtype, &ty.shape);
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
