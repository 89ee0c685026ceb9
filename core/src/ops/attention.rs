//! Scaled dot-product attention as a composite, whose kernels never hold all the scores.

use std::sync::Arc;

use gradlo_kernels::PerScore;
use smallvec::smallvec;

use super::composite::{Composite, Whole};
use super::gradient::{Gradient, Reversible, by_definition};
use super::matmul::Form;
use super::operand::Fixed;
use super::softmax::offset;
use crate::autodiff::{Backward, Pull, Tangents};
use crate::graph::{Batch, Lowering, Ssa, Tensors, Types, apply};
use crate::shape::Type;
use crate::{DType, KeepDims, KernelCall, Tensor};

/// Which keys each query sees, and how. Its tensors broadcast to `[batch, heads, queries, keys]`.
#[derive(Clone, Debug)]
pub struct Attend {
    /// Whether a query sees only its own position and those before it.
    pub is_causal: bool,
    /// If the keys are a cache, the i32 position in it of the first query. Keys after the last are
    /// hidden.
    pub start: Option<Tensor>,
    /// Added to the scores, in their dtype of at least f32.
    pub bias: Option<Tensor>,
    /// Whether a query may see a key.
    pub allowed: Option<Tensor>,
    /// Which weights dropout keeps, and their factor.
    pub kept: Option<(Tensor, f64)>,
}

impl Attend {
    /// From `[batch, heads, queries, size]` and two of `[batch, kv_heads, keys, size]`, which have
    /// been checked. Call it inside `one_program!`.
    #[track_caller]
    pub fn apply(self, [q, k, v]: [&Tensor; 3]) -> Tensor {
        let op = Attention {
            is_causal: self.is_causal,
            has: [
                self.bias.is_some(),
                self.allowed.is_some(),
                self.kept.is_some(),
                self.start.is_some(),
            ],
            factor: self.kept.as_ref().map_or(1.0, |kept| kept.1).to_bits(),
        };
        // Projections make the positions before the heads, so XLA cancels these turns against those
        // of the layer. A cache is read as it lies.
        let [k, v] = [k, v].map(|x| if op.is_by_head() { x.clone() } else { x.swapaxes(1, 2) });
        let per_score =
            [self.bias, self.allowed, self.kept.map(|kept| kept.0)].into_iter().flatten();
        let per_score =
            per_score.map(|x| x.reshaped(&[&vec![1; 4 - x.ndim()], x.shape()].concat()));
        let inputs: Vec<_> =
            [q.swapaxes(1, 2), k, v].into_iter().chain(per_score).chain(self.start).collect();
        apply(Arc::new(Whole(op)), &Vec::from_iter(&inputs))[0].swapaxes(1, 2).cast(q.dtype())
    }
}

/// It takes the queries as `[batch, queries, heads, size]`, the keys, the values, and then those of
/// the bias, the mask, dropout's mask and the start that it has. Its results are in at least f32,
/// since the kernel of the gradient works from them. The second holds what that needs of each
/// softmax.
#[derive(Clone, Copy, Hash)]
struct Attention {
    is_causal: bool,
    has: [bool; 4],
    /// The bits of dropout's f64 factor.
    factor: u64,
}

impl Attention {
    fn is_by_head(&self) -> bool {
        self.has[3]
    }

    /// Where the bias, the two masks and the start are among the inputs.
    fn places(&self) -> [Option<usize>; 4] {
        let mut places = 3..;
        self.has.map(|has| has.then(|| places.next())?)
    }

    fn of<'a>(&self, call: &KernelCall<'a>) -> gradlo_kernels::Attention<'a> {
        let ([q, k], [bias, allowed, kept, start]) =
            ([0, 1].map(|at| call.shape(at)), self.places());
        let (groups, keys) = if self.is_by_head() { (k[1], k[2]) } else { (k[2], k[1]) };
        let first = start.map(|at| i64::from(call.input::<i32>(at)[0]));
        let mask = |at| PerScore::new(call.shape(at), call.input_bytes(at));
        gradlo_kernels::Attention {
            batch: q[0],
            heads: q[2],
            groups,
            queries: q[1],
            keys,
            size: q[3],
            value_size: call.width(2),
            operands: [0, 1, 2].map(|at| call.input(at)),
            is_by_head: self.is_by_head(),
            last_seen: match self.is_causal {
                true => first.unwrap_or(0),
                false => first.map_or(keys as i64, |first| first + q[1] as i64 - 1),
            },
            is_causal: self.is_causal,
            bias: bias.map(|at| PerScore::new(call.shape(at), call.input(at))),
            allowed: allowed.map(mask),
            kept: kept.map(|at| (mask(at), f64::from_bits(self.factor) as f32)),
        }
    }

    /// Those of one product of the queries with the keys, of which a causal mask hides half.
    fn flops(&self, inputs: &[&Ssa]) -> usize {
        let each = if self.is_causal && !self.is_by_head() { 1 } else { 2 };
        inputs[0]
            .ty
            .len()
            .saturating_mul(each * inputs[1].ty.shape[1 + usize::from(self.is_by_head())])
    }

    /// The examples join the batch, if they share the start.
    fn merged(&self, batch: &Batch, op: impl crate::graph::Op) -> Option<Tensors> {
        self.places()[3].is_none_or(|at| !batch.inputs[at].is_mapped).then(|| batch.merged(op))
    }
}

