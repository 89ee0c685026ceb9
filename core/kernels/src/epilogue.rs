//! What a kernel does to its result while that is still in cache.

use crate::matrix::MatrixMut;
use crate::simd::{Simd, Span, for_spans, inlined, with_simd};

/// The steps happen in the order of the fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue<'a> {
    /// Added along the last axis.
    pub bias: Option<&'a [f32]>,
    /// As large as the output, and added to it.
    pub addend: Option<&'a [f32]>,
    /// Replaces negative values by zero. NaN stays.
    pub relu: bool,
    /// As large as the output, which becomes zero wherever this is not positive.
    pub gate: Option<&'a [f32]>,
}

impl Epilogue<'_> {
    pub(crate) fn is_empty(&self) -> bool {
        !self.relu && [self.bias, self.addend, self.gate].iter().all(Option::is_none)
    }

    /// Finishes a block of the output.
    pub(crate) fn apply(&self, mut out: MatrixMut) {
        if !self.is_empty() {
            with_simd!(simd => self.rows(simd, &mut out));
        }
    }

    #[inline(always)]
    pub(crate) fn rows<S: Simd>(&self, simd: S, out: &mut MatrixMut) {
        let ([rows, cols], &Self { bias, addend, relu, gate }) = (out.size(), self);
        let bias = bias.map(|bias| &bias[out.offset() % bias.len().max(1)..]);
        for index in 0..rows {
            let (offset, row) = (out.offset() + index * out.stride(), out.row(index));
            let finish = inlined!(|at: Span<S>| {
                let mut y = at.load(row);
                if let Some(bias) = bias {
                    y = y + at.load(bias);
                }
                if let Some(addend) = addend {
                    y = y + at.after(offset).load(addend);
                }
                if relu {
                    y = y.less(0.0).select(0.0, y);
                }
                if let Some(gate) = gate {
                    y = at.after(offset).load(gate).greater(0.0).select(y, 0.0);
                }
                at.store(row, y);
            });
            for_spans(simd, cols, finish);
        }
    }
}
