//! Vectors of f32 on any instruction set, and the choice of that set.
//!
//! Code that uses them is generic, and `#[inline(always)]` all the way up to a [`with_simd`]. So
//! are its closures: what is not inlined there is compiled without the instructions.

use std::ops::{Add, Div, Mul, Sub};
use std::sync::LazyLock;
#[cfg(target_arch = "x86_64")]
use std::{arch::x86_64, mem::transmute_copy};

pub(crate) use pulp::Simd;

/// The most lanes that a vector has.
pub(crate) const MAX_LANES: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
}

impl Isa {
    pub fn find() -> Option<Self> {
        static FOUND: LazyLock<Option<Isa>> = LazyLock::new(|| {
            #[cfg(target_arch = "x86_64")]
            return pulp::x86::V4::try_new()
                .filter(|_| std::env::var_os("GRADLO_AVX512").is_none_or(|value| value != "0"))
                .map(Isa::Avx512)
                .or(pulp::x86::V3::try_new().map(Isa::Avx2));
            #[cfg(target_arch = "aarch64")]
            return pulp::aarch64::Neon::try_new().map(Isa::Neon);
        });
        *FOUND
    }
}

/// Evaluates an expression that is generic in `simd`, with this processor's instructions.
macro_rules! with_simd {
    ($simd:ident => $body:expr) => {
        match $crate::simd::Isa::find().expect("the kernels need AVX2 or NEON") {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512($simd) => $simd.vectorize($crate::simd::once(
                #[inline(always)]
                || $body,
            )),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2($simd) => $simd.vectorize($crate::simd::once(
                #[inline(always)]
                || $body,
            )),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon($simd) => $simd.vectorize($crate::simd::once(
                #[inline(always)]
                || $body,
            )),
        }
    };
}
pub(crate) use with_simd;

/// Any other kind of closure would be called through a shim, which may not be inlined.
#[inline(always)]
pub(crate) fn once<T, F: FnOnce() -> T>(closure: F) -> F {
    closure
}

/// A closure that is always inlined.
macro_rules! inlined {
    ($closure:expr) => {
        std::convert::identity(
            #[inline(always)]
            $closure,
        )
    };
}
pub(crate) use inlined;

#[derive(Clone, Copy)]
pub(crate) struct Vector<S: Simd>(pub S, pub S::f32s);

/// A vector, or a number that stands for one.
pub(crate) trait Lanes<S: Simd>: Copy {
    fn lanes(self, simd: S) -> S::f32s;
}

impl<S: Simd> Lanes<S> for Vector<S> {
    #[inline(always)]
    fn lanes(self, _: S) -> S::f32s {
        self.1
    }
}

impl<S: Simd> Lanes<S> for f32 {
    #[inline(always)]
    fn lanes(self, simd: S) -> S::f32s {
        simd.splat_f32s(self)
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident by $lanes:ident),*) => {$(
        impl<S: Simd, T: Lanes<S>> $trait<T> for Vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: T) -> Self {
                Self(self.0, self.0.$lanes(self.1, other.lanes(self.0)))
            }
        }
    )*};
}
operators!(Add::add by add_f32s, Sub::sub by sub_f32s, Mul::mul by mul_f32s, Div::div by div_f32s);

#[derive(Clone, Copy)]
pub(crate) struct Mask<S: Simd>(S, S::m32s);

impl<S: Simd> Mask<S> {
    #[inline(always)]
    pub fn select(self, on_true: impl Lanes<S>, on_false: impl Lanes<S>) -> Vector<S> {
        Vector(self.0, self.0.select_f32s(self.1, on_true.lanes(self.0), on_false.lanes(self.0)))
    }
}

