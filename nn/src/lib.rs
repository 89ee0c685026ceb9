//! Layers and losses. A model is a struct of layers that derives `Tree`.

mod linear;

pub use gradlo_core::functional::{cross_entropy, dense};
pub use linear::Linear;
