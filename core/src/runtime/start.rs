//! Starts the runtime: joins the job, connects to the devices, and checks that all hosts are alike.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gradlo_job::mpi::Network;
use gradlo_job::{Job, Secret, Terms};
use gradlo_pjrt::{Client, Value, install};

use super::disk_cache::DiskCache;
use super::options::Settings;
use super::plugin::{Loader, Platform};
use super::{Device, Options};
use crate::error::ensure;
use crate::machine::variable;
use crate::{Error, Mesh, Result, kernel, machine, system};

pub(super) struct State {
    pub client: &'static Client,
    plugin: PathBuf,
    pub gpus: Vec<usize>,
    /// Of all processes.
    pub devices: Vec<Device>,
    pub job: Option<&'static Job>,
    /// Between the CPUs of a job.
    pub network: Option<Network>,
    /// Where `jit` and eager operations run.
    pub default_mesh: Mesh,
    /// The XLA flags of every compilation.
    pub overrides: BTreeMap<String, Value>,
    pub may_use_kernels: bool,
    pub disk_cache: Option<DiskCache>,
}

impl State {
    pub fn start(settings: Settings) -> Result<Self> {
        let platform = Platform::choose(&settings);
        let job = join(&settings, platform).map_err(Error::setup)?;
        let tell =
            |cause: &String| job.iter().for_each(|job| job.fail(&format!("cannot start: {cause}")));
        Self::connect(settings, platform, job).inspect_err(tell).map_err(Error::setup)
    }

    fn connect(
        settings: Settings,
        platform: Option<Platform>,
        job: Option<&'static Job>,
    ) -> Result<Self, String> {
        let (cache, name) = (install::cache_dir(), platform.unwrap_or(Platform::Cpu).name());
        // An accelerator's plugin would wait for a host that has gone for another.
        check_alike(job, format!("gradlo {} on the {name} platform", env!("CARGO_PKG_VERSION")))?;
        let busy = job.map(Job::busy);
        let loader = Loader { settings: &settings, cache: cache.as_deref(), job };
        let (client, plugin, gpus) = loader.connect(platform)?;
        let client: &'static Client = Box::leak(Box::new(client));
        let is_cpu = client.platform() == "cpu";
        let mpi = match variable("GRADLO_MPI").filter(|path| !path.is_empty()) {
            _ if job.is_none() || !is_cpu => None,
            Some(path) => Some(path.into()),
            None => Some(
                install::MPI
                    .get(cache.as_deref(), settings.may_install)
                    .map_err(|e| e.to_string())?,
            ),
        };
        drop(busy);

        let local = client.devices().iter().filter(|device| device.is_local());
        let local: Vec<_> = local.map(|device| device.id()).collect();
        ensure!(!local.is_empty(), "the plugin {} found no device", plugin.display());
        check_alike(job, format!("{} {} devices", local.len(), client.platform()))?;
        let (own, count, each) =
            (job.map_or(0, Job::index), job.map_or(1, Job::count), local.len());
        let devices = match job {
            _ if is_cpu => Device::of_hosts(client, own, count),
            Some(job) => {
                Device::of_accelerators(client, own, &job.meet(&job.all(), "the devices", &local)?)?
            }
            None => Device::of_accelerators(client, own, &[local])?,
        };
        let network =
            job.zip(mpi).map(|(job, path)| Network::start(job, &path, each)).transpose()?;
        let has_door = is_cpu && client.plugin().register::<kernel::Door>().is_ok();
        ensure!(has_door || network.is_none(), "the plugin cannot call gradlo's collectives");

        system::skip_destructors_while_at_work();
        if settings.finds_nans {
            crate::graph::find_nans_everywhere();
        }
        let defaults: &[(&str, &str)] = match client.platform() {
            // With XNNPACK, replicas that wait in a collective starve the thread pool that the
            // others need. Fast minima and maxima would lose NaN, and so would those of YNNPACK.
            "cpu" => &[
                ("xla_cpu_use_xnnpack", "false"),
                ("xla_cpu_enable_fast_min_max", "false"),
                ("xla_cpu_experimental_ynn_fusion_type", ""),
            ],
            // Processes would share the tuning, and wait for one that has the program in its cache.
            "cuda" if job.is_some() => &[("xla_gpu_shard_autotuning", "false")],
            _ => &[],
        };
        let defaults = defaults.iter().map(|&(name, text)| (name.into(), text.into()));
        let flags = defaults.chain(settings.flags).map(|(name, text)| (name, flag_value(text)));
        if is_cpu {
            client.plugin().recycle_memory();
        }
        Ok(Self {
            client,
            default_mesh: Mesh::single(devices[own * each]),
            overrides: flags.collect(),
            may_use_kernels: has_door && settings.may_use_kernels,
            disk_cache: cache.map(|cache| DiskCache::new(cache.join("programs"), &plugin, client)),
            plugin,
            gpus,
            devices,
            job,
            network,
        })
    }

