//! A compiled graph that takes and returns tensors.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use gradlo_pjrt::{Buffer, Executable};
use smallvec::SmallVec;

use super::shards::{Origin, run_failed};
use super::turn::Turn;
use super::{Pact, Runtime, Sharding, Shards, fingerprint};
use crate::cache::lock;
use crate::graph::{Graph, Module, Suspects, Tensors};
use crate::kernel::Entry;
use crate::profile::{Kind, Timed};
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
    pub pact: Option<Pact>,
}

pub(crate) struct Program {
    /// There is none if the mesh has no device of this process.
    executable: Option<Arc<Executable>>,
    /// The groups of devices that meet in the job's network, until the first run prepares them.
    groups: Mutex<Vec<Vec<u32>>>,
    /// Whether its devices, which are all in this process, meet in gradlo's collectives.
    meets_locally: bool,
    kernels: Arc<[Arc<Entry>]>,
    interface: Interface,
    memory_checked: AtomicBool,
    flops: f64,
    suspects: Option<Suspects>,
}

impl Program {
    pub fn new(module: &Module, mut interface: Interface) -> Result<Self> {
        let is_here = !interface.mesh.local_replicas().is_empty();
        let executable =
            is_here.then(|| Runtime::get()?.compile(module, &interface.mesh)).transpose()?;
        system::note_new_program();
        let (mesh, flops, suspects) =
            (&interface.mesh, module.flops, module.suspects.clone().filter(|_| is_here));
        let verdicts =
            |_| (Sharding::stack(mesh), Type::new(DType::I32, &[mesh.local_replicas().len()]));
        let ids =
            |group: Vec<usize>| group.iter().map(|&at| mesh.devices()[at].id() as u32).collect();
        let groups = module.crossed.iter().flat_map(|&axes| mesh.groups(axes)).map(ids);
        let groups = Vec::from_iter(groups).into();
        let meets_locally = !module.crossed.is_empty() && !mesh.spans_processes();
        interface.outputs.extend(suspects.as_ref().map(verdicts));
        Ok(Self {
            executable,
            groups,
            meets_locally,
            kernels: module.kernels[..].into(),
            interface,
            memory_checked: AtomicBool::new(false),
            flops,
            suspects,
        })
    }

