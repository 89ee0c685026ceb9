//! What the program and the environment ask of the runtime.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::{Error, Result};

/// XLA gives each virtual device threads of its own.
const MAX_HOST_DEVICES: usize = 256;
const COUNT_FLAG: &str = "xla_force_host_platform_device_count";

/// How to start the runtime. What is set here wins over the environment.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(super) host_device_count: Option<usize>,
    pub(super) plugin: Option<PathBuf>,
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

    /// Fills in from the environment what is not set.
    pub(super) fn resolve(self) -> Result<Settings> {
        let mut flags = parse_flags(&variable("XLA_FLAGS")?.unwrap_or_default())?;
        let from_flags = flags.remove(COUNT_FLAG).map(|count| ("XLA_FLAGS", count));
        let for_tests = inventory::iter::<TestDevices>().map(|devices| devices.0).max();
        let name = "GRADLO_HOST_DEVICE_COUNT";
        let count = match self.host_device_count.or(for_tests) {
            Some(count) => Some(("the program", count.to_string())),
            None => variable(name)?.map(|count| (name, count)).or(from_flags),
        };
        let from_environment = std::env::var_os("GRADLO_PLUGIN").filter(|path| !path.is_empty());
        Ok(Settings {
            host_device_count: count
                .map(|(source, count)| parse_count(source, &count))
                .transpose()?,
            plugin: self.plugin.or(from_environment.map(PathBuf::from)),
            may_install: switch("GRADLO_AUTO_INSTALL", true)?,
            may_use_kernels: switch("GRADLO_KERNELS", true)?,
            finds_nans: switch("GRADLO_FIND_NANS", false)?,
            flags,
        })
    }
}

/// The options and the environment, merged.
pub(super) struct Settings {
    pub host_device_count: Option<usize>,
    pub plugin: Option<PathBuf>,
    pub may_install: bool,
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

/// A variable that is on or off.
fn switch(name: &str, default: bool) -> Result<bool> {
    match variable(name)?.map(|value| value.to_lowercase()).as_deref() {
        None => Ok(default),
        Some("1" | "true" | "yes" | "on") => Ok(true),
        Some("0" | "false" | "no" | "off") => Ok(false),
        Some(other) => Err(Error::setup(format!("{name} is {other:?}: set it to 0 or 1"))),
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

/// Gives every test of a test binary this many CPU devices, whichever runs first.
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
