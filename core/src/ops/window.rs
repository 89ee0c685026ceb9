//! Sums, maxima and minima of sliding windows.

use super::fusion::{Finish, Finishing};
use super::pad::grown;
use super::padding::{MAX_EXTENT, Padding, count_windows, in_three};
use super::reduce::Reduction;
use super::slice::Span;
use crate::Tensor;
use crate::dtype::Scalar;
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, array, bind, fused, linear, nonlinear};
use crate::shape::{Dims, Type};

type Sizes<'a> = &'a [usize];

impl Tensor {
    /// The sum of each window. `window` and `strides` have a size for every axis, and the padding
    /// is zeros. It has the dtype of [`Tensor::sum`].
    #[must_use]
    #[track_caller]
    pub fn window_sum(
        &self,
        window: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
        padding: impl Into<Padding>,
    ) -> Self {
        let (window, strides) = (window.as_ref(), strides.as_ref());
        fused!(self.to_summable().slide(Reduction::Sum, window, strides, &padding.into()))
    }

    /// The largest element of each window, as in [`Tensor::window_sum`]. The padding is the lowest
    /// value. The first of equal elements gets the gradient.
    ///
    /// ```
    /// # use gradlo::{Padding, prelude::*};
    /// let images = Tensor::zeros([8, 28, 28, 3]);
    /// assert_eq!(images.window_max([1, 2, 2, 1], [1, 2, 2, 1], Padding::Valid).shape(), [8, 14, 14, 3]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn window_max(
        &self,
        window: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
        padding: impl Into<Padding>,
    ) -> Self {
        self.slide(Reduction::Max, window.as_ref(), strides.as_ref(), &padding.into())
    }

    /// As [`Tensor::window_max`], with the smallest element.
    #[must_use]
    #[track_caller]
    pub fn window_min(
        &self,
        window: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
        padding: impl Into<Padding>,
    ) -> Self {
        self.slide(Reduction::Min, window.as_ref(), strides.as_ref(), &padding.into())
    }

    #[track_caller]
    fn slide(
        &self,
        reduction: Reduction,
        window: Sizes,
        strides: Sizes,
        padding: &Padding,
    ) -> Self {
        let mut op =
            Slide { reduction, window: window.into(), strides: strides.into(), widths: Vec::new() };
        op.widths = op.check(self.ty(), padding).or_panic(op.name());
        bind(op, &[self])
    }
}

/// Reduces the windows that lie wholly inside its input, once that is padded.
#[derive(Clone, Hash)]
struct Slide {
    reduction: Reduction,
    window: Dims,
    strides: Dims,
    widths: Vec<(usize, usize)>,
}

impl Slide {
    fn check(&self, ty: &Type, padding: &Padding) -> Result<Vec<(usize, usize)>, String> {
        let Self { window, strides, .. } = self;
        let is_valid = |sizes: &Dims| {
            sizes.len() == ty.rank() && sizes.iter().all(|size| (1..=MAX_EXTENT).contains(size))
        };
        ensure!(
            ty.rank() > 0 && is_valid(window) && is_valid(strides),
            "the window {window:?} and the strides {strides:?} must have a size of 1 to 2^30 for \
             each axis of {ty}"
        );
        let widths = padding.widths(&ty.shape, window, strides)?;
        grown(ty, &widths)?;
        count_windows(&ty.shape, &widths, window, strides).map(|_| widths)
    }

    /// The same windows on an input that has its padding, unless there is none. Only the kernels
    /// pad as they read.
    fn bare(&self) -> Option<Self> {
        let widths = vec![(0, 0); self.widths.len()];
        (widths != self.widths).then(|| Self { widths, ..self.clone() })
    }

    fn pad(&self, x: &Tensor) -> Tensor {
        x.padded(&self.widths, self.reduction.identity(x.dtype()))
    }

    fn unpad(&self, padded: &Tensor) -> Tensor {
        let span = |(size, &(start, after))| Span { start, len: size - start - after, step: 1 };
        padded.picked(padded.shape().iter().zip(&self.widths).map(span).collect())
    }

    fn attributes(&self) -> String {
        let (window, strides) = (array(&self.window), array(&self.strides));
        format!("window_dimensions = {window}, window_strides = {strides}")
    }

