//! Sums, products, maxima and minima along axes.

use gradlo_kernels::Terms;

use super::operand::Fixed;
use crate::autodiff::tangent_of;
use crate::dtype::Scalar;
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, array, bind, fused, linear, nonlinear};
use crate::shape::{Dims, Type};
use crate::{Axes, DType, Tensor};

/// Each row gives a method that reduces some axes, and the name of the one that reduces all.
macro_rules! reductions {
    ($($(#[$doc:meta])* $all:ident, $along:ident: |$x:ident, $axes:ident| $body:expr;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[must_use]
            #[track_caller]
            pub fn $all(&self) -> Self {
                self.$along(&Vec::from_iter(0..self.ndim() as isize)[..])
            }

            #[doc = concat!("As [`Tensor::", stringify!($all), "`], along some axes.")]
            #[must_use]
            #[track_caller]
            pub fn $along(&self, axes: impl Axes) -> Self {
                let mut resolved = self.ty().axes(axes.axes()).or_panic(stringify!($all));
                resolved.sort_unstable();
                let ($x, $axes) = (self, &resolved[..]);
                fused!(($body).kept(self.ty(), &resolved, axes.keep_dims()))
            }
        )*}
    };
}
pub(super) use reductions;

reductions! {
    /// The sum of all elements. Booleans and integers of under 32 bits are summed in 32 bits, and
    /// f16 and bf16 accumulate in f32.
    ///
    /// Inside `replicate` or `pmap` it covers this device's part; `psum` adds those up.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([[1, 2], [3, 4]]).sum_along(0).to_vec::<i32>()?, [4, 6]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    sum, sum_along: |x, axes| x.to_summable().reduce(Reduction::Sum, axes);
    /// The product of all elements, with the dtype of [`Tensor::sum`].
    prod, prod_along: |x, axes| x.to_summable().reduce(Reduction::Product, axes);
    /// The largest element, or NaN if there is one. Ties share the gradient equally.
    max, max_along: |x, axes| x.reduce(Reduction::Max, axes);
    /// The smallest element, or NaN if there is one. Ties share the gradient equally.
    min, min_along: |x, axes| x.reduce(Reduction::Min, axes);
    /// Whether no element is zero or `false`.
    all, all_along: |x, axes| !(!x.cast(DType::Bool)).reduce(Reduction::Any, axes);
    /// Whether some element is not zero or `false`.
    any, any_along: |x, axes| x.cast(DType::Bool).reduce(Reduction::Any, axes);
    /// The i32 number of elements that are not zero or `false`.
    count_nonzero, count_nonzero_along:
        |x, axes| x.cast(DType::Bool).to_summable().reduce(Reduction::Sum, axes);
}

impl Tensor {
    /// `axes` are in rising order.
    #[track_caller]
    pub(super) fn reduce(&self, reduction: Reduction, axes: &[usize]) -> Self {
        match axes {
            [] => self.clone(),
            _ => bind(Reduce { reduction, axes: axes.into() }, &[self]),
        }
    }

    /// A result with the reduced axes of `input` put back at size 1, if `keep` says so.
    #[track_caller]
    pub(super) fn kept(&self, input: &Type, axes: &[usize], keep: bool) -> Self {
        let mut shape = input.shape.clone();
        axes.iter().for_each(|&axis| shape[axis] = 1);
        if keep { self.reshaped(&shape) } else { self.clone() }
    }
}

#[derive(Clone, Copy, Hash, PartialEq)]
pub(super) enum Reduction {
    Sum,
    Product,
    Max,
    Min,
    Any,
}

impl Reduction {
    pub fn combiner(self) -> &'static str {
        match self {
            Self::Sum => "stablehlo.add",
            Self::Product => "stablehlo.multiply",
            Self::Max => "stablehlo.maximum",
            Self::Min => "stablehlo.minimum",
            Self::Any => "stablehlo.or",
        }
    }

    pub fn combine(self, a: &Tensor, b: &Tensor) -> Tensor {
        match self {
            Self::Sum => a + b,
            Self::Product => a * b,
            Self::Max => a.maximum(b),
            Self::Min => a.minimum(b),
            Self::Any => a | b,
        }
    }

    /// The value that changes nothing.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum | Self::Any => Scalar::zero(dtype),
            Self::Product => Scalar::one(dtype),
            Self::Max => Scalar::lowest(dtype),
            Self::Min => Scalar::highest(dtype),
        }
    }

    /// Emits `stablehlo.reduce` or `stablehlo.reduce_window`.
    pub fn lower(
        self,
        code: &mut Lowering,
        name: &str,
        input: &Ssa,
        attributes: std::fmt::Arguments,
        result: &Type,
    ) -> Ssa {
        let emit = |code: &mut Lowering, inputs: &[&Ssa], result: &Type| {
            let start = code.constant(self.identity(result.dtype), &[]);
            code.reduction(name, &[inputs[0], &start], self.combiner(), attributes, result)
        };
        match self {
            Self::Sum | Self::Product => code.accumulating(&[input], result, emit),
            _ => emit(code, &[input], result),
        }
    }
}

