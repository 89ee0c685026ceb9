//! Collectives between the CPUs of several processes, which XLA's CPU plugin knows nothing of.
//!
//! Each process compiles the program for its own devices, with a call of the job's network in the
//! place of every collective. XLA runs independent calls in any order, so each takes a value from
//! the one before: the turn.

use gradlo_job::mpi::{Collective, Summand};
use gradlo_pjrt::ffi::{Call, Handler};

use crate::graph::{Lowering, Ssa};
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::{DType, Runtime};

/// What a call does. Its parts lie along the first axis.
#[derive(Clone, Copy)]
pub(super) enum Crossing {
    Sum,
    SumScatter,
    Gather,
    AllToAll,
    Permute,
    /// It only passes the turn on.
    Nothing,
}

const SUMMANDS: [Summand; 4] = [Summand::F32, Summand::F64, Summand::Int32, Summand::Int64];

impl Lowering<'_> {
    /// Emits a collective along `axes`. `pairs` are those of a permutation.
    pub(super) fn cross(
        &mut self,
        (crossing, pairs): (Crossing, &[(usize, usize)]),
        axes: AxisSet,
        x: &Ssa,
        result: &Type,
    ) -> Ssa {
        let mesh = &self.target.mesh;
        let id = |&replica: &usize| mesh.devices()[replica].id();
        let mut groups = mesh.groups(axes);
        if !self.crossed.contains(&axes) {
            self.crossed.push(axes);
        }
        groups.retain(|group| group.iter().any(|&replica| mesh.devices()[replica].is_local()));
        let device = self.of_replica(&Vec::from_iter(mesh.local_replicas().iter().map(id)));
        let ids: Vec<_> = groups.iter().flatten().map(id).collect();
        let groups = self.numbers(&ids, &[groups.len(), groups[0].len()]);
        let pairs: Vec<_> = pairs.iter().flat_map(|&(from, to)| [from, to]).collect();
        let pairs =
            if pairs.is_empty() { device.clone() } else { self.numbers(&pairs, &[pairs.len()]) };
        let summand = 2 * usize::from(!x.ty.dtype.is_float()) + usize::from(x.ty.dtype.size() == 8);
        let config = [("crossing", crossing as usize), ("summand", summand)];
        self.in_turn(&[x, &device, &groups, &pairs], &config, Some(result)).remove(0)
    }

    /// Passes the turn on, in a way that XLA cannot see through.
    pub(crate) fn pass_turn(&mut self) {
        self.in_turn(&[], &[("crossing", Crossing::Nothing as usize)], None);
    }

    /// The call has a side effect, so that no process drops it where its own constants allow that.
    fn in_turn(
        &mut self,
        inputs: &[&Ssa],
        config: &[(&str, usize)],
        result: Option<&Type>,
    ) -> Vec<Ssa> {
        let turn = self.turn.take().expect("the target is bridged");
        let inputs: Vec<_> = [&turn].into_iter().chain(inputs.iter().copied()).collect();
        let types: Vec<_> = [&turn.ty].into_iter().chain(result).cloned().collect();
        let mut results = self.custom_call(Bridge::NAME, &inputs, config, &types, true);
        self.turn = Some(results.remove(0));
        results
    }

    /// Emits this replica's entry of `values`, as a u32.
    pub(super) fn of_replica(&mut self, values: &[usize]) -> Ssa {
        let (all, scalar) = (self.numbers(values, &[values.len()]), Type::new(DType::U32, &[]));
        let replica = self.plain("stablehlo.replica_id", &[], &scalar);
        let size = format_args!("slice_sizes = array<i64: 1>");
        let own =
            self.emit("stablehlo.dynamic_slice", &[&all, &replica], size, &scalar.with_shape(&[1]));
        self.plain("stablehlo.reshape", &[&own], &scalar)
    }

    fn numbers(&mut self, values: &[usize], shape: &[usize]) -> Ssa {
        let (flat, len) = (Type::new(DType::U32, &[values.len()]), values.len());
        let value = format_args!("value = dense<{values:?}> : tensor<{len}xui32>");
        let all = self.emit("stablehlo.constant", &[], value, &flat);
        self.plain("stablehlo.reshape", &[&all], &flat.with_shape(shape))
    }
}

pub(crate) struct Bridge;

impl Handler for Bridge {
    const NAME: &'static str = "gradlo_collective";

    fn run(mut call: Call<'_>) {
        use Crossing::*;
        call.output::<i32>().fill(0);
        let summand = || SUMMANDS[call.attribute("summand") as usize];
        let all = [Sum, SumScatter, Gather, AllToAll, Permute, Nothing];
        let collective = match all[call.attribute("crossing") as usize] {
            Sum => Collective::Sum(summand()),
            SumScatter => Collective::SumScatter(summand()),
            Gather => Collective::Gather,
            AllToAll => Collective::AllToAll,
            Permute => Collective::Permute(call.input::<u32>(4).1.as_chunks().0),
            Nothing => return,
        };
        let (device, (shape, groups)) = (call.input::<u32>(2).1[0], call.input::<u32>(3));
        let at = groups.iter().position(|&id| id == device).expect("each device has a group");
        let (group, position) = (&groups[at - at % shape[1]..][..shape[1]], at % shape[1]);
        let network =
            Runtime::get().ok().and_then(Runtime::network).expect("it is registered with one");
        network.run(collective, (group, position), call.input_bytes(1), call.output_bytes());
    }
}
