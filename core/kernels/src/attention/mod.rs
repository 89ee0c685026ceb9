//! Scaled dot-product attention and its gradient, a block of scores at a time, so that memory grows
//! only with the length. Keys that no query of a block may see are skipped.
//!
//! A block of scores has a row for each key and a column for each query, so the softmax works on
//! whole vectors, and keys and values are read where they lie. The heads that share their keys are
//! more columns.

mod softmax;

use std::ops::Range;

use softmax::{Known, Running};

use crate::matmul::{Ahead, Panels, multiply};
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, Simd, Span, for_spans, inlined, prefetch, sum_spans, with_simd};
use crate::{Threads, even_piece, piece, pieces};

const COLUMNS: usize = 64;
const KEYS: usize = 144;
/// The keys of a block that only some of the columns see.
const EDGE_KEYS: usize = 32;
/// Waking a thread costs about as much as this many scores.
const SCORES_PER_THREAD: usize = 1 << 13;

/// Something for each score, whose shape broadcasts to `[batch, heads, queries, keys]`.
#[derive(Clone, Copy)]
pub struct PerScore<'a, T> {
    values: &'a [T],
    strides: [usize; 4],
}

impl<'a, T> PerScore<'a, T> {
    /// The shape has four axes.
    pub fn new(shape: &[usize], values: &'a [T]) -> Self {
        let stride = |axis| if shape[axis] == 1 { 0 } else { shape[axis + 1..].iter().product() };
        Self { values, strides: [0, 1, 2, 3].map(stride) }
    }
}

/// The operands. Queries and results are `[batch, queries, heads, size]`. No size is zero.
#[allow(missing_docs)]
pub struct Attention<'a> {
    pub batch: usize,
    pub heads: usize,
    /// The heads of the keys and values.
    pub groups: usize,
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
    /// The queries, keys and values.
    pub operands: [&'a [f32]; 3],
    /// Whether keys and values are `[batch, groups, keys, size]`. If not, they lie as the queries.
    pub is_by_head: bool,
    /// The last key that the first query sees.
    pub last_seen: i64,
    /// Whether each query sees one more than the one before.
    pub is_causal: bool,
    pub bias: Option<PerScore<'a, f32>>,
    /// Zero where a query may not see a key.
    pub allowed: Option<PerScore<'a, u8>>,
    /// Zero where dropout removes a weight, and the factor of the others.
    pub kept: Option<(PerScore<'a, u8>, f32)>,
}

/// Some columns of one example and one group of heads.
struct Block<'a> {
    all: &'a Attention<'a>,
    example: usize,
    group: usize,
    columns: Range<usize>,
    /// Each column's row of the queries and of the results.
    rows: [usize; COLUMNS],
}

/// A matrix in scratch memory with a column for each of a block's.
struct Turned(Scratch);

impl Turned {
    fn new(rows: usize) -> Self {
        Self(Scratch::new(rows * COLUMNS))
    }

    fn view(&self, rows: usize, cols: &Range<usize>) -> Matrix<'_> {
        Matrix::strided(&self.0[cols.start..], rows, cols.len(), COLUMNS)
    }

    fn panels(&self, rows: usize, cols: &Range<usize>) -> Panels<'_> {
        Panels::of(&self.0[cols.start..], rows, cols.len(), COLUMNS)
    }

    fn out(&mut self, rows: usize, cols: &Range<usize>) -> MatrixMut<'_> {
        MatrixMut::strided(&mut self.0[cols.start..], rows, cols.len(), COLUMNS)
    }
}

/// The same values with a row for each column, and turned. Both are padded with zeros.
struct BothWays {
    rows: Scratch,
    turned: Turned,
    size: usize,
}

impl BothWays {
    fn stride(size: usize) -> usize {
        size.next_multiple_of(MAX_LANES)
    }

    fn panels(&self, cols: &Range<usize>) -> Panels<'_> {
        let stride = Self::stride(self.size);
        Panels::of(&self.rows[cols.start * stride..], cols.len(), self.size, stride)
    }
}