    /// Checks that starting with `options` would have given this runtime.
    pub fn check_agrees(&self, options: &Options) -> Result<()> {
        let (platform, count) = (
            self.client.platform(),
            self.devices.iter().filter(|device| device.is_local()).count(),
        );
        let (index, size) = self.job.map_or((0, 1), |job| (job.index(), job.count()));
        let same_file = |path: &Path| path.canonicalize().ok() == self.plugin.canonicalize().ok();
        let (asked, found) = match options {
            Options { host_device_count: Some(asked), .. }
                if (platform, count) != ("cpu", *asked) =>
            {
                (format!("{asked} host devices"), format!("{count} on the {platform} platform"))
            }
            Options { platform: Some(asked), .. } if asked.name() != platform => {
                (format!("the {} platform", asked.name()), platform.into())
            }
            Options { plugin: Some(asked), .. } if !same_file(asked) => {
                (format!("the plugin {}", asked.display()), self.plugin.display().to_string())
            }
            Options { gpus: Some(asked), .. } if platform == "cuda" && *asked != self.gpus => {
                (format!("the GPUs {asked:?}"), format!("{:?}", self.gpus))
            }
            Options { seat, .. }
                if (seat.index.unwrap_or(index), seat.count.unwrap_or(size)) != (index, size) =>
            {
                ("another job".into(), format!("process {index} of {size}"))
            }
            _ => return Ok(()),
        };
        Err(Error::setup(format!(
            "it is too late to ask for {asked}: the runtime has started with {found}. Call \
             gradlo::init before any tensor operation or checkpoint, or in tests use \
             gradlo::test_devices!"
        )))
    }
}

fn join(settings: &Settings, platform: Option<Platform>) -> Result<Option<&'static Job>, String> {
    let has_tpu = platform == Some(Platform::Tpu) && machine::tpu::chips(&machine::root()) > 0;
    let Some(seat) = gradlo_job::detect(settings.seat.clone(), &variable, has_tpu)? else {
        return Ok(None);
    };
    let Settings { deadline, join_deadline, .. } = *settings;
    let terms = Terms { deadline, join_deadline, end: system::end_with_the_job };
    let job = Job::join(seat, &Secret::find(settings.secret.clone())?, terms)?;
    system::leave_at_exit(job);
    Ok(Some(job))
}

fn check_alike(job: Option<&'static Job>, own: String) -> Result<(), String> {
    let Some(job) = job else { return Ok(()) };
    let (all, hosts) = (job.meet(&job.all(), "the start", &own)?, job.hosts());
    let Some(other) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
    Err(format!(
        "process {other} (on {}) has {}, and process 0 (on {}) has {}. All must be alike: run \
         `gradlo doctor` on both hosts",
        hosts[other], all[other], hosts[0], all[0]
    ))
}

/// XLA converts text to the type of any flag but a boolean.
fn flag_value(text: String) -> Value {
    text.to_lowercase().parse().map_or(Value::String(text), Value::Bool)
}
