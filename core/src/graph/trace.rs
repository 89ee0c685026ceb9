//! Records operations into graphs.
//!
//! Each thread has a stack of open traces, and operations go to the innermost. A tensor from
//! outside it, traced or not, is captured: it becomes one more input of the graph.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::panic::Location;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Graph, Node, Op, Scope, Site, Tensors, Types, Value, live_values};
use crate::Tensor;
use crate::dtype::Scalar;
use crate::error::OrPanic;
use crate::mesh::AxisSet;
use crate::ops::Constant;
use crate::shape::Type;
use crate::tensor::{Data, Tracer, WeakTensor};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TraceId(u64);

pub(super) struct Recorder {
    id: TraceId,
    pub graph: Graph,
    /// For each value, see [`constant_along`].
    constant: Vec<AxisSet>,
    captures: Vec<(Tensor, Value)>,
    captured: FxHashMap<usize, Value>,
    widened: FxHashMap<(Value, AxisSet), Value>,
    scope: Option<Rc<Scope>>,
    /// Whether the graph will serve many calls. If not, numbers are captured in place of being
    /// written into it, so that a new number compiles nothing.
    staged: bool,
    /// Every tensor that was handed out, if those that outlive the trace are to be computed.
    tracers: Option<Vec<WeakTensor>>,
}

thread_local! {
    static STACK: RefCell<Vec<Recorder>> = const { RefCell::new(Vec::new()) };
    static SITE: Cell<Option<Site>> = const { Cell::new(None) };
}

pub(crate) fn is_tracing() -> bool {
    STACK.with_borrow(|stack| !stack.is_empty())
}

/// Whether a graph is being recorded that will serve many calls.
pub(crate) fn is_staging() -> bool {
    STACK.with_borrow(|stack| stack.last().is_some_and(|recorder| recorder.staged))
}

pub(crate) fn is_open(id: TraceId) -> bool {
    STACK.with_borrow(|stack| stack.iter().any(|recorder| recorder.id == id))
}

/// The devices of the function that is being traced, unless it is for one.
pub(crate) fn scope() -> Option<Rc<Scope>> {
    STACK.with_borrow(|stack| stack.last()?.scope.clone())
}

/// If the tensor follows from the text of the traced function and from no argument, the mesh axes
/// that it has not been summed over. Otherwise none.
pub(crate) fn constant_along(tensor: &Tensor) -> AxisSet {
    STACK.with_borrow(|stack| constant_in(stack, tensor))
}

/// Notes that a tensor, which has just been recorded, is a sum over `axes`.
pub(crate) fn mark_summed(sum: &Tensor, axes: AxisSet) {
    if let Data::Traced(Tracer { value, .. }) = sum.data() {
        innermost(|recorder, _| recorder.constant[*value] = recorder.constant[*value] - axes);
    }
}

fn constant_in(stack: &[Recorder], tensor: &Tensor) -> AxisSet {
    match tensor.data() {
        Data::Traced(tracer) => stack
            .iter()
            .filter(|r| r.id == tracer.trace)
            .map(|r| r.constant[tracer.value])
            .collect(),
        Data::Host(host) if host.is_literal => AxisSet::ALL,
        _ => AxisSet::NONE,
    }
}

/// Calls `body` with the trace that has `depth` others outside it.
pub(super) fn at_depth<T>(depth: usize, body: impl FnOnce(&mut Recorder) -> T) -> T {
    STACK.with_borrow_mut(|stack| body(&mut stack[depth]))
}

pub(super) fn innermost<T>(body: impl FnOnce(&mut Recorder, &[Recorder]) -> T) -> T {
    STACK.with_borrow_mut(|stack| {
        let (recorder, outer) = stack.split_last_mut().expect("a trace is open");
        body(recorder, outer)
    })
}

/// Adds an input to the innermost trace.
#[track_caller]
pub(crate) fn input(ty: Type) -> Tensor {
    let site = site();
    innermost(|recorder, _| {
        let value = recorder.add_value(ty, AxisSet::NONE);
        recorder.graph.inputs.push(value);
        recorder.tensor(value, site)
    })
}

