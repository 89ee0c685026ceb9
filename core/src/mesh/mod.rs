//! Devices arranged along named axes.

mod batch;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{BitAnd, BitOr, Sub};
use std::sync::Arc;

use crate::{Device, Error, Result, Runtime};

/// A grid of devices with named axes. Collectives act along those axes.
///
/// ```
/// # use gradlo::prelude::*;
/// let runtime = gradlo::init(Options::default().host_device_count(8))?;
/// assert_eq!(Mesh::all(&runtime).to_string(), "data=8");
/// let grid = Mesh::new(&gradlo::devices()?, &[("rows", 2), ("cols", 4)])?;
/// assert_eq!(grid.axis_size("cols"), Some(4));
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mesh(Arc<Grid>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Grid {
    /// In row-major order, which is also the order of the replicas.
    devices: Vec<Device>,
    axes: Vec<(String, usize)>,
    batch: AxisSet,
    local: Vec<usize>,
    processes: Vec<usize>,
}

/// It is the same in all processes.
impl Hash for Grid {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.devices, &self.axes, self.batch).hash(state);
    }
}

impl Mesh {
    /// The name of the one axis of [`Mesh::all`] and of `pmap`.
    pub const DATA: &str = "data";

    /// All devices of all processes, along one axis named `data`.
    pub fn all(runtime: &Runtime) -> Self {
        let devices = runtime.devices();
        let axes = vec![(Self::DATA.into(), devices.len())];
        Self::of(devices, axes)
    }

    /// Lays all `devices` out along `axes`, the last axis fastest.
    pub fn new(devices: &[Device], axes: &[(&str, usize)]) -> Result<Self> {
        let refuse = |why: String| Err(Error::usage(format!("the mesh {axes:?} {why}")));
        let size = axes.iter().fold(1usize, |size, axis| size.saturating_mul(axis.1));
        if size == 0 || axes.len() > AxisSet::CAPACITY {
            return refuse(format!("needs at most {} axes, none of them empty", AxisSet::CAPACITY));
        }
        if let Some((name, _)) = first_repeat(axes, |a, b| a.0 == b.0) {
            return refuse(format!("has two axes named {name:?}"));
        }
        if devices.len() < size {
            return refuse(Runtime::get()?.shortage(size, devices.len()));
        }
        if devices.len() > size {
            return refuse(format!(
                "uses {size} of the {} devices. To leave the others idle, pass &devices[..{size}]",
                devices.len()
            ));
        }
        if let Some(device) = first_repeat(devices, Device::eq) {
            return refuse(format!("has the device {device} twice"));
        }
        let axes = axes.iter().map(|&(name, size)| (name.into(), size)).collect();
        Ok(Self::of(devices.to_vec(), axes))
    }

    fn of(devices: Vec<Device>, axes: Vec<(String, usize)>) -> Self {
        let local = (0..devices.len()).filter(|&replica| devices[replica].is_local()).collect();
        let processes: std::collections::BTreeSet<_> =
            devices.iter().map(Device::process_index).collect();
        let (batch, processes) = (AxisSet((1 << axes.len()) - 1), processes.into_iter().collect());
        Self(Arc::new(Grid { devices, axes, batch, local, processes }))
    }

    /// One device and no axes: where `jit` and eager operations run.
    pub(crate) fn single(device: Device) -> Self {
        Self::of(vec![device], Vec::new())
    }

    /// The devices, with the last axis fastest.
    pub fn devices(&self) -> &[Device] {
        &self.0.devices
    }

    /// The number of devices.
    pub fn size(&self) -> usize {
        self.0.devices.len()
    }

    /// The names of the axes, in their order.
    pub fn axis_names(&self) -> Vec<&str> {
        self.names(self.all_axes())
    }

    /// The number of devices along the axis of that name, if there is one.
    pub fn axis_size(&self, name: &str) -> Option<usize> {
        self.axis(name).ok().map(|axis| self.count(axis))
    }

    /// The positions of this process's devices.
    pub(crate) fn local_replicas(&self) -> &[usize] {
        &self.0.local
    }

