//! Turns StableHLO into an executable, through the caches in memory and on disk.

use std::sync::{Arc, LazyLock};

use gradlo_pjrt::{CompileOptions, Executable, Value};
use sha2::{Digest, Sha256};

use super::Runtime;
use crate::cache::Cache;
use crate::graph::{Module, Target};
use crate::profile::Kind;
use crate::{Error, ErrorKind, Mesh, Result};

/// Executables by the hash of their options and program, shared by all functions.
static EXECUTABLES: LazyLock<Cache<Arc<Executable>>> = LazyLock::new(|| Cache::new(256));

impl Runtime {
    pub(crate) fn default_mesh(&self) -> &'static Mesh {
        &self.0.default_mesh
    }

    pub(crate) fn target(&self, mesh: &Mesh) -> Target {
        let is_here = !mesh.local_replicas().is_empty();
        let is_bridged = self.0.network.is_some() && mesh.spans_processes() && is_here;
        Target {
            mesh: mesh.clone(),
            has_kernels: self.0.may_use_kernels && gradlo_kernels::are_usable(),
            may_call_users: self.0.may_use_kernels,
            is_bridged,
        }
    }

    pub(super) fn compile(&self, module: &Module, mesh: &Mesh) -> Result<Arc<Executable>> {
        let (client, disk) = (self.0.client, self.0.disk_cache.as_ref());
        let known = mesh.devices().iter().filter(|device| device.is_local() || !mesh.is_on_cpu());
        let devices = known.map(|device| device.raw.id()).collect();
        let mut options = CompileOptions { devices, overrides: self.0.overrides.clone() };
        if mesh.is_on_cpu()
            && !["stablehlo.while", "stablehlo.if"].iter().any(|op| module.text.contains(op))
        {
            // Without it, each weight that the backward pass reads is copied before its update.
            let analysis =
                options.overrides.entry("xla_cpu_copy_insertion_use_region_analysis".into());
            analysis.or_insert(Value::Bool(true));
        }
        let mut skipped = Vec::new();
        if mesh.is_on_cpu() && mesh.local_replicas().len() >= gradlo_kernels::cores() {
            // The replicas fill the cores already, so cutting loops into tasks only adds waiting.
            skipped.push("cpu-parallel-task-assigner");
        }
        if mesh.is_on_cpu() && module.text.contains("stablehlo.optimization_barrier") {
            // The first drops the barriers of `remat` early enough for the two runs to be merged
            // again. The second compiles a small loop as a whole, and aborts on a barrier in it.
            skipped.extend(["cse_barrier_expander", "small-while-loop-hoisting"]);
        }
        if !skipped.is_empty() {
            let passes = options.overrides.entry("xla_disable_hlo_passes".into());
            if let Value::String(passes) = passes.or_insert(Value::String(String::new())) {
                *passes = [&skipped.join(","), &**passes].join(",").trim_end_matches(',').into();
            }
        }
        let key = Sha256::new_with_prefix(Sha256::digest(options.encode()))
            .chain_update(module.program())
            .finalize();
        EXECUTABLES.get_or_make(&key, || {
            let _at_work = (crate::system::AtWork::begin(), self.0.job.map(|job| job.busy()));
            let _span = tracing::info_span!("compile", bytes = module.text.len()).entered();
            let _timed = crate::profile::Timed::start(Kind::Host, || {
                "compiling, or loading a program".into()
            });
            let stored = disk.and_then(|disk| disk.load(&key));
            if let Some(executable) = stored.and_then(|bytes| client.deserialize(&bytes).ok()) {
                return Ok(Arc::new(executable));
            }
            let failed = |error| Error::new(ErrorKind::Compile, explain(&error));
            let executable = client.compile(&module.text, &options).map_err(failed)?;
            if module.text.len() >= 1 << 14 {
                gradlo_pjrt::return_freed_memory();
            }
            // Not every plugin can serialize every program.
            if let Some((disk, Ok(bytes))) = disk.map(|disk| (disk, executable.serialize())) {
                disk.store(&key, &bytes);
            }
            Ok(Arc::new(executable))
        })
    }
}

fn explain(error: &gradlo_pjrt::Error) -> String {
    let cause = error.to_string();
    let hint = if cause.contains("option") { ". Check XLA_FLAGS" } else { "" };
    format!("XLA did not compile the program: {}{hint}", cause.trim_end_matches('.'))
}
