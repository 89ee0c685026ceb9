//! Chooses the platform and its plugin, and starts that as the platform needs.

use std::path::{Path, PathBuf};

use gradlo_job::Job;
use gradlo_pjrt::{Client, KeyValues, Plugin, Value, environment, install};

use super::options::Settings;
use crate::error::ensure;
use crate::machine::{self, cuda, tpu, variable};

const COUNT_OPTION: &str = "cpu_device_count";
/// XLA aborts the process when a replica has waited this long for the others. Its own 40 seconds
/// would end a slow step on many virtual devices.
const TIMEOUT: (&str, i32) = ("xla_cpu_collective_call_terminate_timeout_seconds", 3600);
const ON_CPU: &str = "set GRADLO_PLATFORM=cpu to run on the CPU";

/// A kind of device. `GRADLO_PLATFORM` names it in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Platform {
    /// The host's own processor.
    Cpu,
    /// NVIDIA's GPUs.
    Cuda,
    /// Google's TPUs.
    Tpu,
}

impl Platform {
    pub(super) const ALL: [Self; 3] = [Self::Cpu, Self::Cuda, Self::Tpu];

    pub(super) fn name(self) -> &'static str {
        ["cpu", "cuda", "tpu"][self as usize]
    }

    /// That of a plugin whose file has the name that its makers gave it.
    fn of_file(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        [(Self::Cuda, "cuda"), (Self::Tpu, "libtpu")]
            .iter()
            .find(|at| name.contains(at.1))
            .map(|at| at.0)
    }

    /// What is asked for, or else the accelerator that is present. `None` leaves it to a plugin of
    /// the user's.
    pub(super) fn choose(settings: &Settings) -> Option<Self> {
        let (root, list) = (machine::root(), variable("CUDA_VISIBLE_DEVICES"));
        let has_gpu =
            || !list.is_some_and(|at| cuda::hides_all(&at)) && !cuda::present(&root).is_empty();
        match (settings.platform, &settings.plugin) {
            (Some(asked), _) => Some(asked),
            (None, Some(path)) => Self::of_file(path),
            _ if tpu::chips(&root) > 0 => Some(Self::Tpu),
            _ => Some(if has_gpu() { Self::Cuda } else { Self::Cpu }),
        }
    }
}

impl std::fmt::Display for Platform {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

/// A client, the file of its plugin, and the ordinals of its GPUs.
pub(super) type Connection = (Client, PathBuf, Vec<usize>);

pub(super) struct Loader<'a> {
    pub settings: &'a Settings,
    pub cache: Option<&'a Path>,
    pub job: Option<&'static Job>,
}

