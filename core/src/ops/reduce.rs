//! Sums and maxima along axes.

use crate::dtype::Scalar;
use crate::error::{OrPanic, ensure};
use crate::graph::{Fusion, Input, Lowering, Primitive, Ssa, array, bind, nonlinear};
use crate::shape::{Dims, Type};
use crate::{Axes, Tensor};

impl Tensor {
    /// The sum of all elements. Booleans and integers of under 32 bits are summed in 32 bits.
    ///
    /// Inside `replicate` or `pmap` it covers this device's part; `psum` adds those up.
    #[track_caller]
    pub fn sum(&self) -> Self {
        self.sum_along(&self.all_axes()[..])
    }

    /// As [`Tensor::sum`], along some axes.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([[1, 2], [3, 4]]).sum_along(0).to_vec::<i32>()?, [4, 6]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[track_caller]
    pub fn sum_along(&self, axes: impl Axes) -> Self {
        let fusion = Fusion::open();
        fusion.close(self.to_summable().reduce_along(Reduction::Sum, &axes))
    }

    /// The largest element, or NaN if there is one. Ties share the gradient equally.
    #[track_caller]
    pub fn max(&self) -> Self {
        self.max_along(&self.all_axes()[..])
    }

    /// As [`Tensor::max`], along some axes.
    #[track_caller]
    pub fn max_along(&self, axes: impl Axes) -> Self {
        let fusion = Fusion::open();
        fusion.close(self.reduce_along(Reduction::Max, &axes))
    }

    pub(super) fn all_axes(&self) -> Vec<isize> {
        (0..self.ndim() as isize).collect()
    }

    #[track_caller]
    fn reduce_along(&self, reduction: Reduction, axes: &dyn Axes) -> Self {
        let mut resolved = self.ty().axes(axes.axes()).or_panic(reduction.name());
        resolved.sort_unstable();
        let mut kept = self.ty().shape.clone();
        resolved.iter().for_each(|&axis| kept[axis] = 1);
        let reduced = self.reduce(reduction, resolved);
        if axes.keep_dims() { reduced.reshaped(&kept) } else { reduced }
    }

    /// `axes` are in rising order.
    #[track_caller]
    pub(super) fn reduce(&self, reduction: Reduction, axes: Dims) -> Self {
        if axes.is_empty() { self.clone() } else { bind(Reduce { reduction, axes }, &[self]) }
    }
}

#[derive(Clone, Copy, Hash, PartialEq)]
pub(super) enum Reduction {
    Sum,
    Max,
}

impl Reduction {
    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Max => "max",
        }
    }
}

#[derive(Hash)]
struct Reduce {
    reduction: Reduction,
    axes: Dims,
}

impl Reduce {
    fn other_axes(&self, ty: &Type) -> Dims {
        (0..ty.rank()).filter(|axis| !self.axes.contains(axis)).collect()
    }

    /// Repeats a result along the reduced axes of `input`.
    fn spread(&self, result: &Tensor, input: &Type) -> Tensor {
        result.broadcast_in(&input.shape, self.other_axes(input))
    }
}

impl Primitive for Reduce {
    fn name(&self) -> &'static str {
        self.reduction.name()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let ty = inputs[0];
        let is_empty = self.axes.iter().any(|&axis| ty.shape[axis] == 0);
        ensure!(
            self.reduction == Reduction::Sum || !is_empty,
            "{ty} is empty along {:?}",
            self.axes
        );
        Ok(ty.with_shape(&self.other_axes(ty).iter().map(|&axis| ty.shape[axis]).collect::<Dims>()))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let (start, combiner) = match self.reduction {
            Reduction::Sum => (Scalar::zero(result.dtype), "stablehlo.add"),
            Reduction::Max => (Scalar::lowest(result.dtype), "stablehlo.maximum"),
        };
        let start = code.constant(start, &[]);
        let axes = format_args!("dimensions = {}", array(&self.axes));
        code.reduction("stablehlo.reduce", &[inputs[0], &start], combiner, axes, result)
    }

    fn jvp(
        &self,
        inputs: &[Tensor],
        result: &Tensor,
        tangents: &[Option<Tensor>],
    ) -> Option<Tensor> {
        let (x, dx) = (&inputs[0], tangents[0].as_ref()?);
        let sum = |terms: &Tensor| terms.reduce(Reduction::Sum, self.axes.clone());
        Some(match self.reduction {
            Reduction::Sum => sum(dx),
            Reduction::Max => {
                let chosen = x.equal(self.spread(result, x.ty())).cast(x.dtype());
                sum(&(dx * &chosen)) / sum(&chosen)
            }
        })
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        match self.reduction {
            Reduction::Sum => vec![Some(self.spread(cotangent, inputs[0].ty()))],
            Reduction::Max => nonlinear(self.name()),
        }
    }
}
