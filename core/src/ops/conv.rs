//! Convolution along one to three axes, with the channels last.
//!
//! A convolution relates three tensors, and is linear in each. The primitive computes any one from
//! the other two, so its transposes are itself.

use super::add_tangents;
use super::fusion::{Finish, Finishing};
use super::padding::{MAX_EXTENT, Padding, count_windows, in_three};
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, array, bind, list, nonlinear, table};
use crate::shape::{Dims, Type};
use crate::{Sizes, Tensor};

/// How a kernel slides in [`Tensor::conv`]. By default it moves by 1, without padding.
///
/// A stride or dilation is one number for all spatial axes, or one for each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvOptions {
    stride: Vec<i128>,
    dilation: Vec<i128>,
    output_padding: Vec<i128>,
    padding: Padding,
    groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        let (stride, dilation, output_padding) = (vec![1], vec![1], vec![0]);
        Self { stride, dilation, output_padding, padding: Padding::Valid, groups: 1 }
    }
}

impl ConvOptions {
    /// The distance between the windows.
    #[must_use]
    pub fn stride(self, stride: impl Sizes) -> Self {
        Self { stride: stride.sizes(), ..self }
    }

    /// The distance between the elements of a window.
    #[must_use]
    pub fn dilation(self, dilation: impl Sizes) -> Self {
        Self { dilation: dilation.sizes(), ..self }
    }

    /// The zeros around the input.
    #[must_use]
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Splits the input and output channels into groups that do not mix.
    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// For [`Tensor::conv_transpose`]: how much longer than the shortest possible its result is.
    /// That is less than the stride.
    #[must_use]
    pub fn output_padding(self, width: impl Sizes) -> Self {
        Self { output_padding: width.sizes(), ..self }
    }
}

impl Tensor {
    /// Slides `kernel` over this tensor, without flipping it, from `[batch, spatial…, in]` and
    /// `[window…, in / groups, out]` to `[batch, spatial…, out]`, with 1 to 3 spatial axes.
    ///
    /// ```
    /// # use gradlo::{ConvOptions, Padding, prelude::*};
    /// let (images, kernel) = (Tensor::ones([8, 32, 32, 3]), Tensor::ones([5, 5, 3, 16]));
    /// let features = images.conv(&kernel, &ConvOptions::default().stride(2).padding(Padding::Same));
    /// assert_eq!(features.shape(), [8, 16, 16, 16]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn conv(&self, kernel: &Self, options: &ConvOptions) -> Self {
        bind(
            Convolution::new(self.ty(), kernel.ty(), options, OUTPUT).or_panic("conv"),
            &[self, kernel],
        )
    }

    /// The transpose of [`Tensor::conv`] with the same kernel and options, from the shape of its
    /// result to that of its input. So the kernel is `[window…, out / groups, in]`, and with
    /// [`Padding::Same`] each spatial size is multiplied by the stride.
    #[must_use]
    #[track_caller]
    pub fn conv_transpose(&self, kernel: &Self, options: &ConvOptions) -> Self {
        let op = Convolution::new(self.ty(), kernel.ty(), options, INPUT);
        bind(op.or_panic("conv_transpose"), &[kernel, self])
    }
}

const INPUT: usize = 0;
const KERNEL: usize = 1;
const OUTPUT: usize = 2;

/// It takes the two tensors that it does not compute, in the order of their roles.
#[derive(Clone, Hash)]
pub(super) struct Convolution {
    computes: usize,
    /// By role.
    shapes: [Dims; 3],
    stride: Dims,
    dilation: Dims,
    padding: Vec<(usize, usize)>,
    groups: usize,
}

fn per_axis(name: &str, given: &[i128], least: usize, axes: usize) -> Result<Dims, String> {
    let in_range = given.iter().all(|size| (least as i128..=MAX_EXTENT as i128).contains(size));
    ensure!(
        in_range && [1, axes].contains(&given.len()),
        "the {name} {given:?} must be one size of {least} to 2^30, or one for each of {axes} axes"
    );
    Ok(given.iter().cycle().take(axes).map(|&size| size as usize).collect())
}