impl<S: Simd> Vector<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self(simd, simd.splat_f32s(value))
    }

    /// `self · factor + term`, rounded once.
    #[inline(always)]
    pub fn mul_add(self, factor: impl Lanes<S>, term: impl Lanes<S>) -> Self {
        Self(self.0, self.0.mul_add_f32s(self.1, factor.lanes(self.0), term.lanes(self.0)))
    }

    #[inline(always)]
    pub fn less(self, other: impl Lanes<S>) -> Mask<S> {
        Mask(self.0, self.0.less_than_f32s(self.1, other.lanes(self.0)))
    }

    #[inline(always)]
    pub fn greater(self, other: impl Lanes<S>) -> Mask<S> {
        Mask(self.0, self.0.greater_than_f32s(self.1, other.lanes(self.0)))
    }

    #[inline(always)]
    pub fn at_least(self, other: impl Lanes<S>) -> Mask<S> {
        Mask(self.0, self.0.greater_than_or_equal_f32s(self.1, other.lanes(self.0)))
    }

    #[inline(always)]
    pub fn equal(self, other: impl Lanes<S>) -> Mask<S> {
        Mask(self.0, self.0.equal_f32s(self.1, other.lanes(self.0)))
    }

    /// If either is NaN, it may give the other.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(self.0, self.0.max_f32s(self.1, other.1))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self(self.0, self.0.sqrt_f32s(self.1))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(self.0, self.0.abs_f32s(self.1))
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    /// As [`max`](Self::max), of all lanes.
    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.0.reduce_max_f32s(self.1)
    }

    /// eˣ for x ≤ 0 or NaN, to about two units in the last place. Subnormal results may be 0.
    #[inline(always)]
    pub fn exp(self) -> Self {
        // Adding this leaves the nearest integer in the low bits, with the bias of an exponent.
        const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
        const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
        let (simd, x) = (self.0, self.less(-88.0).select(-88.0, self));
        let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
        let n = rounded - ROUNDER;
        let rest = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
        let mut series = Self::splat(simd, 1.0 / 5040.0);
        for factorial in [720.0f32, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = series.mul_add(rest, 1.0 / factorial);
        }
        let power = simd.wrapping_dyn_shl_u32s(pulp::cast(rounded.1), simd.splat_u32s(23));
        series * Self(simd, pulp::cast(power))
    }

    /// The natural logarithm, to about two units in the last place, of positive numbers that are
    /// finite and not subnormal. For all others it is some finite number.
    #[inline(always)]
    pub fn log(self) -> Self {
        const FLOOR: u32 = std::f32::consts::FRAC_1_SQRT_2.to_bits();
        // An integer in its low bits adds to it.
        const CARRIER: f32 = (1 << 23) as f32;
        let (simd, word) = (self.0, inlined!(|value| self.0.splat_u32s(value)));
        // It is a power of two times a number from √½ to √2.
        let bits = simd.add_u32s(pulp::cast(self.1), word(1f32.to_bits() - FLOOR));
        let biased = simd.wrapping_dyn_shr_u32s(bits, word(23));
        let power = Self(simd, pulp::cast(simd.or_u32s(biased, word(CARRIER.to_bits()))));
        let fraction = simd.add_u32s(simd.and_u32s(bits, word((1 << 23) - 1)), word(FLOOR));
        let fraction = Self(simd, pulp::cast(fraction));
        // log m is 2 atanh((m − 1) / (m + 1)).
        let ratio = (fraction - 1.0) / (fraction + 1.0);
        let mut series = Self::splat(simd, 2.0 / 9.0);
        for odd in [7.0f32, 5.0, 3.0, 1.0] {
            series = series.mul_add(ratio * ratio, 2.0 / odd);
        }
        (power - (CARRIER + 127.0)).mul_add(std::f32::consts::LN_2, series * ratio)
    }
}

/// The place of one vector in a row. At the row's end it may have fewer lanes.
#[derive(Clone, Copy)]
pub(crate) struct Span<S> {
    pub simd: S,
    pub start: usize,
    len: usize,
}

impl<S: Simd> Span<S> {
    #[inline(always)]
    pub fn whole(simd: S, start: usize) -> Self {
        Self { simd, start, len: S::F32_LANES }
    }

    /// The one vector of a row of `len` values.
    #[inline(always)]
    pub fn first(simd: S, len: usize) -> Self {
        Self { simd, start: 0, len }
    }

    /// The same place in a row that starts `offset` later.
    #[inline(always)]
    pub fn after(self, offset: usize) -> Self {
        Self { start: self.start + offset, ..self }
    }

    /// Lanes beyond the end are 0.
    #[inline(always)]
    pub fn load(self, row: &[f32]) -> Vector<S> {
        assert!(self.start + self.len <= row.len(), "the row is too short");
        // SAFETY: the span lies in the row.
        unsafe { self.read(row.as_ptr()) }
    }

    /// This place and the next ones that lie `step` apart.
    #[inline(always)]
    pub fn load_every<const N: usize>(self, row: &[f32], step: usize) -> [Vector<S>; N] {
        let mut all = [self.after((N - 1) * step).load(row); N];
        for (index, vector) in all[..N - 1].iter_mut().enumerate() {
            // SAFETY: it starts no later than the last one, which lies in the row.
            *vector = unsafe { self.after(index * step).read(row.as_ptr()) };
        }
        all
    }

