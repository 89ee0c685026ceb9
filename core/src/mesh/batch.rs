//! Puts a batch on a mesh, from all of its rows or from each process's own.

use std::ops::Range;

use super::{Grid, Mesh};
use crate::runtime::{Sharding, Shards};
use crate::tensor::Data;
use crate::tree::{self, Leaf, Walk};
use crate::{Error, Result, Tensor, Tree};

impl Mesh {
    /// The same mesh, on which only these axes split a batch. Devices that differ along the others,
    /// as those of a tensor-parallel model do, get the same rows. At first all axes split it.
    pub fn batch_over(&self, axes: &[&str]) -> Result<Self> {
        let batch = axes.iter().map(|name| self.axis(name)).collect::<Result<_, _>>();
        Ok(Self(Grid { batch: batch.map_err(Error::usage)?, ..Grid::clone(&self.0) }.into()))
    }

    /// Whether the axis of that name splits a batch.
    #[doc(hidden)]
    pub fn splits_batch(&self, axis: &str) -> bool {
        self.axis(axis).is_ok_and(|axis| (axis - self.batch_axes()).is_empty())
    }

    /// The number of parts that a batch is split into.
    #[doc(hidden)]
    pub fn batch_parts(&self) -> usize {
        self.count(self.batch_axes())
    }

    /// Starts to split a batch along its first axis over the devices, as `replicate` would. Doing
    /// it ahead takes the transfer out of the step. Scalars, `Param`s and `Rng`s are copied to
    /// every device. In a job, all processes must give the same batch.
    pub fn shard<T: Tree>(&self, batch: &T) -> Result<T> {
        self.place(batch, |leaf, rows| {
            rows.check(leaf.tensor, &leaf.path).and_then(|()| leaf.tensor.placed(rows))
        })
    }

    /// As [`shard`](Self::shard), where each process gives only its [own rows](Self::local_rows).
    /// The tensors that it returns have the shape of the whole batch.
    pub fn shard_local<T: Tree>(&self, rows: &T) -> Result<T> {
        self.shard_local_of(rows, &[])
    }

    /// As [`shard_local`](Self::shard_local), for a batch of these examples. A call then checks
    /// that all processes mean the same ones.
    #[doc(hidden)]
    pub fn shard_local_of<T: Tree>(&self, rows: &T, examples: &[usize]) -> Result<T> {
        let name = if self.spans_processes() { crate::runtime::fingerprint(examples) } else { 0 };
        self.place(rows, |Leaf { tensor, path, .. }, rows| {
            let (len, own) = (tensor.shape()[0], rows.local_parts().len());
            if own == 0 || !len.is_multiple_of(own) {
                return Err(Error::usage(format!(
                    "the {len} rows of {} do not divide among the {own} parts of the batch that \
                     this process holds",
                    tree::describe(path, tensor)
                )));
            }
            let whole = tensor.ty().resized(0, len / own * rows.parts());
            whole.check_limits().map_err(Error::usage)?;
            let shards = Shards::upload_local(&tensor.to_host()?.memory, &whole, rows, name)?;
            Ok(Tensor::from_parts(whole, Data::Device(shards)))
        })
    }

    /// The rows of a batch of `len` that this process's devices hold, in rising order.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let mesh = Mesh::all(&gradlo::init(Options::default().host_device_count(4))?);
    /// let own: Vec<i32> = mesh.local_rows(64)?.into_iter().map(|row| row as i32).collect();
    /// assert_eq!(mesh.shard_local(&Tensor::from_slice(&own, [own.len()]))?.shape(), [64]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    pub fn local_rows(&self, len: usize) -> Result<Vec<usize>> {
        let (rows, parts) = (Sharding::rows(self), self.batch_parts());
        if !len.is_multiple_of(parts) {
            return Err(Sharding::undivided(0, [len, parts], ""));
        }
        let of_part =
            |part: usize| -> Range<usize> { part * (len / parts)..(part + 1) * (len / parts) };
        Ok(rows.local_parts().into_iter().flat_map(of_part).collect())
    }

    fn place<T: Tree>(
        &self,
        batch: &T,
        split: impl Fn(&Leaf, &Sharding) -> Result<Tensor>,
    ) -> Result<T> {
        let (rows, whole) = (Sharding::rows(self), Sharding::whole(self));
        let placed = Walk::named(batch).leaves.into_iter().map(|leaf| {
            let has_rows = leaf.tensor.ndim() > 0 && !leaf.is_key && leaf.param.is_none();
            if has_rows { split(&leaf, &rows) } else { leaf.tensor.placed(&whole) }
        });
        Ok(tree::refilled(batch, placed.collect::<Result<Vec<_>>>()?))
    }
}
