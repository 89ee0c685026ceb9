//! The one runtime of the process: its plugin, its devices, and the programs that run on them.

mod compile;
mod device;
mod disk_cache;
mod options;
mod pact;
mod plugin;
mod program;
mod sharding;
mod shards;
mod start;
mod turn;

use std::fmt;
use std::sync::{Mutex, OnceLock};

pub use device::Device;
pub use options::{Options, TestDevices};
pub(crate) use pact::{Pact, fingerprint};
pub use plugin::Platform;
pub(crate) use program::{Interface, Program};
pub(crate) use sharding::Sharding;
pub(crate) use shards::{Shards, run_failed};

use crate::cache::lock;
use crate::{Error, Result};
use start::State;

/// The started runtime. It lives until the process ends.
///
/// Its `Display` names this process and the devices.
#[derive(Clone, Copy)]
pub struct Runtime(&'static State);

static STARTED: OnceLock<State> = OnceLock::new();
/// Held while starting. It keeps the failure of an implicit start, which each operation would
/// otherwise repeat, running pip anew.
static FAILURE: Mutex<Option<Error>> = Mutex::new(None);

/// Starts the runtime, and installs the CPU plugin first if it is missing. If a launcher has
/// started this process as one of several, it waits for the others and joins them.
///
/// Without this call, the first use of a device starts the runtime with default options. Asking
/// later for other devices or another plugin is an error.
///
/// ```
/// # use gradlo::prelude::*;
/// let runtime = gradlo::init(Options::default().host_device_count(8))?;
/// assert_eq!((runtime.platform(), runtime.devices().len()), ("cpu", 8));
/// assert!(gradlo::init(Options::default().host_device_count(2)).is_err());
/// # Ok::<(), gradlo::Error>(())
/// ```
pub fn init(options: Options) -> Result<Runtime> {
    let _starting = lock(&FAILURE);
    match STARTED.get() {
        Some(state) => state.check_agrees(&options).map(|()| Runtime(state)),
        None => start(options),
    }
}

/// The platform that a program with default options would take. `None` leaves it to a plugin of the
/// user's.
pub fn chosen_platform() -> Result<Option<Platform>> {
    Ok(Platform::choose(&Options::default().resolve()?))
}

fn start(options: Options) -> Result<Runtime> {
    let state = State::start(options.resolve()?)?;
    Ok(Runtime(STARTED.get_or_init(|| state)))
}

impl Runtime {
    /// The runtime, started now with default options if need be.
    pub(crate) fn get() -> Result<Self> {
        if let Some(state) = STARTED.get() {
            return Ok(Self(state));
        }
        let mut failure = lock(&FAILURE);
        match (STARTED.get(), &*failure) {
            (Some(state), _) => Ok(Self(state)),
            (None, Some(error)) => Err(error.clone()),
            (None, None) => {
                start(Options::default()).inspect_err(|error| *failure = Some(error.clone()))
            }
        }
    }

    pub(crate) fn started() -> Option<Self> {
        STARTED.get().map(Self)
    }

    pub(crate) fn job(self) -> Option<&'static gradlo_job::Job> {
        self.0.job
    }

    pub(crate) fn network(self) -> Option<&'static gradlo_job::mpi::Network> {
        self.0.network.as_ref()
    }

    /// The GPUs of this process, as positions in `CUDA_VISIBLE_DEVICES`.
    pub fn gpus(&self) -> &[usize] {
        &self.0.gpus
    }

    /// The platform of the devices, such as `cpu`, `cuda` or `tpu`.
    pub fn platform(&self) -> &'static str {
        self.0.client.platform()
    }

    /// The devices of all processes, in the order of the processes.
    pub fn devices(&self) -> Vec<Device> {
        self.0.devices.clone()
    }

    /// The devices of this process.
    pub fn local_devices(&self) -> Vec<Device> {
        self.0.devices.iter().copied().filter(Device::is_local).collect()
    }

    /// The index of this process in its job.
    pub fn process_index(&self) -> usize {
        self.0.job.map_or(0, |job| job.index())
    }

    /// The number of processes in the job.
    pub fn process_count(&self) -> usize {
        self.0.job.map_or(1, |job| job.count())
    }

    /// What to say of something that needs more devices than it was given.
    pub(crate) fn shortage(&self, needed: usize, given: usize) -> String {
        let (all, platform) = (self.0.devices.len(), self.platform());
        let local = self.local_devices().len();
        if given == local && local < all {
            return format!(
                "needs {needed} devices, but this process has {local} of the job's {all}"
            );
        }
        if given < all {
            return format!(
                "needs {needed} devices, but was given {given} of the {all} on the {platform} \
                 platform"
            );
        }
        format!(
            "needs {needed} devices, but the {platform} platform has {all}. To emulate {needed} \
             on the CPU, set GRADLO_HOST_DEVICE_COUNT={needed}, or pass \
             Options::default().host_device_count({needed}) to gradlo::init"
        )
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (index, count, all) =
            (self.process_index(), self.process_count(), self.devices().len());
        let local = self.local_devices();
        write!(f, "process {index} of {count}, with {} of {all} devices: {local:?}", local.len())
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The devices of all processes. Like its siblings, this starts the runtime if need be.
pub fn devices() -> Result<Vec<Device>> {
    Ok(Runtime::get()?.devices())
}

/// The devices of this process.
pub fn local_devices() -> Result<Vec<Device>> {
    Ok(Runtime::get()?.local_devices())
}

/// The number of devices of all processes.
pub fn device_count() -> Result<usize> {
    Ok(devices()?.len())
}

/// The number of devices of this process.
pub fn local_device_count() -> Result<usize> {
    Ok(local_devices()?.len())
}

/// The index of this process in its job.
pub fn process_index() -> Result<usize> {
    Ok(Runtime::get()?.process_index())
}

/// The number of processes in the job.
pub fn process_count() -> Result<usize> {
    Ok(Runtime::get()?.process_count())
}