    #[inline(always)]
    pub fn store(self, row: &mut [f32], vector: Vector<S>) {
        assert!(self.start + self.len <= row.len(), "the row is too short");
        // SAFETY: the span lies in the row.
        unsafe { self.write(row.as_mut_ptr(), vector) }
    }

    /// On x86-64, `pulp` reaches its masked moves by a jump, around which all registers are saved.
    ///
    /// # Safety
    /// The span lies in the row.
    #[inline(always)]
    pub unsafe fn read(self, row: *const f32) -> Vector<S> {
        // SAFETY: the caller's promise. Only AVX-512 has 16 lanes and only AVX2 has 8, and `simd`
        // shows that the processor has them.
        Vector(self.simd, unsafe {
            let from = row.add(self.start);
            match S::F32_LANES {
                lanes if lanes == self.len => from.cast::<S::f32s>().read_unaligned(),
                #[cfg(target_arch = "x86_64")]
                16 => transmute_copy(&x86_64::_mm512_maskz_loadu_ps(self.bits(), from)),
                #[cfg(target_arch = "x86_64")]
                8 => transmute_copy(&x86_64::_mm256_maskload_ps(from, self.words())),
                _ => self.simd.partial_load_f32s(std::slice::from_raw_parts(from, self.len)),
            }
        })
    }

    /// # Safety
    /// The span lies in the row, which nothing else is using.
    #[inline(always)]
    pub unsafe fn write(self, row: *mut f32, Vector(_, lanes): Vector<S>) {
        // SAFETY: as in `read`.
        unsafe {
            let to = row.add(self.start);
            match S::F32_LANES {
                count if count == self.len => to.cast::<S::f32s>().write_unaligned(lanes),
                #[cfg(target_arch = "x86_64")]
                16 => x86_64::_mm512_mask_storeu_ps(to, self.bits(), transmute_copy(&lanes)),
                #[cfg(target_arch = "x86_64")]
                8 => x86_64::_mm256_maskstore_ps(to, self.words(), transmute_copy(&lanes)),
                _ => self
                    .simd
                    .partial_store_f32s(std::slice::from_raw_parts_mut(to, self.len), lanes),
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn bits(self) -> u16 {
        ((1u32 << self.len) - 1) as u16
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn words(self) -> x86_64::__m256i {
        pulp::cast(
            [0, 1, 2, 3, 4, 5, 6, 7].map(inlined!(|lane| -i32::from(lane < self.len as i32))),
        )
    }

    /// It may lie beyond the row's end.
    #[inline(always)]
    pub fn prefetch(self, row: &[f32]) {
        prefetch(row.as_ptr().wrapping_add(self.start));
    }

    #[inline(always)]
    pub fn add_to(self, row: &mut [f32], vector: Vector<S>) {
        self.store(row, self.load(row) + vector);
    }

    /// The vector, with `fill` in the lanes beyond the end.
    #[inline(always)]
    pub fn or(self, vector: Vector<S>, fill: f32) -> Vector<S> {
        match self.len == S::F32_LANES {
            true => vector,
            false => {
                Self { start: 0, ..self }.load(&[1.0; MAX_LANES]).greater(0.0).select(vector, fill)
            }
        }
    }
}

/// Visits each vector of a row of `len` values.
#[inline(always)]
pub(crate) fn for_spans<S: Simd>(simd: S, len: usize, mut each: impl FnMut(Span<S>)) {
    let rest = len % S::F32_LANES;
    for index in 0..len / S::F32_LANES {
        each(Span::whole(simd, index * S::F32_LANES));
    }
    if rest > 0 {
        each(Span { simd, start: len - rest, len: rest });
    }
}

/// The sum of a row's terms. It is taken in stretches, so that rounding errors grow slowly.
#[inline(always)]
pub(crate) fn sum_spans<S: Simd>(
    simd: S,
    len: usize,
    mut term: impl FnMut(Span<S>) -> Vector<S>,
) -> f32 {
    let mut total = Vector::splat(simd, 0.0);
    for stretch in crate::pieces(0..len, 64 * S::F32_LANES) {
        let mut sum = Vector::splat(simd, 0.0);
        for_spans(
            simd,
            stretch.len(),
            inlined!(|at: Span<S>| sum = sum + at.or(term(at.after(stretch.start)), 0.0)),
        );
        total = total + sum;
    }
    total.sum()
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        x86_64::_mm_prefetch::<{ x86_64::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}

/// As [`prefetch`], for a line that will be written, which other cores must give up first.
#[inline(always)]
pub(crate) fn prefetch_to_write(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 with AVX2 has the instruction or ignores it, and it never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