    /// The processes that have a device, in rising order.
    pub(crate) fn processes(&self) -> &[usize] {
        &self.0.processes
    }

    pub(crate) fn spans_processes(&self) -> bool {
        self.0.processes.len() > 1
    }

    /// This process's devices, as a mesh of their own.
    pub(crate) fn local_part(&self) -> Self {
        let devices: Vec<_> = self.0.local.iter().map(|&replica| self.0.devices[replica]).collect();
        match devices.len() {
            0 => self.clone(),
            len if len == self.size() => self.clone(),
            len => Self::of(devices, vec![(Self::DATA.into(), len)]),
        }
    }

    pub(crate) fn batch_axes(&self) -> AxisSet {
        self.0.batch
    }

    pub(crate) fn is_on_cpu(&self) -> bool {
        self.0.devices[0].platform() == "cpu"
    }

    /// A replica's row-major position along `set`.
    pub(crate) fn position(&self, replica: usize, set: AxisSet) -> usize {
        self.strides(set).fold(0, |at, (size, stride)| at * size + replica / stride % size)
    }

    pub(crate) fn all_axes(&self) -> AxisSet {
        AxisSet((1 << self.0.axes.len()) - 1)
    }

    pub(crate) fn axis(&self, name: &str) -> Result<AxisSet, String> {
        match self.0.axes.iter().position(|axis| axis.0 == name) {
            Some(index) => Ok(AxisSet(1 << index)),
            None => Err(format!("the mesh ({self}) has no axis {name:?}")),
        }
    }

    /// The size of each axis in `set`, and the distance between its neighbours among the replicas.
    pub(crate) fn strides(&self, set: AxisSet) -> impl Iterator<Item = (usize, usize)> {
        let axes = &self.0.axes;
        set.indices().map(|index| (axes[index].1, axes[index + 1..].iter().map(|a| a.1).product()))
    }

    /// The number of devices that differ only along `set`.
    pub(crate) fn count(&self, set: AxisSet) -> usize {
        self.strides(set).map(|(size, _)| size).product()
    }

    /// The groups of replicas that differ only along `set`.
    pub(crate) fn groups(&self, set: AxisSet) -> Vec<Vec<usize>> {
        let offsets = |set| {
            self.strides(set).fold(vec![0], |offsets, (size, stride)| {
                offsets.iter().flat_map(|&at| (0..size).map(move |i| at + i * stride)).collect()
            })
        };
        let within = offsets(set);
        let group = |first: usize| within.iter().map(|offset| first + offset).collect();
        offsets(self.all_axes() - set).into_iter().map(group).collect()
    }

    pub(crate) fn names(&self, set: AxisSet) -> Vec<&str> {
        set.indices().map(|index| self.0.axes[index].0.as_str()).collect()
    }
}

fn first_repeat<T>(items: &[T], same: impl Fn(&T, &T) -> bool) -> Option<&T> {
    let repeats =
        |&(index, item): &(usize, &T)| items[..index].iter().any(|other| same(other, item));
    items.iter().enumerate().find(repeats).map(|(_, item)| item)
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let axes: Vec<_> =
            self.0.axes.iter().map(|(name, size)| format!("{name}={size}")).collect();
        f.write_str(&axes.join(", "))
    }
}

/// Some of a mesh's axes, one bit each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AxisSet(u16);

impl AxisSet {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u16::MAX);
    const CAPACITY: usize = 8;

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// Whether all of these axes come before all of `other` in the mesh.
    pub fn precedes(self, other: Self) -> bool {
        self.indices().all(|first| other.indices().all(|second| first < second))
    }

    fn indices(self) -> impl Iterator<Item = usize> {
        (0..Self::CAPACITY).filter(move |index| self.0 >> index & 1 == 1)
    }
}

impl BitOr for AxisSet {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for AxisSet {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for AxisSet {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl FromIterator<AxisSet> for AxisSet {
    fn from_iter<I: IntoIterator<Item = AxisSet>>(sets: I) -> Self {
        sets.into_iter().fold(Self::NONE, BitOr::bitor)
    }
}
