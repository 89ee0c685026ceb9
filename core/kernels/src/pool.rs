//! Maxima and sums of windows in `[images, three spatial axes, channels]`, with their gradients.

use std::ops::Range;

use crate::matrix::MatrixMut;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};
use crate::threads::VALUES_PER_TASK;
use crate::{Epilogue, Threads};

/// How many floats ahead the input is fetched. The processor loses track of its rows.
const AHEAD: usize = 1 << 11;
/// The place of an element that is padding.
const OUTSIDE: usize = usize::MAX;

/// The windows that lie wholly inside a padded image. None of the sizes is zero.
#[derive(Clone, Copy, Hash)]
#[allow(missing_docs)]
pub struct Pool {
    pub image: [usize; 3],
    pub channels: usize,
    /// It has under 2^24 elements.
    pub window: [usize; 3],
    pub strides: [usize; 3],
    /// Before and after each axis. It is zeros for a sum, and minus infinity for a maximum.
    pub padding: [[usize; 3]; 2],
}

/// The places in an image of the elements of a window, once they are shifted.
#[derive(Clone, Copy)]
struct Window<'a> {
    taps: &'a [usize],
    shift: usize,
    is_padded: bool,
}

impl Window<'_> {
    #[inline(always)]
    fn load<S: Simd>(self, at: Span<S>, x: &[f32], tap: usize, fill: f32) -> Vector<S> {
        match tap {
            OUTSIDE if self.is_padded => Vector::splat(at.simd, fill),
            _ => {
                at.after(self.shift + tap + AHEAD).prefetch(x);
                at.after(self.shift + tap).load(x)
            }
        }
    }
}

impl Pool {
    fn counts(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| {
            let padded = self.padding[0][axis] + self.image[axis] + self.padding[1][axis];
            (padded - self.window[axis]) / self.strides[axis] + 1
        })
    }

    fn image_len(&self) -> usize {
        self.image.iter().product::<usize>() * self.channels
    }

    /// Where in the image the elements of a window lie. A corner in the padding wraps around.
    fn taps(&self, corner: [usize; 3]) -> impl Iterator<Item = usize> {
        let along =
            move |axis: usize| (0..self.window[axis]).map(move |at| corner[axis].wrapping_add(at));
        let places = along(0)
            .flat_map(move |a| along(1).flat_map(move |b| along(2).map(move |c| [a, b, c])));
        places.map(|place| match (0..3).all(|axis| place[axis] < self.image[axis]) {
            true => self.offset(place),
            false => OUTSIDE,
        })
    }

    fn offset(&self, [a, b, c]: [usize; 3]) -> usize {
        ((a * self.image[1] + b) * self.image[2] + c) * self.channels
    }

    /// Visits some lines of windows along the last spatial axis, counted over all images. `each`
    /// gets the index of a window among those, and is inlined for those with and without padding.
    #[inline(always)]
    fn for_windows(&self, lines: Range<usize>, mut each: impl FnMut(usize, Window)) {
        let ([deep, tall, wide], len) = (self.counts(), self.image_len());
        let (inner, mut edge) = (Vec::from_iter(self.taps([0; 3])), Vec::new());
        let start = |axis: usize, index: usize| {
            (index * self.strides[axis]).wrapping_sub(self.padding[0][axis])
        };
        // So many starts along each axis leave room for a window.
        let room = [0, 1, 2].map(|axis| (self.image[axis] + 1).saturating_sub(self.window[axis]));
        for (number, line) in lines.enumerate() {
            let (image, a, b) =
                (line / tall / deep, start(0, line / tall % deep), start(1, line % tall));
            for index in 0..wide {
                let (corner, shift) = ([a, b, start(2, index)], image * len);
                if a < room[0] && b < room[1] && corner[2] < room[2] {
                    let shift = shift + self.offset(corner);
                    each(number * wide + index, Window { taps: &inner, shift, is_padded: false });
                } else {
                    edge.clear();
                    self.taps(corner).for_each(|tap| edge.push(tap));
                    each(number * wide + index, Window { taps: &edge, shift, is_padded: true });
                }
            }
        }
    }

    /// Writes the largest element of each window, or NaN if it has one, or else the sum.
    pub fn forward(&self, out: &mut [f32], x: &[f32], is_max: bool, threads: Threads) {
        let (width, channels) = (self.counts()[2] * self.channels, self.channels);
        let cost = width * self.window.iter().product::<usize>() / 2;
        threads.for_rows(out, width, cost, &|first, out| {
            let lines = first..first + out.len() / width;
            with_simd!(simd => self.for_windows(lines, inlined!(|index, window: Window| {
                let out = &mut out[index * channels..][..channels];
                match is_max {
                    true => reduce(simd, out, x, window, true),
                    false => reduce(simd, out, x, window, false),
                }
            })));
        });
    }

    /// Adds each window's cotangent to the first of its largest elements in `x`, or without that,
    /// as for a sum, to all.
    pub fn backward(
        &self,
        out: &mut [f32],
        x: Option<&[f32]>,
        dy: &[f32],
        epilogue: Epilogue,
        threads: Threads,
    ) {
        let ([deep, tall, wide], len, channels) = (self.counts(), self.image_len(), self.channels);
        let (images, each, lines) = (out.len() / len, VALUES_PER_TASK.div_ceil(len), deep * tall);
        let out = MatrixMut::new(out, images, len);
        threads.for_each(images.div_ceil(each), &|task| {
            for image in crate::piece(task, each, images) {
                // SAFETY: each task has images of its own.
                let mut own = unsafe { out.share(image..image + 1, 0..len) };
                own.fill(0.0);
                let (out, x) = (own.row(0), x.map(|x| &x[image * len..][..len]));
                let dy = &dy[image * lines * wide * channels..];
                with_simd!(simd => self.for_windows(0..lines, inlined!(|index, window: Window| {
                    let dy = &dy[index * channels..][..channels];
                    match x {
                        Some(x) => scatter(simd, out, [x, dy], window),
                        None => spread(simd, out, dy, window),
                    }
                })));
                epilogue.apply(own.into_rows(channels));
            }
        });
    }
}

