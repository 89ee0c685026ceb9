//! The three ways of a convolution against one loop over its terms.

use gradlo_kernels::{Conv, Epilogue};
use proptest::array::uniform3;
use proptest::prelude::*;

use crate::{check_output, config, values};

/// Calls `term` with the places in the input, the weights and the output of each product.
fn for_terms(conv: &Conv, mut term: impl FnMut(usize, usize, usize)) {
    let places =
        |[a, b, c]: [usize; 3]| (0..a * b * c).map(move |at| [at / c / b, at / c % b, at % c]);
    let [inputs, outputs] = conv.channels.map(|channels| channels / conv.groups);
    let results = (0..conv.batch).flat_map(|image| places(conv.output).map(move |at| (image, at)));
    for (result, (image, at)) in results.enumerate() {
        for (tap, within) in places(conv.window).enumerate() {
            let source = (0..3).try_fold(image, |outer, axis| {
                let padded = at[axis] * conv.stride[axis] + within[axis] * conv.dilation[axis];
                let place = padded.checked_sub(conv.padding[axis])?;
                (place < conv.input[axis]).then_some(outer * conv.input[axis] + place)
            });
            let Some(source) = source else { continue };
            for input in 0..conv.channels[0] {
                for output in input / inputs * outputs..(input / inputs + 1) * outputs {
                    let weight = (tap * inputs + input % inputs) * conv.channels[1] + output;
                    term(
                        source * conv.channels[0] + input,
                        weight,
                        result * conv.channels[1] + output,
                    );
                }
            }
        }
    }
}

/// Only the images hold what is not finite, since the padding counts as zeros and not as nothing.
fn check(conv: Conv, seed: u64, special: bool) {
    let [input, window, output] =
        [conv.input, conv.window, conv.output].map(|sizes| sizes.iter().product::<usize>());
    let x = values(conv.batch * input * conv.channels[0], seed, special);
    let weights =
        values(window * conv.channels[0] / conv.groups * conv.channels[1], seed ^ 1, false);
    let [dy, odd_dy] = [false, special]
        .map(|special| values(conv.batch * output * conv.channels[1], seed ^ 2, special));
    let [mut dx, mut dweights, mut y] = [&x, &weights, &dy].map(|like| vec![0.0; like.len()]);
    for_terms(&conv, |input, weight, output| {
        y[output] += f64::from(x[input]) * f64::from(weights[weight]);
        dx[input] += f64::from(odd_dy[output]) * f64::from(weights[weight]);
        dweights[weight] += f64::from(x[input]) * f64::from(dy[output]);
    });
    let (bias, addend) =
        (values(conv.channels[1], seed ^ 3, false), values(x.len(), seed ^ 4, false));
    y.iter_mut().zip(bias.iter().cycle()).for_each(|(y, &bias)| *y += f64::from(bias));
    for ((dx, &addend), &gate) in dx.iter_mut().zip(&addend).zip(&x) {
        *dx = if gate > 0.0 { *dx + f64::from(addend) } else { 0.0 };
    }
    // Winograd's method is within 1e-5 of the largest result, and the direct one is closer.
    let tolerance = |all: &[f64]| {
        1e-5 * all.iter().filter(|x| x.is_finite()).fold(1.0, |most, x| x.abs().max(most))
    };
    let none = Epilogue::default();
    check_output(&y, tolerance(&y), |out, threads| {
        conv.forward(out, &x, &weights, Epilogue { bias: Some(&bias), ..none }, threads);
    });
    check_output(&dx, tolerance(&dx), |out, threads| {
        conv.toward_input(
            out,
            &odd_dy,
            &weights,
            Epilogue { addend: Some(&addend), gate: Some(&x), ..none },
            threads,
        );
    });
    check_output(&dweights, tolerance(&dweights), |out, threads| {
        conv.toward_weights(out, &x, &dy, none, threads)
    });
}

/// A 3 by 3 window, with the same padding at both ends.
fn square(
    batch: usize,
    [tall, wide]: [usize; 2],
    channels: [usize; 2],
    stride: usize,
    padding: usize,
) -> Conv {
    Conv {
        batch,
        input: [1, tall, wide],
        output: [1, (tall + 2 * padding - 3) / stride + 1, (wide + 2 * padding - 3) / stride + 1],
        window: [1, 3, 3],
        stride: [1, stride, stride],
        dilation: [1; 3],
        padding: [0, padding, padding],
        channels,
        groups: 1,
    }
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn any_geometry(
        (batch, groups, each) in (1..3usize, 1..4usize, prop_oneof![Just([1, 1]), [1..12usize, 1..20usize]]),
        [output, window, stride, dilation] in [uniform3(1..5usize), uniform3(1..4usize), uniform3(1..4usize), uniform3(1..3usize)],
        [padding, rest] in [uniform3(0..4usize), uniform3(0..4usize)],
        seed: u64,
        special: bool,
    ) {
        let reach = |at: usize| (output[at] - 1) * stride[at] + (window[at] - 1) * dilation[at] + 1;
        let input = [0, 1, 2].map(|at| (reach(at) + rest[at]).saturating_sub(2 * padding[at]).max(1));
        let channels = each.map(|each| each * groups);
        check(Conv { batch, input, output, window, stride, dilation, padding, channels, groups }, seed, special);
    }
}

#[test]
fn sizes_that_span_blocks_and_threads() {
    let convs = [
        square(3, [13, 18], [17, 35], 1, 1),
        square(2, [10, 9], [70, 83], 1, 0),
        square(20, [15, 17], [16, 20], 1, 3),
        square(3, [21, 20], [130, 9], 2, 1),
        square(9, [30, 31], [3, 20], 1, 1),
        Conv { groups: 37, ..square(3, [40, 33], [37, 37], 2, 1) },
        Conv { window: [1; 3], output: [1, 20, 30], ..square(2, [20, 30], [40, 70], 1, 0) },
    ];
    for (seed, conv) in (0..).zip(convs) {
        check(conv, seed, false);
    }
    check(convs[0], 0, true);
}
