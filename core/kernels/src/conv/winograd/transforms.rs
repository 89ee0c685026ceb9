//! The transforms of a tile, and the 36 matrices that they write and read.

use crate::matmul::{Ahead, Panels, multiply};
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, Simd, Span, Vector, for_spans, inlined};

/// Polynomials are evaluated at 0, ±A, ±B and ∞. These two keep rounding errors small.
const A: f32 = 0.625;
const B: f32 = 1.5;
const A2: f32 = A * A;
const B2: f32 = B * B;
/// For each point, the reciprocal of the product of its distances from the others.
const SCALES: [f32; 6] = {
    let (near, far) = (0.5 / (A2 * (A2 - B2)), 0.5 / (B2 * (B2 - A2)));
    [1.0 / (A2 * B2), near, near, far, far, 1.0]
};

/// The transform of six pixels of an input.
#[inline(always)]
pub(super) fn spread<S: Simd>(d: [Vector<S>; 6]) -> [Vector<S>; 6] {
    let (even_a, odd_a) = (d[2].mul_add(-B2, d[4]), d[1].mul_add(-B2, d[3]));
    let (even_b, odd_b) = (d[2].mul_add(-A2, d[4]), d[1].mul_add(-A2, d[3]));
    [
        d[0].mul_add(A2 * B2, d[2].mul_add(-A2 - B2, d[4])),
        odd_a.mul_add(A, even_a),
        odd_a.mul_add(-A, even_a),
        odd_b.mul_add(B, even_b),
        odd_b.mul_add(-B, even_b),
        d[1].mul_add(A2 * B2, d[3].mul_add(-A2 - B2, d[5])),
    ]
}

/// A polynomial at the six points. One with three coefficients is of weights, and takes the scales.
#[inline(always)]
pub(super) fn evaluate<S: Simd, const N: usize>(c: [Vector<S>; N]) -> [Vector<S>; 6] {
    let (even_a, even_b) = (c[2].mul_add(A2, c[0]), c[2].mul_add(B2, c[0]));
    if N == 3 {
        let (near, far) = (even_a * SCALES[1], even_b * SCALES[3]);
        let [a, b] = [A * SCALES[1], B * SCALES[3]];
        let first = c[0] * SCALES[0];
        return [
            first,
            c[1].mul_add(a, near),
            c[1].mul_add(-a, near),
            c[1].mul_add(b, far),
            c[1].mul_add(-b, far),
            c[2],
        ];
    }
    let (odd_a, odd_b) = (c[N - 1].mul_add(A2, c[1]), c[N - 1].mul_add(B2, c[1]));
    let near = [odd_a.mul_add(A, even_a), odd_a.mul_add(-A, even_a)];
    [c[0], near[0], near[1], odd_b.mul_add(B, even_b), odd_b.mul_add(-B, even_b), c[N - 1]]
}

/// The transpose of [`evaluate`].
#[inline(always)]
fn collect<S: Simd, const N: usize>(m: [Vector<S>; 6]) -> [Vector<S>; N] {
    let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
    let (near, far) = if N == 3 { (SCALES[1], SCALES[3]) } else { (1.0, 1.0) };
    let mut c = [m[5]; N];
    c[0] = even_a.mul_add(near, even_b.mul_add(far, if N == 3 { m[0] * SCALES[0] } else { m[0] }));
    c[1] = odd_a.mul_add(A * near, odd_b * (B * far));
    c[2] = even_a.mul_add(A2 * near, even_b * (B2 * far));
    c[N - 1] =
        if N == 3 { c[2] + m[5] } else { odd_a.mul_add(A2 * A, odd_b.mul_add(B2 * B, m[5])) };
    c
}

/// Applies a transform of `N` values to `M` along both axes of a square.
#[inline(always)]
fn both_ways<S: Simd, const N: usize, const M: usize>(
    simd: S,
    load: impl Fn(usize, usize) -> Vector<S>,
    transform: impl Fn([Vector<S>; N]) -> [Vector<S>; M],
    mut store: impl FnMut(usize, usize, Vector<S>),
) {
    let zero = Vector::splat(simd, 0.0);
    let mut half = [[zero; M]; N];
    unrolled::<N>(inlined!(|row| {
        let mut values = [zero; N];
        unrolled::<N>(inlined!(|col| values[col] = load(row, col)));
        half[row] = transform(values);
    }));
    unrolled::<M>(inlined!(|col: usize| {
        let mut values = [zero; N];
        unrolled::<N>(inlined!(|row: usize| values[row] = half[row][col]));
        let values = transform(values);
        unrolled::<M>(inlined!(|row| store(row, col, values[row])));
    }));
}