impl Attention<'_> {
    /// Writes the result, and for each of its rows the largest score and the reciprocal of the sum
    /// of the exponentials. A query that a mask leaves no key gives zeros.
    pub fn forward(&self, out: &mut [f32], statistics: &mut [f32], threads: Threads) {
        let (rows, blocks) = (self.rows(), self.columns().div_ceil(COLUMNS));
        let outputs =
            [MatrixMut::new(out, rows, self.value_size), MatrixMut::new(statistics, rows, 2)];
        let pairs = self.batch * self.groups;
        self.useful(threads).for_each(pairs * blocks, &|task| {
            // The last queries see the most, and go first.
            self.block(task / blocks, blocks - 1 - task % blocks).forward(&outputs);
        });
    }

    /// Writes the cotangents of the operands, from what `forward` wrote and the result's cotangent.
    pub fn backward(&self, [dq, dk, dv]: [&mut [f32]; 3], given: [&[f32]; 3], threads: Threads) {
        let dq = MatrixMut::new(dq, self.rows(), self.size);
        let [dk, dv] = [(dk, self.size), (dv, self.value_size)].map(|(out, size)| {
            let width = if self.is_by_head { size } else { self.groups * size };
            (MatrixMut::new(out, self.batch * self.groups * self.keys * size / width, width), size)
        });
        self.useful(threads).for_each(self.batch * self.groups, &|pair| {
            let [mut dk, mut dv] = [&dk, &dv].map(|(all, size)| {
                let (row, col) = self.corner(pair / self.groups, pair % self.groups, *size);
                // SAFETY: each task has an example and a group of its own.
                let mut own = unsafe { all.share(row..row + self.keys, col..col + size) };
                own.fill(0.0);
                own
            });
            for block in 0..self.columns().div_ceil(COLUMNS) {
                self.block(pair, block).backward(&dq, [&mut dk, &mut dv], given);
            }
        });
    }

    fn useful<'a>(&self, threads: Threads<'a>) -> Threads<'a> {
        let columns = self.batch * self.groups * self.columns().max(MAX_LANES);
        threads.at_most(columns * self.seen_by(self.queries - 1) / SCORES_PER_THREAD)
    }

    fn rows(&self) -> usize {
        self.batch * self.queries * self.heads
    }

    fn columns(&self) -> usize {
        self.queries * self.heads / self.groups
    }

    fn block(&self, pair: usize, index: usize) -> Block<'_> {
        let columns = piece(index, COLUMNS, self.columns());
        let mut block = Block {
            all: self,
            example: pair / self.groups,
            group: pair % self.groups,
            columns,
            rows: [0; COLUMNS],
        };
        for col in 0..block.columns.len() {
            let (query, head) = block.place(col);
            block.rows[col] = (block.example * self.queries + query) * self.heads + head;
        }
        block
    }

    /// How many keys a query sees, before any mask.
    fn seen_by(&self, query: usize) -> usize {
        let more = if self.is_causal { query as i64 + 1 } else { 1 };
        self.last_seen.saturating_add(more).clamp(0, self.keys as i64) as usize
    }

    /// The row and the column at which the keys or values of one group start.
    fn corner(&self, example: usize, group: usize, size: usize) -> (usize, usize) {
        match self.is_by_head {
            true => ((example * self.groups + group) * self.keys, 0),
            false => (example * self.keys, group * size),
        }
    }
}

