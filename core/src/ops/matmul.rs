//! The matrix product.

use gradlo_kernels::Matrix;

use super::{add_tangents, dense};
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Fusion, Input, Lowering, Primitive, Ssa, bind, nonlinear};
use crate::shape::{self, Dims, Type};
use crate::{DType, Tensor};

impl Tensor {
    /// The matrix product `[…, m, k] · […, k, n] → […, m, n]`, as in NumPy: leading axes
    /// broadcast, and a vector stands for a row on the left and a column on the right.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let product = Tensor::new([[1, 2], [3, 4]]).matmul(&Tensor::new([1, 10]));
    /// assert_eq!(product.to_vec::<i32>()?, [21, 43]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        let batch = check(self.ty(), other.ty()).or_panic("matmul");
        if other.ndim() == 2 && self.dtype().is_float() {
            return dense(self, other, None);
        }
        let k = self.shape()[self.ndim() - 1];
        let m = self.ndim().checked_sub(2).map(|axis| self.shape()[axis]);
        let n = (other.ndim() > 1).then(|| other.shape()[other.ndim() - 1]);
        let varying = self.ty().varying | other.ty().varying;

        let fusion = Fusion::open();
        let a = self.widen(varying).broadcast_to([&batch[..], &[m.unwrap_or(1), k]].concat());
        let b = if n.is_some() { other.clone() } else { other.reshaped(&[k, 1]) };
        let b = b.widen(varying).broadcast_to([&batch[..], &[k, n.unwrap_or(1)]].concat());
        let shape: Dims = batch.into_iter().chain(m).chain(n).collect();
        fusion.close(Form::Plain.dot(&a, &b).reshaped(&shape))
    }
}

/// The leading sizes of the product, or why there is none.
pub(super) fn check(a: &Type, b: &Type) -> Result<Dims, String> {
    a.check_same_dtype(b)?;
    let cannot = |why: &str| format!("cannot multiply {a} by {b}: {why}");
    ensure!(a.dtype != DType::Bool, "{}", cannot("cast them to numbers first"));
    ensure!(a.rank() > 0 && b.rank() > 0, "{}", cannot("use `*` for a scalar"));
    let (a_batch, b_batch) = (a.rank().saturating_sub(2), b.rank().saturating_sub(2));
    let (left, right) = (a.shape[a.rank() - 1], b.shape[b_batch]);
    ensure!(left == right, "{}", cannot(&format!("the inner sizes {left} and {right} differ")));
    shape::broadcast(&a.shape[..a_batch], &b.shape[..b_batch])
        .ok_or_else(|| cannot("the leading sizes differ"))
}

/// Which operand of a product is transposed. The derivatives of these three need no other.
#[derive(Clone, Copy, Hash, PartialEq)]
pub(super) enum Form {
    /// a · b
    Plain,
    /// aᵀ · b
    Left,
    /// a · bᵀ
    Right,
}

impl Form {
    /// The product of operands with equal leading sizes.
    #[track_caller]
    pub fn dot(self, a: &Tensor, b: &Tensor) -> Tensor {
        bind(Dot(self), &[a, b])
    }

    /// The product that gives the cotangent of `a`, from `b` and that of the result.
    pub fn toward_a<'a>(self, b: &'a Tensor, cotangent: &'a Tensor) -> (Self, [&'a Tensor; 2]) {
        match self {
            Self::Plain => (Self::Right, [cotangent, b]),
            Self::Left => (Self::Right, [b, cotangent]),
            Self::Right => (Self::Plain, [cotangent, b]),
        }
    }

    /// The product that gives the cotangent of `b`, from `a` and that of the result.
    pub fn toward_b<'a>(self, a: &'a Tensor, cotangent: &'a Tensor) -> (Self, [&'a Tensor; 2]) {
        match self {
            Self::Plain => (Self::Left, [a, cotangent]),
            Self::Left => (Self::Plain, [a, cotangent]),
            Self::Right => (Self::Left, [cotangent, a]),
        }
    }

    /// The form that takes the operand at `at` before its transposition, if there is one.
    pub(super) fn absorbing(self, at: usize) -> Option<Self> {
        match (self, at) {
            (Self::Plain, 0) => Some(Self::Left),
            (Self::Plain, _) => Some(Self::Right),
            (Self::Left, 0) | (Self::Right, 1) => Some(Self::Plain),
            _ => None,
        }
    }

    /// The operands as the product takes them.
    pub(super) fn turned(self, [a, b]: [Matrix<'_>; 2]) -> [Matrix<'_>; 2] {
        match self {
            Self::Plain => [a, b],
            Self::Left => [a.transposed(), b],
            Self::Right => [a, b.transposed()],
        }
    }

    /// Which of its last two axes each operand is summed over: 0 for rows, 1 for columns.
    fn contracted(self) -> (usize, usize) {
        (usize::from(self != Self::Left), usize::from(self == Self::Right))
    }
}