    /// The windows as the kernels take them: along up to three axes, with channels after those.
    fn pool(&self, input: &Type) -> Option<gradlo_kernels::Pool> {
        let slides = |&axis: &usize| {
            (self.window[axis], self.strides[axis], self.widths[axis]) != (1, 1, (0, 0))
        };
        let axes = (0..input.rank()).find(slides)?..(0..input.rank()).rfind(slides)? + 1;
        let (channels, taps): (usize, usize) =
            (input.shape[axes.end..].iter().product(), self.window.iter().product());
        let wins = axes.len() <= 3 && channels >= 4 && input.len() >= 1 << 10 && taps < 1 << 16;
        let [image, window, strides] =
            [&input.shape, &self.window, &self.strides].map(|sizes| &sizes[axes.clone()]);
        let (before, after): (Dims, Dims) = self.widths[axes].iter().copied().unzip();
        (wins && self.reduction != Reduction::Min).then(|| gradlo_kernels::Pool {
            image: in_three(image, 1),
            window: in_three(window, 1),
            strides: in_three(strides, 1),
            padding: [in_three(&before, 0), in_three(&after, 0)],
            channels,
        })
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        let settings = (self.pool(&inputs[0].ty)?, self.reduction == Reduction::Max);
        code.float_kernel(self.name(), settings, inputs, results, |(pool, is_max), call| {
            pool.forward(call.output(), call.input(0), *is_max, call.threads());
        })
    }

    fn batched(&self) -> Self {
        let [window, strides] =
            [&self.window, &self.strides].map(|x| [&[1], &x[..]].concat().into());
        Self {
            reduction: self.reduction,
            window,
            strides,
            widths: [&[(0, 0)], &self.widths[..]].concat(),
        }
    }
}

impl Primitive for Slide {
    fn name(&self) -> &'static str {
        match self.reduction {
            Reduction::Max => "window_max",
            Reduction::Min => "window_min",
            _ => "window_sum",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let ty = inputs[0];
        Ok(ty.with_shape(&count_windows(&ty.shape, &self.widths, &self.window, &self.strides)?))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let made = self.kernel(code, inputs, std::slice::from_ref(result));
        if let (None, Some(bare)) = (&made, self.bare()) {
            return code.define(inputs, |x| bind(bare.clone(), &[&self.pad(&x[0])]));
        }
        code.count(result, self.window.iter().product());
        if let Some(mut made) = made {
            return made.remove(0);
        }
        let attributes = format_args!("{}", self.attributes());
        self.reduction.lower(code, "stablehlo.reduce_window", inputs[0], attributes, result)
    }

    fn jvp(&self, inputs: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        if self.reduction == Reduction::Sum {
            return linear(self, tangents);
        }
        let pick = Pick { slide: self.clone(), is_transposed: false };
        Some(bind(pick, &[tangents[0].as_ref()?, &inputs[0]]))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let shape = inputs[0].ty().shape.clone();
        vec![Some(bind(Share { slide: self.clone(), shape }, &[cotangent]))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(self.batched())
    }
}

/// The transpose of sums: each element of `shape` gets the sum for all windows that hold it.
#[derive(Clone, Hash)]
struct Share {
    slide: Slide,
    shape: Dims,
}

impl Share {
    fn define(&self, sums: &Tensor) -> Tensor {
        let Slide { window, strides, widths, .. } = &self.slide;
        let ty = grown(&sums.ty().with_shape(&self.shape), widths).expect("it was checked");
        let span =
            |at: usize| Span { start: window[at] - 1, len: sums.shape()[at], step: strides[at] };
        let shape: Dims = ty.shape.iter().zip(window).map(|(size, n)| size + n - 1).collect();
        let spans = (0..ty.rank()).map(span).collect();
        let starts = sums.spread(spans, &shape, Scalar::zero(ty.dtype));
        let (strides, widths) = (Dims::from_elem(1, ty.rank()), vec![(0, 0); ty.rank()]);
        self.slide.unpad(&bind(Slide { strides, widths, ..self.slide.clone() }, &[&starts]))
    }
}

impl Primitive for Share {
    fn name(&self) -> &'static str {
        "window_sum, gradient"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_shape(&self.shape))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let flops = inputs[0].ty.len() * self.slide.window.iter().product::<usize>();
        let made = code.counted(flops, |code| {
            let (pool, results) = (self.slide.pool(result)?, std::slice::from_ref(result));
            code.float_kernel(self.name(), pool, inputs, results, |pool, call| {
                let epilogue = gradlo_kernels::Epilogue::default();
                pool.backward(call.output(), None, call.input(0), epilogue, call.threads());
            })
        });
        made.map_or_else(|| code.define(inputs, |x| self.define(&x[0])), |mut made| made.remove(0))
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        linear(self, tangents)
    }

    fn transpose(&self, _: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![Some(bind(self.slide.clone(), &[cotangent]))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self { slide: self.slide.batched(), shape: batch.shape(&self.shape) })
    }
}

