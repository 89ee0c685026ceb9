//! Reading and writing windows at positions that a tensor gives. Each is the other's transpose.
//!
//! The operand is `[batch…, indexed…, rest…]`, and the positions are `[batch…, picks…, k]` for `k`
//! indexed axes. The windows are `[batch…, picks…, window…, rest…]`. A window that is not wholly
//! inside the operand reads as the fill value, and is not written.

use std::borrow::Cow;

use super::operand::Fixed;
use super::reduce::Reduction;
use super::{add_tangents, iota};
use crate::autodiff::or_zeros;
use crate::dtype::{Number, Scalar};
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, array, bind, nonlinear};
use crate::shape::{Dims, Type};
use crate::{DType, Tensor};

#[derive(Clone, Hash)]
pub(super) struct Windows {
    /// The number of batch axes.
    pub batch: usize,
    /// The size along each indexed axis.
    pub sizes: Dims,
}

/// What a write does to the value that is there.
#[derive(Clone, Copy, Hash, PartialEq)]
pub(super) enum Write {
    Set,
    Combine(Reduction),
}

impl Windows {
    /// Reads the windows. Those out of range hold NaN, the most negative signed integer, the
    /// largest unsigned one, or `true`.
    #[track_caller]
    pub fn gather(&self, operand: &Tensor, positions: &Tensor) -> Tensor {
        let fill = match operand.dtype() {
            float if float.is_float() => Scalar::new(Number::Float(f64::NAN), float).expect("NaN"),
            signed if signed.is_integer() && !signed.is_unsigned() => Scalar::lowest(signed),
            other => Scalar::highest(other),
        };
        bind(Gather { windows: self.clone(), fill }, &[operand, positions])
    }

    /// Writes the windows. Of those that are set at one position, the last wins.
    #[track_caller]
    pub fn scatter(
        &self,
        write: Write,
        operand: &Tensor,
        positions: &Tensor,
        new: &Tensor,
    ) -> Tensor {
        let picks: usize = positions.shape()[self.batch..positions.ndim() - 1].iter().product();
        let positions = match write == Write::Set && picks > 1 {
            true => self.without_overwritten(operand.ty(), positions),
            false => positions.clone(),
        };
        self.write(write, operand, &positions, new)
    }

    /// Sends out of range each position that comes again later. XLA leaves the winner open.
    /// Several picks are always of single elements.
    #[track_caller]
    fn without_overwritten(&self, operand: &Type, positions: &Tensor) -> Tensor {
        let indexed = &operand.shape[..self.batch + self.sizes.len()];
        let places = &positions.shape()[..positions.ndim() - 1];
        let order = iota(DType::I64, &[places.iter().product()], 0);
        let order = order.reshaped(&[places, &self.sizes].concat());
        let none = Tensor::full(indexed, -1i64);
        let last = self.write(Write::Combine(Reduction::Max), &none, positions, &order);
        let wins = self.gather(&last, positions).equal(order);
        wins.reshaped(&[places, &[1]].concat()).select(positions, Fixed(-1))
    }

    #[track_caller]
    fn write(&self, write: Write, operand: &Tensor, positions: &Tensor, new: &Tensor) -> Tensor {
        bind(Scatter { windows: self.clone(), write }, &[operand, positions, new])
    }

    fn gather_or_zero(&self, operand: &Tensor, positions: &Tensor) -> Tensor {
        let fill = Scalar::zero(operand.dtype());
        bind(Gather { windows: self.clone(), fill }, &[operand, positions])
    }

    fn batched(&self) -> Self {
        Self { batch: self.batch + 1, sizes: self.sizes.clone() }
    }

    /// Whether the window at each position lies wholly inside.
    fn are_inside(&self, positions: &Tensor, operand: &Type) -> Tensor {
        let last = positions.ndim() - 1;
        let is_inside = |(at, window): (usize, &usize)| {
            let position = positions.cut(last, at..at + 1).regrouped(last, 1, &[]);
            let highest = (operand.shape[self.batch + at] - window) as u64;
            position.greater_equal(Fixed(0)) & position.less_equal(Fixed(highest))
        };
        self.sizes
            .iter()
            .enumerate()
            .map(is_inside)
            .reduce(|a, b| a & b)
            .expect("an axis is indexed")
    }

    fn fit_into(&self, operand: &Type) -> bool {
        self.sizes.iter().zip(&operand.shape[self.batch..]).all(|(window, size)| window <= size)
    }

