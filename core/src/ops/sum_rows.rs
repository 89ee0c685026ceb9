//! The gradient of a bias as a composite, and its CPU kernel.

use std::sync::Arc;

use gradlo_pjrt::ffi::{Call, Handler};
use smallvec::smallvec;

use super::composite::{Composite, Whole};
use super::reduce::Reduction;
use crate::autodiff::Backward;
use crate::graph::{Batch, Lowering, Op, Ssa, Tensors, Types, bind};
use crate::shape::Type;
use crate::{DType, Tensor};

/// The sum along all axes but the last.
pub(super) fn sum_rows(matrix: &Tensor) -> Tensor {
    bind(Whole(SumRows), &[matrix])
}

#[derive(Hash)]
pub(super) struct SumRows;

/// Sums of fewer elements are left to XLA.
const KERNEL_FROM: usize = 1 << 12;

impl Composite for SumRows {
    fn name(&self) -> &'static str {
        "sum_rows"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        Ok(smallvec![inputs[0].with_shape(&inputs[0].shape[inputs[0].rank() - 1..])])
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        smallvec![inputs[0].reduce(Reduction::Sum, &Vec::from_iter(0..inputs[0].ndim() - 1))]
    }

    fn backward(&self) -> Option<Arc<dyn Backward>> {
        None
    }

    fn batch(&self, _: &Batch) -> Option<Tensors> {
        None
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        code.target.kernel_threads?;
        let wins = results[0].dtype == DType::F32 && inputs[0].ty.len() >= KERNEL_FROM;
        wins.then(|| vec![code.kernel(Self::NAME, inputs, &[], &results[0])])
    }

    fn fuse(&self, _: &dyn Op) -> Option<Arc<dyn Op>> {
        None
    }
}

impl Handler for SumRows {
    const NAME: &'static str = "gradlo_sum_rows";

    fn run(mut call: Call<'_>) {
        gradlo_kernels::sum_rows(call.output(), call.input(0).1);
    }
}
