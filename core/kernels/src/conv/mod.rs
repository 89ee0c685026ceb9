//! Convolution with the channels last, and its two gradients: the choice of the method.

mod depthwise;
mod sweep;
mod winograd;

use sweep::{Patches, Sweep};

use crate::matmul::{among, product};
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::{Epilogue, Threads, pieces};

/// A convolution along three axes, of which the first may have size 1. No size is zero.
///
/// It takes `[batch, input…, channels[0]]` by weights of `[window…, channels[0] / groups,
/// channels[1]]` to `[batch, output…, channels[1]]`.
#[derive(Clone, Copy, Debug, Hash)]
#[allow(missing_docs)]
pub struct Conv {
    pub batch: usize,
    pub input: [usize; 3],
    pub output: [usize; 3],
    pub window: [usize; 3],
    pub stride: [usize; 3],
    pub dilation: [usize; 3],
    /// The zeros before each axis.
    pub padding: [usize; 3],
    pub channels: [usize; 2],
    pub groups: usize,
}

/// The floats of a strided result that are made at a time.
const STAGED: usize = 1 << 19;

impl Conv {
    /// The inputs and outputs of one group.
    fn each(&self) -> [usize; 2] {
        self.channels.map(|channels| channels / self.groups)
    }

    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.each() == [1, 1]
    }

    /// Writes the output.
    pub fn forward(
        &self,
        out: &mut [f32],
        x: &[f32],
        weights: &[f32],
        epilogue: Epilogue,
        threads: Threads,
    ) {
        if winograd::pays(self)
            && winograd::forward(self, out, [x, weights], false, epilogue, threads)
        {
            return;
        }
        let (sweep, [inputs, outputs]) = (Sweep::forward(self), self.each());
        let (pixels, depth) = (sweep.pixels(), sweep.taps() * inputs);
        let out = MatrixMut::new(out, pixels, self.channels[1]);
        if self.is_depthwise() {
            return depthwise::forward(&sweep, &out, [x, weights], epilogue, threads);
        }
        let (weights, (across, within)) =
            (Matrix::new(weights, depth, self.channels[1]), among(threads, self.groups));
        across.for_each(self.groups, &|group| {
            let (patches, cols) =
                (Patches::new(&sweep, x, inputs, group), group * outputs..(group + 1) * outputs);
            // SAFETY: each group has columns of its own.
            let out = unsafe { out.share(0..pixels, cols.clone()) };
            product(out, &patches, weights.part(0..depth, cols), epilogue, within);
        });
    }

    /// Writes the cotangent of the input. The pixels that the same taps reach form a convolution of
    /// their own, so a stride wastes no work on zeros.
    pub fn toward_input(
        &self,
        out: &mut [f32],
        dy: &[f32],
        weights: &[f32],
        epilogue: Epilogue,
        threads: Threads,
    ) {
        if winograd::pays(self)
            && winograd::forward(self, out, [dy, weights], true, epilogue, threads)
        {
            return;
        }
        let (pixels, [inputs, outputs]) =
            (self.batch * self.input.iter().product::<usize>(), self.each());
        let out = MatrixMut::new(out, pixels, self.channels[0]);
        if self.is_depthwise() {
            let phases = Sweep::backward(self);
            return phases.for_each(|sweep| {
                depthwise::forward(&sweep, &out, [dy, weights], epilogue, threads)
            });
        }
        let weights =
            Matrix::new(weights, self.window.iter().product::<usize>() * inputs, self.channels[1]);
        let (across, within) = among(threads, self.groups);
        for sweep in Sweep::backward(self) {
            across.for_each(self.groups, &|group| {
                let (depth, cols) = (sweep.taps() * outputs, group * inputs..(group + 1) * inputs);
                let mut turned = Scratch::new(depth * inputs);
                let copiers = within.at_most(turned.len() / crate::threads::VALUES_PER_TASK);
                copiers.for_each_of(turned.chunks_mut(outputs * inputs), &|index, turned| {
                    let first = sweep.weights_of(index) * inputs;
                    let own =
                        weights.part(first..first + inputs, group * outputs..(group + 1) * outputs);
                    MatrixMut::new(turned, outputs, inputs).copy_from(own.transposed());
                });
                let (patches, turned) =
                    (Patches::new(&sweep, dy, outputs, group), Matrix::new(&turned, depth, inputs));
                if self.stride == [1; 3] {
                    // SAFETY: each group has columns of its own.
                    return product(
                        unsafe { out.share(0..pixels, cols) },
                        &patches,
                        turned,
                        epilogue,
                        within,
                    );
                }
                for rows in pieces(0..sweep.pixels(), STAGED.div_ceil(inputs)) {
                    let mut staged = Scratch::new(rows.len() * inputs);
                    let to = MatrixMut::new(&mut staged, rows.len(), inputs);
                    product(to, &patches.of(rows.clone()), turned, Epilogue::default(), within);
                    within.for_rows(&mut staged, inputs, inputs, &|first, staged| {
                        let (first, mut staged) = (rows.start + first, &*staged);
                        for line in sweep.lines(first..first + staged.len() / inputs) {
                            // SAFETY: each pixel is in one phase, and there in one line.
                            let mut own = unsafe { sweep.targets(&line, &out, cols.clone()) };
                            let values =
                                staged.split_off(..line.len() * inputs).expect("they add up");
                            own.copy_from(Matrix::new(values, line.len(), inputs));
                            epilogue.apply(own);
                        }
                    });
                }
            });
        }
    }

    /// Writes the cotangent of the weights.
    pub fn toward_weights(
        &self,
        out: &mut [f32],
        x: &[f32],
        dy: &[f32],
        epilogue: Epilogue,
        threads: Threads,
    ) {
        let (sweep, [inputs, outputs]) = (Sweep::forward(self), self.each());
        let (pixels, depth) = (sweep.pixels(), sweep.taps() * inputs);
        if self.is_depthwise() {
            depthwise::toward_weights(&sweep, out, [x, dy], threads);
        }
        let is_done = self.is_depthwise()
            || (winograd::pays(self) && winograd::toward_weights(self, out, [x, dy], threads));
        let out = MatrixMut::new(out, depth, self.channels[1]);
        if is_done {
            return epilogue.apply(out);
        }
        let (dy, (across, within)) =
            (Matrix::new(dy, pixels, self.channels[1]), among(threads, self.groups));
        across.for_each(self.groups, &|group| {
            let (patches, cols) =
                (Patches::new(&sweep, x, inputs, group), group * outputs..(group + 1) * outputs);
            // SAFETY: each group has columns of its own.
            let out = unsafe { out.share(0..depth, cols.clone()) };
            product(out, &patches.transposed(), dy.part(0..pixels, cols), epilogue, within);
        });
    }
}
