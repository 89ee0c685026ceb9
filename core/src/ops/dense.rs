//! The dense layer's product as a composite, and its CPU kernel.

use std::sync::Arc;

use gradlo_kernels::{Epilogue, Matrix};
use gradlo_pjrt::ffi::{Call, Handler};
use smallvec::smallvec;

use super::composite::{Composite, Whole};
use super::matmul::{self, Form};
use super::relu::{Gate, Relu};
use super::sum_rows::sum_rows;
use crate::Tensor;
use crate::autodiff::{Backward, Pull};
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Lowering, Op, Ssa, Tensors, Types, bind};
use crate::shape::Type;

/// `x · weight + bias`, from `[…, inputs]`, `[inputs, outputs]` and `[outputs]` to `[…, outputs]`.
///
/// ```
/// # use gradlo::prelude::*;
/// let (x, weight) = (Tensor::new([[1.0f32, 2.0]]), Tensor::new([[3.0f32], [4.0]]));
/// let y = gradlo::nn::dense(&x, &weight, Some(&Tensor::new([0.5f32])));
/// assert_eq!(y.item::<f32>()?, 11.5);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn dense(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    check(x.ty(), weight.ty(), bias.map(Tensor::ty)).or_panic("dense");
    let inputs: Vec<_> = [x, weight].into_iter().chain(bias).collect();
    bind(Whole(Dense { bias: bias.is_some(), ..Dense::of(Form::Plain) }), &inputs)
}

/// `x · weightᵀ` for a `weight` of `[outputs, inputs]`, which is not copied.
#[track_caller]
pub fn dense_transposed(x: &Tensor, weight: &Tensor) -> Tensor {
    let turned: Vec<_> = weight.shape().iter().rev().copied().collect();
    check(x.ty(), &weight.ty().with_shape(&turned), None).or_panic("dense");
    bind(Whole(Dense::of(Form::Right)), &[x, weight])
}

fn check(x: &Type, weight: &Type, bias: Option<&Type>) -> Result<(), String> {
    ensure!(weight.rank() == 2, "the weight {weight} is not a matrix");
    matmul::check(x, weight)?;
    if let Some(bias) = bias {
        weight.check_same_dtype(bias)?;
        ensure!(
            bias.shape[..] == weight.shape[1..],
            "the bias {bias} does not fit the weight {weight}"
        );
    }
    x.check_float()
}

/// A product of two operands whose leading axes all count as rows, and then what the flags name,
/// in their order. The bias and the gate are further inputs.
#[derive(Clone, Copy, Hash)]
pub(super) struct Dense {
    form: Form,
    bias: bool,
    relu: bool,
    gate: bool,
}

impl Dense {
    fn of(form: Form) -> Self {
        Self { form, bias: false, relu: false, gate: false }
    }
}

/// The rows and columns of an operand.
pub(super) fn as_matrix(shape: &[usize]) -> [usize; 2] {
    let (columns, leading) = shape.split_last().expect("an operand has an axis");
    [leading.iter().product(), *columns]
}

impl Composite for Dense {
    fn name(&self) -> &'static str {
        "dense"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        let (a, b) = (inputs[0], as_matrix(&inputs[1].shape));
        let (leading, last) = a.shape.split_at(a.rank() - 1);
        Ok(smallvec![a.with_shape(&match self.form {
            Form::Plain => [leading, &[b[1]]].concat(),
            Form::Left => [last, &[b[1]]].concat(),
            Form::Right => [leading, &[b[0]]].concat(),
        })])
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        let result = self.infer(&[inputs[0].ty(), inputs[1].ty()]).or_panic("dense");
        let [a, b] = [0, 1].map(|at| inputs[at].reshaped(&as_matrix(inputs[at].shape())));
        let mut y = self.form.dot(&a, &b).reshaped(&result[0].shape);
        if self.bias {
            y += &inputs[2];
        }
        if self.relu {
            y = y.relu();
        }
        if self.gate {
            y = y.gated(&inputs[inputs.len() - 1]);
        }
        smallvec![y]
    }

    fn backward(&self) -> Option<Arc<dyn Backward>> {
        Some(Arc::new(*self))
    }

    fn batch(&self, batch: &Batch) -> Option<Tensors> {
        // The examples are only more rows, if they share all else.
        let (x, shared) = batch.inputs.split_first()?;
        let inputs: Vec<_> = [x].into_iter().chain(shared).map(|input| &input.tensor).collect();
        let stays_whole = self.form != Form::Left && shared.iter().all(|input| !input.is_mapped);
        stays_whole.then(|| smallvec![bind(Whole(*self), &inputs)])
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        let columns = as_matrix(&results[0].shape)[1];
        let work = inputs[0].ty.len().saturating_mul(columns);
        let flags =
            [("bias", self.bias.into()), ("relu", self.relu.into()), ("gate", self.gate.into())];
        let product = self.form.kernel(code, Self::NAME, inputs, &flags, work, &results[0])?;
        code.count(&inputs[0].ty, 2 * columns);
        Some(vec![product])
    }

    fn fuse(&self, next: &dyn Op) -> Option<Arc<dyn Op>> {
        let (relu, gate) = (next.downcast::<Relu>().is_some(), next.downcast::<Gate>().is_some());
        let fused = Self { relu: relu || self.relu, gate, ..*self };
        (!self.gate && (relu || gate)).then(|| Arc::new(Whole(fused)) as _)
    }
}

impl Backward for Dense {
    fn cotangents(&self, &Pull { inputs, cotangents, wanted, .. }: &Pull) -> Vec<Option<Tensor>> {
        let cotangent = cotangents[0].as_ref().expect("a node without cotangents is skipped");
        let product =
            |(form, operands): (Form, [&Tensor; 2])| bind(Whole(Self::of(form)), &operands);
        let of_input = |at| match at {
            0 => product(self.form.toward_a(&inputs[1], cotangent)),
            1 => product(self.form.toward_b(&inputs[0], cotangent)),
            _ => sum_rows(cotangent),
        };
        wanted.iter().enumerate().map(|(at, wanted)| wanted.then(|| of_input(at))).collect()
    }
}

impl Handler for Dense {
    const NAME: &'static str = "gradlo_dense";

    fn run(mut call: Call<'_>) {
        let out = call.output();
        let flag = |name| call.attribute(name) != 0;
        let matrix = |at, transpose| {
            let (shape, values) = call.input(at);
            let [rows, columns] = as_matrix(shape);
            let matrix = Matrix::new(values, rows, columns);
            if flag(transpose) { matrix.transposed() } else { matrix }
        };
        let bias = flag("bias").then(|| call.input(2).1);
        let gate = flag("gate").then(|| call.input(2 + usize::from(bias.is_some())).1);
        let epilogue = Epilogue { bias, relu: flag("relu"), gate };
        let threads = call.attribute("threads") as usize;
        gradlo_kernels::matmul(
            out,
            matrix(0, "transpose_a"),
            matrix(1, "transpose_b"),
            epilogue,
            threads,
        );
    }
}
