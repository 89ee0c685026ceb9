//! Running sums, products, maxima and minima along an axis.

use super::reduce::Reduction;
use crate::Tensor;
use crate::autodiff::tangent_of;
use crate::error::OrPanic;
use crate::graph::{
    Batch, Input, Lowering, Primitive, Ssa, array, bind, fused, linear, nonlinear, table,
};
use crate::shape::Type;

impl Tensor {
    /// The sum of each element and all before it along `axis`, with the dtype of [`Tensor::sum`].
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([1, 2, 3]).cumsum(0).to_vec::<i32>()?, [1, 3, 6]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Self {
        fused!(self.to_summable().accumulated("cumsum", Reduction::Sum, axis))
    }

    /// As [`Tensor::cumsum`], with products.
    #[must_use]
    #[track_caller]
    pub fn cumprod(&self, axis: isize) -> Self {
        fused!(self.to_summable().accumulated("cumprod", Reduction::Product, axis))
    }

    /// The largest of each element and all before it along `axis`. Ties share the gradient.
    #[must_use]
    #[track_caller]
    pub fn cummax(&self, axis: isize) -> Self {
        self.accumulated("cummax", Reduction::Max, axis)
    }

    /// The smallest of each element and all before it along `axis`. Ties share the gradient.
    #[must_use]
    #[track_caller]
    pub fn cummin(&self, axis: isize) -> Self {
        self.accumulated("cummin", Reduction::Min, axis)
    }

    #[track_caller]
    fn accumulated(&self, name: &'static str, reduction: Reduction, axis: isize) -> Self {
        let axis = self.ty().axis(axis).or_panic(name);
        bind(Cumulative { name, reduction, axis, is_reversed: false }, &[self])
    }
}

#[derive(Clone, Copy, Hash)]
struct Cumulative {
    name: &'static str,
    reduction: Reduction,
    axis: usize,
    /// Only the transpose of a sum is.
    is_reversed: bool,
}

impl Cumulative {
    /// The same in log₂ n rounds of elementwise operations, which have derivatives.
    fn by_doubling(&self, x: &Tensor) -> Tensor {
        let (axis, size) = (self.axis, x.shape()[self.axis]);
        let (mut so_far, mut reach) = (x.clone(), 1);
        while reach < size {
            let (earlier, later) =
                (so_far.cut(axis, 0..size - reach), so_far.cut(axis, reach..size));
            let parts = [so_far.cut(axis, 0..reach), self.reduction.combine(&earlier, &later)];
            (so_far, reach) = (Tensor::concat(&parts, axis as isize), 2 * reach);
        }
        so_far
    }
}

impl Primitive for Cumulative {
    fn name(&self) -> &'static str {
        self.name
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    /// XLA knows this form, and computes it in linear time.
    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let size = result.shape[self.axis];
        let (mut window, mut padding) = (vec![1; result.rank()], vec![[0, 0]; result.rank()]);
        (window[self.axis], padding[self.axis][usize::from(self.is_reversed)]) = (size, size - 1);
        let attributes =
            format_args!("window_dimensions = {}, padding = {}", array(&window), table(&padding));
        code.count(result, 1);
        self.reduction.lower(code, "stablehlo.reduce_window", inputs[0], attributes, result)
    }

    fn jvp(&self, inputs: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        match self.reduction {
            Reduction::Sum => linear(self, tangents),
            _ => tangent_of(&inputs[0], tangents[0].as_ref()?, |x| self.by_doubling(x)),
        }
    }

    fn transpose(&self, _: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        if self.reduction != Reduction::Sum {
            nonlinear(self.name);
        }
        vec![Some(bind(Self { is_reversed: !self.is_reversed, ..*self }, &[cotangent]))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self { axis: self.axis + 1, ..*self })
    }
}
