//! The transformations other than derivatives and `jit`.
//!
//! Each traces the user's function into a graph of its own, which captures what it uses from
//! outside. The functions are `Fn`, so all that they change is in a tree that they were lent.

mod cond;
mod custom;
mod loops;
mod remat;
mod scan;
mod vmap;
mod while_loop;

use std::cell::RefCell;

pub use cond::cond;
pub use custom::{custom_jvp, custom_vjp};
pub use remat::remat;
pub use scan::{scan, scan_reverse};
pub(crate) use vmap::map_examples;
pub use vmap::{ByPath, MapAxes, vmap, vmap_along};
pub use while_loop::while_loop;

use crate::error::{OrPanic, ensure};
use crate::graph::{self, Fusion, Graph, SiteGuard, Trace};
use crate::mesh::AxisSet;
use crate::{Borrowed, DType, Tensor, Tree, tree};

/// Runs a transformation inside the open trace, or else as one program. Its mistakes panic at the
/// user's line.
#[track_caller]
pub(crate) fn transform<T>(name: &str, body: impl FnOnce() -> Result<T, String>) -> T {
    let (_site, fusion) = (SiteGuard::caller(), Fusion::open_remembering());
    let result = body().or_panic(name);
    fusion.close_all();
    result
}

/// What `function` would return, as placeholders with shapes and dtypes. Nothing is compiled or
/// run, so the tensors that it uses may be [placeholders](Tensor::placeholder) too.
///
/// ```
/// # use gradlo::prelude::*;
/// let huge = eval_shape(|| Linear::new(&mut Rng::new(0), 1 << 20, 1 << 20));
/// assert_eq!(huge.weight.size(), 1 << 40);
/// ```
#[track_caller]
pub fn eval_shape<R: Tree>(function: impl Fn() -> R) -> R {
    let site = graph::site();
    let _trace = Trace::open_staged(graph::scope());
    function().map_tensors(|tensor| Tensor::without_values(tensor.ty().clone(), site))
}

/// Keeps the structure of what the user's function returned, while its tensors go through a graph.
struct Returned<R>(RefCell<Option<R>>);

impl<R: Tree> Returned<R> {
    fn new() -> Self {
        Self(RefCell::new(None))
    }

    /// The tensors of the state, and then those of the result.
    fn flatten(&self, (result, mut state): (R, Vec<Tensor>)) -> Vec<Tensor> {
        state.extend(tree::cloned(&result));
        self.0.replace(Some(result));
        state
    }

    /// Undoes [`Self::flatten`], and stores the state.
    fn finish<B: Borrowed>(self, state: &mut B, tensors: Vec<Tensor>) -> R {
        let (mut tensors, mut after) = (tensors.into_iter(), state.copy());
        tree::fill(&mut after, &mut tensors);
        state.store(after);
        tree::refilled(&self.0.into_inner().expect("the function has been traced"), tensors)
    }
}

fn check_condition(condition: &Tensor) -> Result<(), String> {
    let ty = condition.ty();
    ensure!(
        ty.dtype == DType::Bool && ty.rank() == 0,
        "the condition is {ty}, not a bool scalar: compare it, reduce it with any or all, or use \
         select to choose for each element"
    );
    Ok(())
}

/// Checks that no device would wait for another that has taken a different way.
fn check_no_collective(graph: &Graph, varying: AxisSet) -> Result<(), String> {
    for node in graph.nodes.iter().filter(|_| !varying.is_empty()) {
        let axes = crate::ops::communicates_along(&*node.op) & varying;
        ensure!(
            axes.is_empty(),
            "the condition differs between devices along {:?}, so some would never reach the {} \
             at {}. Move it outside, or make the condition the same on all, as with pmax",
            graph::scope().iter().flat_map(|scope| scope.mesh.names(axes)).collect::<Vec<_>>(),
            node.op.name(),
            node.site
        );
        let inner = node.op.nested().map(|nested| nested.graphs()).unwrap_or_default();
        inner.into_iter().try_for_each(|graph| check_no_collective(graph, varying))?;
    }
    Ok(())
}

/// The captured tensor that a traced function returns as its output `at`, if it is one.
fn returned_capture(traced: &graph::Traced, at: usize) -> Option<&Tensor> {
    let captured = &traced.graph.inputs[traced.graph.inputs.len() - traced.captures.len()..];
    let position = captured.iter().position(|&value| value == traced.graph.outputs[at])?;
    Some(&traced.captures[position])
}

/// Takes the next of `computed` wherever `known` has a gap.
fn fill_gaps(known: Vec<Option<Tensor>>, computed: Vec<Tensor>) -> Vec<Tensor> {
    let mut computed = computed.into_iter();
    known.into_iter().filter_map(|known| known.or_else(|| computed.next())).collect()
}

/// The rules build on the same functions as the user's calls, and make no mistakes.
const CHECKED: &str = "the function was checked when it was first traced";
