//! What the program and the environment ask of the runtime.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use gradlo_job::{Given, Secret};

use super::Platform;
use crate::{Error, Result};

/// XLA gives each virtual device threads of its own.
const MAX_HOST_DEVICES: usize = 256;
const DEADLINE: Duration = Duration::from_secs(300);
const COUNT_FLAG: &str = "xla_force_host_platform_device_count";

/// How to start the runtime. What is set here wins over the environment.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(super) host_device_count: Option<usize>,
    pub(super) plugin: Option<PathBuf>,
    pub(super) platform: Option<Platform>,
    pub(super) gpus: Option<Vec<usize>>,
    pub(super) seat: Given,
    secret: Option<Secret>,
    deadline: Option<Duration>,
    join_deadline: Option<Duration>,
}

impl Options {
    /// Runs on the CPU, split into this many virtual devices (1 to 256), even if the machine has
    /// an accelerator.
    ///
    /// `None` leaves it to `GRADLO_HOST_DEVICE_COUNT`, and then to
    /// `XLA_FLAGS=--xla_force_host_platform_device_count=N`.
    #[must_use]
    pub fn host_device_count(mut self, count: impl Into<Option<usize>>) -> Self {
        self.host_device_count = count.into();
        self
    }

    /// Loads the PJRT plugin at this path, as `GRADLO_PLUGIN` does.
    #[must_use]
    pub fn plugin(mut self, path: impl Into<PathBuf>) -> Self {
        self.plugin = Some(path.into());
        self
    }

    /// Runs on this platform or fails, as `GRADLO_PLATFORM` does. Without it, gradlo takes the
    /// machine's accelerator if there is one.
    #[must_use]
    pub fn platform(self, platform: Platform) -> Self {
        Self { platform: Some(platform), ..self }
    }

    /// Takes these GPUs, as `GRADLO_GPUS` does: positions in `CUDA_VISIBLE_DEVICES`, from 0.
    /// Without it, the processes of a host that see the same GPUs split them.
    #[must_use]
    pub fn gpus(self, ordinals: impl Into<Vec<usize>>) -> Self {
        Self { gpus: Some(ordinals.into()), ..self }
    }

    /// Makes this the process `index` of a job of `count`, whatever a launcher says. `(0, 1)` runs
    /// alone.
    #[must_use]
    pub fn process(mut self, index: usize, count: usize) -> Self {
        (self.seat.index, self.seat.count) = (Some(index), Some(count));
        self
    }

    /// The `host:port` at which process 0 listens, as `GRADLO_COORDINATOR` gives it.
    #[must_use]
    pub fn coordinator(mut self, address: impl Into<String>) -> Self {
        self.seat.coordinator = Some(address.into());
        self
    }

    /// What admits a process to the job, of at least 16 characters, as `GRADLO_SECRET` gives it.
    #[must_use]
    pub fn secret(self, secret: &str) -> Self {
        Self { secret: Some(Secret::new(secret)), ..self }
    }

    /// How long a process may be silent, or keep the others waiting with its own code, before the
    /// job ends. It is 5 minutes, or the seconds in `GRADLO_DEADLINE`.
    #[must_use]
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// How long the processes wait for each other at the start. It is 5 minutes, or the seconds in
    /// `GRADLO_JOIN_DEADLINE`.
    #[must_use]
    pub fn join_deadline(self, deadline: Duration) -> Self {
        Self { join_deadline: Some(deadline), ..self }
    }

    /// Fills in from the environment what is not set.
    pub(super) fn resolve(self) -> Result<Settings> {
        let mut flags = parse_flags(&variable("XLA_FLAGS")?.unwrap_or_default())?;
        let from_flags = flags.remove(COUNT_FLAG).map(|count| ("XLA_FLAGS", count));
        let named =
            |name: &str| Platform::ALL.into_iter().find(|at| name.eq_ignore_ascii_case(at.name()));
        let platform = given_or(self.platform, "GRADLO_PLATFORM", "cpu, cuda or tpu", named)?;
        let is_cpu_allowed = platform.is_none_or(|platform| platform == Platform::Cpu);
        let for_tests = inventory::iter::<TestDevices>().map(|devices| devices.0).max();
        let name = "GRADLO_HOST_DEVICE_COUNT";
        let count = match self.host_device_count.or(for_tests.filter(|_| is_cpu_allowed)) {
            Some(count) => Some(("the program", count.to_string())),
            None if self.platform.is_some() && !is_cpu_allowed => None,
            None => {
                variable(name)?.map(|count| (name, count)).or(from_flags.filter(|_| is_cpu_allowed))
            }
        };
        // Only the program's own count wins over the environment's platform.
        let is_overruled = self.host_device_count.is_some() && self.platform.is_none();
        if let Some((source, _)) = count.as_ref().filter(|_| !is_cpu_allowed && !is_overruled) {
            let asked = platform.map_or("", Platform::name);
            let mistake = format!(
                "{source} asks for host devices, which the {asked} platform has none of: ask for \
                 one of the two"
            );
            return Err(Error::setup(mistake));
        }
        let ordinals = |list: &str| list.split(',').map(|at| at.trim().parse().ok()).collect();
        let gpus = given_or(self.gpus, "GRADLO_GPUS", "positions such as 0,1", ordinals)?;
        if gpus.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::setup("the program asks for an empty list of GPUs"));
        }
        let share = |text: &str| text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0);
        let fraction =
            given_or(None, "GRADLO_GPU_MEMORY_FRACTION", "a share above 0, up to 1", share)?;
        let from_environment = std::env::var_os("GRADLO_PLUGIN").filter(|path| !path.is_empty());
        let installs_all =
            variable("GRADLO_AUTO_INSTALL")?.is_some_and(|at| at.eq_ignore_ascii_case("all"));
        Ok(Settings {
            platform: if count.is_some() { Some(Platform::Cpu) } else { platform },
            gpus,
            gpu_memory_fraction: fraction.unwrap_or(0.9),
            seat: self.seat,
            secret: self.secret,
            deadline: deadline(self.deadline, "GRADLO_DEADLINE")?,
            join_deadline: deadline(self.join_deadline, "GRADLO_JOIN_DEADLINE")?,
            host_device_count: count
                .map(|(source, count)| parse_count(source, &count))
                .transpose()?,
            plugin: self.plugin.or(from_environment.map(PathBuf::from)),
            may_install: installs_all || switch("GRADLO_AUTO_INSTALL", true)?,
            installs_all,
            may_use_kernels: switch("GRADLO_KERNELS", true)?,
            finds_nans: switch("GRADLO_FIND_NANS", false)?,
            flags,
        })
    }
}

