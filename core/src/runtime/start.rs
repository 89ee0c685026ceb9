//! Chooses the plugin, and starts it with flags that are safe for many devices.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gradlo_pjrt::{Client, Plugin, Value, install};

use super::disk_cache::DiskCache;
use super::options::Settings;
use super::{Device, Options, accelerator};
use crate::{Error, Mesh, Result, ops, system};

const COUNT_OPTION: &str = "cpu_device_count";
/// XLA aborts the process when a replica has waited this long for the others. Its own 40 seconds
/// would end a slow step on many virtual devices.
const TIMEOUT: (&str, i32) = ("xla_cpu_collective_call_terminate_timeout_seconds", 3600);

pub(super) struct State {
    pub client: &'static Client,
    plugin: PathBuf,
    /// Where `jit` and eager operations run.
    pub default_mesh: Mesh,
    /// The XLA flags of every compilation.
    pub overrides: BTreeMap<String, Value>,
    pub has_kernels: bool,
    pub disk_cache: Option<DiskCache>,
}

impl State {
    pub fn start(settings: Settings) -> Result<Self> {
        let cache = install::cache_dir();
        let (client, plugin) = connect(&settings, cache.as_deref())?;
        let client: &'static Client = Box::leak(Box::new(client));
        let Some(first) = Device::all(client).find(Device::is_local) else {
            return Err(Error::setup(format!("the plugin {} found no device", plugin.display())));
        };

        system::skip_destructors_while_at_work();
        if settings.finds_nans {
            crate::graph::find_nans_everywhere();
        }
        let mut overrides = BTreeMap::new();
        let is_cpu = client.platform() == "cpu";
        if is_cpu {
            system::keep_freed_memory();
            // With XNNPACK, replicas that wait in a collective starve the thread pool that the
            // others need. Fast minima and maxima would lose NaN.
            let off = ["xla_cpu_use_xnnpack", "xla_cpu_enable_fast_min_max"];
            overrides.extend(off.map(|name| (name.to_string(), Value::Bool(false))));
        }
        overrides.extend(settings.flags.into_iter().map(|(name, text)| (name, flag_value(text))));
        Ok(Self {
            client,
            default_mesh: Mesh::single(first),
            overrides,
            has_kernels: is_cpu
                && settings.may_use_kernels
                && gradlo_kernels::OPTIMIZED
                && ops::register_kernels(client.plugin()).is_ok(),
            disk_cache: cache.map(|cache| DiskCache::new(cache.join("programs"), &plugin, client)),
            plugin,
        })
    }

    /// Checks that starting with `options` would have given this runtime.
    pub fn check_agrees(&self, options: &Options) -> Result<()> {
        let (platform, count) =
            (self.client.platform(), Device::all(self.client).filter(Device::is_local).count());
        let same_file = |path: &Path| path.canonicalize().ok() == self.plugin.canonicalize().ok();
        let difference = match options {
            Options { host_device_count: Some(asked), .. }
                if (platform, count) != ("cpu", *asked) =>
            {
                format!(
                    "{asked} host devices: the runtime has started with {count} on the {platform} \
                     platform"
                )
            }
            Options { plugin: Some(asked), .. } if !same_file(asked) => {
                format!(
                    "the plugin {}: the runtime has started with {}",
                    asked.display(),
                    self.plugin.display()
                )
            }
            _ => return Ok(()),
        };
        Err(Error::setup(format!(
            "it is too late to ask for {difference}. Call gradlo::init before any tensor \
             operation, or in tests use gradlo::test_devices!"
        )))
    }
}

/// XLA converts text to the type of any flag but a boolean.
fn flag_value(text: String) -> Value {
    text.to_lowercase().parse().map_or(Value::String(text), Value::Bool)
}

fn connect(settings: &Settings, cache: Option<&Path>) -> Result<(Client, PathBuf)> {
    match (&settings.plugin, settings.host_device_count) {
        (Some(path), count) => match load(path, settings, count) {
            // Host devices mean the CPU. An accelerator's plugin refuses or ignores their option.
            Ok(client) if count.is_some() && client.platform() != "cpu" => {}
            // Left to itself, a CPU plugin makes several devices.
            Ok(client) if count.is_none() && client.platform() == "cpu" => {
                return Ok((load(path, settings, Some(1)).map_err(Error::setup)?, path.clone()));
            }
            Err(error) if count.is_some() && error.to_string().contains(COUNT_OPTION) => {}
            result => return Ok((result.map_err(Error::setup)?, path.clone())),
        },
        (None, None) => refuse_to_ignore_an_accelerator()?,
        (None, Some(_)) => {}
    }
    let path = install::cpu_plugin(cache, settings.may_install).map_err(Error::setup)?;
    let client = load(&path, settings, Some(settings.host_device_count.unwrap_or(1)));
    Ok((client.map_err(Error::setup)?, path))
}

fn load(
    path: &Path,
    settings: &Settings,
    host_devices: Option<usize>,
) -> gradlo_pjrt::Result<Client> {
    // XLA aborts on a flag in the environment that it does not know, so the user's flags reach it
    // as compile options, where that is an error. Newer versions read only the timeout from here.
    let timeout = settings.flags.get(TIMEOUT.0).and_then(|seconds| seconds.parse::<i32>().ok());
    let flags = format!("--{}={}", TIMEOUT.0, timeout.unwrap_or(TIMEOUT.1));
    let log_level = std::env::var("TF_CPP_MIN_LOG_LEVEL").unwrap_or_else(|_| "3".into());
    let variables = [("XLA_FLAGS", flags.as_str()), ("TF_CPP_MIN_LOG_LEVEL", &log_level)];
    let options = host_devices.map(|count| (COUNT_OPTION, Value::Int(count as i64)));
    Plugin::start(path, &variables, options.as_slice())
}

fn refuse_to_ignore_an_accelerator() -> Result<()> {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    let Some((accelerator, package)) = accelerator::find(Path::new("/"), visible.as_deref()) else {
        return Ok(());
    };
    Err(Error::setup(format!(
        "this machine has {accelerator}, but gradlo has no plugin for it. Set GRADLO_PLUGIN to \
         the path of one (the Python package {package} has it), or set GRADLO_HOST_DEVICE_COUNT=1 \
         to run on the CPU"
    )))
}
