//! How windows lie along an axis, for pooling and convolutions alike.

use crate::error::ensure;
use crate::shape::Dims;

/// What is added at the ends of each axis that a window slides along. A number converts to
/// [`Padding::All`], and an array of pairs to [`Padding::Each`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Padding {
    /// Nothing: each window lies wholly inside.
    #[default]
    Valid,
    /// What gives ⌈size / stride⌉ windows. If that is odd, the end gets one more than the start.
    Same,
    /// So much at both ends of each axis.
    All(usize),
    /// So much before and after each axis.
    Each(Vec<(usize, usize)>),
}

impl From<usize> for Padding {
    fn from(width: usize) -> Self {
        Self::All(width)
    }
}

impl<const N: usize> From<[(usize, usize); N]> for Padding {
    fn from(widths: [(usize, usize); N]) -> Self {
        Self::Each(widths.into())
    }
}

/// No window, stride, dilation or padding is larger. It keeps XLA's sizes from overflowing.
pub(super) const MAX_EXTENT: usize = 1 << 30;

impl Padding {
    /// The widths for windows of `extents` at `strides` along axes of `sizes`.
    pub(super) fn widths(
        &self,
        sizes: &[usize],
        extents: &[usize],
        strides: &[usize],
    ) -> Result<Vec<(usize, usize)>, String> {
        let same = |axis: usize| {
            let last_start = sizes[axis].div_ceil(strides[axis]).saturating_sub(1) * strides[axis];
            let total = (last_start + extents[axis]).saturating_sub(sizes[axis].max(1));
            (total / 2, total - total / 2)
        };
        let widths = match self {
            Self::Valid => vec![(0, 0); sizes.len()],
            Self::Same => (0..sizes.len()).map(same).collect(),
            Self::All(width) => vec![(*width, *width); sizes.len()],
            Self::Each(widths) => widths.clone(),
        };
        ensure!(
            widths.len() == sizes.len() && widths.iter().all(|&(a, b)| a.max(b) <= MAX_EXTENT),
            "the padding {widths:?} must have {} pairs of at most 2^30",
            sizes.len()
        );
        Ok(widths)
    }
}

/// The number of windows along each axis.
pub(super) fn count_windows(
    sizes: &[usize],
    widths: &[(usize, usize)],
    extents: &[usize],
    strides: &[usize],
) -> Result<Dims, String> {
    let padded: Dims = sizes.iter().zip(widths).map(|(size, (a, b))| size + a + b).collect();
    // An empty batch has no windows, and is no mistake.
    ensure!(
        padded.iter().zip(extents).all(|(&size, &extent)| size >= extent || extent == 1),
        "a window of {extents:?} does not fit into the padded sizes {padded:?}"
    );
    Ok((0..sizes.len())
        .map(|axis| (padded[axis] + strides[axis] - extents[axis]) / strides[axis])
        .collect())
}

/// Up to three sizes as the kernels take them, with `fill` for the first axes.
pub(super) fn in_three(sizes: &[usize], fill: usize) -> [usize; 3] {
    [0, 1, 2].map(|at: usize| (at + sizes.len()).checked_sub(3).map_or(fill, |at| sizes[at]))
}
