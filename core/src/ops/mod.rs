//! The operations. Each file holds all of its own: methods, type rule, lowering, derivatives and
//! batching rule. Many are written in others, and need no rules.

mod arithmetic;
mod arrange;
mod axes;
mod binary;
mod bitwise;
mod bridge;
mod broadcast;
mod cast;
mod collective;
mod compare;
mod composite;
mod constant;
mod conv;
mod cross_entropy;
mod cumulative;
mod dense;
mod einsum;
mod exchange;
mod function;
mod gather;
mod identity;
mod index;
mod matmul;
mod matrices;
mod operand;
mod pad;
mod parts;
mod reduce;
mod relu;
mod reshape;
mod resize;
mod search;
mod slice;
mod softmax;
mod sort;
mod statistics;
mod sum_rows;
mod take;
mod threefry;
mod triangular;
mod unary;
mod window;

pub use collective::{Collectives, axis_index};
pub use conv::ConvOptions;
pub use cross_entropy::cross_entropy;
pub use dense::{dense, dense_transposed};
pub use einsum::einsum;
pub use index::{At, Ellipsis, Indices, NewAxis, Step};
pub use operand::Operand;
pub use pad::PadMode;
pub use reshape::Sizes;
pub use resize::Interpolation;
pub use search::Side;
pub use triangular::Triangle;
pub use window::Padding;

pub(crate) use arithmetic::add_tangents;
pub(crate) use bridge::Bridge;
pub(crate) use collective::{batch_index, communicates_along, device_index, is_widening};
pub(crate) use constant::{Constant, constant, iota};
pub(crate) use operand::Fixed;
pub(crate) use parts::Cut;
pub(crate) use take::{check_labels, check_labels_but};
pub(crate) use threefry::{fold_in, random_bits};

/// Makes every CPU kernel callable from programs.
pub(crate) fn register_kernels(plugin: gradlo_pjrt::Plugin) -> gradlo_pjrt::Result<()> {
    plugin.register::<dense::Dense>()?;
    plugin.register::<matmul::Dot>()?;
    plugin.register::<threefry::Threefry>()?;
    plugin.register::<sort::Order>()?;
    plugin.register::<triangular::Cholesky>()?;
    plugin.register::<triangular::Solve>()?;
    plugin.register::<sum_rows::SumRows>()
}
