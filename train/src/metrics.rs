//! Means over devices and over steps.

use std::collections::BTreeMap;

use gradlo_core::functional::{BatchDevices, type_of, widened};
use gradlo_core::{DType, Result, Tensor, Tree, one_program};

use crate::pending::{Pending, check_scalar, number};

/// A sum and a count, both over all devices. Unlike means, these add up rightly over batches of
/// different sizes. A scalar converts into one with the count 1.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Mean {
    total: Tensor,
    count: Tensor,
}

impl Mean {
    /// Of all elements of `values`, which may be booleans.
    #[track_caller]
    pub fn of(values: &Tensor) -> Self {
        Self::masked(values, &true.into())
    }

    /// Of the elements that the bool `mask` marks. It has their shape, or its leading sizes.
    #[track_caller]
    pub fn masked(values: &Tensor, mask: &Tensor) -> Self {
        assert!(
            mask.dtype() == DType::Bool && values.shape().starts_with(mask.shape()),
            "Mean: the mask {} must be bools with the leading sizes of {}",
            type_of(mask),
            type_of(values)
        );
        one_program!({
            let mask =
                (mask.ndim()..values.ndim()).fold(mask.clone(), |mask, _| mask.expand_dims(-1));
            let values =
                if values.dtype().is_float() { widened(values) } else { values.cast(DType::F32) };
            let sum = |x: Tensor| {
                let own = mask.select(x, 0).sum();
                let devices = BatchDevices::of(&own);
                devices.mean(&own) * devices.count()
            };
            Self { count: sum(values.ones_like()), total: sum(values) }
        })
    }

    /// The mean of all that some steps return, such as those of an evaluation.
    pub fn over(steps: impl IntoIterator<Item = Result<Self>>) -> Result<f64> {
        let mut metrics = Metrics::default();
        steps.into_iter().try_for_each(|mean| metrics.add("the mean", mean?))?;
        Ok(metrics.take()?.into_values().next().unwrap_or(f64::NAN))
    }
}

impl From<Tensor> for Mean {
    fn from(value: Tensor) -> Self {
        Self { total: value, count: 1.into() }
    }
}

impl From<&Tensor> for Mean {
    fn from(value: &Tensor) -> Self {
        value.clone().into()
    }
}

/// Means by name, over many steps. Adding never waits for the device.
///
/// ```
/// # use gradlo::{prelude::*, train::{Mean, Metrics}};
/// let mut metrics = Metrics::default();
/// metrics.add("accuracy", Mean::of(&Tensor::new([true, true, true])))?;
/// metrics.add("accuracy", Mean::of(&Tensor::new([false])))?;
/// assert_eq!(metrics.take()?["accuracy"], 0.75);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Default)]
pub struct Metrics {
    pending: Pending<String, Mean>,
    sums: BTreeMap<String, [f64; 2]>,
}

impl Metrics {
    /// Adds a [`Mean`] or a scalar. The error may be that of an earlier step.
    pub fn add(&mut self, name: &str, value: impl Into<Mean>) -> Result<()> {
        let mean = value.into();
        check_scalar(name, &mean.total)?;
        self.pending.push(name.into(), mean);
        self.collect(false)
    }

    /// Waits for all that was added, returns the means, and starts anew. A mean of nothing is NaN.
    pub fn take(&mut self) -> Result<BTreeMap<String, f64>> {
        self.collect(true)?;
        Ok(std::mem::take(&mut self.sums)
            .into_iter()
            .map(|(name, [total, count])| (name, total / count))
            .collect())
    }

    fn collect(&mut self, will_wait: bool) -> Result<()> {
        while let Some((name, Mean { total, count })) = self.pending.pop(will_wait) {
            let (total, count, sums) =
                (number(&total)?, number(&count)?, self.sums.entry(name).or_default());
            *sums = [sums[0] + total, sums[1] + count];
        }
        Ok(())
    }
}

impl std::fmt::Debug for Metrics {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Metrics({:?})", self.sums)
    }
}