impl Composite for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        let wide = inputs[0].with_dtype(inputs[0].dtype.accumulator());
        Ok(smallvec![wide.resized(3, inputs[2].shape[3]), wide.resized(3, 2)])
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        let [bias, allowed, kept, start] = self.places().map(|at| Some(&inputs[at?]));
        let [k, v] = [1, 2].map(|at| {
            if self.is_by_head() { inputs[at].clone() } else { inputs[at].swapaxes(1, 2) }
        });
        let (q, groups, keys) = (inputs[0].swapaxes(1, 2), k.shape()[1], k.shape()[2]);
        let &[batch, heads, queries, size] = q.shape() else { unreachable!("it has four axes") };
        // The heads of a group are more queries for the same keys.
        let rows = heads / groups * queries;
        // The scores may pass the largest f16.
        let [q, k] = [q, k].map(|x| if x.dtype() == DType::F16 { x.widened_float() } else { x });
        let grouped =
            (q * Fixed((size as f64).sqrt().recip())).reshaped(&[batch, groups, rows, size]);
        let scores =
            Form::Right.dot(&grouped, &k).widened_float().reshaped(&[batch, heads, queries, keys]);
        let scores = bias.iter().fold(scores, |scores, &bias| scores + bias);

        let positions = |count| super::iota(DType::I32, &[count], 0);
        let last_seen = match start {
            _ if self.is_causal => {
                Some(start.iter().fold(positions(queries), |at, &start| at + start).expanded(1))
            }
            Some(start) => Some(start + Fixed(queries as i64 - 1)),
            None => None,
        };
        let in_order = last_seen.map(|last| positions(keys).less_equal(last));
        let seen = in_order.into_iter().chain(allowed.cloned()).reduce(|a, b| a & b);
        let scores = seen.iter().fold(scores, |x, seen| seen.select(x, Fixed(f64::NEG_INFINITY)));
        let weights = if allowed.is_none() && bias.is_none() {
            scores.softmax(-1)
        } else {
            let is_blind = scores.equal(Fixed(f64::NEG_INFINITY)).all_along(KeepDims(-1));
            is_blind.select(Fixed(0), is_blind.select(Fixed(0), &scores).softmax(-1))
        };
        let weights = kept
            .iter()
            .fold(weights, |x, kept| kept.select(x * Fixed(f64::from_bits(self.factor)), Fixed(0)));
        let mixed =
            Form::Plain.dot(&weights.cast(v.dtype()).reshaped(&[batch, groups, rows, keys]), &v);

        let most = offset(&scores, &[3]);
        let total = (scores.stop_gradient() - &most).exp().sum_along(KeepDims(-1));
        let statistics = Tensor::concat(
            [&most, &total.equal(Fixed(0)).select(Fixed(0), total.reciprocal())],
            -1,
        );
        [mixed.reshaped(&[batch, heads, queries, v.shape()[3]]), statistics]
            .iter()
            .map(|x| x.widened_float().swapaxes(1, 2))
            .collect()
    }

    fn backward(&self) -> Option<Arc<dyn Backward>> {
        Some(Gradient::rule(*self, 3))
    }

    fn batch(&self, batch: &Batch) -> Option<Tensors> {
        self.merged(batch, Whole(*self))
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        code.counted(self.flops(inputs).saturating_mul(2), |code| {
            code.float_kernel(self.name(), *self, inputs, results, |op, call| {
                op.of(call).forward(call.output(), call.output(), call.threads());
            })
        })
    }
}

impl Reversible for Attention {
    fn gradient(&self, pull: &Pull) -> Tangents {
        by_definition(self, pull)
    }

    fn gradient_kernel(
        &self,
        code: &mut Lowering,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Option<Vec<Ssa>> {
        let (settings, flops) = ((*self, inputs.len() - 3), self.flops(inputs).saturating_mul(4));
        code.counted(flops, |code| {
            code.float_kernel(
                "attention, gradient",
                settings,
                inputs,
                results,
                |(op, first), call| {
                    let (outputs, given) = (
                        [(); 3].map(|()| call.output()),
                        [0, 1, 2].map(|at| call.input(first + at)),
                    );
                    op.of(call).backward(outputs, given, call.threads());
                },
            )
        })
    }

    fn batch_gradient(&self, batch: &Batch, gradient: Whole<Gradient<Self>>) -> Option<Tensors> {
        self.merged(batch, gradient)
    }
}