impl Convolution {
    /// The operation that computes the input or the output, from the other and the kernel.
    fn new(
        given: &Type,
        kernel: &Type,
        options: &ConvOptions,
        computes: usize,
    ) -> Result<Self, String> {
        given.check_float()?;
        given.check_same_dtype(kernel)?;
        ensure!(
            (3..=5).contains(&given.rank()) && kernel.rank() == given.rank(),
            "{given} and the kernel {kernel} must both have 1 to 3 spatial axes, and two more: \
             [batch, spatial…, channels] and [window…, in, out]"
        );
        let (axes, groups) = (given.rank() - 2, options.groups);
        let (sizes, window) = (&given.shape[1..=axes], &kernel.shape[..axes]);
        let (inputs, outputs) = (kernel.shape[axes].saturating_mul(groups), kernel.shape[axes + 1]);
        ensure!(
            (1..=MAX_EXTENT).contains(&groups) && outputs.is_multiple_of(groups),
            "the last axis of the kernel {kernel} does not divide into {groups} groups"
        );
        let channels = if computes == OUTPUT { inputs } else { outputs };
        ensure!(
            given.shape[axes + 1] == channels,
            "the kernel {kernel} in {groups} group(s) takes {channels} channels, but the last \
             axis of {given} differs. Channels come last"
        );
        let stride = per_axis("stride", &options.stride, 1, axes)?;
        let dilation = per_axis("dilation", &options.dilation, 1, axes)?;
        let extra = per_axis("output padding", &options.output_padding, 0, axes)?;
        let extent = |at: usize| window[at].saturating_sub(1).saturating_mul(dilation[at]) + 1;
        let fits =
            |at: usize| window[at] > 0 && window[at].saturating_mul(dilation[at]) <= MAX_EXTENT;
        ensure!((0..axes).all(fits), "the window of {kernel} must span 1 to 2^30 elements");
        let extents: Dims = (0..axes).map(extent).collect();

        let widths = |sizes: &[usize]| options.padding.widths(sizes, &extents, &stride);
        let input_sizes: Dims = if computes == OUTPUT {
            ensure!(
                extra.iter().all(|&width| width == 0),
                "only conv_transpose has output padding"
            );
            sizes.into()
        } else {
            let (is_same, widths) = (options.padding == Padding::Same, widths(sizes)?);
            let size = |at: usize| {
                let whole = sizes[at].checked_mul(stride[at]).filter(|_| extra[at] < stride[at])?;
                let reach =
                    (whole.checked_sub(stride[at])?).checked_add(extents[at] + extra[at])?;
                let size =
                    if is_same { whole } else { reach.checked_sub(widths[at].0 + widths[at].1)? };
                (size < 1 << 48 && !(is_same && extra[at] > 0)).then_some(size)
            };
            let sizes: Option<_> = (0..axes).map(size).collect();
            sizes.ok_or_else(|| format!("no convolution with these options gives {given}"))?
        };
        let padding = widths(&input_sizes)?;
        let output_sizes = count_windows(&input_sizes, &padding, &extents, &stride)?;
        let whole =
            |sizes: &[usize], channels| [&given.shape[..1], sizes, &[channels]].concat().into();
        let shapes =
            [whole(&input_sizes, inputs), kernel.shape.clone(), whole(&output_sizes, outputs)];
        Ok(Self { computes, shapes, stride, dilation, padding, groups })
    }

    /// The roles of the two inputs.
    fn takes(&self) -> [usize; 2] {
        [usize::from(self.computes == INPUT), if self.computes == OUTPUT { KERNEL } else { OUTPUT }]
    }

    /// Its multiply-adds.
    fn work(&self) -> usize {
        let taps = self.shapes[KERNEL].iter().rev().skip(1);
        taps.chain(&self.shapes[OUTPUT]).fold(1, |work, &size| work.saturating_mul(size))
    }

    /// The kernel of the convolution that leads from the output to the input.
    fn turned(&self, kernel: &Tensor) -> Tensor {
        let (axes, groups) = (self.stride.len(), self.groups);
        let grouped = kernel.regrouped(axes + 1, 1, &[groups, kernel.shape()[axes + 1] / groups]);
        grouped.swapaxes(-3, -1).merged(axes + 1).flipped((0..axes).collect())
    }

    /// The attributes of `stablehlo.convolution`, which takes the output first to give the input.
    fn attributes(&self) -> String {
        let axes = self.stride.len();
        let (spatial, ones) = (list(0..axes).to_string(), Dims::from_elem(1, axes));
        let padding = |at: usize| {
            let (size, outputs) = (self.shapes[INPUT][at + 1], self.shapes[OUTPUT][at + 1]);
            let [size, before, after, window_span, output_span] = [
                size,
                self.padding[at].0,
                self.padding[at].1,
                (self.shapes[KERNEL][at] - 1) * self.dilation[at],
                (outputs - 1) * self.stride[at] + 1,
            ]
            .map(|number| number as i64);
            match self.computes {
                INPUT => [window_span - before, size + before - output_span],
                KERNEL => [before, output_span + window_span - size - before],
                _ => [before, after],
            }
        };
        let (layout, groups) = match self.computes {
            KERNEL => ("[f, _, b]x[i, _, o]->[_, b, f]", [1, self.groups]),
            _ => ("[b, _, f]x[_, i, o]->[b, _, f]", [self.groups, 1]),
        };
        let [strides, left, right] = match self.computes {
            INPUT => [&ones, &self.stride, &self.dilation],
            KERNEL => [&self.dilation, &ones, &self.stride],
            _ => [&self.stride, &ones, &self.dilation],
        };
        format!(
            "dimension_numbers = #stablehlo.conv<{}>, window_strides = {}, padding = {}, \
             lhs_dilation = {}, rhs_dilation = {}, feature_group_count = {} : i64, \
             batch_group_count = {} : i64, {}",
            layout.replace('_', &spatial),
            array(strides),
            table(&Vec::from_iter((0..axes).map(padding))),
            array(left),
            array(right),
            groups[0],
            groups[1],
            super::matmul::FULL_PRECISION,
        )
    }
}