/// The options and the environment, merged.
pub(super) struct Settings {
    pub platform: Option<Platform>,
    pub gpus: Option<Vec<usize>>,
    pub gpu_memory_fraction: f32,
    pub seat: Given,
    pub secret: Option<Secret>,
    pub deadline: Duration,
    pub join_deadline: Duration,
    pub host_device_count: Option<usize>,
    pub plugin: Option<PathBuf>,
    pub may_install: bool,
    /// Whether the large plugins of accelerators install themselves too.
    pub installs_all: bool,
    pub may_use_kernels: bool,
    pub finds_nans: bool,
    /// The user's other `XLA_FLAGS`, by name.
    pub flags: BTreeMap<String, String>,
}

/// The value of a variable that is set and not blank.
fn variable(name: &str) -> Result<Option<String>> {
    match std::env::var(name) {
        Err(std::env::VarError::NotUnicode(_)) => {
            Err(Error::setup(format!("{name} is not valid UTF-8")))
        }
        value => {
            Ok(value.ok().map(|value| value.trim().to_string()).filter(|value| !value.is_empty()))
        }
    }
}

/// What the program has given, or else a variable, which must be as `expected` says.
fn given_or<T>(
    given: Option<T>,
    name: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let parse = |text: String| {
        parse(&text)
            .ok_or_else(|| Error::setup(format!("{name} is {text:?}: set it to {expected}")))
    };
    if given.is_some() { Ok(given) } else { variable(name)?.map(parse).transpose() }
}

/// A variable that is on or off.
fn switch(name: &str, default: bool) -> Result<bool> {
    let parse = |text: &str| match &text.to_lowercase()[..] {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    };
    Ok(given_or(None, name, "0 or 1", parse)?.unwrap_or(default))
}

fn deadline(given: Option<Duration>, name: &str) -> Result<Duration> {
    let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
    match given_or(given, name, "a number of seconds", seconds)?.unwrap_or(DEADLINE) {
        short if short.as_secs() == 0 => Err(Error::setup(format!(
            "a deadline of {short:?} is too short: give it, or {name}, at least 1 s"
        ))),
        deadline => Ok(deadline),
    }
}

fn parse_count(source: &str, text: &str) -> Result<usize> {
    text.parse().ok().filter(|count| (1..=MAX_HOST_DEVICES).contains(count)).ok_or_else(|| {
        Error::setup(format!(
            "{source} asks for {text:?} host devices: ask for 1 to {MAX_HOST_DEVICES}"
        ))
    })
}

/// As in XLA, a flag without a value is true, and the last of a name counts.
fn parse_flags(text: &str) -> Result<BTreeMap<String, String>> {
    let words = shlex::split(text)
        .ok_or_else(|| Error::setup("XLA_FLAGS has a quote that is not closed"))?;
    let parse = |word: &String| {
        let not_a_flag =
            || Error::setup(format!("XLA_FLAGS holds {word:?}: write each flag as --name=value"));
        let flag = word.strip_prefix("--").ok_or_else(not_a_flag)?;
        let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
        Ok((name.to_string(), value.to_string()))
    };
    words.iter().map(parse).collect()
}

/// What [`test_devices!`](crate::test_devices) registers.
pub struct TestDevices(pub usize);

inventory::collect!(TestDevices);

/// Gives every test of a test binary this many CPU devices, whichever runs first, unless
/// `GRADLO_PLATFORM` names an accelerator.
///
/// Write it once, outside any function; among unit tests, inside `#[cfg(test)]`.
///
/// ```standalone_crate
/// gradlo::test_devices!(8);
///
/// # fn main() {
/// assert_eq!(gradlo::device_count().unwrap(), 8);
/// # }
/// ```
#[macro_export]
macro_rules! test_devices {
    ($count:expr) => {
        $crate::__private::submit! { $crate::__private::TestDevices($count) }
    };
}