impl Block<'_> {
    /// The query and the head of a column.
    fn place(&self, col: usize) -> (usize, usize) {
        let (each, column) = (self.all.heads / self.all.groups, self.columns.start + col);
        (column / each, self.group * each + column % each)
    }

    fn rows(&self) -> &[usize] {
        &self.rows[..self.columns.len()]
    }

    /// Asks for the block's rows of a matrix, which lie too far apart for the processor to guess.
    fn prefetch(&self, all: *const f32, size: usize) {
        for row in self.rows() {
            (0..size).step_by(MAX_LANES).for_each(|at| prefetch(all.wrapping_add(row * size + at)));
        }
    }

    fn keys_and_values(&self) -> [Matrix<'_>; 2] {
        let all = self.all;
        [(all.operands[1], all.size), (all.operands[2], all.value_size)].map(|(data, size)| {
            let (row, col) = all.corner(self.example, self.group, size);
            let stride = if all.is_by_head { size } else { all.groups * size };
            Matrix::strided(&data[row * stride + col..], all.keys, size, stride)
        })
    }

    /// The columns, up to the end of a vector.
    fn padded(&self) -> usize {
        self.columns.len().next_multiple_of(MAX_LANES)
    }

    /// The blocks of keys that are seen, each with the columns that it takes.
    fn key_blocks(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let [by_all, by_any] =
            [0, self.columns.len() - 1].map(|col| self.all.seen_by(self.place(col).0));
        let inner = if by_all == by_any { by_all } else { by_all.saturating_sub(1) };
        let blocks = pieces(0..inner, even_piece(inner, KEYS).next_multiple_of(6));
        blocks.chain(pieces(inner..by_any, EDGE_KEYS)).map(|keys| {
            let blind = self.blind_to(keys.start);
            (keys, blind - blind % MAX_LANES..self.padded())
        })
    }

    /// How many of the first columns come too early to see a key, which the last one sees.
    fn blind_to(&self, key: usize) -> usize {
        let first = if self.all.is_causal { (key as i64 - self.all.last_seen).max(0) } else { 0 };
        (first as usize * (self.all.heads / self.all.groups)).saturating_sub(self.columns.start)
    }

    fn gather(&self, all: &[f32], size: usize, factor: f32) -> BothWays {
        self.prefetch(all.as_ptr(), size);
        let (stride, padded) = (BothWays::stride(size), self.padded());
        let (mut rows, mut turned) = (Scratch::new(padded * stride), Turned::new(size));
        if stride > size || padded > self.columns.len() {
            rows.fill(0.0);
        }
        for (row, &from) in rows.chunks_mut(stride).zip(self.rows()) {
            with_simd!(simd => scale(simd, row, &all[from * size..][..size], factor));
        }
        turned
            .out(size, &(0..padded))
            .copy_from(Matrix::strided(&rows, padded, size, stride).transposed());
        BothWays { rows, turned, size }
    }

    /// Writes each column, times its factor, to its row of `out`.
    fn scatter(&self, out: &MatrixMut, turned: &Turned, factors: &[f32]) {
        let (size, len) = (out.size()[1], self.columns.len());
        self.prefetch(out.as_ptr(), size);
        let mut rows = Scratch::new(len * size);
        MatrixMut::new(&mut rows, len, size).copy_from(turned.view(size, &(0..len)).transposed());
        for (col, (values, &factor)) in rows.chunks(size).zip(factors).enumerate() {
            // SAFETY: each row belongs to one column of one block.
            let mut own = unsafe { out.share(self.rows[col]..self.rows[col] + 1, 0..size) };
            with_simd!(simd => scale(simd, own.row(0), values, factor));
        }
    }

    /// Calls `each` with every score of a block, and with its entry of `per_score`.
    fn update<T: Copy>(
        &self,
        scores: &mut Turned,
        (keys, cols): &(Range<usize>, Range<usize>),
        PerScore { values, strides }: PerScore<T>,
        each: impl Fn(&mut f32, T),
    ) {
        let cols = cols.start..self.columns.len();
        let offset =
            |(query, head)| self.example * strides[0] + head * strides[1] + query * strides[2];
        let offsets: Vec<usize> = cols.clone().map(|col| offset(self.place(col))).collect();
        let is_uniform = offsets.iter().all(|&offset| offset == offsets[0]);
        for (row, key) in scores.0.chunks_mut(COLUMNS).zip(keys.clone()) {
            let (row, values) = (row[cols.clone()].iter_mut(), &values[key * strides[3]..]);
            if is_uniform {
                let value = values[offsets[0]];
                row.for_each(|score| each(score, value));
            } else {
                row.zip(&offsets).for_each(|(score, &offset)| each(score, values[offset]));
            }
        }
    }

    /// The scores of a block, which are −∞ where they are hidden.
    fn score(
        &self,
        scores: &mut Turned,
        q: &Turned,
        block @ (keys, cols): &(Range<usize>, Range<usize>),
    ) {
        let (size, [k, _]) = (self.all.size, self.keys_and_values());
        let out = scores.out(keys.len(), cols);
        multiply(
            out,
            k.part(keys.clone(), 0..size),
            q.panels(size, cols),
            false,
            Ahead::Rows,
            &mut [],
        );
        if let Some(bias) = self.all.bias {
            self.update(scores, block, bias, |score, bias| *score += bias);
        }
        if let Some(allowed) = self.all.allowed {
            let hide =
                |score: &mut f32, is| *score = if is == 0 { f32::NEG_INFINITY } else { *score };
            self.update(scores, block, allowed, hide);
        }
        if self.blind_to(keys.end - 1) > 0 {
            for (row, key) in scores.0.chunks_mut(COLUMNS).zip(keys.clone()) {
                row[cols.start..self.blind_to(key)].fill(f32::NEG_INFINITY);
            }
        }
    }

    fn drop_out(&self, weights: &mut Turned, block: &(Range<usize>, Range<usize>)) {
        if let Some((kept, factor)) = self.all.kept {
            self.update(weights, block, kept, |x, is| *x = if is == 0 { 0.0 } else { *x * factor });
        }
    }

    fn scale(&self) -> f32 {
        (self.all.size as f64).sqrt().recip() as f32
    }

    fn forward(&self, [out, statistics]: &[MatrixMut; 2]) {
        let (all, [_, v]) = (self.all, self.keys_and_values());
        let q = self.gather(all.operands[0], all.size, self.scale()).turned;
        let (mut scores, mut sums) = (Turned::new(KEYS), Turned::new(all.value_size));
        let mut running = Running { most: [f32::NEG_INFINITY; COLUMNS], total: [0.0; COLUMNS] };
        sums.0.fill(0.0);
        for block @ (keys, cols) in &Vec::from_iter(self.key_blocks()) {
            self.score(&mut scores, &q, block);
            let rows = &mut scores.0[..keys.len() * COLUMNS];
            with_simd!(simd => running.admit(simd, rows, &mut sums.0, cols.clone()));
            self.drop_out(&mut scores, block);
            let values = v.part(keys.clone(), 0..all.value_size).transposed();
            let weights = scores.panels(keys.len(), cols);
            multiply(sums.out(all.value_size, cols), values, weights, true, Ahead::Rows, &mut []);
        }
        let is_masked = all.allowed.is_some() || all.bias.is_some();
        let factors =
            running.total.map(|total| if is_masked && total == 0.0 { 0.0 } else { total.recip() });
        self.scatter(out, &sums, &factors);
        for (col, (most, factor)) in
            running.most.into_iter().zip(factors).take(self.columns.len()).enumerate()
        {
            // SAFETY: each row belongs to one column of one block.
            let mut own = unsafe { statistics.share(self.rows[col]..self.rows[col] + 1, 0..2) };
            own.row(0)
                .copy_from_slice(&[if most == f32::NEG_INFINITY { 0.0 } else { most }, factor]);
        }
    }

    fn backward(
        &self,
        dq: &MatrixMut,
        [dk, dv]: [&mut MatrixMut; 2],
        [out, statistics, dy]: [&[f32]; 3],
    ) {
        let (&Attention { size, value_size, .. }, [k, v]) = (self.all, self.keys_and_values());
        [out, dy].iter().for_each(|all| self.prefetch(all.as_ptr(), value_size));
        let q = self.gather(self.all.operands[0], size, self.scale());
        let mut known =
            Known { most: [0.0; COLUMNS], factor: [0.0; COLUMNS], mean: [0.0; COLUMNS] };
        for (col, row) in (0..self.columns.len()).map(|col| (col, self.rows[col])) {
            (known.most[col], known.factor[col]) = (statistics[2 * row], statistics[2 * row + 1]);
            let [y, dy] = [out, dy].map(|all| &all[row * value_size..][..value_size]);
            known.mean[col] = with_simd!(simd => dot(simd, y, dy));
        }
        let dy = self.gather(dy, value_size, 1.0);
        let (mut weights, mut pulled, mut sums) =
            (Turned::new(KEYS), Turned::new(KEYS), Turned::new(size));
        sums.0.fill(0.0);
        for block @ (keys, cols) in &Vec::from_iter(self.key_blocks()) {
            let (len, real) = (keys.len(), &(cols.start..self.columns.len()));
            self.score(&mut weights, &q.turned, block);
            let values = v.part(keys.clone(), 0..value_size);
            multiply(
                pulled.out(len, cols),
                values,
                dy.turned.panels(value_size, cols),
                false,
                Ahead::Rows,
                &mut [],
            );
            self.drop_out(&mut pulled, block);
            let rows = &mut weights.0[..len * COLUMNS];
            with_simd!(simd => known.pull(simd, rows, &mut pulled.0, cols.clone()));
            self.drop_out(&mut weights, block);
            multiply(
                dv.part(keys.clone(), 0..value_size),
                weights.view(len, real),
                dy.panels(real),
                true,
                Ahead::Rows,
                &mut [],
            );
            multiply(
                dk.part(keys.clone(), 0..size),
                pulled.view(len, real),
                q.panels(real),
                true,
                Ahead::Rows,
                &mut [],
            );
            let turned = k.part(keys.clone(), 0..size).transposed();
            multiply(
                sums.out(size, cols),
                turned,
                pulled.panels(len, cols),
                true,
                Ahead::Rows,
                &mut [],
            );
        }
        self.scatter(dq, &sums, &[self.scale(); COLUMNS]);
    }
}

#[inline(always)]
fn scale<S: Simd>(simd: S, out: &mut [f32], values: &[f32], factor: f32) {
    for_spans(simd, values.len(), inlined!(|at: Span<S>| at.store(out, at.load(values) * factor)));
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    sum_spans(simd, a.len(), inlined!(|at: Span<S>| at.load(a) * at.load(b)))
}
