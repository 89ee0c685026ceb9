//! Runs operations outside `jit`, each through a cached program.

use std::sync::{Arc, LazyLock};

use super::{Graph, Op, Tensors, Trace, Traced, Types, apply, trace};
use crate::cache::{Cache, Key};
use crate::error::OrPanic;
use crate::runtime::Program;
use crate::shape::Type;
use crate::tensor::Data;
use crate::{Result, Tensor};

/// Programs by their one operation and its input types, and by their whole graph.
static OPS: LazyLock<Cache<Arc<Program>>> = LazyLock::new(|| Cache::new(512));
static GRAPHS: LazyLock<Cache<Arc<Program>>> = LazyLock::new(|| Cache::new(512));

#[track_caller]
pub(super) fn run_op(op: Arc<dyn Op>, inputs: &[&Tensor], results: Types) -> Tensors {
    let mut key = Key::default();
    op.write_key(&mut key);
    for input in inputs {
        if let Data::Traced(tracer) = input.data() {
            panic!("{}: {}", op.name(), tracer.escaped());
        }
        key.push(input.ty());
    }
    let site = trace::site();
    // The program names the line that it was made for.
    key.push(&super::is_finding_nans().then_some(site));
    let program = OPS.get_or_make(key.as_bytes(), || {
        let _site = trace::SiteGuard::new(site);
        let types = inputs.iter().map(|input| input.ty());
        Program::on_default_device(Graph::of(types, |inputs| {
            apply(op, &inputs.iter().collect::<Vec<_>>())
        }))
    });
    run(program, inputs, &results)
}

/// A failure is kept in the results, for whoever reads them.
fn run<'a>(
    program: Result<Arc<Program>>,
    inputs: &[&Tensor],
    results: impl IntoIterator<Item = &'a Type>,
) -> Tensors {
    program.and_then(|program| program.run(inputs)).unwrap_or_else(|error| {
        results.into_iter().map(|ty| Tensor::failed(ty.clone(), error.clone())).collect()
    })
}

/// Makes one program of the operations between its opening and its closing.
///
/// Inside a trace it does nothing, since they are recorded anyway. It is a guard and not a
/// closure so that panics keep the user's line.
pub(crate) struct Fusion(Option<Trace>);

const RETURNING: &str = "returning from a transformed function";

/// Evaluates an expression that gives a tensor as one [`Fusion`].
macro_rules! fused {
    ($result:expr) => {{
        let fusion = $crate::graph::Fusion::open();
        let result = $result;
        fusion.close(result)
    }};
}
pub(crate) use fused;

impl Fusion {
    pub fn open() -> Self {
        Self((!trace::is_tracing()).then(|| Trace::open_eager(false)))
    }

    /// Opens a fusion around the user's code, to be ended by [`Fusion::close_all`].
    pub fn open_remembering() -> Self {
        Self((!trace::is_tracing()).then(|| Trace::open_eager(true)))
    }

    #[track_caller]
    pub fn close(self, result: Tensor) -> Tensor {
        match self.0 {
            Some(trace) => run_traced(trace.close([&result]).or_panic(RETURNING)).swap_remove(0),
            None => result,
        }
    }

    /// Computes every tensor of the fusion that is still alive, wherever it has been put. So
    /// nothing that the user's closure assigned is lost.
    #[track_caller]
    pub fn close_all(self) {
        let Some(trace) = self.0 else { return };
        let survivors = trace.survivors();
        if survivors.is_empty() {
            return;
        }
        for (tensor, values) in
            survivors.iter().zip(run_traced(trace.close(&survivors).or_panic(RETURNING)))
        {
            if let Data::Traced(tracer) = tensor.data() {
                tracer.computed.get_or_init(|| values);
            }
        }
    }
}

fn run_traced(Traced { graph, captures }: Traced) -> Tensors {
    let results: Types = graph.output_types().cloned().collect();
    let program = match super::is_finding_nans() {
        // The program names source lines, which the key leaves out.
        true => Program::on_default_device(graph),
        false => GRAPHS.get_or_make(graph.key().as_bytes(), || Program::on_default_device(graph)),
    };
    run(program, &captures.iter().collect::<Vec<_>>(), &results)
}