impl Finishing for Convolution {
    fn own_finish(&self) -> Finish {
        Finish::default()
    }

    fn has_kernel(&self, _: &Type, _: &Type) -> bool {
        let sizes = self.shapes.iter().map(|shape| shape.iter().product::<usize>());
        self.work() >= 1 << 10 && sizes.min() > Some(0)
    }

    fn finished(
        &self,
        code: &mut Lowering,
        finish: Finish,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Option<Vec<Ssa>> {
        let (axes, [input, window, output]) = (self.stride.len(), &self.shapes);
        let conv = gradlo_kernels::Conv {
            batch: input[0],
            input: in_three(&input[1..=axes], 1),
            output: in_three(&output[1..=axes], 1),
            window: in_three(&window[..axes], 1),
            stride: in_three(&self.stride, 1),
            dilation: in_three(&self.dilation, 1),
            padding: in_three(&Dims::from_iter(self.padding.iter().map(|widths| widths.0)), 0),
            channels: [input[axes + 1], output[axes + 1]],
            groups: self.groups,
        };
        let name =
            finish.after(["conv, to the input", "conv, to the weights", "conv"][self.computes]);
        let settings = (conv, self.computes, finish);
        code.counted(self.work().saturating_mul(2), |code| {
            code.float_kernel(&name, settings, inputs, results, |(conv, computes, finish), call| {
                let (out, [a, b]) = (call.output(), [0, 1].map(|at| call.input(at)));
                let (epilogue, threads) = (finish.epilogue(call), call.threads());
                match *computes {
                    INPUT => conv.toward_input(out, b, a, epilogue, threads),
                    KERNEL => conv.toward_weights(out, a, b, epilogue, threads),
                    _ => conv.forward(out, a, b, epilogue, threads),
                }
            })
        })
    }
}

impl Primitive for Convolution {
    fn name(&self) -> &'static str {
        if self.computes == INPUT { "conv_transpose" } else { "conv" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_shape(&self.shapes[self.computes]))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        if inputs.iter().any(|input| input.ty.len() == 0) {
            return code.zeros(result);
        }
        if let Some(mut made) = self.own_kernel(code, inputs, result) {
            return made.remove(0);
        }
        code.flops += 2.0 * self.work() as f64;
        let turned =
            (self.computes == INPUT).then(|| code.define(&inputs[..1], |x| self.turned(&x[0])));
        let inputs = turned.as_ref().map_or([inputs[0], inputs[1]], |kernel| [inputs[1], kernel]);
        code.multiplying(&inputs, result, |code, inputs, result| {
            code.emit(
                "stablehlo.convolution",
                inputs,
                format_args!("{}", self.attributes()),
                result,
            )
        })
    }

    fn jvp(&self, inputs: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        add_tangents(
            tangents[0].as_ref().map(|da| bind(self.clone(), &[da, &inputs[1]])),
            tangents[1].as_ref().map(|db| bind(self.clone(), &[&inputs[0], db])),
        )
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let (linear, known) = match inputs {
            [_, Input::Known(known)] => (0, *known),
            [Input::Known(known), _] => (1, *known),
            _ => nonlinear(self.name()),
        };
        let roles = self.takes();
        let operands =
            if self.computes < roles[1 - linear] { [cotangent, known] } else { [known, cotangent] };
        let mut cotangents = vec![None, None];
        cotangents[linear] =
            Some(bind(Self { computes: roles[linear], ..self.clone() }, &operands));
        cotangents
    }

    /// The examples join the batch if they share the kernel, and else are more groups.
    fn batch(&self, batch: &Batch) -> Tensor {
        let (roles, size, mut op) = (self.takes(), batch.size, self.clone());
        let kernel_at = roles.iter().position(|&role| role == KERNEL);
        let shared = kernel_at.filter(|&at| !batch.inputs[at].is_mapped);
        let axis = if shared.is_some() { 0 } else { self.stride.len() + 1 };
        op.groups *= if shared.is_some() { 1 } else { size };
        for role in [INPUT, KERNEL, OUTPUT] {
            op.shapes[role][axis] *= if role == KERNEL && shared.is_some() { 1 } else { size };
        }
        let [a, b] = [0, 1].map(|at| match shared == Some(at) {
            true => batch.inputs[at].tensor.clone(),
            false => batch.get(at).moved(0, axis).merged(axis),
        });
        bind(op, &[&a, &b])
            .regrouped(axis, 1, &[size, self.shapes[self.computes][axis]])
            .moved(axis, 0)
    }
}
