//! Links that limit the size of updates.

use gradlo_core::{DType, Tensor};

use super::with_setting;
use crate::Update;

with_setting! {
    /// Scales all updates by one factor, so that together their norm is at most `max_norm`.
    ClipNorm(max_norm) "clip_norm": |max_norm, updates| {
        let norm = norm(updates);
        let limit = max_norm.like(&norm);
        let factor = norm.less_equal(&limit).select(1, &limit / norm.maximum(&limit));
        for Update { value, .. } in updates {
            *value *= factor.cast(value.dtype());
        }
    }
}

with_setting! {
    /// Limits each element to between −`max_value` and `max_value`.
    ClipValue(max_value) "clip_value": |max_value, updates| {
        for Update { value, .. } in updates {
            *value = value.clip(-max_value.like(value), max_value.like(value));
        }
    }
}

with_setting! {
    /// Scales each update so that the root of its mean square is at most `max_rms`.
    ClipRms(max_rms) "clip_rms": |max_rms, updates| {
        for update in updates {
            let rms = update.whole_mean(&update.value.square()).sqrt();
            update.value /= (&rms / max_rms.like(&rms)).maximum(1);
        }
    }
}

/// The Euclidean norm of all updates together.
pub(crate) fn norm(updates: &[Update]) -> Tensor {
    let is_double = updates.iter().any(|update| update.value.dtype() == DType::F64);
    let dtype = if is_double { DType::F64 } else { DType::F32 };
    let squares = updates.iter().map(|update| update.whole_sum(&update.value.square()).cast(dtype));
    squares.reduce(|a, b| a + b).unwrap_or_else(|| 0.0.into()).sqrt()
}