impl Loader<'_> {
    pub fn connect(&self, platform: Option<Platform>) -> Result<Connection, String> {
        let connection = match platform {
            Some(Platform::Cuda) => self.cuda()?,
            Some(Platform::Tpu) => self.tpu()?,
            _ => {
                return self
                    .cpu(platform.is_some())
                    .map(|(client, path)| (client, path, Vec::new()));
            }
        };
        let (found, asked) = (connection.0.platform(), platform.map_or("", Platform::name));
        ensure!(
            found == asked,
            "the plugin {} is for {found}, not {asked}",
            connection.1.display()
        );
        Ok(connection)
    }

    /// Unless the CPU `is_asked` for, the user's plugin may be for any platform.
    fn cpu(&self, is_asked: bool) -> Result<(Client, PathBuf), String> {
        let count =
            [(COUNT_OPTION, Value::Int(self.settings.host_device_count.unwrap_or(1) as i64))];
        if let Some(path) =
            self.settings.plugin.clone().filter(|at| Platform::of_file(at).is_none())
        {
            match self.load(&path, if is_asked { &count } else { &[] }) {
                // An accelerator's plugin refuses or ignores the option.
                Ok(client) if is_asked && client.platform() != "cpu" => {}
                Err(error) if is_asked && error.contains(COUNT_OPTION) => {}
                // Left to itself, a CPU plugin makes several devices.
                Ok(client) if !is_asked && client.platform() == "cpu" => {
                    return Ok((self.load(&path, &count)?, path));
                }
                result => return Ok((result?, path)),
            }
        }
        let path =
            install::CPU.get(self.cache, self.settings.may_install).map_err(|e| e.to_string())?;
        Ok((self.load(&path, &count)?, path))
    }

    fn cuda(&self) -> Result<Connection, String> {
        let (present, list) = (cuda::present(&machine::root()), variable("CUDA_VISIBLE_DEVICES"));
        if let Some(list) = list.as_ref().filter(|list| cuda::hides_all(list)) {
            return Err(format!(
                "CUDA_VISIBLE_DEVICES is {list:?}, which hides all GPUs. Unset it, or {ON_CPU}"
            ));
        }
        let host = self.job.map_or("this machine".into(), |job| job.hosts()[job.index()].clone());
        let (visible, asked) =
            (cuda::visible(&present, list.as_deref())?, self.settings.gpus.clone());
        let (own, index) = (cuda::View { host, visible, asked }, self.job.map_or(0, Job::index));
        let all = match self.job {
            Some(job) => job.meet(&job.all(), "the choice of GPUs", &own)?,
            None => vec![own],
        };
        let ordinals = cuda::ordinals(&all, index)?;
        let found = self.find(self.settings.plugin.clone(), &install::CUDA)?;
        let path = found.ok_or(format!(
            "{}, but its plugin is missing. Run `gradlo install cuda`, or set GRADLO_PLUGIN to \
             the plugin's path, or {ON_CPU}",
            if present.is_empty() { "CUDA is asked for" } else { "this machine has an NVIDIA GPU" }
        ))?;

        let fraction = self.settings.gpu_memory_fraction;
        let mut options =
            vec![("preallocate", Value::Bool(false)), ("memory_fraction", Value::Float(fraction))];
        // Without device files, as under WSL, the plugin may still find GPUs.
        if !ordinals.is_empty() {
            options.push((
                "visible_devices",
                Value::Ints(ordinals.iter().map(|&at| at as i64).collect()),
            ));
        }
        if let Some(job) = self.job {
            let place = [("node_id", job.index()), ("num_nodes", job.count())];
            options.extend(place.map(|(name, number)| (name, Value::Int(number as i64))));
            if cuda::is_any_shared(&all)? && variable("NCCL_HOSTID").is_none() {
                // NCCL refuses two ranks on one GPU of one host, so each poses as a host.
                environment::set(&[("NCCL_HOSTID", &format!("{}-{index}", job.id()))]);
            }
        }
        let advice = match present.len() {
            0 => "This machine shows no NVIDIA GPU: give the process one",
            _ => "Check that nvidia-smi works, with a driver for CUDA 13 (580 or later)",
        };
        let client = self.load(&path, &options);
        Ok((client.map_err(|cause| format!("{cause}. {advice}, or {ON_CPU}"))?, path, ordinals))
    }

    fn tpu(&self) -> Result<Connection, String> {
        let root = machine::root();
        ensure!(tpu::chips(&root) > 0, "this machine has no TPU: {ON_CPU}");
        tpu::check_lock(&root, &variable)?;
        let named = variable("TPU_LIBRARY_PATH").map(PathBuf::from).filter(|path| path.is_file());
        let found = self.find(self.settings.plugin.clone().or(named), &install::TPU)?;
        let path = found.ok_or(format!(
            "this machine has a TPU, but its plugin is missing. Run `gradlo install tpu`, or set \
             GRADLO_PLUGIN to the path of libtpu.so, or {ON_CPU}"
        ))?;
        let variables = tpu::environment(&root, self.cache, &variable);
        environment::set(&Vec::from_iter(
            variables.iter().map(|(name, value)| (*name, &value[..])),
        ));
        let client = self
            .load(&path, &[])
            .map_err(|cause| format!("{cause}. Run `gradlo doctor`, or {ON_CPU}"));
        Ok((client?, path, Vec::new()))
    }

    /// The plugin of an accelerator.
    fn find(
        &self,
        named: Option<PathBuf>,
        package: &install::Package,
    ) -> Result<Option<PathBuf>, String> {
        match named {
            None if self.settings.installs_all => {
                package.get(self.cache, true).map(Some).map_err(|error| error.to_string())
            }
            _ => Ok(named.or_else(|| package.find(self.cache))),
        }
    }

    fn load(&self, path: &Path, options: &[(&str, Value)]) -> Result<Client, String> {
        // XLA aborts on a flag in the environment that it does not know, so the user's flags reach
        // it as compile options, where that is an error. Newer versions read only the timeout here.
        let timeout = self.settings.flags.get(TIMEOUT.0).and_then(|seconds| seconds.parse().ok());
        let flags = format!("--{}={}", TIMEOUT.0, timeout.unwrap_or(TIMEOUT.1));
        let log_level = variable("TF_CPP_MIN_LOG_LEVEL").unwrap_or("3".into());
        let variables = [("XLA_FLAGS", flags.as_str()), ("TF_CPP_MIN_LOG_LEVEL", &log_level)];
        let store = self.job.map(|job| job as &dyn KeyValues);
        Plugin::start(path, &variables, options, store)
            .map_err(|error| error.to_string().trim_end_matches(['.', '\n', ' ']).into())
    }
}
