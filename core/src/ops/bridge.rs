//! Collectives that gradlo carries out: those between the CPUs of several processes, which XLA's
//! CPU plugin knows nothing of, and those of a program whose devices share their updates.
//!
//! Each process compiles the program for its own devices, with a kernel in the place of every
//! collective. XLA runs independent calls in any order, so each takes a value from the one before:
//! the turn.

use std::sync::{Arc, Mutex};

use gradlo_job::mpi::{Collective, LocalRun, Summand};

use crate::cache::lock;
use crate::graph::{Lowering, Ssa, Target};
use crate::mesh::AxisSet;
use crate::profile::{Kind, Timed};
use crate::shape::Type;
use crate::{DType, KernelCall, Runtime};

/// What happens to one tensor. Its parts lie along the first axis.
#[derive(Clone, Hash)]
pub(super) enum Crossing {
    Sum,
    SumScatter,
    Gather,
    AllToAll,
    Permute(Vec<[u32; 2]>),
}

/// The latest run within this process. It overlaps with no other.
static LOCAL_RUN: Mutex<Option<Arc<LocalRun>>> = Mutex::new(None);

pub(crate) fn begin_local_run() -> Arc<LocalRun> {
    lock(&LOCAL_RUN).insert(Arc::default()).clone()
}

impl Target {
    /// Whether its devices can meet in this process's memory. Each blocks a thread of XLA's while
    /// it waits, and there are at most 256 of those.
    pub(crate) fn can_meet_locally(&self) -> bool {
        self.mesh.is_on_cpu()
            && !self.mesh.spans_processes()
            && (2..=256).contains(&self.mesh.size())
    }
}

/// One call of all devices.
#[derive(Hash)]
struct Meeting {
    crossings: Vec<(Crossing, Summand)>,
    /// The ids of the devices of each group that has one in this process.
    groups: Vec<Vec<u32>>,
    is_local: bool,
}

impl Meeting {
    /// It takes the turn, the device and the tensors.
    fn run(&self, call: &mut KernelCall) {
        call.output::<i32>().fill(0);
        let device = call.input::<u32>(1)[0];
        let place = |group: &'_ Vec<u32>| group.iter().position(|&id| id == device);
        let (group, position) =
            (self.groups.iter().find_map(|group| Some((&group[..], place(group)?))))
                .expect("each device has a group");
        let collectives = self.crossings.iter().map(|(crossing, summand)| match crossing {
            Crossing::Sum => Collective::Sum(*summand),
            Crossing::SumScatter => Collective::SumScatter(*summand),
            Crossing::Gather => Collective::Gather,
            Crossing::AllToAll => Collective::AllToAll,
            Crossing::Permute(pairs) => Collective::Permute(pairs),
        });
        let buffers =
            (0..self.crossings.len()).map(|at| (call.input_bytes(2 + at), call.output_bytes()));
        if !self.is_local {
            let network = Runtime::get().ok().and_then(Runtime::network).expect("a job has one");
            let _timed = Timed::start(Kind::Waiting, || "collectives between processes".into());
            for (collective, (input, output)) in collectives.zip(buffers) {
                network.run(collective, (group, position), input, output);
            }
            return;
        }
        let (run, buffers) = (lock(&LOCAL_RUN).clone().expect("it has begun"), buffers.unzip());
        let outcome =
            run.meet(&Vec::from_iter(collectives), (group, position), buffers, &|count, task| {
                let _timed = Timed::start(Kind::Kernel, || "collectives".into());
                call.threads().for_each(count, task);
            });
        outcome.unwrap_or_else(|cause| call.fail(cause));
    }
}

impl Lowering<'_> {
    /// Emits a collective along `axes`.
    pub(super) fn cross(
        &mut self,
        crossing: Crossing,
        axes: AxisSet,
        x: &Ssa,
        result: &Type,
    ) -> Ssa {
        self.cross_all(&[crossing], axes, &[x], std::slice::from_ref(result)).remove(0)
    }

    /// Emits a collective of each input, for which the devices meet once.
    pub(super) fn cross_all(
        &mut self,
        crossings: &[Crossing],
        axes: AxisSet,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Vec<Ssa> {
        let mesh = &self.target.mesh;
        let id = |&replica: &usize| mesh.devices()[replica].id();
        let mut groups = mesh.groups(axes);
        if !self.crossed.contains(&axes) {
            self.crossed.push(axes);
        }
        groups.retain(|group| group.iter().any(|&replica| mesh.devices()[replica].is_local()));
        let summand = |x: &&Ssa| match (x.ty.dtype.is_float(), x.ty.dtype.size()) {
            (true, 8) => Summand::F64,
            (true, _) => Summand::F32,
            (false, 8) => Summand::Int64,
            (false, _) => Summand::Int32,
        };
        let meeting = Meeting {
            crossings: crossings.iter().cloned().zip(inputs.iter().map(summand)).collect(),
            groups: groups
                .iter()
                .map(|group| group.iter().map(|at| id(at) as u32).collect())
                .collect(),
            is_local: !mesh.spans_processes(),
        };
        let device = self.of_replica(&Vec::from_iter(mesh.local_replicas().iter().map(id)));
        self.in_turn(meeting, &[&[&device], inputs].concat(), results, Meeting::run)
    }

    /// Passes the turn on, in a way that XLA cannot see through.
    pub(crate) fn pass_turn(&mut self) {
        self.in_turn((), &[], &[], |(), call| call.output::<i32>().fill(0));
    }

    /// The call has a side effect, so that no process drops it where its own constants allow that.
    fn in_turn<S: std::hash::Hash + Send + Sync + 'static>(
        &mut self,
        settings: S,
        inputs: &[&Ssa],
        results: &[Type],
        run: fn(&S, &mut KernelCall),
    ) -> Vec<Ssa> {
        let turn = self.turn.take().expect("the target is bridged");
        let (inputs, types) =
            ([&[&turn], inputs].concat(), [std::slice::from_ref(&turn.ty), results].concat());
        let mut results = self.blocking_kernel("collective", settings, &inputs, &types, run);
        self.turn = Some(results.remove(0));
        results
    }

    /// Emits this replica's entry of `values`, as a u32.
    pub(super) fn of_replica(&mut self, values: &[usize]) -> Ssa {
        let (scalar, len) = (Type::new(DType::U32, &[]), values.len());
        let value = format_args!("value = dense<{values:?}> : tensor<{len}xui32>");
        let all = self.emit("stablehlo.constant", &[], value, &scalar.with_shape(&[len]));
        let replica = self.plain("stablehlo.replica_id", &[], &scalar);
        let size = format_args!("slice_sizes = array<i64: 1>");
        let own =
            self.emit("stablehlo.dynamic_slice", &[&all, &replica], size, &scalar.with_shape(&[1]));
        self.plain("stablehlo.reshape", &[&own], &scalar)
    }
}
