//! Arithmetic on the elements of several arrays, with several results, in one pass over memory.

use crate::scratch::Scratch;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};
use crate::threads::VALUES_PER_TASK;
use crate::{Threads, pieces};

/// The elements that each step takes at a time. All steps' values stay in the first-level cache.
const BLOCK: usize = 256;

/// A value of a formula. Operands are earlier steps, by their index.
#[derive(Clone, Copy, Hash)]
#[allow(missing_docs)]
pub enum Step {
    /// The source at this index.
    Load(usize),
    Add(usize, usize),
    Subtract(usize, usize),
    Multiply(usize, usize),
    Divide(usize, usize),
    Negate(usize),
    Sqrt(usize),
    Rsqrt(usize),
}

/// Where a step's values come from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// An array, or one number for all elements.
    Values(&'a [f32]),
    /// What the output at this index held before.
    Output(usize),
}

/// A formula with the arrays that it is applied to, which are equally long.
pub struct Formula<'a> {
    /// In their order.
    pub steps: &'a [Step],
    /// What the steps load.
    pub sources: Vec<Source<'a>>,
    /// Each with the step whose value it gets.
    pub outputs: Vec<(usize, &'a mut [f32])>,
}

/// Applies all formulas.
pub fn apply(formulas: Vec<Formula>, threads: Threads) {
    let (mut shared, mut tasks, mut total) = (Vec::new(), Vec::new(), 0);
    for Formula { steps, sources, mut outputs } in formulas {
        total += outputs[0].1.len();
        for range in pieces(0..outputs[0].1.len(), VALUES_PER_TASK / 2) {
            let parts = outputs.iter_mut().map(|(step, rest)| {
                (*step, rest.split_off_mut(..range.len()).expect("they are equally long"))
            });
            tasks.push((shared.len(), range.start, Vec::from_iter(parts)));
        }
        shared.push((steps, sources));
    }
    threads.at_most(total / VALUES_PER_TASK).for_each_of(tasks, &|_,
                                                                  (
        formula,
        start,
        mut outputs,
    )| {
        let (steps, sources) = &shared[formula];
        with_simd!(simd => stretch(simd, steps, sources, start, &mut outputs));
    });
}

/// The outputs are the part of the arrays from `start` on.
#[inline(always)]
fn stretch<S: Simd>(
    simd: S,
    steps: &[Step],
    sources: &[Source],
    start: usize,
    outputs: &mut [(usize, &mut [f32])],
) {
    let mut values = Scratch::new(steps.len() * BLOCK);
    let (values, _) = values.as_chunks_mut::<BLOCK>();
    for block in pieces(0..outputs[0].1.len(), BLOCK) {
        for (index, &step) in steps.iter().enumerate() {
            let (earlier, [own, ..]) = values.split_at_mut(index) else {
                unreachable!("each has a block")
            };
            macro_rules! each {
                ($($operand:ident),* => $value:expr) => {{
                    $(let $operand = &earlier[$operand];)*
                    for_spans(simd, block.len().next_multiple_of(S::F32_LANES), inlined!(|at: Span<S>| {
                        $(let $operand = at.load($operand);)*
                        at.store(own, $value);
                    }));
                }};
            }
            match step {
                Step::Load(source) => match sources[source] {
                    Source::Values(&[number]) if block.start == 0 => {
                        each!(=> Vector::splat(simd, number))
                    }
                    Source::Values([_]) => {}
                    Source::Values(all) => copy(simd, own, &all[start..][block.clone()]),
                    Source::Output(at) => copy(simd, own, &outputs[at].1[block.clone()]),
                },
                Step::Add(a, b) => each!(a, b => a + b),
                Step::Subtract(a, b) => each!(a, b => a - b),
                Step::Multiply(a, b) => each!(a, b => a * b),
                Step::Divide(a, b) => each!(a, b => a / b),
                Step::Negate(a) => each!(a => a * -1.0),
                Step::Sqrt(a) => each!(a => a.sqrt()),
                Step::Rsqrt(a) => each!(a => Vector::splat(simd, 1.0) / a.sqrt()),
            }
        }
        for (step, out) in &mut *outputs {
            let (out, own) = (&mut out[block.clone()], &values[*step]);
            for_spans(simd, block.len(), inlined!(|at: Span<S>| at.store(out, at.load(own))));
        }
    }
}

#[inline(always)]
fn copy<S: Simd>(simd: S, out: &mut [f32], values: &[f32]) {
    let copy = inlined!(|at: Span<S>| {
        at.after(2 * BLOCK).prefetch(values);
        Span::whole(simd, at.start).store(out, at.load(values));
    });
    for_spans(simd, values.len(), copy);
}
