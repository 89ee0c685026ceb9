//! A random part of a dataset.

use std::ops::Range;
use std::sync::Arc;

use gradlo_core::Result;

use crate::dataset::check_indices;
use crate::order::Shuffle;
use crate::{Dataset, usage};

/// One of the parts that [`Dataset::random_split`] makes.
#[derive(Debug)]
pub struct Subset<D> {
    whole: Arc<D>,
    seed: u64,
    /// Its places in the shuffled order.
    places: Range<usize>,
}

impl<D: Dataset> Subset<D> {
    pub(crate) fn pair(whole: D, held_out: usize, seed: u64) -> Result<(Self, Self)> {
        let (len, whole) = (whole.len(), Arc::new(whole));
        if held_out > len {
            return usage(format!("cannot hold out {held_out} of {len} examples"));
        }
        let part = |places| Self { whole: whole.clone(), seed, places };
        Ok((part(held_out..len), part(0..held_out)))
    }

    fn in_whole(&self, indices: &[usize]) -> Result<Vec<usize>> {
        check_indices(indices, self.len())?;
        // No loader reaches this epoch, so one with the same seed has another order.
        let shuffle = Shuffle::new(self.whole.len(), self.seed, usize::MAX);
        Ok(indices.iter().map(|index| shuffle.at(self.places.start + index)).collect())
    }
}

impl<D: Dataset> Dataset for Subset<D> {
    type Batch = D::Batch;

    fn len(&self) -> usize {
        self.places.len()
    }

    fn batch(&self, indices: &[usize]) -> Result<D::Batch> {
        self.whole.batch(&self.in_whole(indices)?)
    }

    fn share(&self, own: &[usize], all: &[usize]) -> Result<D::Batch> {
        self.whole.share(&self.in_whole(own)?, &self.in_whole(all)?)
    }
}