/// A loop of up to six steps. The compiler would not unroll it, and its arrays would stay in
/// memory.
#[inline(always)]
fn unrolled<const N: usize>(mut each: impl FnMut(usize)) {
    macro_rules! steps {
        ($($step:literal)*) => {$( if const { $step < N } { each($step) } )*};
    }
    steps!(0 1 2 3 4 5);
}

/// A matrix for each of the 36 pairs of points.
pub(super) struct Stack {
    values: Scratch,
    /// From row to row, and from matrix to matrix.
    strides: [usize; 2],
}

impl Stack {
    pub fn new(rows: usize, cols: usize) -> Self {
        let width = cols.next_multiple_of(MAX_LANES);
        // An odd number of lines, so that the 36 parts of a tile do not compete for the cache.
        let strides = [width, ((rows * width / MAX_LANES) | 1) * MAX_LANES];
        Self { values: Scratch::new(36 * strides[1]), strides }
    }

    fn view(&self, point: usize, rows: usize, cols: usize) -> Matrix<'_> {
        Matrix::strided(&self.values[point * self.strides[1]..], rows, cols, self.strides[0])
    }

    /// Writes or adds the products of the matrices of `a`, perhaps transposed, with those of `b`.
    /// `meanwhile` gets each point, to fetch a 36th of what the next transforms will need.
    pub fn multiply(
        &mut self,
        (a, is_transposed): (&Self, bool),
        b: &Self,
        [m, k, n]: [usize; 3],
        adds: bool,
        meanwhile: impl Fn(usize),
    ) {
        for (point, out) in self.values.chunks_mut(self.strides[1]).enumerate() {
            let a =
                if is_transposed { a.view(point, k, m).transposed() } else { a.view(point, m, k) };
            let b = Panels::in_place(b.view(point, k, n)).expect("it has whole vectors");
            meanwhile(point);
            multiply(
                MatrixMut::strided(out, m, n, self.strides[0]),
                a,
                b,
                adds,
                Ahead::Panel,
                &mut [],
            );
        }
    }

    /// Writes a row of each matrix, from the `N` by `N` pixels that `pixel` gives.
    #[inline(always)]
    pub fn put<'a, S: Simd, const N: usize>(
        &mut self,
        simd: S,
        (row, len): (usize, usize),
        pixel: impl Fn(usize, usize) -> &'a [f32],
        transform: impl Fn([Vector<S>; N]) -> [Vector<S>; 6] + Copy,
    ) {
        let ([width, apart], mut pixels) = (self.strides, [[std::ptr::null(); N]; N]);
        unrolled::<N>(inlined!(|down: usize| {
            unrolled::<N>(inlined!(
                |across: usize| pixels[down][across] = pixel(down, across)[..len].as_ptr()
            ));
        }));
        let out =
            self.values[row * width..][..35 * apart + len.next_multiple_of(MAX_LANES)].as_mut_ptr();
        let put = inlined!(|at: Span<S>| {
            // SAFETY: each pixel has `len` values.
            let load =
                inlined!(|down: usize, across: usize| unsafe { at.read(pixels[down][across]) });
            let store = inlined!(|down: usize, across: usize, value| {
                // SAFETY: `out` was checked to reach to the last matrix's last vector.
                unsafe {
                    Span::whole(simd, at.start).write(out.add((6 * down + across) * apart), value)
                };
            });
            both_ways(simd, load, transform, store);
        });
        for_spans(simd, len, put);
    }

    /// Hands out the `N` by `N` pixels that a row of each matrix stands for. Returns whether all
    /// are finite.
    #[inline(always)]
    pub fn take<S: Simd, const N: usize>(
        &self,
        simd: S,
        (row, len): (usize, usize),
        mut store: impl FnMut(Span<S>, usize, usize, Vector<S>),
    ) -> bool {
        let ([width, apart], mut zeros) = (self.strides, Vector::splat(simd, 0.0));
        let values = self.values[row * width..][..35 * apart + len].as_ptr();
        let take = inlined!(|at: Span<S>| {
            // SAFETY: `values` was checked to reach to the end of the last matrix's row.
            let load = inlined!(|down: usize, across: usize| unsafe {
                at.read(values.add((6 * down + across) * apart))
            });
            let store = inlined!(|down, across, value: Vector<S>| {
                zeros = value.mul_add(0.0, zeros);
                store(at, down, across, value);
            });
            both_ways(simd, load, inlined!(|m| collect::<S, N>(m)), store);
        });
        for_spans(simd, len, take);
        zeros.sum() == 0.0
    }
}
