//! The same elements in another shape or order of axes.

use crate::Tensor;
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, array, bind};
use crate::shape::{Dims, Type};
use crate::tensor::Data;

/// The shape that [`Tensor::reshape`] takes: an array, slice, vector or tuple of integers, of which
/// one may be -1. `()` is the shape of a scalar.
pub trait Sizes: ToSizes {}

impl<T: ToSizes> Sizes for T {}

pub trait ToSizes {
    /// The sizes, in a type that holds any of them.
    fn sizes(&self) -> Vec<i128>;
}

macro_rules! sizes {
    ($($integer:ty),*; $(($($name:ident $index:tt),*)),*) => {
        $(impl ToSizes for $integer {
            fn sizes(&self) -> Vec<i128> {
                vec![*self as i128]
            }
        })*
        $(impl<$($name: Sizes),*> ToSizes for ($($name,)*) {
            fn sizes(&self) -> Vec<i128> {
                <[Vec<i128>]>::concat(&[$(self.$index.sizes()),*])
            }
        })*
    };
}
sizes!(usize, isize, i32, i64; (), (A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3),
    (A 0, B 1, C 2, D 3, E 4));

impl<S: Sizes> ToSizes for &[S] {
    fn sizes(&self) -> Vec<i128> {
        self.iter().flat_map(S::sizes).collect()
    }
}

impl<S: Sizes, const N: usize> ToSizes for [S; N] {
    fn sizes(&self) -> Vec<i128> {
        self.as_slice().sizes()
    }
}

impl<S: Sizes> ToSizes for Vec<S> {
    fn sizes(&self) -> Vec<i128> {
        self.as_slice().sizes()
    }
}

impl Tensor {
    /// The same elements, in row-major order, in another shape. A size of -1 takes what is left.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let images = Tensor::zeros([5, 28, 28]);
    /// assert_eq!(images.reshape([-1, 784]).shape(), [5, 784]);
    /// assert_eq!(images.reshape((images.shape()[0], -1)).shape(), [5, 784]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn reshape(&self, shape: impl Sizes) -> Self {
        self.reshaped(&resolve(self.ty(), &shape.sizes()).or_panic("reshape"))
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this tensor.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::zeros([2, 3, 4]).transpose([0, -1, 1]).shape(), [2, 4, 3]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn transpose(&self, axes: impl AsRef<[isize]>) -> Self {
        bind(Transpose(self.ty().axes(axes.as_ref()).or_panic("transpose")), &[self])
    }

    /// As [`Tensor::transpose`], for an order that is known to be one.
    #[track_caller]
    pub(super) fn permuted(&self, order: &[usize]) -> Self {
        if order.is_sorted() { self.clone() } else { bind(Transpose(order.into()), &[self]) }
    }

    /// Undoes [`Tensor::permuted`].
    pub(super) fn unpermuted(&self, order: &[usize]) -> Self {
        let mut inverse = Dims::from(order);
        order.iter().enumerate().for_each(|(at, &axis)| inverse[axis] = at);
        self.permuted(&inverse)
    }

    /// Reshapes to a shape that is known to have as many elements.
    #[track_caller]
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Self {
        match self.data() {
            _ if shape == self.shape() => self.clone(),
            Data::Host(host) if !crate::graph::is_tracing() => {
                Self::from_parts(self.ty().with_shape(shape), Data::Host(host.clone()))
            }
            _ => bind(Reshape(shape.into()), &[self]),
        }
    }
}

fn resolve(ty: &Type, sizes: &[i128]) -> Result<Dims, String> {
    let free = sizes.iter().filter(|&&size| size == -1).count();
    ensure!(
        free <= 1 && sizes.iter().all(|&size| size >= -1),
        "{sizes:?} may have one -1, and no other negative size"
    );
    let given =
        sizes.iter().filter_map(|&size| usize::try_from(size).ok()).fold(1, usize::saturating_mul);
    let fits =
        if free == 0 { given == ty.len() } else { given > 0 && ty.len().is_multiple_of(given) };
    ensure!(fits, "the {} elements of {ty} do not fill the shape {sizes:?}", ty.len());
    let shape: Dims =
        sizes.iter().map(|&size| size.try_into().unwrap_or_else(|_| ty.len() / given)).collect();
    ty.with_shape(&shape).check_limits().map(|()| shape)
}

#[derive(Hash)]
struct Reshape(Dims);

impl Primitive for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_shape(&self.0))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.plain("stablehlo.reshape", inputs, result)
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(tangents[0].as_ref()?.reshaped(&self.0))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![Some(cotangent.reshaped(&inputs[0].ty().shape))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.get(0).reshaped(&batch.shape(&self.0))
    }
}

#[derive(Hash)]
pub(super) struct Transpose(Dims);

impl Transpose {
    /// Whether it only swaps the last two axes.
    pub fn is_of_matrices(&self) -> bool {
        matches!(self.0[..], [ref leading @ .., a, b] if leading.is_sorted() && [a, b] == [leading.len() + 1, leading.len()])
    }
}

impl Primitive for Transpose {
    fn name(&self) -> &'static str {
        "transpose"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (ty, axes) = (inputs[0], &self.0);
        ensure!(
            axes.len() == ty.rank(),
            "{axes:?} must name each of the {} axes of {ty}",
            ty.rank()
        );
        Ok(ty.with_shape(&axes.iter().map(|&axis| ty.shape[axis]).collect::<Dims>()))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.emit(
            "stablehlo.transpose",
            inputs,
            format_args!("permutation = {}", array(&self.0)),
            result,
        )
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(tangents[0].as_ref()?.permuted(&self.0))
    }

    fn transpose(&self, _: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![Some(cotangent.unpermuted(&self.0))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.get(0).permuted(&[&[0], &batch.axes(&self.0)[..]].concat())
    }
}
