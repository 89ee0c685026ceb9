//! How a tensor is cut into the parts that the devices of a mesh hold.

use std::collections::BTreeSet;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::{Error, Mesh, Result, Tensor};

#[derive(Clone)]
pub(crate) struct Sharding {
    pub mesh: Mesh,
    /// The tensor's axes that are cut, in rising order, each with the mesh axes that cut it.
    pub cuts: SmallVec<[(usize, AxisSet); 1]>,
}

impl Sharding {
    /// Each device has all of the tensor.
    pub fn whole(mesh: &Mesh) -> Self {
        Self { mesh: mesh.clone(), cuts: SmallVec::new() }
    }

    /// The first axis is cut along the mesh's batch axes.
    pub fn rows(mesh: &Mesh) -> Self {
        Self { mesh: mesh.clone(), cuts: smallvec![(0, mesh.batch_axes())] }
    }

    /// A tensor of this process alone, of whose first axis each local device has its own run.
    pub fn stack(mesh: &Mesh) -> Self {
        let mesh = mesh.local_part();
        Self { cuts: smallvec![(0, mesh.all_axes())], mesh }
    }

    /// The same with one more axis cut.
    pub fn with(mut self, cut: Option<(usize, AxisSet)>) -> Self {
        self.cuts.extend(cut);
        self.cuts.sort_by_key(|cut| cut.0);
        self
    }

    /// The number of different parts.
    pub fn parts(&self) -> usize {
        self.mesh.count(self.varying())
    }

    /// Which of them a replica has.
    pub fn part(&self, replica: usize) -> usize {
        self.mesh.position(replica, self.varying())
    }

    /// Those that this process has, in rising order.
    pub fn local_parts(&self) -> Vec<usize> {
        let parts: BTreeSet<_> =
            self.mesh.local_replicas().iter().map(|&at| self.part(at)).collect();
        parts.into_iter().collect()
    }

    pub fn is_all_local(&self) -> bool {
        self.mesh.local_replicas().len() == self.mesh.size()
            || self.local_parts().len() == self.parts()
    }

    pub fn is_part_shared_by_processes(&self) -> bool {
        let process = |&replica: &usize| self.mesh.devices()[replica].process_index();
        let groups = self.mesh.groups(self.mesh.all_axes() - self.varying());
        groups.iter().any(|group| group.iter().any(|at| process(at) != process(&group[0])))
    }

    /// The index of the first element of a replica's part.
    pub fn start(&self, whole: &Type, replica: usize) -> Vec<usize> {
        let mut start = vec![0; whole.rank()];
        for [axis, position, parts] in self.place(replica) {
            start[axis] = whole.shape[axis] / parts * position;
        }
        start
    }

    /// The mesh axes along which devices hold different parts.
    pub fn varying(&self) -> AxisSet {
        self.cuts.iter().map(|&(_, axes)| axes).collect()
    }

    /// Checks that the tensor at `path` can be laid out so.
    pub fn check(&self, tensor: &Tensor, path: &str) -> Result<()> {
        for &(axis, over) in &self.cuts {
            let (size, devices) = (tensor.shape()[axis], self.mesh.count(over));
            if size.is_multiple_of(devices) {
                continue;
            }
            let within = format!(", in {}", crate::tree::describe(path, tensor));
            return Err(Self::undivided(axis, [size, devices], &within));
        }
        Ok(())
    }

    pub fn undivided(axis: usize, [size, devices]: [usize; 2], within: &str) -> Error {
        let (what, advice) = match axis {
            0 => ("a batch".into(), ", or pad it and mask the padding, as Loader::padded does"),
            _ => (format!("axis {axis} with a size"), ""),
        };
        Error::usage(format!(
            "{what} of {size} does not divide among {devices} devices{within}. Use a multiple of \
             {devices}{advice}"
        ))
    }

    /// The type of one device's part.
    pub fn local(&self, whole: &Type) -> Type {
        let mut part = whole.with_varying(self.varying());
        self.cuts.iter().for_each(|&(axis, over)| part.shape[axis] /= self.mesh.count(over));
        part
    }

    /// The type of all parts together, as it is outside the mesh.
    pub fn global(&self, part: &Type) -> Type {
        let mut whole = Type::new(part.dtype, &part.shape);
        self.cuts.iter().for_each(|&(axis, over)| whole.shape[axis] *= self.mesh.count(over));
        whole
    }

    /// For each axis that has several parts: the axis, which part a replica has, and of how many.
    fn place(&self, replica: usize) -> impl Iterator<Item = [usize; 3]> {
        let place = move |&(axis, over): &(usize, AxisSet)| {
            [axis, self.mesh.position(replica, over), self.mesh.count(over)]
        };
        self.cuts.iter().map(place).filter(|&[_, _, parts]| parts > 1)
    }

    /// Whether the first buffers of this layout are those that `wanted` needs.
    pub fn serves(&self, wanted: &Self) -> bool {
        if self.mesh == wanted.mesh && self.cuts == wanted.cuts {
            return true;
        }
        let is_alike = |(&ours, &theirs): (&usize, &usize)| {
            self.mesh.devices()[ours] == wanted.mesh.devices()[theirs]
                && self.place(ours).eq(wanted.place(theirs))
        };
        // For a mesh that reaches beyond this process, all must come to the same answer.
        if wanted.mesh.spans_processes() {
            return wanted.mesh.size() <= self.mesh.size()
                && (0..wanted.mesh.size()).all(|at| is_alike((&at, &at)));
        }
        let (ours, theirs) = (self.mesh.local_replicas(), wanted.mesh.local_replicas());
        theirs.len() <= ours.len() && ours.iter().zip(theirs).all(is_alike)
    }

    /// Whether no earlier replica has the same part.
    pub fn is_first_with_its_part(&self, replica: usize) -> bool {
        self.mesh.position(replica, self.mesh.all_axes() - self.varying()) == 0
    }

    /// The stretches of the whole tensor's row-major bytes that make up a replica's part.
    pub(super) fn runs(&self, whole: &Type, replica: usize) -> Vec<Range<usize>> {
        let (mut starts, mut len) = (vec![0], whole.bytes());
        if len == 0 {
            return vec![Range::default()];
        }
        for [axis, position, parts] in self.place(replica) {
            // All entries of the axes since the last cut, and of that cut's own part.
            let block = whole.shape[axis..].iter().product::<usize>() * whole.dtype.size();
            let blocks = |start| (0..len / block).map(move |at| start + at * block);
            let own = |start| start + position * block / parts;
            starts = starts.into_iter().flat_map(blocks).map(own).collect();
            len = block / parts;
        }
        starts.into_iter().map(|start| start..start + len).collect()
    }
}
