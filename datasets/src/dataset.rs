//! What a loader needs of a dataset.

use gradlo_core::{Result, Tree};

use crate::Subset;

/// Numbered examples that are read a batch at a time. For ones that are read singly, there is
/// [`Examples`](crate::Examples).
///
/// ```
/// # use gradlo::prelude::*;
/// struct Squares;
///
/// impl Dataset for Squares {
///     type Batch = Tensor;
///     fn len(&self) -> usize { 5 }
///     fn batch(&self, indices: &[usize]) -> gradlo::Result<Tensor> {
///         Ok(Tensor::from_vec(indices.iter().map(|&i| (i * i) as i32).collect(), [indices.len()]))
///     }
/// }
///
/// let batches: Vec<Tensor> = Loader::new(Squares, 3).epoch(0).collect::<gradlo::Result<_>>()?;
/// assert_eq!(batches[1].to_vec::<i32>()?, [9, 16]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[allow(clippy::len_without_is_empty)]
pub trait Dataset: Send + Sync + 'static {
    /// A tree whose tensors have one entry for each example along their first axis.
    type Batch: Tree;

    /// The number of examples.
    fn len(&self) -> usize;

    /// The examples at `indices`, in that order. A loader calls this on a thread of its own.
    fn batch(&self, indices: &[usize]) -> Result<Self::Batch>;

    /// The examples at `own`, which are one process's share of those at `all`. Each share of a
    /// batch must have the same shapes, so a dataset whose shapes depend on the batch overrides it.
    fn share(&self, own: &[usize], all: &[usize]) -> Result<Self::Batch> {
        let _ = all;
        self.batch(own)
    }

    /// The examples to train on, and `held_out` others to validate with, chosen by the seed.
    ///
    /// ```
    /// # use gradlo::{datasets::Rows, prelude::*};
    /// let (train, validation) = Rows::new(Tensor::arange(5))?.random_split(2, 0)?;
    /// let both = Tensor::concat([train.batch(&[0, 1, 2])?, validation.batch(&[0, 1])?], 0);
    /// assert_eq!(both.sort(0).to_vec::<i32>()?, [0, 1, 2, 3, 4]);
    /// assert!(validation.batch(&[2]).is_err() && train.random_split(4, 0).is_err());
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    fn random_split(self, held_out: usize, seed: u64) -> Result<(Subset<Self>, Subset<Self>)>
    where
        Self: Sized,
    {
        Subset::pair(self, held_out, seed)
    }
}

pub(crate) fn check_indices(indices: &[usize], len: usize) -> Result<()> {
    match indices.iter().find(|&&index| index >= len) {
        Some(index) => {
            crate::usage(format!("the index {index} is out of range for {len} examples"))
        }
        None => Ok(()),
    }
}
