//! The Cholesky factor, and solving with a triangular matrix.

use bytemuck::Pod;
use gradlo_kernels::Real;

use super::add_tangents;
use super::matmul::Form;
use super::operand::Fixed;
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, bind, fused, nonlinear};
use crate::shape::{self, Dims, Type};
use crate::{DType, Element, KernelCall, Tensor};

/// The half of a matrix that [`Tensor::solve_triangular`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Triangle {
    /// The diagonal and all below it.
    Lower,
    /// The diagonal and all above it.
    Upper,
}

impl Tensor {
    /// The lower triangular `L` with `L · Lᵀ = (A + Aᵀ) / 2`, for each matrix `A` in the last two
    /// axes. Where that is not positive definite, the triangle is NaN.
    ///
    /// ```
    /// # use gradlo::{Triangle, prelude::*};
    /// let factor = Tensor::new([[4.0f32, 2.0], [2.0, 2.0]]).cholesky();
    /// assert_eq!(factor.to_vec::<f32>()?, [2.0, 0.0, 1.0, 1.0]);
    /// let solution = factor.solve_triangular(&Tensor::new([2.0f32, 4.0]), Triangle::Lower);
    /// assert_eq!(solution.to_vec::<f32>()?, [1.0, 3.0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn cholesky(&self) -> Self {
        check_square(self.ty()).or_panic("cholesky");
        fused!({
            let wide = self.widened_float();
            let symmetric = (&wide + wide.matrix_transpose()) * Fixed(0.5);
            bind(Cholesky, &[&symmetric]).cast(self.dtype())
        })
    }

    /// The `x` with `A · x = b`, where `A` is one triangle of this tensor's `[…, n, n]`, and `b` is
    /// `[…, n, k]` or one vector `[n]`. Leading axes broadcast.
    #[must_use]
    #[track_caller]
    pub fn solve_triangular(&self, b: &Self, triangle: Triangle) -> Self {
        let batch = check_system(self.ty(), b.ty()).or_panic("solve_triangular");
        fused!({
            let columns = if b.ndim() == 1 { b.expanded(1) } else { b.clone() };
            let whole = |x: &Self| [&batch[..], &x.shape()[x.ndim() - 2..]].concat();
            let matrices = self.widened_float().broadcast_to(whole(self));
            let columns = columns.widened_float().broadcast_to(whole(&columns));
            let x = Solve { triangle, is_transposed: false }.apply(&matrices, &columns);
            if b.ndim() == 1 { x.merged(batch.len()) } else { x }.cast(self.dtype())
        })
    }
}

fn check_square(ty: &Type) -> Result<usize, String> {
    ty.check_float()?;
    ty.check_matrix()?;
    let size = ty.shape[ty.rank() - 1];
    ensure!(ty.shape[ty.rank() - 2] == size, "the last two axes of {ty} differ in size");
    Ok(size)
}

/// The leading sizes of the solution.
fn check_system(a: &Type, b: &Type) -> Result<Dims, String> {
    let (size, leading) = (check_square(a)?, b.rank().saturating_sub(2));
    a.check_same_dtype(b)?;
    ensure!(b.shape.get(leading) == Some(&size), "{a} needs {size} rows on the right, not {b}");
    shape::broadcast(&a.shape[..a.rank() - 2], &b.shape[..leading])
        .ok_or_else(|| format!("the leading sizes of {a} and {b} differ"))
}

/// Larger matrices are left to XLA, which works on blocks.
const KERNEL_UP_TO: usize = 256;

fn has_kernel(code: &Lowering, result: &Type) -> bool {
    code.target.has_kernels && result.shape[result.rank() - 2] <= KERNEL_UP_TO
}

/// Of symmetric matrices.
#[derive(Hash)]
pub(super) struct Cholesky;