    pub fn cost(&self) -> Result<Cost> {
        let elsewhere = || Error::usage("the mesh has no device of this process");
        let memory =
            self.executable.as_ref().ok_or_else(elsewhere)?.memory_use().map_err(run_failed)?;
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
            pact: None,
        };
        Self::new(&graph.lower(&runtime.target(&whole.mesh), &[]), interface).map(Arc::new)
    }

    /// Starts a run. An aliased input is overwritten if nothing else holds it, so the caller must
    /// have those inputs to itself, and replace them by their outputs.
    pub fn run(&self, inputs: &[&Tensor]) -> Result<Tensors> {
        let Interface { mesh, inputs: shardings, outputs, aliases, .. } = &self.interface;
        let is_shared =
            |&at: &usize| aliases[at].is_some() && !inputs[at].is_sole_owner(&shardings[at]);
        let keep: SmallVec<[i64; 8]> =
            (0..aliases.len()).filter(is_shared).map(|at| at as i64).collect();
        let mut shards = SmallVec::<[_; 4]>::with_capacity(inputs.len());
        for (at, (input, sharding)) in inputs.iter().zip(shardings).enumerate() {
            if let Some(pact) = self.interface.pact.as_ref().filter(|_| !input.can_lie_as(sharding))
            {
                return Err(Error::usage(format!(
                    "{} is split over processes in another way than this function takes it. Give \
                     the function the layout of the one that made it, such as fully_shard, or \
                     have every process call gradlo::process_allgather on it",
                    pact.inputs[at]
                )));
            }
            shards.push(input.shards(sharding)?);
        }

        let devices = mesh.local_replicas().len();
        let (results, run) = match &self.executable {
            Some(executable) => self.start(executable, &shards, &keep)?,
            None => (Vec::new(), None),
        };
        let mut results: SmallVec<[_; 4]> = results.into_iter().map(Some).collect();
        let tensor = |(at, (sharding, ty)): (usize, &(Sharding, Type))| {
            let take = |device: usize| {
                results[device * outputs.len() + at].take().expect("each is taken once")
            };
            let buffers = (0..devices).map(take).collect();
            let shards = Shards {
                sharding: sharding.clone(),
                buffers,
                origin: Origin { name: run.map_or(0, |run| fingerprint((run, at))), parts: None },
            };
            Tensor::from_parts(ty.clone(), Data::Device(shards))
        };
        let mut tensors: Tensors = outputs.iter().enumerate().map(tensor).collect();
        if let Some(suspects) = &self.suspects {
            suspects.check(&tensors.pop().expect("the verdict is the last output"))?;
        }
        Ok(tensors)
    }

    /// Returns the results of the first local device, then those of the second, and so on. A run
    /// that involves other processes also has a name.
    fn start(
        &self,
        executable: &Executable,
        inputs: &[Cow<Shards>],
        keep: &[i64],
    ) -> Result<(Vec<Buffer>, Option<u64>)> {
        let Interface { mesh, outputs, aliases, pact, .. } = &self.interface;
        let devices = mesh.local_replicas().len();
        if mesh.size() > 1 || aliases.iter().any(Option::is_some) {
            self.check_memory()?;
        }
        let _span = tracing::debug_span!("run", devices).entered();
        let mut turn = (mesh.size() > 1).then(Turn::take);
        let joint = pact.as_ref().and_then(|pact| Some((pact, Runtime::started()?.job()?)));
        let agree = |(pact, job): (&Pact, _)| {
            pact.keep(job, mesh, &Vec::from_iter(inputs.iter().map(|shards| &**shards)))
        };
        let run = joint.map(agree).transpose()?;
        let is_bridged = self.meets_locally || mesh.spans_processes();
        turn.iter_mut().for_each(|turn| turn.wait_for_room(is_bridged));
        let local = self.meets_locally.then(crate::ops::begin_local_run);
        let timed = Timed::start(Kind::Run, || "XLA's own code".into());
        let mut guards = Vec::new();
        if let Some((_, job)) = joint {
            let (network, groups) =
                (Runtime::get()?.network(), std::mem::take(&mut *lock(&self.groups)));
            network.map_or(Ok(()), |network| network.prepare(&groups)).map_err(Error::run)?;
            guards.extend(
                (0..devices).map(|_| if mesh.is_on_cpu() { job.busy() } else { job.running() }),
            );
        }

        let arguments = (0..devices)
            .flat_map(|device| inputs.iter().map(move |shards| &shards.buffers[device]));
        let at_work = AtWork::begin();
        // The other processes would wait for a device that has given up.
        let job = joint.map(|(_, job)| job);
        let note = move |failure: Option<&gradlo_pjrt::Error>| match (job, failure) {
            (Some(job), Some(error)) => job.fail(&format!("has failed in a run: {error}")),
            _ => job.iter().for_each(|job| job.note_progress()),
        };
        let results = executable
            .execute(arguments, keep)
            .inspect_err(|e| note(Some(e)))
            .inspect_err(|e| local.iter().for_each(|run| run.abandon(e.to_string())))
            .map_err(run_failed)?;
        let ends =
            || results.chunks(outputs.len().max(1)).rev().filter_map(|own| own[0].ready().ok());
        if let Some(end) = ends().next().filter(|end| !end.is_ready().unwrap_or(true)) {
            let _ = end.on_ready(move |_| drop((at_work, timed)));
        }
        if !self.kernels.is_empty() {
            // The run may outlive this program.
            for end in ends().filter(|end| !end.is_ready().unwrap_or(true)) {
                let kernels = self.kernels.clone();
                let _ = end.on_ready(move |_| drop(kernels));
            }
        }
        for (run, end) in local.iter().flat_map(|run| ends().map(|end| (run.clone(), end))) {
            let _ = end.on_ready(move |outcome| {
                outcome.err().into_iter().for_each(|error| run.abandon(error.to_string()));
            });
        }
        for (guard, end) in guards.into_iter().zip(ends()) {
            let _ = end.on_ready(move |outcome| {
                note(outcome.as_ref().err());
                drop(guard);
            });
        }
        turn.iter_mut().for_each(|turn| turn.note(mesh, is_bridged, ends()));
        Ok((results, run))
    }

    /// A run that lacks memory loses its donated inputs, and replicas that got theirs wait for the
    /// others in a collective. CPU devices share one memory, so the first run asks for all at once.
    fn check_memory(&self) -> Result<()> {
        if self.memory_checked.load(Ordering::Relaxed) || !self.interface.mesh.is_on_cpu() {
            return Ok(());
        }
        let (each, devices) = (self.cost()?, self.interface.mesh.local_replicas().len());
        let bytes = (each.result_bytes + each.temporary_bytes).saturating_mul(devices as u64);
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
