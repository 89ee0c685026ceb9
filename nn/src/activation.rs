//! Activation functions, beyond the `relu`, `sigmoid`, `tanh` and `softmax` of every tensor.

use std::f64::consts::FRAC_1_SQRT_2;

use gradlo_core::functional::{self, type_of, widened};
use gradlo_core::{Tensor, Tree, one_program};

pub trait Sealed {}

impl Sealed for Tensor {}

macro_rules! activations {
    ($($(#[$doc:meta])* $name:ident($($setting:ident),*): |$x:ident| $body:expr;)*) => {
        /// More activations of float tensors. Half-precision floats are computed in f32.
        ///
        /// ```
        /// # use gradlo::prelude::*;
        /// assert_eq!(Tensor::new([-2.0f32, 3.0]).leaky_relu(0.25).to_vec::<f32>()?, [-0.5, 3.0]);
        /// # Ok::<(), gradlo::Error>(())
        /// ```
        pub trait Activations: Sealed {
            $($(#[$doc])* #[must_use] #[track_caller] fn $name(&self $(, $setting: f64)*) -> Tensor;)*
        }

        impl Activations for Tensor {
            $(fn $name(&self $(, $setting: f64)*) -> Tensor {
                let name = stringify!($name);
                assert!(self.dtype().is_float(), "{name}: {} is not a float", type_of(self));
                one_program!({
                    let $x = &widened(self);
                    Tensor::cast(&$body, self.dtype())
                })
            })*
        }
    };
}

activations! {
    /// x · Φ(x), with the normal distribution's Φ.
    gelu(): |x| 0.5 * x * (1 + (x * FRAC_1_SQRT_2).erf());
    /// The approximation of [`gelu`](Self::gelu) by tanh, as in GPT-2 and JAX.
    gelu_tanh(): |x| functional::gelu_tanh(x);
    /// x · sigmoid(x), also called swish.
    silu(): |x| functional::silu(x);
    /// x where it is positive, and `slope` · x elsewhere.
    leaky_relu(slope): |x| x.greater(0).select(x, x * slope);
    /// x where it is positive, and `alpha` · (eˣ − 1) elsewhere.
    elu(alpha): |x| x.greater(0).select(x, alpha * x.greater(0).select(0, x).expm1());
    /// The scaled [`elu`](Self::elu) of self-normalizing networks.
    selu(): |x| 1.050_700_987_355_480_5 * x.elu(1.673_263_242_354_377_2);
    /// log(1 + eˣ).
    softplus(): |x| x.logaddexp(0);
    /// log sigmoid(x), which stays finite.
    log_sigmoid(): |x| -(-x).softplus();
    /// x · tanh(softplus(x)).
    mish(): |x| x * x.softplus().tanh();
    /// x, limited to between 0 and 6.
    relu6(): |x| x.greater_equal(6).select(6, x.relu());
    /// x · relu6(x + 3) / 6.
    hard_swish(): |x| x * (x + 3).relu6() / 6;
    /// The first half of the last axis, times the sigmoid of the second half.
    glu(): |x| {
        let [values, gates] = x.split(-1);
        values * gates.sigmoid()
    };
}

/// An activation as a setting of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Tree)]
#[tree(crate = gradlo_core)]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::relu`]
    Relu,
    /// [`Activations::gelu`]
    Gelu,
    /// [`Activations::gelu_tanh`]
    GeluTanh,
    /// [`Activations::silu`]
    Silu,
    /// [`Tensor::tanh`]
    Tanh,
}

impl Activation {
    /// Applies the function.
    #[track_caller]
    pub fn forward(self, x: &Tensor) -> Tensor {
        match self {
            Self::Relu => x.relu(),
            Self::Gelu => x.gelu(),
            Self::GeluTanh => x.gelu_tanh(),
            Self::Silu => x.silu(),
            Self::Tanh => x.tanh(),
        }
    }
}
