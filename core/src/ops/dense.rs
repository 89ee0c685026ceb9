//! The dense layer's product as a composite, and its CPU kernel.

use std::sync::Arc;

use gradlo_kernels::Matrix;
use smallvec::smallvec;

use super::composite::{Composite, Whole};
use super::fusion::{Finish, Finishing};
use super::matmul::{self, Form};
use super::reduce::Reduction;
use crate::Tensor;
use crate::autodiff::{Backward, Pull};
use crate::error::{OrPanic, ensure};
use crate::graph::{self, Batch, Lowering, Ssa, Tensors, Types, bind};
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

/// If a traced tensor is `aᵀ · b`, as the gradient of a weight is, `a` and `b`.
pub(crate) fn factors(sum: &Tensor) -> Option<[Tensor; 2]> {
    let (op, inputs) = graph::producer(sum)?;
    let &Whole(Dense { form: Form::Left, bias: false }) = op.downcast()? else { return None };
    inputs.try_into().ok()
}

/// The tensor whose [`factors`] these are. All their leading axes count as rows.
pub(crate) fn from_factors([a, b]: [&Tensor; 2]) -> Tensor {
    bind(Whole(Dense::of(Form::Left)), &[a, b])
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

/// A product of two operands whose leading axes all count as rows. The bias is a third input.
#[derive(Clone, Copy, Hash)]
pub(super) struct Dense {
    pub form: Form,
    pub bias: bool,
}

impl Dense {
    fn of(form: Form) -> Self {
        Self { form, bias: false }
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
        self.own_kernel(code, inputs, &results[0])
    }
}

impl Finishing for Dense {
    fn own_finish(&self) -> Finish {
        Finish { bias: self.bias, ..Finish::default() }
    }

    fn has_kernel(&self, first: &Type, result: &Type) -> bool {
        first.len().saturating_mul(as_matrix(&result.shape)[1]) >= matmul::WORK_FROM
    }

    fn finished(
        &self,
        code: &mut Lowering,
        finish: Finish,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Option<Vec<Ssa>> {
        let name = finish.after(
            ["dense", "dense, left transposed", "dense, right transposed"][self.form as usize],
        );
        let flops = 2 * inputs[0].ty.len() * as_matrix(&results[0].shape)[1];
        code.counted(flops, |code| {
            code.float_kernel(
                &name,
                (self.form, finish),
                inputs,
                results,
                |(form, finish), call| {
                    let [a, b] = form.turned([0, 1].map(|at| {
                        let [rows, columns] = as_matrix(call.shape(at));
                        Matrix::new(call.input(at), rows, columns)
                    }));
                    gradlo_kernels::matmul(
                        call.output(),
                        a,
                        b,
                        finish.epilogue(call),
                        call.threads(),
                    );
                },
            )
        })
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
            _ => cotangent.reduce(Reduction::Sum, &Vec::from_iter(0..cotangent.ndim() - 1)),
        };
        wanted.iter().enumerate().map(|(at, wanted)| wanted.then(|| of_input(at))).collect()
    }
}