/// Adds a node to the innermost trace. Fails if an input has escaped from another.
pub(super) fn record(
    op: Arc<dyn Op>,
    inputs: &[&Tensor],
    types: Types,
    site: Site,
) -> Result<Tensors, String> {
    innermost(|recorder, outer| {
        let inputs = recorder.values(inputs.iter().copied(), outer, site)?;
        let outputs = recorder.add_node(op, inputs, types, site);
        Ok(outputs.map(|value| recorder.tensor(value, site)).collect())
    })
}

/// The operation that has made a tensor in the innermost trace, and its inputs.
pub(crate) fn producer(tensor: &Tensor) -> Option<(Arc<dyn Op>, Vec<Tensor>)> {
    let Data::Traced(tracer) = tensor.data() else { return None };
    innermost(|recorder, _| {
        let made =
            |node: &&Node| recorder.id == tracer.trace && node.outputs.contains(&tracer.value);
        let Node { op, inputs, site, .. } = recorder.graph.nodes.iter().rfind(made)?.clone();
        Some((op, inputs.iter().map(|&input| recorder.tensor(input, site)).collect()))
    })
}

/// Calls `widen` only the first time for each tensor and set of axes. The cotangents of all uses
/// are then added before the one collective that the widening transposes to.
#[track_caller]
pub(crate) fn widen_once(tensor: &Tensor, axes: AxisSet, widen: impl FnOnce() -> Tensor) -> Tensor {
    let site = site();
    let value_of = |tensor| innermost(|recorder, outer| recorder.value(tensor, outer, site));
    let key = (value_of(tensor).or_panic("widen"), axes);
    if let Some(known) =
        innermost(|r, _| r.widened.get(&key).copied().map(|value| r.tensor(value, site)))
    {
        return known;
    }
    let widened = widen();
    let value = value_of(&widened).or_panic("widen");
    innermost(|recorder, _| recorder.widened.insert(key, value));
    widened
}

impl Recorder {
    pub fn add_value(&mut self, ty: Type, constant: AxisSet) -> Value {
        self.graph.types.push(ty);
        self.constant.push(constant);
        self.constant.len() - 1
    }

    fn add_node(
        &mut self,
        op: Arc<dyn Op>,
        inputs: SmallVec<[Value; 3]>,
        types: Types,
        site: Site,
    ) -> std::ops::Range<Value> {
        let constant = inputs.iter().fold(AxisSet::ALL, |axes, &input| axes & self.constant[input]);
        let outputs = self.constant.len()..self.constant.len() + types.len();
        for ty in types {
            self.add_value(ty, constant);
        }
        self.graph.nodes.push(Node { op, inputs, outputs: outputs.clone().collect(), site });
        outputs
    }

    pub fn tensor(&mut self, value: Value, site: Site) -> Tensor {
        let tracer = Tracer { trace: self.id, value, site, computed: OnceLock::new() };
        let tensor = Tensor::from_parts(self.graph.types[value].clone(), Data::Traced(tracer));
        if let Some(tracers) = &mut self.tracers {
            tracers.push(tensor.downgrade());
        }
        tensor
    }

    pub fn values<'a, C: FromIterator<Value>>(
        &mut self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        outer: &[Recorder],
        site: Site,
    ) -> Result<C, String> {
        tensors.into_iter().map(|tensor| self.value(tensor, outer, site)).collect()
    }

    fn value(&mut self, tensor: &Tensor, outer: &[Recorder], site: Site) -> Result<Value, String> {
        match tensor.data() {
            Data::Traced(tracer) if tracer.trace == self.id => return Ok(tracer.value),
            Data::Traced(tracer) if outer.iter().all(|other| other.id != tracer.trace) => {
                return Err(tracer.escaped());
            }
            Data::Host(host) if self.staged && host.is_literal && tensor.ndim() == 0 => {
                let constant = Arc::new(Constant(Scalar::from_bytes(tensor.dtype(), host.bytes())));
                let types = Types::from_elem(tensor.ty().clone(), 1);
                return Ok(self.add_node(constant, SmallVec::new(), types, site).start);
            }
            _ => {}
        }
        if let Some(&value) = self.captured.get(&tensor.identity()) {
            return Ok(value);
        }
        let value = self.add_value(tensor.ty().clone(), constant_in(outer, tensor));
        self.captured.insert(tensor.identity(), value);
        self.captures.push((tensor.clone(), value));
        Ok(value)
    }
}

