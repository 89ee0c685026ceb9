//! Lowers calls of Rust functions on the CPU: gradlo's own kernels, and those of users.

mod call;
mod custom;
mod registry;

use std::hash::Hash;
use std::sync::Arc;

pub use call::KernelCall;
pub use custom::Kernel;
pub(crate) use custom::is_users;
use gradlo_pjrt::ffi::Handler;
use registry::register;
pub(crate) use registry::{Door, Entry};

use crate::DType;
use crate::graph::{Lowering, Ssa, Target, list, quoted};
use crate::shape::Type;

impl Target {
    /// Whether gradlo's kernels serve such floats.
    pub(crate) fn has_kernels_for(&self, dtype: DType) -> bool {
        self.has_kernels && dtype.accumulator() == DType::F32
    }
}

impl Lowering<'_> {
    /// Emits a call of `run`, which sees row-major arrays. The name and the settings must tell it
    /// from all other kernels.
    pub(crate) fn kernel<S: Hash + Send + Sync + 'static>(
        &mut self,
        name: &str,
        settings: S,
        inputs: &[&Ssa],
        results: &[Type],
        run: fn(&S, &mut KernelCall),
    ) -> Vec<Ssa> {
        self.kernel_in_place(name, settings, (inputs, &[]), results, run)
    }

    /// As [`Self::kernel`]. `places` has, for each result, the input whose memory it takes.
    pub(crate) fn kernel_in_place<S: Hash + Send + Sync + 'static>(
        &mut self,
        name: &str,
        settings: S,
        (inputs, places): (&[&Ssa], &[Option<usize>]),
        results: &[Type],
        run: fn(&S, &mut KernelCall),
    ) -> Vec<Ssa> {
        let (entry, ballast) = (register((name, false), settings, run), self.ballast(inputs));
        let aliases = places.iter().enumerate().filter_map(|(result, input)| {
            let result = if results.len() > 1 { vec![result] } else { Vec::new() };
            Some(format!(
                "#stablehlo.output_operand_alias<output_tuple_indices = {result:?}, operand_index \
                 = {}, operand_tuple_indices = []>",
                (*input)?
            ))
        });
        let (all, more) = (
            Vec::from_iter(inputs.iter().copied().chain(&ballast)),
            format!("output_operand_aliases = [{}]", list(aliases)),
        );
        self.call((entry, name, inputs.len()), &all, results, &more)
    }

    /// As [`Self::kernel`], for one that waits for other devices, and must not be dropped.
    pub(crate) fn blocking_kernel<S: Hash + Send + Sync + 'static>(
        &mut self,
        name: &str,
        settings: S,
        inputs: &[&Ssa],
        results: &[Type],
        run: fn(&S, &mut KernelCall),
    ) -> Vec<Ssa> {
        self.call(
            (register((name, true), settings, run), name, inputs.len()),
            inputs,
            results,
            "has_side_effect = true",
        )
    }

    /// As [`Self::kernel`], for one of gradlo's own that computes in f32, as it does for f16 and
    /// bf16. It emits nothing if kernels are off, or for f64 or an empty tensor.
    pub(crate) fn float_kernel<S: Hash + Send + Sync + 'static>(
        &mut self,
        name: &str,
        settings: S,
        inputs: &[&Ssa],
        results: &[Type],
        run: fn(&S, &mut KernelCall),
    ) -> Option<Vec<Ssa>> {
        let mut types = inputs.iter().map(|input| &input.ty).chain(results);
        let fits = types.all(|ty| ty.len() > 0 && ty.dtype != DType::F64);
        if !(fits && self.target.has_kernels_for(results[0].dtype)) {
            return None;
        }
        let wide: Vec<_> = inputs.iter().map(|x| self.cast(x, x.ty.dtype.accumulator())).collect();
        let types: Vec<_> = results.iter().map(|ty| ty.with_dtype(DType::F32)).collect();
        let made = self.kernel(name, settings, &Vec::from_iter(&wide), &types, run);
        Some(made.iter().zip(results).map(|(y, ty)| self.cast(y, ty.dtype)).collect())
    }

    /// Counts the arithmetic of a kernel, if `emit` emits one.
    pub(crate) fn counted<T>(
        &mut self,
        flops: usize,
        emit: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<T> {
        let before = self.flops;
        self.flops += flops as f64;
        let made = emit(self);
        if made.is_none() {
            self.flops = before;
        }
        made
    }

    /// An operand for a kernel to take and ignore, once the program is long enough to need one.
    ///
    /// XLA runs a one-device program on the caller's thread if it counts under 1,000 operations in
    /// it, and it counts none in a kernel. Making this operand keeps the call asynchronous. A
    /// program of a few milliseconds is faster without the two changes of thread.
    fn ballast(&mut self, inputs: &[&Ssa]) -> Option<Ssa> {
        let is_large = inputs.iter().any(|input| input.ty.bytes() >= 1 << 24);
        let is_long = is_large || self.open_loops > 0 || self.flops >= (1 << 30) as f64;
        if !is_long || self.target.replicas() > 1 || std::mem::replace(&mut self.has_ballast, true)
        {
            return None;
        }
        let ty = Type::new(DType::F32, &[1536]);
        let ramp = self.emit("stablehlo.iota", &[], format_args!("iota_dimension = 0 : i64"), &ty);
        Some(self.plain("stablehlo.multiply", &[&ramp, &ramp], &ty))
    }

    /// The kernel sees the first `count` inputs. Its name is for those who read the program.
    fn call(
        &mut self,
        ((id, entry), name, count): ((u64, Arc<Entry>), &str, usize),
        inputs: &[&Ssa],
        results: &[Type],
        more: &str,
    ) -> Vec<Ssa> {
        self.kernels.push(entry);
        let row_major = |ty: &Type| {
            let (order, rank) = (list((0..ty.rank()).rev()).to_string(), ty.rank());
            format!("dense<[{order}]> : tensor<{rank}xindex>")
        };
        let attributes = format_args!(
            "call_target_name = \"{}\", api_version = 4 : i32, backend_config = {{kernel = {}, id \
             = {id} : i64, inputs = {count} : i64}}, operand_layouts = [{}], result_layouts = \
             [{}], {more}",
            Door::NAME,
            quoted(name),
            list(inputs.iter().map(|input| row_major(&input.ty))),
            list(results.iter().map(row_major)),
        );
        self.general("stablehlo.custom_call", inputs, &[], attributes, results)
    }
}
