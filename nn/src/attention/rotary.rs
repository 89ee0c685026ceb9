//! Rotary positions.

use gradlo_core::functional::{type_of, widened};
use gradlo_core::{Tensor, Tree, one_program};

/// Turns pairs of features by angles that grow with the position, so that the product of a query
/// and a key depends only on their distance. Feature `i` pairs with `i + size / 2`, as in
/// `transformers`.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[non_exhaustive]
pub struct Rotary {
    /// The angle for each position, in radians, of each pair. Scale them for longer contexts.
    pub frequencies: Vec<f32>,
}

impl Rotary {
    /// Turns the first `size` features of a head, pair `i` with the frequency `base^(−2i / size)`.
    #[track_caller]
    pub fn new(size: usize, base: f64) -> Self {
        assert!(
            size.is_multiple_of(2) && base > 0.0,
            "Rotary: the size {size} must be even, and the base {base} positive"
        );
        let frequency = |pair| base.powf(-2.0 * pair as f64 / size as f64) as f32;
        Self { frequencies: (0..size / 2).map(frequency).collect() }
    }

    /// Turns `x` of `[batch, heads, length, size]` by `positions` of `[length]` or `[batch,
    /// length]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, positions: &Tensor) -> Tensor {
        let pairs = self.frequencies.len();
        assert!(
            matches!(*x.shape(), [batch, _, len, size]
                if size >= 2 * pairs && (positions.shape() == [len] || positions.shape() == [batch, len])),
            "Rotary: {} must be [batch, heads, length, {} or more], and the positions {} [length] \
             or [batch, length]",
            type_of(x),
            2 * pairs,
            type_of(positions)
        );
        one_program!({
            let (wide, size) = (widened(x), x.shape()[3]);
            let frequencies = Tensor::from_slice(&self.frequencies, [pairs]).cast(wide.dtype());
            let angles =
                (positions.cast(wide.dtype()).expand_dims(-1) * frequencies).expand_dims(-3);
            let (cos, sin) = (angles.cos(), angles.sin());
            let [a, b] = wide.slice_along(0..2 * pairs, -1).split(-1);
            let mut parts = vec![&a * &cos - &b * &sin, b * cos + a * sin];
            parts.extend((size > 2 * pairs).then(|| wide.slice_along(2 * pairs..size, -1)));
            Tensor::concat(&parts, -1).cast(x.dtype())
        })
    }
}
