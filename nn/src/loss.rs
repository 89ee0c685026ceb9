//! Losses of each element or example. Take their `mean`, or their `masked_mean`.
//!
//! Predictions and targets must have the same shape. Broadcasting `[n, 1]` against `[n]` would
//! compare each prediction with every target.

use gradlo_core::functional::{type_of, widened};
use gradlo_core::{Tensor, one_program};

use crate::Activations;

macro_rules! losses {
    ($($(#[$doc:meta])* $name:ident($a:ident, $b:ident $(, $setting:ident)?) $body:block)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name($a: &Tensor, $b: &Tensor $(, $setting: f64)?) -> Tensor {
            check(stringify!($name), $a, $b);
            one_program!({
                let dtype = $a.dtype();
                let ($a, $b) = (&widened($a), &widened($b));
                Tensor::cast(&$body, dtype)
            })
        }
    )*};
}

losses! {
    /// (prediction − target)² for each element.
    ///
    /// ```
    /// # use gradlo::{nn, prelude::*};
    /// let errors = nn::squared_error(&Tensor::new([1.0f32, 5.0]), &Tensor::new([2.0f32, 2.0]));
    /// assert_eq!(errors.mean().item::<f32>()?, 5.0);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    squared_error(predictions, targets) { (predictions - targets).square() }

    /// |prediction − target| for each element.
    absolute_error(predictions, targets) {
        // With this form the gradient is zero where the two are equal.
        let error = predictions - targets;
        error.sign() * &error
    }

    /// Half the squared error up to an error of `delta`, and growing with the slope `delta` beyond.
    huber(predictions, targets, delta) {
        assert!(delta > 0.0, "huber: delta must be positive, not {delta}");
        let error = predictions - targets;
        error.abs().less(delta).select(0.5 * error.square(), delta * (error.abs() - 0.5 * delta))
    }

    /// The cross-entropy of sigmoid(logit) for each element, with targets from 0 to 1.
    binary_cross_entropy_with_logits(logits, targets) {
        weighted(targets, &(-logits).softplus()) + weighted(&(1 - targets), &logits.softplus())
    }

    /// −Σ target · log softmax(logits) along the last axis, for targets that are probabilities.
    soft_cross_entropy(logits, targets) {
        -weighted(targets, &logits.log_softmax(-1)).sum_along(-1)
    }

    /// Σ target · (log target − log softmax(logits)) along the last axis, for targets that are
    /// probabilities.
    kl_divergence(logits, targets) {
        let own = targets.equal(0).select(1, targets).log();
        weighted(targets, &(own - logits.log_softmax(-1))).sum_along(-1)
    }

    /// The cosine of the angle between the vectors along the last axis, or 0 if one is zero.
    cosine_similarity(a, b) {
        a.vecdot(b) / (a.norm_along(-1).maximum(1e-8) * b.norm_along(-1).maximum(1e-8))
    }
}

/// The product, in which a weight of zero beats an infinite term.
pub(crate) fn weighted(weights: &Tensor, terms: &Tensor) -> Tensor {
    weights * (weights.equal(0) & terms.is_infinite()).select(0, terms)
}

#[track_caller]
fn check(name: &str, a: &Tensor, b: &Tensor) {
    assert!(
        a.dtype().is_float() && a.dtype() == b.dtype() && a.shape() == b.shape(),
        "{name}: {} and {} must be floats of the same dtype and shape: cast or reshape one",
        type_of(a),
        type_of(b)
    );
}
