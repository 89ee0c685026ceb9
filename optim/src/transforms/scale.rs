//! Links without state that scale updates, or add to them.

use gradlo_core::Tree;

use super::with_setting;
use crate::{Transform, Update};

with_setting! {
    /// `factor · g`.
    Scale(factor) "scale": |factor, updates| {
        for Update { value, .. } in updates {
            *value *= factor.like(value);
        }
    }
}

with_setting! {
    /// `g + weight_decay · param`.
    WeightDecay(weight_decay) "decay": |rate, updates| {
        for Update { value, param, .. } in updates {
            *value += rate.like(param) * &*param;
        }
    }
}

/// `g · ‖param‖ / ‖g‖`, or `g` if either norm is zero.
#[derive(Clone, Copy, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct TrustRatio;

impl Transform for TrustRatio {
    const NAME: &'static str = "trust_ratio";

    fn apply(&mut self, updates: &mut [Update]) {
        for update in updates {
            let [param, own] =
                [&update.param, &update.value].map(|x| update.whole_sum(&x.square()).sqrt());
            update.value *= (param.equal(0) | own.equal(0)).select(1, param / own);
        }
    }
}

/// `g` times the root of the parameter's mean square, or times 1e-3 if that is larger.
#[derive(Clone, Copy, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct ParamRms;

impl Transform for ParamRms {
    const NAME: &'static str = "param_rms";

    fn apply(&mut self, updates: &mut [Update]) {
        for update in updates {
            update.value *= update.whole_mean(&update.param.square()).sqrt().maximum(1e-3);
        }
    }
}
