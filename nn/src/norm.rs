//! Norms that treat each example alone. They compute in at least f32, and return the input's dtype.

use gradlo_core::functional::{
    Shard, moments, normalized, normalized_by, rescaled, type_of, widened,
};
use gradlo_core::{KeepDims, Param, Tensor, Tree, one_program};

/// What [`LayerNorm`] and [`RmsNorm`] share, so that a block can have either.
pub trait Norm: Tree {
    /// Applies the layer.
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor;
}

/// `(x − mean) / √(variance + epsilon) · weight + bias`, along the last axis.
///
/// ```
/// # use gradlo::{nn::LayerNorm, prelude::*};
/// let y = LayerNorm::new(2).epsilon(0.0).forward(&Tensor::new([3.0f32, 7.0]));
/// assert_eq!(y.round().to_vec::<f32>()?, [-1.0, 1.0]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct LayerNorm {
    /// `[width]`.
    pub weight: Param,
    /// `[width]`.
    pub bias: Option<Param>,
    epsilon: f64,
}

impl LayerNorm {
    /// A layer with a weight of ones, a bias of zeros, and an epsilon of 1e-5.
    #[track_caller]
    pub fn new(width: usize) -> Self {
        let (weight, bias) = identity(width);
        Self { weight, bias: Some(bias), epsilon: 1e-5 }
    }

    /// The same layer with no bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        check("LayerNorm", x, &self.weight, 1);
        along_width(x, &self.weight, self.bias.as_deref(), true, self.epsilon)
    }
}

/// `x / √(mean(x²) + epsilon) · weight`, along the last axis.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct RmsNorm {
    /// `[width]`.
    pub weight: Param,
    epsilon: f64,
}

impl RmsNorm {
    /// A layer with a weight of ones, and an epsilon of 1e-6.
    #[track_caller]
    pub fn new(width: usize) -> Self {
        Self { weight: Param::new(Tensor::ones([width])), epsilon: 1e-6 }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        check("RmsNorm", x, &self.weight, 1);
        along_width(x, &self.weight, None, false, self.epsilon)
    }
}

/// As [`LayerNorm`], over the spatial axes and each group of channels of
/// `[batch, spatial…, channels]`. With one group for each channel it is instance norm.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct GroupNorm {
    /// `[channels]`.
    pub weight: Param,
    /// `[channels]`.
    pub bias: Param,
    group_size: usize,
    epsilon: f64,
}

impl GroupNorm {
    /// A layer with a weight of ones, a bias of zeros, and an epsilon of 1e-5.
    #[track_caller]
    pub fn new(groups: usize, channels: usize) -> Self {
        assert!(
            channels > 0 && channels.is_multiple_of(groups),
            "GroupNorm: {channels} channels do not divide into {groups} groups"
        );
        let (weight, bias) = identity(channels);
        Self { weight, bias, group_size: channels / groups, epsilon: 1e-5 }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        check("GroupNorm", x, &self.weight, 2);
        if x.size() == 0 {
            return x.clone();
        }
        let (batch, channels) = (x.shape()[0], self.weight.size());
        let places = x.shape()[1..x.ndim() - 1].iter().product();
        let grouped = [batch, channels / self.group_size, self.group_size];
        one_program!({
            let wide = widened(x).reshape([batch, places, channels]);
            let own = moments(&wide).map(|of_channels| of_channels.reshape(grouped));
            let [mean, variance] = pooled(own, |x| x.mean_along(KeepDims(-1)))
                .map(|of_groups| of_groups.broadcast_to(grouped).reshape([batch, channels]));
            let gain = (variance + self.epsilon).rsqrt() * self.weight.cast(wide.dtype());
            rescaled(&wide, [&mean, &gain, &self.bias.cast(wide.dtype())])
                .reshape(x.shape())
                .cast(x.dtype())
        })
    }
}

macro_rules! with_epsilon {
    ($($name:ident),*) => {$(
        impl $name {
            /// What is added under the root.
            #[must_use]
            pub fn epsilon(self, epsilon: f64) -> Self {
                Self { epsilon, ..self }
            }
        }
    )*};
}
with_epsilon!(LayerNorm, RmsNorm, GroupNorm);

impl Norm for LayerNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward(x)
    }
}

impl Norm for RmsNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward(x)
    }
}

/// The weight and the bias that change nothing.
#[track_caller]
pub(crate) fn identity(width: usize) -> (Param, Param) {
    (Param::new(Tensor::ones([width])), Param::new(Tensor::zeros([width])))
}

#[track_caller]
pub(crate) fn check(name: &str, x: &Tensor, weight: &Tensor, rank: usize) {
    assert!(
        x.dtype().is_float() && x.ndim() >= rank && x.shape().ends_with(weight.shape()),
        "{name}: {} must be floats with at least {rank} axes, the last of size {}. Channels come \
         last",
        type_of(x),
        weight.size()
    );
}

/// The norm along the last axis, with the parts of other devices if `weight` is split.
#[track_caller]
fn along_width(
    x: &Tensor,
    weight: &Param,
    bias: Option<&Tensor>,
    is_centred: bool,
    epsilon: f64,
) -> Tensor {
    let shard = Shard::of(weight);
    one_program!(match shard.is_split() {
        true => normalized_by(x, weight, bias, (is_centred, epsilon), |x| shard
            .mean_across(&x.mean_along(KeepDims(-1)))),
        false => normalized(x, weight, bias, (is_centred, epsilon)),
    })
}

/// The mean and the variance of a whole, from those of equal parts and their `average`.
pub(crate) fn pooled(
    [means, variances]: [Tensor; 2],
    average: impl Fn(&Tensor) -> Tensor,
) -> [Tensor; 2] {
    let mean = average(&means);
    let variance = average(&(variances + (means - &mean).square()));
    [mean, variance]
}
