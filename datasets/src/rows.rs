//! A dataset of tensors that are on the host.

use gradlo_core::bytes::{Bytes, filled};
use gradlo_core::functional::{refilled, type_of};
use gradlo_core::{DType, Result, Tensor, Tree};
use rayon::prelude::*;

use crate::dataset::check_indices;
use crate::images::VALUES_PER_TASK;
use crate::{Dataset, usage};

/// The dataset of any tree whose tensors have one entry for each example along their first axis.
/// Tensors from [`map_npy`](crate::map_npy) stay in their files.
///
/// ```
/// # use gradlo::{datasets::Rows, prelude::*};
/// let rows = Rows::new((Tensor::zeros([5, 3]), Tensor::arange(5)))?;
/// let (x, labels) = rows.batch(&[4, 0])?;
/// assert_eq!((x.shape(), labels.to_vec::<i32>()?), (&[2, 3][..], vec![4, 0]));
/// # Ok::<(), gradlo::Error>(())
/// ```
pub struct Rows<T> {
    /// The tree, with placeholders.
    like: T,
    values: Vec<Bytes>,
    len: usize,
}

impl<T: Tree> Rows<T> {
    /// Waits for the values, and brings them to the host.
    pub fn new(tree: T) -> Result<Self> {
        let tensors = tree.named_tensors();
        let Some(&len) = tensors.first().and_then(|(_, first)| first.shape().first()) else {
            return usage("Rows: the tree needs tensors with an axis of examples");
        };
        if let Some((path, other)) = tensors.iter().find(|(_, x)| x.shape().first() != Some(&len)) {
            return usage(format!(
                "Rows: `{path}` is {}, but `{}` has {len} examples",
                type_of(other),
                tensors[0].0
            ));
        }
        let values = tensors.iter().map(|(_, tensor)| Bytes::of(tensor)).collect::<Result<_>>()?;
        Ok(Self {
            like: tree.map_tensors(|x| Tensor::placeholder(x.shape(), x.dtype())),
            values,
            len,
        })
    }
}

impl<T: Tree> Dataset for Rows<T> {
    type Batch = T;

    fn len(&self) -> usize {
        self.len
    }

    fn batch(&self, indices: &[usize]) -> Result<T> {
        check_indices(indices, self.len)?;
        let gather = |((_, like), values): ((_, &Tensor), &Bytes)| {
            let size = values.len() / self.len.max(1);
            let rows: Vec<_> =
                indices.iter().map(|index| &values[index * size..][..size]).collect();
            stacked(like.dtype(), &like.shape()[1..], &rows)
        };
        let tensors = self.like.named_tensors().into_iter().zip(&self.values).map(gather);
        Ok(refilled(&self.like, tensors.collect::<Result<_>>()?))
    }
}

/// The rows of `shape` along a new first axis.
pub(crate) fn stacked(
    dtype: DType,
    shape: &[usize],
    rows: &[impl AsRef<[u8]> + Sync],
) -> Result<Tensor> {
    filled(dtype, &[&[rows.len()], shape].concat(), |bytes| {
        let size = (bytes.len() / rows.len().max(1)).max(1);
        let pairs =
            bytes.par_chunks_exact_mut(size).zip(rows).with_min_len(4 * VALUES_PER_TASK / size + 1);
        pairs.for_each(|(target, row)| target.copy_from_slice(row.as_ref()));
    })
}

impl<T> std::fmt::Debug for Rows<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Rows({})", self.len)
    }
}