#[inline(always)]
fn reduce<S: Simd>(simd: S, out: &mut [f32], x: &[f32], window: Window, is_max: bool) {
    let (fill, channels) = (if is_max { f32::NEG_INFINITY } else { 0.0 }, out.len());
    let write = inlined!(|at: Span<S>| {
        let mut result = window.load(at, x, window.taps[0], fill);
        for &tap in &window.taps[1..] {
            let next = window.load(at, x, tap, fill);
            result = match is_max {
                true => next.equal(next).select(next.greater(result).select(next, result), next),
                false => result + next,
            };
        }
        at.store(out, result);
    });
    for_spans(simd, channels, write);
}

#[inline(always)]
fn scatter<S: Simd>(simd: S, out: &mut [f32], [x, dy]: [&[f32]; 2], window: Window) {
    let add = inlined!(|at: Span<S>| {
        let load = inlined!(|tap| window.load(at, x, tap, f32::NEG_INFINITY));
        let (mut best, mut winner) = (load(window.taps[0]), Vector::splat(simd, 0.0));
        for (number, &tap) in (1..).zip(&window.taps[1..]) {
            let next = load(tap);
            let stays = best.at_least(next);
            (best, winner) = (stays.select(best, next), stays.select(winner, number as f32));
        }
        let cotangent = at.load(dy);
        for (number, &tap) in (0..).zip(window.taps) {
            if !window.is_padded || tap != OUTSIDE {
                let share = winner.equal(number as f32).select(cotangent, 0.0);
                at.after(window.shift + tap).add_to(out, share);
            }
        }
    });
    for_spans(simd, dy.len(), add);
}

#[inline(always)]
fn spread<S: Simd>(simd: S, out: &mut [f32], dy: &[f32], window: Window) {
    for &tap in window.taps {
        if !window.is_padded || tap != OUTSIDE {
            let add = inlined!(|at: Span<S>| at.after(window.shift + tap).add_to(out, at.load(dy)));
            for_spans(simd, dy.len(), add);
        }
    }
}