    /// The axes as StableHLO lists them: of a window, of the batch, and those that are indexed.
    fn axes(&self, positions: &Type, windows: &Type) -> [Vec<usize>; 3] {
        let indexed = self.batch..self.batch + self.sizes.len();
        [positions.rank() - 1..windows.rank(), 0..self.batch, indexed].map(Vec::from_iter)
    }
}

/// The start of a single window along each axis, as XLA's fast dynamic slices take it.
fn corner(code: &mut Lowering, position: &Ssa, operand: &Type) -> Vec<Ssa> {
    let along = |axis: usize| match axis < position.ty.len() {
        true => code.define(&[position], |all| all[0].cut(0, axis..axis + 1).reshaped(&[])),
        false => code.zeros(&position.ty.with_shape(&[])),
    };
    (0..operand.rank()).map(along).collect()
}

#[derive(Hash)]
struct Gather {
    windows: Windows,
    fill: Scalar,
}

impl Primitive for Gather {
    fn name(&self) -> &'static str {
        "indexing"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (operand, positions, Windows { batch, sizes }) = (inputs[0], inputs[1], &self.windows);
        let (places, rest) =
            (&positions.shape[..positions.rank() - 1], &operand.shape[batch + sizes.len()..]);
        Ok(operand.with_shape(&[places, sizes, rest].concat()))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let (operand, positions, Windows { batch, sizes }) =
            (&inputs[0].ty, &inputs[1].ty, &self.windows);
        if !self.windows.fit_into(operand) {
            return code.constant(self.fill, &result.shape);
        }
        let [window_axes, batch_axes, indexed] = self.windows.axes(positions, result);
        let window = [&vec![1; *batch], &sizes[..], &operand.shape[batch + sizes.len()..]].concat();
        let attributes = format_args!(
            "dimension_numbers = #stablehlo.gather<offset_dims = {window_axes:?}, \
             operand_batching_dims = {batch_axes:?}, start_indices_batching_dims = \
             {batch_axes:?}, start_index_map = {indexed:?}, index_vector_dim = {}>, slice_sizes = \
             {}",
            positions.rank() - 1,
            array(&window),
        );
        // XLA moves a window that is out of range to the nearest that is not.
        let nearest = match positions.rank() {
            1 => {
                let corner = corner(code, inputs[1], result);
                let inputs: Vec<_> = [inputs[0]].into_iter().chain(&corner).collect();
                let sizes = format_args!("slice_sizes = {}", array(&window));
                code.emit("stablehlo.dynamic_slice", &inputs, sizes, result)
            }
            _ => code.emit("stablehlo.gather", inputs, attributes, result),
        };
        code.define(&[&nearest, inputs[1]], |x| {
            self.windows
                .are_inside(&x[1], operand)
                .select_leading(&x[0], &super::constant(self.fill))
        })
    }

    fn jvp(&self, inputs: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(self.windows.gather_or_zero(tangents[0].as_ref()?, &inputs[1]))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let Input::Known(positions) = inputs[1] else { nonlinear(self.name()) };
        let (add, zeros) = (Write::Combine(Reduction::Sum), Tensor::zeros_of(inputs[0].ty()));
        vec![Some(self.windows.write(add, &zeros, positions, cotangent)), None]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        if batch.inputs[0].is_mapped {
            return batch.bind(Self { windows: self.windows.batched(), fill: self.fill });
        }
        // The examples are only more picks from one operand.
        let (at, same) = (self.windows.batch, Self { windows: self.windows.clone(), ..*self });
        bind(same, &[&batch.inputs[0].tensor, &batch.get(1).moved(0, at)]).moved(at, 0)
    }
}

/// Positions that are set must differ.
#[derive(Hash)]
struct Scatter {
    windows: Windows,
    write: Write,
}

impl Scatter {
    /// Adds whole rows, as the gradient of an embedding does.
    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Option<Ssa> {
        let is_of_rows = self.windows.batch == 0 && self.windows.sizes[..] == [1];
        let is_sum = self.write == Write::Combine(Reduction::Sum);
        let is_wide = result.len() >= 16 * result.shape[0];
        if !(is_of_rows && is_sum && is_wide && code.target.has_kernels_for(result.dtype)) {
            return None;
        }
        let [table, rows] = [0, 2].map(|at| code.cast(inputs[at], DType::F32));
        let (inputs, results) =
            ([&table, &code.cast(inputs[1], DType::I64), &rows], [table.ty.clone()]);
        let sum =
            code.kernel_in_place("add to rows", (), (&inputs, &[Some(0)]), &results, |(), call| {
                let out = call.output::<f32>();
                assert_eq!(call.place_of(0), Some(0), "XLA gives the table's memory to the result");
                // The rows may be the table itself.
                let rows: Cow<_> =
                    call.place_of(2).map_or_else(|| call.input(2).into(), |_| out.to_vec().into());
                gradlo_kernels::add_rows(out, call.input(1), &rows, call.threads());
            });
        Some(code.cast(&sum[0], result.dtype))
    }

