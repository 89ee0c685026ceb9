//! A handle on one device, and the list of a job's devices.

use std::fmt;
use std::hash::{Hash, Hasher};

use gradlo_pjrt::Client;

use crate::error::ensure;

/// One processor that runs programs: a GPU, a TPU core, or the CPU or a virtual part of it.
#[derive(Clone, Copy)]
pub struct Device {
    client: &'static Client,
    /// For a CPU device of another process, the one of this process at the same place.
    pub(super) raw: &'static gradlo_pjrt::Device,
    id: usize,
    process: usize,
    is_local: bool,
}

impl Device {
    /// The CPU plugin knows only its own process. All have as many devices.
    pub(super) fn of_hosts(client: &'static Client, own: usize, processes: usize) -> Vec<Self> {
        let each = client.devices().len();
        let device = |id| {
            let (raw, process) = (&client.devices()[id % each], id / each);
            Self { client, raw, id, process, is_local: process == own }
        };
        (0..processes * each).map(device).collect()
    }

    /// An accelerator's plugin knows all devices, but may number the processes in its own way. So
    /// `claims` has the ids that each process of the job holds. The devices go by process, and
    /// within it by their place on the board.
    pub(super) fn of_accelerators(
        client: &'static Client,
        own: usize,
        claims: &[Vec<usize>],
    ) -> Result<Vec<Self>, String> {
        let mut devices = Vec::new();
        for raw in client.devices() {
            let holds = |&process: &usize| claims[process].contains(&raw.id());
            let owners: Vec<_> = (0..claims.len()).filter(holds).collect();
            ensure!(
                !owners.is_empty(),
                "the plugin shows {} devices, of which the job's {} processes hold only {}. Start \
                 one process on every host of the pod",
                client.devices().len(),
                claims.len(),
                claims.concat().len()
            );
            let (id, process) = (raw.id(), owners[0]);
            devices.push(Self { client, raw, id, process, is_local: process == own });
        }
        ensure!(
            devices.len() == claims.concat().len(),
            "the job's {} processes hold {} devices, of which the plugin shows this one only {}, \
             so each would train alone. They must be the hosts of one pod",
            claims.len(),
            claims.concat().len(),
            devices.len()
        );
        devices.sort_by_key(|device| {
            let place: Vec<_> = device.coords().into_iter().flatten().rev().collect();
            (device.process, place, device.core_on_chip(), device.id)
        });
        Ok(devices)
    }

    /// A number that is unique among the devices of all processes.
    pub fn id(&self) -> usize {
        self.id
    }

    /// The platform, such as `cpu`, `cuda` or `tpu`.
    pub fn platform(&self) -> &'static str {
        self.client.platform()
    }

    /// The model, in the vendor's words.
    pub fn kind(&self) -> &'static str {
        self.raw.kind()
    }

    /// The process that it is attached to.
    pub fn process_index(&self) -> usize {
        self.process
    }

    /// Whether it is attached to this process.
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// The place of a TPU's chip in its pod: x, y and z.
    pub fn coords(&self) -> Option<&'static [i64]> {
        self.raw.attribute("coords").filter(|_| self.platform() == "tpu")
    }

    /// Which of its chip's cores a TPU is.
    pub fn core_on_chip(&self) -> Option<i64> {
        self.coords().and(self.raw.attribute("core_on_chip")?.first().copied())
    }

    pub(super) fn client(&self) -> &'static Client {
        self.client
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.platform(), self.id)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)?;
        let place = self.coords().zip(self.core_on_chip());
        place
            .map_or(Ok(()), |(coords, core)| write!(f, " (coords {coords:?}, core_on_chip {core})"))
    }
}
