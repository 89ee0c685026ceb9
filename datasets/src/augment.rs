//! Random changes of images, on the host.

use gradlo_core::bytes::{Bytes, filled};
use gradlo_core::functional::type_of;
use gradlo_core::{Result, Tensor};
use rayon::prelude::*;

use crate::images::VALUES_PER_TASK;
use crate::{Draws, usage};

/// What [`Loader::augment`](crate::Loader::augment) does to each image. For anything else, there is
/// [`Loader::map`](crate::Loader::map).
///
/// ```no_run
/// # use gradlo::{datasets::{Augment, Cifar10}, prelude::*};
/// let loader = Loader::new(Cifar10::train("data")?, 128).shuffle(0).augment(Augment::default().flip().shift(4));
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Augment {
    flips: bool,
    shift: usize,
}

impl Augment {
    /// Swaps left and right in half of the images.
    pub fn flip(self) -> Self {
        Self { flips: true, ..self }
    }

    /// Moves each image by up to so many pixels along both axes, and fills the gap with zeros. That
    /// is a random crop after padding.
    pub fn shift(self, pixels: usize) -> Self {
        Self { shift: pixels.min(usize::MAX / 4), ..self }
    }

    /// Changes `[examples, height, width, channels]` of any dtype, with draws for each example.
    pub fn apply(&self, images: &Tensor, draws: &mut [Draws]) -> Result<Tensor> {
        let (&[examples, height, width, channels], true) = (images.shape(), images.size() > 0)
        else {
            return usage(format!(
                "Augment: {} is not [examples, height, width, channels]",
                type_of(images)
            ));
        };
        if draws.len() != examples {
            return usage(format!(
                "Augment: there are {} draws for {examples} images",
                draws.len()
            ));
        }
        let (source, pixel) = (Bytes::of(images)?, channels * images.dtype().size());
        let (row, reach) = (width * pixel, self.shift);
        let change = |((target, source), draws): ((&mut [u8], &[u8]), &mut Draws)| {
            let is_flipped = draws.below(2) == 1 && self.flips;
            let [down, right] = [(); 2].map(|()| draws.below(2 * reach + 1));
            let moved =
                |at: usize, by: usize, len| (at + by).checked_sub(reach).filter(|&from| from < len);
            for (y, target) in target.chunks_exact_mut(row).enumerate() {
                let Some(from) = moved(y, down, height) else { continue };
                for (x, target) in target.chunks_exact_mut(pixel).enumerate() {
                    if let Some(x) = moved(if is_flipped { width - 1 - x } else { x }, right, width)
                    {
                        target.copy_from_slice(&source[from * row + x * pixel..][..pixel]);
                    }
                }
            }
        };
        filled(images.dtype(), images.shape(), |bytes| {
            let all =
                bytes.par_chunks_exact_mut(height * row).zip(source.par_chunks_exact(height * row));
            all.zip(draws).with_min_len(VALUES_PER_TASK / (height * row) + 1).for_each(change);
        })
    }
}
