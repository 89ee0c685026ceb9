//! Trades time for memory: a function whose intermediate values are computed again for a gradient.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{CHECKED, Returned, fill_gaps, returned_capture, transform};
use crate::autodiff::{Backward, Pull, Reverse, Tangents, only, spread, with_tangents};
use crate::graph::{Batch, Graph, Lowering, Mapped, Nested, Ssa, Types, bind_nested, trace_nested};
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::{Borrowed, Tensor, Tree, tree};

/// Calls `function`, and keeps only its inputs for a gradient, which then runs it once more. Around
/// each block of a deep model, that saves most of the memory of training for a third more work.
///
/// The function may capture what it reads. Pass what it changes, such as an
/// [`Rng`](crate::Rng), as `&mut` in `state`: the second run draws the same numbers.
///
/// ```
/// # use gradlo::prelude::*;
/// let slope = grad(&Tensor::from(0.0), |x| remat(x, |x| x.sin().sin()));
/// assert_eq!(slope.item::<f32>()?, 1.0);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn remat<B: Borrowed, R: Tree>(mut state: B, function: impl Fn(B::Lent<'_>) -> R) -> R {
    transform("remat", || {
        let (like, returned) = (state.copy(), Returned::new());
        let before = tree::cloned(&like);
        let tensors =
            enclose(|| Ok(returned.flatten(tree::lend::<B, R>(&like, &before, function)?)))?;
        Ok(returned.finish(&mut state, tensors))
    })
}

fn enclose(function: impl FnOnce() -> Result<Vec<Tensor>, String>) -> Result<Vec<Tensor>, String> {
    let mut traced = trace_nested(function)?;
    let known: Vec<_> =
        (0..traced.graph.outputs.len()).map(|at| returned_capture(&traced, at).cloned()).collect();
    let is_computed: Vec<_> = known.iter().map(Option::is_none).collect();
    traced.graph.outputs = only(&is_computed, &traced.graph.outputs);
    Ok(fill_gaps(known, bind_nested(Remat(traced.graph), &traced.captures)))
}

struct Remat(Graph);

impl Hash for Remat {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl Nested for Remat {
    fn name(&self) -> &'static str {
        "remat"
    }

    fn graphs(&self) -> Vec<&Graph> {
        vec![&self.0]
    }

    fn infer(&self, _: &[&Type]) -> Types {
        self.0.output_types().cloned().collect()
    }

    fn rebuild(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        enclose(|| Ok(self.0.call(inputs))).expect(CHECKED)
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], _: &[Type]) -> Vec<Ssa> {
        code.body(&self.0, inputs)
    }

    fn jvp(&self, inputs: &[Tensor], _: &[Tensor], tangents: &[Option<Tensor>]) -> Tangents {
        let mut passed = Vec::new();
        let pushed = enclose(|| {
            let (_, tangents) = with_tangents(inputs, tangents, |inputs| self.0.call(inputs));
            passed = tangents.iter().map(Option::is_some).collect();
            Ok(tangents.into_iter().flatten().collect())
        });
        spread(&passed, pushed.expect(CHECKED))
    }

    fn reverse(self: Arc<Self>, wanted: &[bool], _: AxisSet) -> Result<Reverse, String> {
        self.0.check_reversible(wanted)?;
        Ok(Reverse::by(self))
    }

    fn batch(&self, batch: &Batch) -> Vec<Mapped> {
        let mut mapped = Vec::new();
        let results = enclose(|| {
            let results = self.0.call_mapped(batch.inputs, batch.size);
            mapped = results.iter().map(|result| result.is_mapped).collect();
            Ok(results.into_iter().map(|result| result.tensor).collect())
        });
        Mapped::all(results.expect(CHECKED), &mapped)
    }
}

impl Backward for Remat {
    fn cotangents(&self, pull: &Pull) -> Tangents {
        let given: Vec<_> = pull.cotangents.iter().map(Option::is_some).collect();
        let mut inputs =
            bind_nested(Barrier, pull.inputs.iter().chain(pull.cotangents.iter().flatten()));
        let cotangents = spread(&given, inputs.split_off(pull.inputs.len()));
        Pull { inputs: &inputs, cotangents: &cotangents, ..*pull }.through(|x| self.0.call(x))
    }
}

/// Hands on its inputs once all of them are there. XLA can then neither merge the second run with
/// the first, nor start it before the cotangents have arrived.
#[derive(Hash)]
struct Barrier;

impl Nested for Barrier {
    fn name(&self) -> &'static str {
        "remat"
    }

    fn graphs(&self) -> Vec<&Graph> {
        Vec::new()
    }

    fn infer(&self, inputs: &[&Type]) -> Types {
        inputs.iter().copied().cloned().collect()
    }

    fn rebuild(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        bind_nested(Self, inputs)
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa> {
        code.general("stablehlo.optimization_barrier", inputs, &[], format_args!(""), results)
    }

    fn jvp(&self, _: &[Tensor], _: &[Tensor], tangents: &[Option<Tensor>]) -> Tangents {
        tangents.into()
    }

    fn reverse(self: Arc<Self>, _: &[bool], _: AxisSet) -> Result<Reverse, String> {
        Ok(Reverse::by(self))
    }

    fn batch(&self, batch: &Batch) -> Vec<Mapped> {
        let results = bind_nested(Self, batch.inputs.iter().map(|input| &input.tensor));
        results.into_iter().zip(batch.inputs).map(|(tensor, x)| Mapped { tensor, ..*x }).collect()
    }
}

impl Backward for Barrier {
    fn cotangents(&self, pull: &Pull) -> Tangents {
        pull.cotangents.into()
    }
}