    /// Writes a single window. One that is out of range writes the nearest back as it was.
    fn lower_one(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let (corner, window) = (corner(code, inputs[1], result), &inputs[2].ty);
        let operands: Vec<_> = [inputs[0]].into_iter().chain(&corner).collect();
        let sizes = format_args!("slice_sizes = {}", array(&window.shape));
        let old = code.emit("stablehlo.dynamic_slice", &operands, sizes, window);
        let new = code.define(&[&old, inputs[1], inputs[2]], |x| {
            let new = match self.write {
                Write::Set => x[2].clone(),
                Write::Combine(reduction) => reduction.combine(&x[0], &x[2]),
            };
            self.windows.are_inside(&x[1], result).select(new, &x[0])
        });
        let operands: Vec<_> = [inputs[0], &new].into_iter().chain(&corner).collect();
        code.plain("stablehlo.dynamic_update_slice", &operands, result)
    }
}

impl Primitive for Scatter {
    fn name(&self) -> &'static str {
        "updating"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        if inputs[2].ty.len() == 0 || !self.windows.fit_into(result) {
            return inputs[0].clone();
        }
        if inputs[1].ty.rank() == 1 {
            return self.lower_one(code, inputs, result);
        }
        if let Some(sum) = self.kernel(code, inputs, result) {
            return sum;
        }
        let [window_axes, batch_axes, indexed] = self.windows.axes(&inputs[1].ty, &inputs[2].ty);
        let attributes = format_args!(
            "scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = {window_axes:?}, \
             input_batching_dims = {batch_axes:?}, scatter_indices_batching_dims = \
             {batch_axes:?}, scatter_dims_to_operand_dims = {indexed:?}, index_vector_dim = {}>",
            inputs[1].ty.rank() - 1,
        );
        let emit = |code: &mut Lowering, inputs: &[&Ssa], result: &Type| {
            let scalar = result.with_shape(&[]);
            let region = code.region(&[scalar.clone(), scalar.clone()], |code, pair| {
                vec![match self.write {
                    Write::Set => pair[1].clone(),
                    Write::Combine(reduction) => code.plain(reduction.combiner(), pair, &scalar),
                }]
            });
            let results = std::slice::from_ref(result);
            code.general("stablehlo.scatter", inputs, &[region], attributes, results).remove(0)
        };
        match self.write {
            Write::Combine(Reduction::Sum) => code.accumulating(inputs, result, emit),
            _ => emit(code, inputs, result),
        }
    }

    fn jvp(
        &self,
        inputs: &[Tensor],
        result: &Tensor,
        tangents: &[Option<Tensor>],
    ) -> Option<Tensor> {
        let (windows, positions, add) = (&self.windows, &inputs[1], Write::Combine(Reduction::Sum));
        let [d_operand, d_new] = [0, 2].map(|at| or_zeros(&tangents[at], &inputs[at]));
        if self.write == Write::Set || self.write == add {
            return Some(windows.write(self.write, &d_operand, positions, &d_new));
        }
        // All that equal the largest or the smallest share its gradient.
        let kept = inputs[0].equal(result).cast(result.dtype());
        let won = inputs[2].equal(windows.gather(result, positions)).cast(result.dtype());
        let terms = windows.write(add, &result.zeros_like(), positions, &(d_new * &won));
        let sum = add_tangents(Some(terms), Some(d_operand * &kept))?;
        Some(sum / windows.write(add, &kept, positions, &won))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let Input::Known(positions) = inputs[1] else { nonlinear(self.name()) };
        let of_operand = || match self.write {
            Write::Set => {
                let zeros = Tensor::zeros_of(inputs[2].ty());
                self.windows.write(Write::Set, cotangent, positions, &zeros)
            }
            Write::Combine(_) => cotangent.clone(),
        };
        let of_new = || self.windows.gather_or_zero(cotangent, positions);
        vec![inputs[0].cotangent(of_operand), None, inputs[2].cotangent(of_new)]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self { windows: self.windows.batched(), write: self.write })
    }
}
