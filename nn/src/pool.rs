//! Pooling of `[batch, spatial…, channels]`.

use gradlo_core::functional::{type_of, widened};
use gradlo_core::{Padding, Tensor, Tree, one_program};

/// The maximum or the mean of each window. By default the windows lie side by side, and what is
/// left over at the end is dropped.
///
/// ```
/// # use gradlo::{nn::Pool, prelude::*};
/// let images = Tensor::zeros([8, 28, 28, 3]);
/// assert_eq!(Pool::max([2, 2]).forward(&images).shape(), [8, 14, 14, 3]);
/// assert_eq!(Pool::average([3, 3]).stride(1).padding(1).forward(&images).shape(), images.shape());
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Pool {
    is_max: bool,
    window: Vec<usize>,
    stride: Vec<usize>,
    #[tree(static)]
    padding: Padding,
}

impl Pool {
    /// The largest element of each window, which has a size for each spatial axis.
    pub fn max(window: impl AsRef<[usize]>) -> Self {
        let window = window.as_ref().to_vec();
        Self { is_max: true, stride: window.clone(), window, padding: Padding::Valid }
    }

    /// The mean of each window. Padding counts as zeros, as in PyTorch.
    pub fn average(window: impl AsRef<[usize]>) -> Self {
        Self { is_max: false, ..Self::max(window) }
    }

    /// The distance between the windows: one number, or one for each axis.
    #[must_use]
    pub fn stride(self, stride: impl gradlo_core::Sizes) -> Self {
        let given: Vec<_> =
            stride.sizes().into_iter().map(|size| size.try_into().unwrap_or(0)).collect();
        Self {
            stride: if given.len() == 1 { given.repeat(self.window.len()) } else { given },
            ..self
        }
    }

    /// A width for all sides, [`Padding::Same`], or a pair for each spatial axis.
    #[must_use]
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        check("Pool", x, &self.window);
        let [window, stride] =
            [&self.window, &self.stride].map(|sizes| [&[1], &sizes[..], &[1]].concat());
        let spatial = |widths: &[_]| Padding::Each([&[(0, 0)], widths, &[(0, 0)]].concat());
        let padding = match &self.padding {
            Padding::All(width) => spatial(&vec![(*width, *width); self.window.len()]),
            Padding::Each(widths) => spatial(widths),
            other => other.clone(),
        };
        if self.is_max {
            return x.window_max(window, stride, padding);
        }
        let count: usize = window.iter().product();
        one_program!((widened(x).window_sum(window, stride, padding) / count).cast(x.dtype()))
    }
}

/// The means of as many windows as make the spatial axes `sizes` long, placed as in PyTorch.
///
/// ```
/// # use gradlo::{nn, prelude::*};
/// let pooled = nn::adaptive_average_pool(&Tensor::zeros([8, 13, 9, 3]), [4, 1]);
/// assert_eq!(pooled.shape(), [8, 4, 1, 3]);
/// ```
#[track_caller]
pub fn adaptive_average_pool(x: &Tensor, sizes: impl AsRef<[usize]>) -> Tensor {
    adaptive("adaptive_average_pool", x, sizes.as_ref(), Pool::average)
}

/// As [`adaptive_average_pool`], with the largest element of each window.
#[track_caller]
pub fn adaptive_max_pool(x: &Tensor, sizes: impl AsRef<[usize]>) -> Tensor {
    adaptive("adaptive_max_pool", x, sizes.as_ref(), Pool::max)
}

/// Pools one axis at a time, the last first, so that the first of equal maxima wins.
#[track_caller]
fn adaptive(name: &str, x: &Tensor, sizes: &[usize], pool: fn(Vec<usize>) -> Pool) -> Tensor {
    check(name, x, sizes);
    let is_empty = x.shape()[1..=sizes.len()].contains(&0);
    assert!(!is_empty, "{name}: {} has nothing to pool", type_of(x));
    one_program!({
        let mut y = widened(x);
        for (at, &size) in sizes.iter().enumerate().rev() {
            let (axis, len) = (at as isize + 1, x.shape()[at + 1]);
            let along =
                |width| pool((0..sizes.len()).map(|of| if of == at { width } else { 1 }).collect());
            if len.is_multiple_of(size) {
                y = along(len / size).forward(&y);
                continue;
            }
            let window = |index: usize| {
                let range = index * len / size..((index + 1) * len).div_ceil(size);
                along(range.len()).forward(&y.slice_along(range, axis))
            };
            y = Tensor::concat((0..size).map(window), axis);
        }
        y.cast(x.dtype())
    })
}

#[track_caller]
fn check(name: &str, x: &Tensor, sizes: &[usize]) {
    assert!(
        x.dtype().is_float() && x.ndim() == sizes.len() + 2 && !sizes.contains(&0),
        "{name}: {} must be floats of [batch, spatial…, channels], with one spatial axis for each \
         of the sizes {sizes:?}, none of which may be 0",
        type_of(x)
    );
}
