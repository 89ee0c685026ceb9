//! The links that rules are chained from. `g` stands for the update that a link receives.
//!
//! Norms and factors are those of whole parameters, also where `shard_map` splits them.

mod clip;
mod factored;
mod moments;
mod orthogonalize;
mod scale;

pub(crate) use clip::norm;
pub use clip::{ClipNorm, ClipRms, ClipValue};
pub use factored::Factored;
pub use moments::{Adagrad, Adam, Lion, Momentum, Rms};
pub use orthogonalize::Orthogonalize;
pub use scale::{ParamRms, Scale, TrustRatio, WeightDecay};

/// Defines a link without state, with one setting and its constructor.
macro_rules! with_setting {
    ($(#[$doc:meta])* $name:ident($setting:ident) $id:literal: |$own:ident, $updates:ident| $body:block) => {
        $(#[$doc])*
        #[derive(Clone, Debug, gradlo_core::Tree)]
        #[tree(crate = gradlo_core)]
        pub struct $name {
            pub(crate) $setting: crate::Hyper,
        }

        impl $name {
            /// The link with this setting.
            #[track_caller]
            pub fn new($setting: f64) -> Self {
                Self { $setting: crate::Hyper::new($setting) }
            }
        }

        impl crate::Transform for $name {
            const NAME: &'static str = $id;

            fn apply(&mut self, $updates: &mut [crate::Update]) {
                let $own = &self.$setting;
                $body
            }
        }
    };
}
use with_setting;