/// For each window of its second input, the element of the first where the second has its extreme.
/// Transposed, it adds each element of the first input to that place.
#[derive(Clone, Hash)]
pub(super) struct Pick {
    slide: Slide,
    is_transposed: bool,
}

impl Finishing for Pick {
    fn own_finish(&self) -> Finish {
        Finish::default()
    }

    /// An epilogue takes the channels for the last axis.
    fn has_kernel(&self, _: &Type, result: &Type) -> bool {
        let fits = |pool: gradlo_kernels::Pool| result.shape.ends_with(&[pool.channels]);
        self.is_transposed && self.slide.pool(result).is_some_and(fits)
    }

    fn finished(
        &self,
        code: &mut Lowering,
        finish: Finish,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Option<Vec<Ssa>> {
        let (name, settings) =
            (finish.after("window_max, gradient"), (self.slide.pool(&results[0])?, finish));
        code.float_kernel(&name, settings, inputs, results, |(pool, finish), call| {
            let (out, x, dy) = (call.output(), call.input(1), call.input(0));
            pool.backward(out, Some(x), dy, finish.epilogue(call), call.threads());
        })
    }
}

impl Primitive for Pick {
    fn name(&self) -> &'static str {
        Primitive::name(&self.slide)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        if self.is_transposed { Ok(inputs[1].clone()) } else { self.slide.infer(inputs) }
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        if let Some(mut made) = self.own_kernel(code, inputs, result) {
            return made.remove(0);
        }
        if let Some(slide) = self.slide.bare() {
            let (padded, bare) = (&self.slide, Self { slide, ..*self });
            return code.define(inputs, |x| {
                let pick = |values: &Tensor| bind(bare.clone(), &[values, &padded.pad(&x[1])]);
                match self.is_transposed {
                    true => padded.unpad(&pick(&x[0])),
                    false => pick(&x[0].padded(&padded.widths, Scalar::zero(result.dtype))),
                }
            });
        }
        let (scalar, attributes) = (result.with_shape(&[]), self.slide.attributes());
        let stays = if self.slide.reduction == Reduction::Max { "GE" } else { "LE" };
        let (zero, attributes) = (code.zeros(&scalar), format_args!("{attributes}"));
        let scalars = vec![scalar.clone(); 4];
        if self.is_transposed {
            let regions = [
                code.region(&scalars[..2], |code, x| vec![code.compare(stays, x[0], x[1])]),
                code.region(&scalars[..2], |code, x| vec![code.plain("stablehlo.add", x, &scalar)]),
            ];
            let (inputs, results) = ([inputs[1], inputs[0], &zero], std::slice::from_ref(result));
            let name = "stablehlo.select_and_scatter";
            return code.general(name, &inputs, &regions, attributes, results).remove(0);
        }
        let better = code.region(&scalars, |code, pairs| {
            let stays = code.compare(stays, pairs[1], pairs[3]);
            let mut select = |at: usize| {
                code.plain("stablehlo.select", &[&stays, pairs[at], pairs[at + 2]], &scalar)
            };
            vec![select(0), select(1)]
        });
        let worst = code.constant(self.slide.reduction.identity(result.dtype), &[]);
        let (inputs, results) =
            ([inputs[0], inputs[1], &zero, &worst], [result.clone(), result.clone()]);
        code.general("stablehlo.reduce_window", &inputs, &[better], attributes, &results).remove(0)
    }

    fn jvp(&self, inputs: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(bind(self.clone(), &[tangents[0].as_ref()?, &inputs[1]]))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let Input::Known(keys) = inputs[1] else { nonlinear(self.name()) };
        let transposed = Self { is_transposed: !self.is_transposed, ..self.clone() };
        vec![Some(bind(transposed, &[cotangent, keys])), None]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self { slide: self.slide.batched(), ..*self })
    }
}
