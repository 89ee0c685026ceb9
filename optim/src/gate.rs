//! Decides on the device whether an update becomes a step: accumulation, and skipping.

use gradlo_core::{Tensor, Tree};

use crate::{PerParam, Update};

#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub(crate) struct Gate {
    /// How many updates were not finite, if they are skipped.
    pub skipped: Option<Tensor>,
    accumulation: Option<Accumulation>,
}

#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
struct Accumulation {
    every: usize,
    count: Tensor,
    sum: PerParam,
}

impl Gate {
    pub fn new(skips: bool, every: usize, updates: &[Update]) -> Self {
        let accumulation =
            || Accumulation { every, count: 0.into(), sum: PerParam::zeros(updates) };
        Self { skipped: skips.then(|| 0.into()), accumulation: (every > 1).then(accumulation) }
    }

    /// Turns the gradients into those of the step. Returns whether to take it, if that can vary.
    pub fn admit(&mut self, updates: &mut [Update]) -> Option<Tensor> {
        let is_finite = self.skipped.as_mut().map(|skipped| {
            let is_finite = are_finite(updates);
            *skipped = is_finite.select(&*skipped, &*skipped + 1);
            is_finite
        });
        let Some(Accumulation { every, count, sum }) = &mut self.accumulation else {
            return is_finite;
        };
        let added =
            |old: &Tensor, new: Tensor| is_finite.iter().fold(new, |new, is| is.select(new, old));
        let counted = added(count, &*count + 1);
        let is_due = counted.greater_equal(*every);
        *count = is_due.select(0, &counted);
        for (Update { value, .. }, sum) in updates.iter_mut().zip(&mut **sum) {
            let total = added(sum, &*sum + &*value);
            *sum = is_due.select(0, &total);
            *value = total / counted.maximum(1).cast(value.dtype());
        }
        Some(is_due)
    }
}

/// Whether all elements of all shards are finite.
fn are_finite(updates: &[Update]) -> Tensor {
    let is_finite = |update: &Update| update.whole_sum(&!update.value.is_finite().all()).equal(0);
    updates.iter().map(is_finite).fold(true.into(), |a: Tensor, b| a & b)
}
