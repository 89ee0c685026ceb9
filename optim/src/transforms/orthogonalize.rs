//! Muon's step: momentum whose singular values are all brought near 1.

use gradlo_core::{Tensor, Tree};

use super::moments::first_moment;
use crate::{Hyper, PerParam, Transform, Update};

/// Nesterov's average of `g`, which forgets by `momentum` (0.95), after five Newton-Schulz rounds,
/// times √(outputs / inputs) if that is above 1.
///
/// The last axis of a parameter is its outputs, and all others are its inputs. It must have two.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Orthogonalize {
    momentum: Hyper,
    steps: Tensor,
    first: PerParam,
}

impl Default for Orthogonalize {
    fn default() -> Self {
        Self { momentum: Hyper::share(0.95), steps: 0.into(), first: PerParam::default() }
    }
}

impl Transform for Orthogonalize {
    const NAME: &'static str = "muon";

    fn start(&mut self, updates: &[Update]) {
        if let Some(Update { path, .. }) = updates.iter().find(|update| update.param.ndim() < 2) {
            panic!("muon: `{path}` is no matrix. Choose only weights, as Select::matrices() does");
        }
        self.first = PerParam::zeros(updates);
    }

    fn apply(&mut self, updates: &mut [Update]) {
        self.steps += 1;
        for (Update { value, shard, .. }, first) in updates.iter_mut().zip(&mut *self.first) {
            let whole =
                shard.gather(&first_moment(first, value, &self.momentum, &self.steps, true));
            let (&outputs, inputs) = whole.shape().split_last().expect("start checked it");
            let inputs: usize = inputs.iter().product();
            let matrix = whole.reshape([inputs, outputs]);
            let even = match inputs > outputs {
                true => newton_schulz(&matrix.matrix_transpose()).matrix_transpose(),
                false => newton_schulz(&matrix) * (outputs as f64 / inputs as f64).sqrt(),
            };
            *value = shard.own_part(&even.reshape(whole.shape()));
        }
    }
}

/// The matrix has no more rows than columns, so that its Gram matrix is the smaller one.
fn newton_schulz(matrix: &Tensor) -> Tensor {
    (0..5).fold(matrix / (matrix.norm() + 1e-8), |x, _| {
        let gram = x.matmul(&x.matrix_transpose());
        3.4445 * &x + (-4.775 * &gram + 2.0315 * gram.matmul(&gram)).matmul(&x)
    })
}
