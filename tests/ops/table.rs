//! The table. `references/ops.py` has the same rows in JAX, with their inputs.

#![allow(clippy::reversed_empty_ranges, reason = "a negative end counts from the back")]

use gradlo::nn::dense;
use gradlo::prelude::*;
use gradlo::{ConvOptions, Interpolation, PadMode, Padding, Side, Triangle};

pub type Op = fn(&[Tensor]) -> Tensor;

macro_rules! table {
    ($($name:ident: |$($input:ident),*| $body:expr;)*) => {
        /// Each row's name, number of inputs and function.
        pub const ROWS: &[(&str, usize, Op)] = &[$(
            (stringify!($name), [$(stringify!($input)),*].len(), |inputs| {
                let [$($input),*] = inputs else { panic!("the reference has other inputs") };
                $body
            }),
        )*];

        mod row {$(
            #[test]
            fn $name() {
                crate::check::row(stringify!($name));
            }
        )*}
    };
}

/// A row for a reduction: over all axes, over one, and over two that are kept.
macro_rules! reduced {
    ($x:ident, $all:ident, $along:ident) => {
        joined([$x.$all(), $x.$along(1), $x.$along(KeepDims([2, 0]))])
    };
}

table! {
    add: |a, b| a + b;
    subtract: |a, b| a - b;
    multiply: |a, b| a * b;
    divide: |a, b| a / (b + 2);
    negate: |x| -x;
    numbers: |x| (1 - x) * 0.125 + 2.5 / (x + 3);
    bitwise: |a, b| joined([a & b, a | b, a ^ b, !a]);
    shift: |a, b| joined([a << (b & 3), a >> (b & 3)]);
    exp: |x| x.exp();
    expm1: |x| x.expm1();
    log1p: |x| x.log1p();
    sin: |x| x.sin();
    cos: |x| x.cos();
    tan: |x| x.tan();
    asin: |x| x.asin();
    acos: |x| x.acos();
    atan: |x| x.atan();
    sinh: |x| x.sinh();
    cosh: |x| x.cosh();
    tanh: |x| x.tanh();
    asinh: |x| x.asinh();
    acosh: |x| (x + 3).acosh();
    atanh: |x| x.atanh();
    log: |x| (x + 1).log();
    log2: |x| (x + 1).log2();
    log10: |x| (x + 1).log10();
    sqrt: |x| (x + 1).sqrt();
    rsqrt: |x| (x + 1).rsqrt();
    reciprocal: |x| (x + 1).reciprocal();
    sigmoid: |x| x.sigmoid();
    erf: |x| x.erf();
    erf_inv: |x| x.erf_inv();
    relu: |x| x.relu();
    square: |x| x.square();
    abs: |x| x.abs();
    sign: |x| x.sign();
    signbit: |x| x.signbit();
    floor: |x| (x + x).floor();
    ceil: |x| (x + x).ceil();
    trunc: |x| (x + x).trunc();
    round: |x| x.round();
    powi: |x| joined([0, 1, 2, 5].map(|exponent| x.powi(exponent)));
    powi_negative: |x| (x + 2).powi(-3);
    classify: |x| joined([x.is_nan(), x.is_infinite(), x.is_finite()]);
    maximum: |a, b| a.maximum(b);
    minimum: |a, b| a.minimum(b);
    clip: |x| x.clip(0, 1);
    pow: |a, b| (a + 2).pow(b);
    pow_at_zero: |x| joined([x.pow(2.0), x.pow(1.0)]);
    pow_of_integers: |a, b| a.pow(b & 7);
    atan2: |a, b| a.atan2(b);
    hypot: |a, b| a.hypot(b);
    logaddexp: |a, b| a.logaddexp(b);
    copysign: |a, b| a.copysign(b);
    nextafter: |a, b| ((a + 3).nextafter(b * 9) - (a + 3)).sign().cast(DType::I32);
    floor_divide: |a, b| a.floor_divide(b.equal(0).select(1, b));
    remainder: |a, b| a.remainder(b.equal(0).select(1, b));
    compare: |a, b| joined([a.equal(b), a.not_equal(b), a.less(b), a.less_equal(b), a.greater(b),
        a.greater_equal(b)]);
    select: |a, b| a.greater(b).select(a, b);
    cast: |x| (x * 4).cast(DType::I32).cast(x.dtype()) * x;
    stop_gradient: |x| x * x.stop_gradient();
    like: |x| joined([x.zeros_like(), x.ones_like(), x.full_like(3)]);
    create: |x| x.sum() * joined([Tensor::eye(2), Tensor::linspace(-1.0, 2.0, 5),
        Tensor::arange(3).cast(DType::F32), Tensor::zeros([]), Tensor::ones([1]),
        Tensor::full([1, 1], 2.5f32)]).cast(x.dtype());
    reshape: |x| x.reshape([5, -1]);
    flatten: |x| x.flatten();
    transpose: |x| x.transpose([2, 0, 1]);
    expand_dims: |x| x.expand_dims(-2);
    squeeze: |x| x.squeeze([0, -1]);
    moveaxis: |x| x.moveaxis(0, -1);
    swapaxes: |x| x.swapaxes(-1, 0);
    matrix_transpose: |x| x.matrix_transpose();
    broadcast_to: |x| x.broadcast_to([2, x.size(), 2]);
    broadcast_together: |a, b| Tensor::stack(Tensor::broadcast_together([a, b]), 0);
    meshgrid: |a, b| Tensor::stack(Tensor::meshgrid([a, b]), 0);
    concat: |a, b| Tensor::concat([a, b, a], -1);
    stack: |a, b| Tensor::stack([a, b, a], -2);
    unstack: |x| joined(x.unstack(-1).into_iter().rev());
    split: |x| joined(x.split::<2>(1).into_iter().rev());
    repeat: |x| x.repeat(2, 0);
    tile: |x| x.tile([2, 1, 2]);
    roll: |x| x.roll(-7, 1).roll(1, 0);
    flip: |x| x.flip([0, -1]);
    diff: |x| x.diff(0);
    pad: |x, value| x.pad([(1, 0), (2, 1)], value);
    pad_with: |x| Tensor::stack([PadMode::Edge, PadMode::Reflect, PadMode::Symmetric, PadMode::Wrap]
        .map(|mode| x.pad_with([(1, 0), (2, 6)], mode)), 0);
    slice_along: |x| x.slice_along(1..4, 1);
    slice: |x| joined([x.slice((-1, .., 1..=-2)), x.slice((Ellipsis, NewAxis, Step(.., 2))),
        x.slice((.., Step(.., -1), Step(1..4, -2)))]);
    slice_by_tensors: |x, i, j| joined([x.slice((.., .., i)), x.slice((j, .., i)),
        x.slice((0, .., i)), x.slice((Ellipsis, Step(1.., 2), i)), x.slice((j, 1, 1..))]);
    set: |x, values| x.at((.., Step(..4, -2))).set(values).at((Ellipsis, -1)).set(1);
    set_window: |x, i, values| x.at((Step(.., -1), &i.slice(0), 1..3)).set(values).at(0).max(0);
    set_by_tensors: |x, i, values| x.at((1.., i)).set(values);
    add_at: |x, i, values| x.at((.., i)).add(values).at((.., 1)).add(1);
    max_at: |x, i, values| x.at(i).max(values);
    min_at: |x, i, values| x.at(i).min(values).at(..2).min(0);
    take: |x, i| x.take(i, 1);
    take_along_axis: |x, i| x.take_along_axis(i, 0);
    put_along_axis: |x, i, values| x.put_along_axis(i, values, 1);
    dynamic_slice: |x, i| x.dynamic_slice(&i.slice(0), 2, 1);
    dynamic_update_slice: |x, i, values| x.dynamic_update_slice(&i.slice(0), values, 1);
    one_hot: |x, i| i.one_hot(4).cast(x.dtype()) * x;
    sum: |x| reduced!(x, sum, sum_along);
    prod: |x| reduced!(x, prod, prod_along);
    max: |x| reduced!(x, max, max_along);
    min: |x| reduced!(x, min, min_along);
    all: |x| reduced!(x, all, all_along);
    any: |x| reduced!(x, any, any_along);
    count_nonzero: |x| reduced!(x, count_nonzero, count_nonzero_along);
    mean: |x| reduced!(x, mean, mean_along);
    var: |x| reduced!(x, var, var_along);
    std: |x| reduced!(x, std, std_along);
    sample_var: |x| reduced!(x, sample_var, sample_var_along);
    sample_std: |x| reduced!(x, sample_std, sample_std_along);
    norm: |x| reduced!(x, norm, norm_along);
    logsumexp: |x| reduced!(x, logsumexp, logsumexp_along);
    masked_mean: |x| x.masked_mean(&Tensor::new([true, false, true]));
    softmax: |x| (x * 4).softmax(0);
    log_softmax: |x| (x * 4).log_softmax(-1);
    cumsum: |x| x.cumsum(0);
    cumprod: |x| x.cumprod(-1);
    cummax: |x| x.cummax(0);
    cummin: |x| x.cummin(0);
    argmax: |x| x.argmax(1);
    argmin: |x| x.argmin(1);
    sort: |x| joined([x.sort(0), x.sort_descending(-1)]);
    argsort: |x| joined([x.argsort(-1), x.argsort_descending(0)]);
    top_k: |x| joined([x.top_k(3).0, x.top_k(3).1.cast(x.dtype())]);
    searchsorted: |a, b| joined([Side::Left, Side::Right].map(|at| a.sort(0).searchsorted(b, at)));
    isin: |a, b| a.isin(b);
    tril: |x| joined([x.tril(1), x.triu(-1)]);
    diagonal: |x| joined([0, 3, -1, 9].map(|offset| x.diagonal(offset)));
    diag_embed: |x| x.diag_embed();
    trace: |x| x.trace();
    outer: |a, b| a.outer(b);
    vecdot: |a, b| a.vecdot(b);
    cross: |a, b| a.cross(b);
    matmul: |a, b| a.matmul(b);
    matmul_batched: |a, b| a.matmul(b);
    matmul_vectors: |a, b, c| a.matmul(b).matmul(c);
    tensordot: |a, b| a.tensordot(b, [2, 1], [0, -1]);
    einsum: |a, b| einsum("bqhd,bkhd->bhqk", [a, b]);
    einsum_chain: |a, b, c| einsum("ij, ...jk, kl -> l...", [a, b, c]);
    einsum_diagonal: |a, b| einsum("jij,Z", [a, b]);
    cholesky: |x| positive_definite(x).cholesky();
    solve_triangular: |a, b, c| joined([positive_definite(a).solve_triangular(b, Triangle::Lower),
        positive_definite(a).slice(0).solve_triangular(c, Triangle::Upper)]);
    conv_1d: |x, kernel| x.conv(kernel, &ConvOptions::default().stride(2).padding(Padding::Same));
    conv_2d: |x, kernel| x.conv(kernel,
        &ConvOptions::default().stride([2, 1]).padding([(1, 0), (0, 3)]).dilation([1, 2]).groups(2));
    conv_3d: |x, kernel| x.conv(kernel, &ConvOptions::default());
    conv_transpose: |y, kernel|
        y.conv_transpose(kernel, &ConvOptions::default().stride(2).padding(Padding::Same));
    conv_transpose_2d: |y, kernel| y.conv_transpose(kernel,
        &ConvOptions::default().stride([2, 1]).padding(1).dilation([2, 1]).groups(2).output_padding([1, 0]));
    window_sum: |x| x.window_sum([1, 2, 3], [1, 2, 2], Padding::Same);
    window_max: |x| x.window_max([1, 2, 3], [1, 1, 2], Padding::Same);
    window_min: |x| x.window_min([2, 2], [2, 1], Padding::Valid);
    resize_nearest: |x| x.resize([7, 2], Interpolation::Nearest);
    resize_linear: |x| x.resize([7, 3], Interpolation::Linear);
    resize_cubic: |x| x.resize([4, 5], Interpolation::Cubic);
    dense: |x, weight, bias| dense(x, weight, Some(bias)).relu();
    dense_vector: |x, weight, bias| dense(x, weight, Some(bias)).tanh();
    cross_entropy: |x, labels| cross_entropy(&(4 * x), labels);
}

fn joined(parts: impl IntoIterator<Item = Tensor>) -> Tensor {
    Tensor::concat(Vec::from_iter(parts.into_iter().map(|part| part.flatten())), 0)
}

fn positive_definite(x: &Tensor) -> Tensor {
    x * 0.125 + 4 * Tensor::eye(x.shape().last().map_or(1, |&size| size)).cast(x.dtype())
}
