//! Maxima and sums of windows in `[images, three spatial axes, channels]`, and the gradient of the
//! maxima.

use crate::matrix::MatrixMut;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};
use crate::threads::VALUES_PER_TASK;
use crate::{Epilogue, Threads};

/// The windows that lie wholly inside an image. None of the sizes is zero.
#[derive(Clone, Copy, Hash)]
#[allow(missing_docs)]
pub struct Pool {
    pub image: [usize; 3],
    pub channels: usize,
    /// It has under 2^24 elements.
    pub window: [usize; 3],
    pub strides: [usize; 3],
}

impl Pool {
    fn counts(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| (self.image[axis] - self.window[axis]) / self.strides[axis] + 1)
    }

    fn offset(&self, [a, b, c]: [usize; 3]) -> usize {
        ((a * self.image[1] + b) * self.image[2] + c) * self.channels
    }

    /// Where each element of a window lies, from its corner.
    fn taps(&self) -> Vec<usize> {
        let [deep, tall, wide] = self.window;
        let offset = |tap| self.offset([tap / wide / tall, tap / wide % tall, tap % wide]);
        (0..deep * tall * wide).map(offset).collect()
    }

    /// The corner of the first window of a line along the last spatial axis, counted over all
    /// images.
    fn corner(&self, line: usize) -> usize {
        let [deep, tall, _] = self.counts();
        let plane = line / tall / deep * self.image[0] + line / tall % deep * self.strides[0];
        self.offset([plane, line % tall * self.strides[1], 0])
    }

    /// Writes the largest element of each window, or NaN if it has one, or else the sum.
    pub fn forward(&self, out: &mut [f32], x: &[f32], is_max: bool, threads: Threads) {
        let (taps, width) = (self.taps(), self.counts()[2] * self.channels);
        threads.for_rows(out, width, width * taps.len(), &|first, out| {
            for (line, out) in (first..).zip(out.chunks_mut(width)) {
                with_simd!(simd => self.line(simd, out, &x[self.corner(line)..], &taps, is_max));
            }
        });
    }

    #[inline(always)]
    fn line<S: Simd>(&self, simd: S, out: &mut [f32], x: &[f32], taps: &[usize], is_max: bool) {
        for (index, out) in out.chunks_mut(self.channels).enumerate() {
            let x = &x[index * self.strides[2] * self.channels..];
            let write = inlined!(|at: Span<S>| {
                let mut result = at.load(x);
                for &tap in &taps[1..] {
                    let next = at.after(tap).load(x);
                    result = match is_max {
                        true => {
                            next.equal(next).select(next.greater(result).select(next, result), next)
                        }
                        false => result + next,
                    };
                }
                at.store(out, result);
            });
            for_spans(simd, self.channels, write);
        }
    }

    /// Adds each window's cotangent to the first of its largest elements.
    pub fn max_backward(
        &self,
        out: &mut [f32],
        [x, dy]: [&[f32]; 2],
        epilogue: Epilogue,
        threads: Threads,
    ) {
        let ([deep, tall, wide], taps, channels) = (self.counts(), self.taps(), self.channels);
        let (pixels, lines): (usize, _) = (self.image.iter().product(), deep * tall);
        let (images, each) =
            (out.len() / (pixels * channels), VALUES_PER_TASK.div_ceil(pixels * channels));
        let out = MatrixMut::new(out, images, pixels * channels);
        threads.for_each(images.div_ceil(each), &|task| {
            for image in crate::piece(task, each, images) {
                // SAFETY: each task has images of its own.
                let mut own = unsafe { out.share(image..image + 1, 0..pixels * channels) };
                own.fill(0.0);
                for line in 0..lines {
                    let (out, line) = (&mut own.row(0)[self.corner(line)..], image * lines + line);
                    let inputs =
                        [&x[self.corner(line)..], &dy[line * wide * channels..][..wide * channels]];
                    with_simd!(simd => self.line_backward(simd, out, inputs, &taps));
                }
                epilogue.apply(own.into_rows(channels));
            }
        });
    }

    #[inline(always)]
    fn line_backward<S: Simd>(
        &self,
        simd: S,
        out: &mut [f32],
        [x, dy]: [&[f32]; 2],
        taps: &[usize],
    ) {
        for (index, dy) in dy.chunks(self.channels).enumerate() {
            let corner = index * self.strides[2] * self.channels;
            let scatter = inlined!(|at: Span<S>| {
                let (cotangent, at) = (at.load(dy), at.after(corner));
                let (mut best, mut winner) = (at.load(x), Vector::splat(simd, 0.0));
                for (number, &tap) in (1..).zip(&taps[1..]) {
                    let next = at.after(tap).load(x);
                    let stays = best.at_least(next);
                    (best, winner) =
                        (stays.select(best, next), stays.select(winner, number as f32));
                }
                for (number, &tap) in (0..).zip(taps) {
                    at.after(tap).add_to(out, winner.equal(number as f32).select(cotangent, 0.0));
                }
            });
            for_spans(simd, self.channels, scatter);
        }
    }
}
