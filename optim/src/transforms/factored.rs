//! Adafactor's estimate of the squares, from their means along rows and columns.

use gradlo_core::{KeepDims, Tensor, Tree};

use super::moments::blend;
use crate::{Hyper, PerParam, Transform, Update};

/// `g / √v`, for an average of `g² + epsilon` that forgets by `1 − steps^(−exponent)`. The defaults
/// are 1e-30 and 0.8.
///
/// If the two longest axes of a parameter have at least 128 entries, it keeps only the means of `v`
/// along each, and takes their product for `v`. Under `shard_map` those must stay whole.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Factored {
    exponent: Hyper,
    epsilon: Hyper,
    steps: Tensor,
    /// The means along the longest axis, or all of `v`.
    rows: PerParam,
    /// The means along the second longest, or a scalar that is not used.
    columns: PerParam,
}

impl Default for Factored {
    fn default() -> Self {
        let (rows, columns) = Default::default();
        Self {
            exponent: Hyper::new(0.8),
            epsilon: Hyper::new(1e-30),
            steps: 0.into(),
            rows,
            columns,
        }
    }
}

/// The longest axis and the second longest, if the parameter is factored.
fn axes(update: &Update) -> Option<[usize; 2]> {
    let shape = update.shard.whole_shape();
    let mut order: Vec<_> = (0..shape.len()).collect();
    order.sort_by_key(|&axis| shape[axis]);
    let [.., second, longest] = order[..] else { return None };
    (shape[second] >= 128).then_some([longest, second])
}

impl Transform for Factored {
    const NAME: &'static str = "factored";

    fn start(&mut self, updates: &[Update]) {
        [self.rows, self.columns] = [0, 1].map(|which| {
            PerParam::new(updates, |update| {
                let mut shape = update.param.shape().to_vec();
                match axes(update) {
                    Some(axes) => shape[axes[which]] = 1,
                    None if which == 1 => shape.clear(),
                    None => {}
                }
                Tensor::zeros(shape).cast(update.param.dtype())
            })
        });
    }

    fn apply(&mut self, updates: &mut [Update]) {
        self.steps += 1;
        for (at, update) in updates.iter_mut().enumerate() {
            let (g, rows, columns) = (&update.value, &mut self.rows[at], &mut self.columns[at]);
            let decay = 1 - self.steps.cast(g.dtype()).pow(-self.exponent.like(g));
            let squares = g.square() + self.epsilon.like(g);
            let Some([longest, second]) = axes(update).map(|axes| axes.map(|axis| axis as isize))
            else {
                *rows = blend(rows, &squares, &decay);
                update.value *= rows.rsqrt();
                continue;
            };
            let squares = update.shard.gather(&squares);
            *rows = blend(rows, &squares.mean_along(KeepDims(longest)), &decay);
            *columns = blend(columns, &squares.mean_along(KeepDims(second)), &decay);
            let factors = (&*rows / rows.mean_along(KeepDims(second))).rsqrt() * columns.rsqrt();
            update.value *= update.shard.own_part(&factors);
        }
    }
}