impl Primitive for Cholesky {
    fn name(&self) -> &'static str {
        "cholesky"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.count(result, result.shape[result.rank() - 1].div_ceil(3));
        let factor = if has_kernel(code, result) {
            let run = if result.dtype == DType::F32 { factor::<f32> } else { factor::<f64> };
            code.kernel("cholesky", result.dtype, inputs, std::slice::from_ref(result), run)
                .remove(0)
        } else {
            code.emit("stablehlo.cholesky", inputs, format_args!("lower = true"), result)
        };
        // What is left in the other half is not defined.
        code.define(&[&factor], |factor| factor[0].tril(0))
    }

    /// L · Φ(L⁻¹ · dA · L⁻ᵀ), where Φ keeps the lower triangle and halves the diagonal.
    fn jvp(&self, _: &[Tensor], factor: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        let solve = Solve { triangle: Triangle::Lower, is_transposed: false };
        let half = solve.apply(factor, tangents[0].as_ref()?);
        let both = solve.apply(factor, &half.matrix_transpose());
        Some(Form::Plain.dot(factor, &((both.tril(0) + both.tril(-1)) * Fixed(0.5))))
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.name())
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self)
    }
}

#[derive(Clone, Copy, Hash)]
pub(super) struct Solve {
    triangle: Triangle,
    /// Whether the triangle is transposed before it is used.
    is_transposed: bool,
}

impl Solve {
    #[track_caller]
    fn apply(self, matrices: &Tensor, columns: &Tensor) -> Tensor {
        bind(self, &[matrices, columns])
    }
}

impl Primitive for Solve {
    fn name(&self) -> &'static str {
        "solve_triangular"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[1].clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.count(result, result.shape[result.rank() - 2]);
        let is_lower = self.triangle == Triangle::Lower;
        if has_kernel(code, result) {
            let run = if result.dtype == DType::F32 { solve::<f32> } else { solve::<f64> };
            let (form, results) =
                (([is_lower, self.is_transposed], result.dtype), [result.clone()]);
            return code.kernel("solve_triangular", form, inputs, &results, run).remove(0);
        }
        let attributes = format_args!(
            "left_side = true, lower = {is_lower}, unit_diagonal = false, transpose_a = \
             #stablehlo<transpose {}>",
            if self.is_transposed { "TRANSPOSE" } else { "NO_TRANSPOSE" },
        );
        code.emit("stablehlo.triangular_solve", inputs, attributes, result)
    }

    fn jvp(&self, inputs: &[Tensor], x: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        let through_matrix = tangents[0].as_ref().map(|da| {
            let da = if self.triangle == Triangle::Lower { da.tril(0) } else { da.triu(0) };
            -if self.is_transposed { Form::Left } else { Form::Plain }.dot(&da, x)
        });
        Some(self.apply(&inputs[0], &add_tangents(through_matrix, tangents[1].clone())?))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let Input::Known(matrices) = inputs[0] else { nonlinear(self.name()) };
        vec![
            None,
            Some(Self { is_transposed: !self.is_transposed, ..*self }.apply(matrices, cotangent)),
        ]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        if batch.inputs[0].is_mapped {
            return batch.bind(*self);
        }
        // The examples are only more columns.
        let columns = batch.get(1);
        let (axis, each) = (columns.ndim() - 2, columns.shape()[columns.ndim() - 1]);
        let all = self.apply(&batch.inputs[0].tensor, &columns.moved(0, axis).merged(axis));
        all.regrouped(axis, 1, &[batch.size, each]).moved(axis, 0)
    }
}

fn factor<T: Real + Element + Pod>(_: &DType, call: &mut KernelCall) {
    gradlo_kernels::cholesky::<T>(call.output(), call.input(0), call.width(0), call.threads());
}

fn solve<T: Real + Element + Pod>(&(form, _): &([bool; 2], DType), call: &mut KernelCall) {
    let out = call.output::<T>();
    out.copy_from_slice(call.input(1));
    gradlo_kernels::solve_triangular(out, call.input(0), call.width(0), form, call.threads());
}
