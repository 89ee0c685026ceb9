//! The operations. Each file holds all of its own: methods, type rule, lowering and derivatives.

mod arithmetic;
mod bitwise;
mod broadcast;
mod cast;
mod collective;
mod compare;
mod composite;
mod constant;
mod cross_entropy;
mod dense;
mod identity;
mod matmul;
mod operand;
mod reduce;
mod relu;
mod reshape;
mod slice;
mod statistics;
mod sum_rows;
mod threefry;
mod unary;

pub use collective::{Collectives, axis_index};
pub use cross_entropy::cross_entropy;
pub use dense::dense;
pub use operand::Operand;
pub use reshape::Sizes;

pub(crate) use arithmetic::add_tangents;
pub(crate) use collective::replica_index;
pub(crate) use composite::Backward;
pub(crate) use constant::{Constant, constant, iota};
pub(crate) use operand::Fixed;
pub(crate) use threefry::{fold_in, random_bits};

/// Makes every CPU kernel callable from programs.
pub(crate) fn register_kernels(plugin: gradlo_pjrt::Plugin) -> gradlo_pjrt::Result<()> {
    plugin.register::<dense::Dense>()?;
    plugin.register::<threefry::Threefry>()?;
    plugin.register::<sum_rows::SumRows>()
}