/// The default precision would let a GPU or TPU round f32 operands to fewer bits.
pub(super) const FULL_PRECISION: &str =
    "precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]";

#[derive(Hash)]
pub(super) struct Dot(pub Form);

/// Products with fewer multiply-adds are left to XLA, which can fuse around them.
pub(super) const WORK_FROM: usize = 1 << 15;
/// For smaller right operands, a call for each pair costs more than XLA's loop.
const RIGHT_FROM: usize = 1 << 6;

impl Dot {
    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Option<Vec<Ssa>> {
        let leading = result.rank() - 2;
        let right: usize = inputs[1].ty.shape[leading..].iter().product();
        // XLA fuses an outer product, such as one example's gradient, into what uses it.
        let is_outer = right == result.shape[leading + 1];
        if right < RIGHT_FROM
            || is_outer
            || inputs[0].ty.len().saturating_mul(result.shape[leading + 1]) < WORK_FROM
        {
            return None;
        }
        code.float_kernel("matmul", self.0, inputs, std::slice::from_ref(result), |form, call| {
            let (out, operands) =
                (call.output(), [0, 1].map(|at| (call.shape(at), call.input(at))));
            gradlo_kernels::matmul_each(out, call.threads(), &|index| {
                form.turned(operands.map(|(shape, values)| {
                    let &[.., rows, columns] = shape else {
                        unreachable!("an operand has two axes")
                    };
                    Matrix::new(&values[index * rows * columns..][..rows * columns], rows, columns)
                }))
            });
        })
    }
}

impl Primitive for Dot {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (a, b, (left, right)) = (inputs[0], inputs[1], self.0.contracted());
        let last = a.rank() - 1;
        Ok(a.with_shape(
            &[&a.shape[..last - 1], &[a.shape[last - left], b.shape[last - right]]].concat(),
        ))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let (batch, (left, right)) = (Vec::from_iter(0..result.rank() - 2), self.0.contracted());
        let attributes = format_args!(
            "dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = {batch:?}, \
             rhs_batching_dimensions = {batch:?}, lhs_contracting_dimensions = [{}], \
             rhs_contracting_dimensions = [{}]>, {FULL_PRECISION}",
            batch.len() + left,
            batch.len() + right,
        );
        code.count(result, 2 * inputs[0].ty.shape[batch.len() + left]);
        if let Some(mut product) = self.kernel(code, inputs, result) {
            return product.remove(0);
        }
        code.multiplying(inputs, result, |code, inputs, result| {
            code.emit("stablehlo.dot_general", inputs, attributes, result)
        })
    }

    fn jvp(&self, inputs: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        add_tangents(
            tangents[0].as_ref().map(|da| self.0.dot(da, &inputs[1])),
            tangents[1].as_ref().map(|db| self.0.dot(&inputs[0], db)),
        )
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let product = |(form, [a, b]): (Form, [&Tensor; 2])| Some(form.dot(a, b));
        match inputs {
            [_, Input::Known(b)] => vec![product(self.0.toward_a(b, cotangent)), None],
            [Input::Known(a), _] => vec![None, product(self.0.toward_b(a, cotangent))],
            _ => nonlinear(self.name()),
        }
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        let Some(at) = batch.inputs.iter().position(|input| !input.is_mapped) else {
            return batch.bind(Self(self.0));
        };
        // With one operand shared, the examples are only more rows or columns of the other.
        let (shared, mapped) = (&batch.inputs[at].tensor, batch.get(1 - at));
        let (leading, contracted) = (shared.ndim() - 2, <[usize; 2]>::from(self.0.contracted()));
        let (free, of_result) = (leading + 1 - contracted[1 - at], leading + 1 - at);
        let (each, merged) = (mapped.shape()[free + 1], mapped.moved(0, free).merged(free));
        let product =
            if at == 0 { self.0.dot(shared, &merged) } else { self.0.dot(&merged, shared) };
        product.regrouped(of_result, 1, &[batch.size, each]).moved(of_result, 0)
    }
}
