//! Convolutional layers.

use gradlo_core::{ConvOptions, Padding, Param, Rng, Sizes, Tensor, Tree, one_program};

use crate::Init;

macro_rules! layer {
    ($(#[$doc:meta])* $name:ident: $operation:ident, $shape:literal, |$inputs:ident, $outputs:ident| $channels:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Tree)]
        #[tree(crate = gradlo_core)]
        #[non_exhaustive]
        pub struct $name {
            #[doc = $shape]
            pub weight: Param,
            /// `[outputs]`.
            pub bias: Option<Param>,
            /// How the window slides.
            #[tree(static)]
            pub options: ConvOptions,
        }

        impl $name {
            /// An f32 layer with a `window` of 1 to 3 sizes, LeCun-normal weights and a bias of
            /// zeros. It moves by 1, without padding.
            #[track_caller]
            pub fn new(rng: &mut Rng, inputs: usize, outputs: usize, window: impl AsRef<[usize]>) -> Self {
                Self::grouped(rng, inputs, outputs, window, 1)
            }

            /// A layer whose channels lie in `groups` that do not mix. With one for each input it
            /// is depthwise.
            #[track_caller]
            pub fn grouped(
                rng: &mut Rng,
                $inputs: usize,
                $outputs: usize,
                window: impl AsRef<[usize]>,
                groups: usize,
            ) -> Self {
                let window = window.as_ref();
                check(stringify!($name), [$inputs, $outputs], window, groups);
                let ([split, whole], fan_in) = ($channels, window.iter().product::<usize>() * $inputs / groups);
                let init = Init::Normal((fan_in as f64).sqrt().recip());
                Self {
                    weight: Param::new(init.draw(rng, [window, &[split / groups, whole]].concat())),
                    bias: Some(Param::new(Tensor::zeros([$outputs]))),
                    options: ConvOptions::default().groups(groups),
                }
            }

            /// The distance between the windows: one number, or one for each axis.
            #[must_use]
            pub fn stride(self, stride: impl Sizes) -> Self {
                Self { options: self.options.stride(stride), ..self }
            }

            /// The distance between the elements of a window.
            #[must_use]
            pub fn dilation(self, dilation: impl Sizes) -> Self {
                Self { options: self.options.dilation(dilation), ..self }
            }

            /// A width for all sides, [`Padding::Same`], or a pair for each axis.
            #[must_use]
            pub fn padding(self, padding: impl Into<Padding>) -> Self {
                Self { options: self.options.padding(padding), ..self }
            }

            /// The same layer with no bias.
            #[must_use]
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }

            /// Applies the layer.
            #[track_caller]
            pub fn forward(&self, x: &Tensor) -> Tensor {
                match &self.bias {
                    Some(bias) => one_program!(x.$operation(&self.weight, &self.options) + bias),
                    None => x.$operation(&self.weight, &self.options),
                }
            }
        }
    };
}

layer! {
    /// A convolution along 1 to 3 axes, from `[batch, spatial…, inputs]` to
    /// `[batch, spatial…, outputs]`.
    ///
    /// ```
    /// # use gradlo::{nn::Conv, prelude::*};
    /// let layer = Conv::new(&mut Rng::new(0), 3, 16, [3, 3]).stride(2).padding(1);
    /// assert_eq!(layer.forward(&Tensor::zeros([8, 32, 32, 3])).shape(), [8, 16, 16, 16]);
    /// ```
    Conv: conv, "`[window…, inputs / groups, outputs]`.", |inputs, outputs| [inputs, outputs]
}

layer! {
    /// The transpose of a [`Conv`], which makes the spatial axes longer by its stride.
    ConvTranspose: conv_transpose, "`[window…, outputs / groups, inputs]`.",
    |inputs, outputs| [outputs, inputs]
}

impl ConvTranspose {
    /// How much longer than the shortest possible the result is. That is less than the stride.
    #[must_use]
    pub fn output_padding(self, width: impl Sizes) -> Self {
        Self { options: self.options.output_padding(width), ..self }
    }
}

#[track_caller]
fn check(name: &str, channels: [usize; 2], window: &[usize], groups: usize) {
    assert!(
        (1..=3).contains(&window.len()) && !window.contains(&0),
        "{name}: the window {window:?} must have 1 to 3 sizes, none of them 0"
    );
    assert!(
        groups > 0 && channels.iter().all(|count| count.is_multiple_of(groups)),
        "{name}: the inputs and outputs {channels:?} do not both divide into {groups} groups"
    );
}