/// An open trace. Dropping it, as a panic does, discards what it recorded.
pub(crate) struct Trace {
    depth: usize,
    on_one_thread: PhantomData<*const ()>,
}

/// A closed trace. The graph's inputs are the declared ones, and then the captures.
pub(crate) struct Traced {
    pub graph: Graph,
    pub captures: Vec<Tensor>,
}

impl Trace {
    /// Opens the trace of a function that is compiled once and called many times.
    pub fn open_staged(scope: Option<Rc<Scope>>) -> Self {
        Self::open(scope, true, None)
    }

    /// Opens a trace inside the innermost one, on the same terms.
    pub fn open_nested() -> Self {
        let (scope, staged) = innermost(|recorder, _| (recorder.scope.clone(), recorder.staged));
        Self::open(scope, staged, None)
    }

    /// Opens a trace that is run once.
    pub(super) fn open_eager(remember_tracers: bool) -> Self {
        Self::open(None, false, remember_tracers.then(Vec::new))
    }

    fn open(scope: Option<Rc<Scope>>, staged: bool, tracers: Option<Vec<WeakTensor>>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let recorder = Recorder {
            id: TraceId(NEXT.fetch_add(1, Ordering::Relaxed)),
            graph: Graph::default(),
            constant: Vec::new(),
            captures: Vec::new(),
            captured: FxHashMap::default(),
            widened: FxHashMap::default(),
            scope,
            staged,
            tracers,
        };
        STACK.with_borrow_mut(|stack| {
            stack.push(recorder);
            Self { depth: stack.len() - 1, on_one_thread: PhantomData }
        })
    }

    /// The remembered tensors that something still holds.
    pub(super) fn survivors(&self) -> Vec<Tensor> {
        innermost(|recorder, _| {
            recorder.tracers.iter().flatten().filter_map(WeakTensor::upgrade).collect()
        })
    }

    /// Ends the trace, and drops the nodes and captures that `outputs` do not need. Fails if one
    /// of them has escaped from another trace.
    #[track_caller]
    pub fn close<'a>(
        self,
        outputs: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Traced, String> {
        let site = site();
        let outputs = innermost(|recorder, outer| recorder.values(outputs, outer, site))?;
        let Recorder { mut graph, captures, .. } =
            STACK.with_borrow_mut(Vec::pop).expect("it is open");
        graph.outputs = outputs;
        let live = live_values(&graph.nodes, &graph.outputs, 0, graph.types.len());
        graph.nodes.retain(|node| node.outputs.iter().any(|&value| live[value]));
        let (captures, values): (_, Vec<_>) =
            captures.into_iter().filter(|(_, value)| live[*value]).unzip();
        graph.inputs.extend(values);
        Ok(Traced { graph, captures })
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        STACK.with_borrow_mut(|stack| stack.truncate(self.depth));
    }
}

/// The line that a new node is attributed to.
#[track_caller]
pub(crate) fn site() -> Site {
    SITE.get().unwrap_or(Location::caller())
}

/// While it lives, new nodes are attributed to the line of the node that a rule is working on.
pub(crate) struct SiteGuard(Option<Site>);

impl SiteGuard {
    pub fn new(site: Site) -> Self {
        Self(SITE.replace(Some(site)))
    }

    /// Lets the user's code, called by a transformation, name its own lines.
    pub fn lifted() -> Self {
        Self(SITE.take())
    }

    /// Attributes to the caller what closures, which lose the caller's line, go on to record.
    #[track_caller]
    pub fn caller() -> Self {
        Self::new(site())
    }
}

impl Drop for SiteGuard {
    fn drop(&mut self) {
        SITE.set(self.0);
    }
}