/// The elements before, along and after some axes in rising order, if those are neighbours.
pub(super) fn around(shape: &[usize], axes: &[usize]) -> Option<[usize; 3]> {
    let (first, end) = (*axes.first()?, axes.last()? + 1);
    let parts = [&shape[..first], &shape[first..end], &shape[end..]];
    (end - first == axes.len()).then(|| parts.map(|sizes| sizes.iter().product()))
}

/// Whether a kernel takes such a sum faster than XLA, which can fuse what makes the terms.
pub(super) fn is_long_sum([outer, len, inner]: [usize; 3]) -> bool {
    // XLA takes a sum of up to 32 terms without holding them.
    let is_held = len > 32 || outer * len * inner <= 1 << 22;
    is_held
        && outer * len * inner >= 1 << 10
        && len >= if inner == 1 { 32 } else { 8 }
        && !(2..4).contains(&inner)
}

#[derive(Clone, Hash)]
pub(super) struct Reduce {
    pub reduction: Reduction,
    axes: Dims,
}

impl Reduce {
    /// Repeats a result along the reduced axes of `input`.
    fn spread(&self, result: &Tensor, input: &Type) -> Tensor {
        result.broadcast_in(&input.shape, input.other_axes(&self.axes))
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Option<Vec<Ssa>> {
        let sizes = around(&inputs[0].ty.shape, &self.axes).filter(|&sizes| is_long_sum(sizes))?;
        let results = [result.clone()];
        (self.reduction == Reduction::Sum).then(|| {
            code.float_kernel("sum", sizes, inputs, &results, |sizes, call| {
                gradlo_kernels::sum(
                    call.output(),
                    Terms::Plain(call.input(0)),
                    *sizes,
                    call.threads(),
                );
            })
        })?
    }

    /// XLA's CPU code for a maximum that keeps NaN is several times as slow as that for integers.
    fn extreme_by_bits(&self, x: &Tensor) -> Tensor {
        // Flipping the magnitude of negative numbers puts the bits in order, and undoes itself.
        let ordered = |bits: Tensor| &bits ^ ((&bits >> Fixed(31)) & Fixed(i32::MAX));
        let nan = if self.reduction == Reduction::Max { i32::MAX } else { i32::MIN };
        let keys = x.is_nan().select(Fixed(nan), ordered(x.reinterpreted(DType::I32)));
        ordered(keys.reduce(self.reduction, &self.axes)).reinterpreted(DType::F32)
    }

    /// The product by halves, whose derivative needs no division and so is right at zeros.
    fn product_by_halves(&self, x: &Tensor) -> Tensor {
        let mut rest = x.widened_float();
        for &axis in &self.axes {
            while rest.shape()[axis] != 1 {
                let half = rest.shape()[axis].div_ceil(2).max(1);
                let mut widths = vec![(0, 0); rest.ndim()];
                widths[axis].1 = 2 * half - rest.shape()[axis];
                let even = rest.padded(&widths, Scalar::one(rest.dtype()));
                rest = even.cut(axis, 0..half) * even.cut(axis, half..2 * half);
            }
        }
        rest.reduce(Reduction::Sum, &self.axes).cast(x.dtype())
    }
}

impl Primitive for Reduce {
    fn name(&self) -> &'static str {
        match self.reduction {
            Reduction::Sum => "sum",
            Reduction::Product => "prod",
            Reduction::Max => "max",
            Reduction::Min => "min",
            Reduction::Any => "any",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (ty, axes) = (inputs[0], &self.axes);
        let needs_element = matches!(self.reduction, Reduction::Max | Reduction::Min);
        let is_empty = axes.iter().any(|&axis| ty.shape[axis] == 0);
        ensure!(!(needs_element && is_empty), "{ty} is empty along {axes:?}");
        Ok(ty.with_shape(&ty.other_axes(axes).iter().map(|&axis| ty.shape[axis]).collect::<Dims>()))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.count(&inputs[0].ty, 1);
        if let Some(mut sum) = self.kernel(code, inputs, result) {
            return sum.remove(0);
        }
        let is_extreme = matches!(self.reduction, Reduction::Max | Reduction::Min);
        if is_extreme && result.dtype == DType::F32 && code.target.mesh.is_on_cpu() {
            return code.define(inputs, |x| self.extreme_by_bits(&x[0]));
        }
        let axes = format_args!("dimensions = {}", array(&self.axes));
        self.reduction.lower(code, "stablehlo.reduce", inputs[0], axes, result)
    }

    fn jvp(
        &self,
        inputs: &[Tensor],
        result: &Tensor,
        tangents: &[Option<Tensor>],
    ) -> Option<Tensor> {
        let (x, dx) = (&inputs[0], tangents[0].as_ref()?);
        match self.reduction {
            Reduction::Sum | Reduction::Any => linear(self, tangents),
            Reduction::Product => tangent_of(x, dx, |x| self.product_by_halves(x)),
            Reduction::Max | Reduction::Min => {
                let sum = |terms: &Tensor| terms.reduce(Reduction::Sum, &self.axes);
                let chosen = x.equal(self.spread(result, x.ty())).cast(x.dtype());
                Some(sum(&(dx * &chosen)) / sum(&chosen))
            }
        }
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        match self.reduction {
            Reduction::Sum => vec![Some(self.spread(cotangent, inputs[0].ty()))],
            _ => nonlinear(self.name()),
        }
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.get(0).reduce(self.reduction, &batch.axes(&self.axes))
    }
}
