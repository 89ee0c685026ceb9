//! What elementwise operations take, and how their operands are brought to one shape.

use std::borrow::Cow;

use smallvec::SmallVec;

use crate::dtype::{Scalar, Sealed};
use crate::error::OrPanic;
use crate::graph::{Fusion, Primitive, bind};
use crate::mesh::AxisSet;
use crate::shape;
use crate::{DType, Param, Tensor};

/// A tensor, a reference to one, or a Rust number, which takes the dtype of the other operand.
///
/// A number must be a value of that dtype: `0.5` does not go with an integer tensor, nor `300`
/// with a `u8` one. To the left of an operator, a number must be a literal, an `f64` or an `i32`.
pub trait Operand: ToTensor {}

impl<T: ToTensor> Operand for T {}

pub trait ToTensor {
    #[track_caller]
    fn to_tensor(&self, dtype: DType) -> Result<Cow<'_, Tensor>, String>;

    /// The dtype, if this has one of its own.
    fn own_dtype(&self) -> Option<DType> {
        None
    }
}

impl ToTensor for Tensor {
    fn to_tensor(&self, _: DType) -> Result<Cow<'_, Tensor>, String> {
        Ok(Cow::Borrowed(self))
    }

    fn own_dtype(&self) -> Option<DType> {
        Some(self.dtype())
    }
}

impl ToTensor for Param {
    fn to_tensor(&self, dtype: DType) -> Result<Cow<'_, Tensor>, String> {
        self.tensor().to_tensor(dtype)
    }

    fn own_dtype(&self) -> Option<DType> {
        Some(self.dtype())
    }
}

impl<T: ToTensor> ToTensor for &T {
    fn to_tensor(&self, dtype: DType) -> Result<Cow<'_, Tensor>, String> {
        T::to_tensor(self, dtype)
    }

    fn own_dtype(&self) -> Option<DType> {
        T::own_dtype(self)
    }
}

macro_rules! numbers {
    ($($type:ty => $element:ty),*) => {$(
        impl ToTensor for $type {
            fn to_tensor(&self, dtype: DType) -> Result<Cow<'_, Tensor>, String> {
                Ok(Cow::Owned(Tensor::scalar(Scalar::new((*self as $element).to_number(), dtype)?)))
            }
        }
    )*};
}
numbers!(bool => bool, i32 => i32, i64 => i64, u8 => u8, u32 => u32, u64 => u64, usize => u64,
    i8 => i8, i16 => i16, u16 => u16, isize => i64, f32 => f32, f64 => f64,
    half::f16 => half::f16, half::bf16 => half::bf16);

/// A number of gradlo's own, which is written into the program even where a user's would be an
/// argument. Use it only inside a trace or a fusion.
pub(crate) struct Fixed<T>(pub T);

impl<T: Sealed> ToTensor for Fixed<T> {
    fn to_tensor(&self, dtype: DType) -> Result<Cow<'_, Tensor>, String> {
        Ok(Cow::Owned(super::constant(Scalar::new(self.0.to_number(), dtype)?)))
    }
}

/// Applies an elementwise operation to two operands, of which at least one is a tensor.
#[track_caller]
pub(super) fn binary(op: impl Primitive, a: &dyn ToTensor, b: &dyn ToTensor) -> Tensor {
    let [a, b] = pair(a, b).or_panic(op.name());
    elementwise(op, &[&a, &b])
}

/// Two tensors of one dtype. Two numbers become f32.
#[track_caller]
pub(super) fn pair<'a>(
    a: &'a dyn ToTensor,
    b: &'a dyn ToTensor,
) -> Result<[Cow<'a, Tensor>; 2], String> {
    let dtype = a.own_dtype().or(b.own_dtype()).unwrap_or(DType::F32);
    let (a, b) = (a.to_tensor(dtype)?, b.to_tensor(dtype)?);
    a.ty().check_same_dtype(b.ty())?;
    Ok([a, b])
}

/// Broadcasts the inputs against each other, and applies the operation.
#[track_caller]
pub(super) fn elementwise(op: impl Primitive, inputs: &[&Tensor]) -> Tensor {
    if inputs.iter().all(|input| input.shape() == inputs[0].shape()) {
        return bind(op, inputs);
    }
    let types: SmallVec<[_; 3]> = inputs.iter().map(|input| input.ty()).collect();
    let shape = shape::broadcast_all(&types).or_panic(op.name());
    // Widening comes first, so that the sum over devices in a gradient is of the small shape.
    let varying: AxisSet = inputs.iter().map(|input| input.ty().varying).collect();
    let fusion = Fusion::open();
    let mut full = SmallVec::<[Tensor; 3]>::new();
    for input in inputs {
        full.push(input.widen(varying).broadcast_to(&shape));
    }
    fusion.close(bind(op, &full.iter().collect::<SmallVec<[_; 3]>>()))
}

/// Implements an operator, and its assigning form, for tensors and references to them.
macro_rules! operator {
    ($trait:ident::$method:ident, $assign_trait:ident::$assign:ident, $op:expr, $($left:ty),*) => {
        operator!(@right $trait::$method, $op, Tensor);
        operator!(@right $trait::$method, $op, &Tensor);
        operator!(@right $trait::$method, $op, &$crate::Param);
        $(
            operator!(@left $trait::$method, $op, $left, Tensor);
            operator!(@left $trait::$method, $op, $left, &Tensor);
            operator!(@left $trait::$method, $op, $left, &$crate::Param);
        )*
        impl<T: $crate::Operand> std::ops::$assign_trait<T> for Tensor {
            #[track_caller]
            fn $assign(&mut self, other: T) {
                *self = super::operand::binary($op, self, &other);
            }
        }
    };
    (@right $trait:ident::$method:ident, $op:expr, $tensor:ty) => {
        impl<T: $crate::Operand> std::ops::$trait<T> for $tensor {
            type Output = Tensor;
            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                super::operand::binary($op, &self, &other)
            }
        }
    };
    (@left $trait:ident::$method:ident, $op:expr, $number:ty, $tensor:ty) => {
        impl std::ops::$trait<$tensor> for $number {
            type Output = Tensor;
            #[track_caller]
            fn $method(self, other: $tensor) -> Tensor {
                super::operand::binary($op, &self, &other)
            }
        }
    };
}
pub(super) use operator;
