//! A handle on one device.

use std::fmt;
use std::hash::{Hash, Hasher};

use gradlo_pjrt::Client;

/// One processor that runs programs: a GPU, a TPU core, or the CPU or a virtual part of it.
#[derive(Clone, Copy)]
pub struct Device {
    client: &'static Client,
    pub(super) raw: &'static gradlo_pjrt::Device,
}

impl Device {
    pub(super) fn all(client: &'static Client) -> impl Iterator<Item = Self> {
        client.devices().iter().map(move |raw| Self { client, raw })
    }

    /// A number that is unique among the devices of all processes.
    pub fn id(&self) -> usize {
        self.raw.id()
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
        self.raw.process_index()
    }

    /// Whether it is attached to this process.
    pub fn is_local(&self) -> bool {
        self.raw.is_local()
    }

    pub(super) fn client(&self) -> &'static Client {
        self.client
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.platform(), self.id())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
