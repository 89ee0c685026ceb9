//! Small labelled images in memory.

use gradlo_core::{Result, Tensor, Tree};
use rayon::prelude::*;

use crate::Dataset;
use crate::dataset::check_indices;

/// Images with their classes.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Batch {
    /// f32 `[examples, height, width, channels]`, from 0 to 1.
    pub images: Tensor,
    /// i32 `[examples]`.
    pub labels: Tensor,
}

/// The dataset of [`Mnist`](crate::Mnist), [`FashionMnist`](crate::FashionMnist) or
/// [`Cifar10`](crate::Cifar10).
#[derive(Clone)]
pub struct Images {
    /// Height, width and channels.
    pub(crate) shape: [usize; 3],
    pub(crate) pixels: Vec<u8>,
    pub(crate) labels: Vec<u8>,
}

/// Another thread is woken for no fewer values.
pub(crate) const VALUES_PER_TASK: usize = 1 << 17;

/// Checks that each label is one of the ten classes.
pub(crate) fn check_labels(labels: &[u8]) -> Result<(), String> {
    match labels.iter().position(|&label| label >= 10) {
        Some(at) => Err(format!(
            "it has the label {} at position {at}, and there are 10 classes",
            labels[at]
        )),
        None => Ok(()),
    }
}

impl Dataset for Images {
    type Batch = Batch;

    fn len(&self) -> usize {
        self.labels.len()
    }

    fn batch(&self, indices: &[usize]) -> Result<Batch> {
        check_indices(indices, self.len())?;
        let size: usize = self.shape.iter().product();
        let images = Tensor::from_fill(
            [&[indices.len()], &self.shape[..]].concat(),
            |values: &mut [f32]| {
                let images = values.par_chunks_exact_mut(size).zip(indices);
                images.with_min_len(VALUES_PER_TASK / size).for_each(|(image, &index)| {
                    for (value, &pixel) in
                        image.iter_mut().zip(&self.pixels[index * size..][..size])
                    {
                        *value = f32::from(pixel) / 255.0;
                    }
                });
            },
        );
        let labels = indices.iter().map(|&index| i32::from(self.labels[index])).collect();
        Ok(Batch { images, labels: Tensor::from_vec(labels, [indices.len()]) })
    }
}

impl std::fmt::Debug for Images {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Images({} of {:?})", self.len(), self.shape)
    }
}
