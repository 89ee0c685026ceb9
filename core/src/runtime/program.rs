//! A compiled graph that takes and returns tensors.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use gradlo_pjrt::{Event, Executable};
use smallvec::SmallVec;

use super::shards::run_failed;
use super::{Runtime, Sharding, Shards};
use crate::cache::lock;
use crate::graph::{Graph, Module, Suspects, Tensors};
use crate::shape::Type;
use crate::system::{self, AtWork};
use crate::tensor::Data;
use crate::{Cost, DType, Error, Mesh, Result, Tensor};

/// How a program's inputs and outputs lie on its devices.
pub(crate) struct Interface {
    pub mesh: Mesh,
    pub inputs: Vec<Sharding>,
    /// With the types of the whole tensors.
    pub outputs: Vec<(Sharding, Type)>,
    /// For each input, the output that takes its place in memory.
    pub aliases: Vec<Option<usize>>,
}

pub(crate) struct Program {
    executable: Arc<Executable>,
    interface: Interface,
    memory_checked: AtomicBool,
    flops: f64,
    suspects: Option<Suspects>,
}

/// Runs on several devices must reach all of them in the same order, so they start under this lock.
///
/// It holds the ends of the latest such runs on the CPU. Newer plugins deadlock when many queue up.
static DISPATCH: Mutex<VecDeque<Event>> = Mutex::new(VecDeque::new());
const MAX_IN_FLIGHT: usize = 2;

fn wait_for_turn() -> MutexGuard<'static, VecDeque<Event>> {
    let mut in_flight = lock(&DISPATCH);
    if in_flight.len() == MAX_IN_FLIGHT {
        // Its failure is for those who read its results.
        let _ = in_flight.pop_front().map(Event::wait);
    }
    in_flight
}

impl Program {
    pub fn new(module: &Module, mut interface: Interface) -> Result<Self> {
        let executable = Runtime::get()?.compile(module, &interface.mesh)?;
        system::note_new_program();
        let (mesh, flops, suspects) = (&interface.mesh, module.flops, module.suspects.clone());
        let verdicts = |_| (Sharding::rows(mesh), Type::new(DType::I32, &[mesh.size()]));
        interface.outputs.extend(suspects.as_ref().map(verdicts));
        Ok(Self { executable, interface, memory_checked: AtomicBool::new(false), flops, suspects })
    }

    pub fn cost(&self) -> Result<Cost> {
        let memory = self.executable.memory_use().map_err(run_failed)?;
        Ok(Cost {
            flops: self.flops as u64,
            argument_bytes: memory.arguments,
            result_bytes: memory.results,
            temporary_bytes: memory.temporaries,
        })
    }

    pub fn on_default_device(graph: Graph) -> Result<Arc<Self>> {
        let runtime = Runtime::get()?;
        let whole = Sharding::whole(runtime.default_mesh());
        let interface = Interface {
            mesh: whole.mesh.clone(),
            inputs: vec![whole.clone(); graph.inputs.len()],
            outputs: graph
                .outputs
                .iter()
                .map(|&value| (whole.clone(), graph.types[value].clone()))
                .collect(),
            aliases: Vec::new(),
        };
        Self::new(&graph.lower(&runtime.target(&whole.mesh), &[]), interface).map(Arc::new)
    }

    /// Starts a run. An aliased input is overwritten if nothing else holds it, so the caller must
    /// have those inputs to itself, and replace them by their outputs.
    pub fn run(&self, inputs: &[&Tensor]) -> Result<Tensors> {
        let Interface { mesh, inputs: shardings, outputs, aliases } = &self.interface;
        let is_shared =
            |&at: &usize| aliases[at].is_some() && !inputs[at].is_sole_owner(&shardings[at]);
        let keep: SmallVec<[i64; 8]> =
            (0..aliases.len()).filter(is_shared).map(|at| at as i64).collect();
        let mut shards = SmallVec::<[_; 4]>::with_capacity(inputs.len());
        for (input, sharding) in inputs.iter().zip(shardings) {
            shards.push(input.shards(sharding)?);
        }

        let devices = mesh.size();
        if devices > 1 || aliases.iter().any(Option::is_some) {
            self.check_memory()?;
        }
        let _span = tracing::debug_span!("run", devices).entered();
        let mut turn = (devices > 1).then(wait_for_turn);
        let arguments = (0..devices)
            .flat_map(|device| shards.iter().map(move |shards| &shards.buffers[device]));
        let at_work = AtWork::begin();
        let results = self.executable.execute(arguments, &keep).map_err(run_failed)?;
        let end = results.last().and_then(|result| result.ready().ok());
        if let Some(end) = end.filter(|end| !end.is_ready().unwrap_or(true)) {
            let _ = end.on_ready(move |_| drop(at_work));
        }
        if let Some(in_flight) = turn.as_mut().filter(|_| mesh.is_on_cpu()) {
            in_flight.extend(results.last().and_then(|result| result.ready().ok()));
        }
        let mut results: SmallVec<[_; 4]> = results.into_iter().map(Some).collect();
        let tensor = |(at, (sharding, ty)): (usize, &(Sharding, Type))| {
            let take = |device: usize| {
                results[device * outputs.len() + at].take().expect("each is taken once")
            };
            let shards =
                Shards { sharding: sharding.clone(), buffers: (0..devices).map(take).collect() };
            Tensor::from_parts(ty.clone(), Data::Device(shards))
        };
        let mut tensors: Tensors = outputs.iter().enumerate().map(tensor).collect();
        drop(turn);
        if let Some(suspects) = &self.suspects {
            suspects.check(&tensors.pop().expect("the verdict is the last output"))?;
        }
        Ok(tensors)
    }

    /// A run that lacks memory loses its donated inputs, and replicas that got theirs wait for the
    /// others in a collective. CPU devices share one memory, so the first run asks for all at once.
    fn check_memory(&self) -> Result<()> {
        if self.memory_checked.load(Ordering::Relaxed) || !self.interface.mesh.is_on_cpu() {
            return Ok(());
        }
        let (each, devices) =
            (self.executable.memory_use().map_err(run_failed)?, self.interface.mesh.size());
        let bytes = (each.results + each.temporaries).saturating_mul(devices as u64);
        let mut probe = Vec::<u8>::new();
        if probe.try_reserve_exact(bytes.try_into().unwrap_or(usize::MAX)).is_err() {
            return Err(Error::run(format!(
                "out of memory: a run needs {:.1} GB, which this machine cannot give. Use a \
                 smaller batch or model, or fewer host devices",
                bytes as f64 / 1e9
            )));
        }
        std::hint::black_box(probe);
        self.memory_checked.store(true, Ordering::Relaxed);
        Ok(())
    }
}
