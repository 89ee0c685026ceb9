//! How a tensor is cut into the parts that the devices of a mesh hold.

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

    /// Each device has its own run of the first axis.
    pub fn rows(mesh: &Mesh) -> Self {
        Self { mesh: mesh.clone(), cuts: smallvec![(0, mesh.all_axes())] }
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
            let what =
                if axis == 0 { "a batch".into() } else { format!("axis {axis} with a size") };
            return Err(Error::usage(format!(
                "{what} of {size} does not divide among {devices} devices, in {}. Use a multiple \
                 of {devices}, or pad it and mask the padding",
                crate::tree::describe(path, tensor)
            )));
        }
        Ok(())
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
        (self.mesh == wanted.mesh && self.cuts == wanted.cuts)
            || (self.mesh.devices().starts_with(wanted.mesh.devices())
                && (0..wanted.mesh.size()).all(|at| self.place(at).eq(wanted.place(at))))
    }

    /// Whether no earlier replica has the same part.
    pub(super) fn is_first_with_its_part(&self, replica: usize) -> bool {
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
