//! Arithmetic on the elements of several arrays, with several results, in one pass over memory.

use crate::scratch::Scratch;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, prefetch, with_simd};
use crate::threads::VALUES_PER_TASK;
use crate::{Threads, pieces};

/// The vectors that each step takes at a time. They stay in registers for the next step.
const VECTORS: usize = 8;
/// How many elements ahead the arrays are fetched.
const AHEAD: usize = 512;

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
    Sign(usize),
    Sqrt(usize),
    Rsqrt(usize),
}

impl Step {
    /// The same one twice if it has only one, and none for a load.
    fn operands(self) -> Option<[usize; 2]> {
        match self {
            Self::Load(_) => None,
            Self::Add(a, b) | Self::Subtract(a, b) | Self::Multiply(a, b) | Self::Divide(a, b) => {
                Some([a, b])
            }
            Self::Negate(a) | Self::Sign(a) | Self::Sqrt(a) | Self::Rsqrt(a) => Some([a, a]),
        }
    }
}

/// Arithmetic on the registers, which hold one operand, and on the other in memory.
struct Instruction {
    index: usize,
    step: Step,
    /// What the registers take first, unless they hold it.
    first: Option<usize>,
    other: usize,
    /// Whether the registers hold the right operand.
    is_swapped: bool,
    /// Whether anything reads its value from memory.
    is_stored: bool,
}

fn instructions(steps: &[Step], results: impl Iterator<Item = usize>) -> Vec<Instruction> {
    let (mut all, mut is_read) = (Vec::<Instruction>::new(), vec![false; steps.len()]);
    for (index, &step) in steps.iter().enumerate() {
        let Some([a, b]) = step.operands() else { continue };
        let held = all.last().map(|last| last.index);
        let is_swapped = held == Some(b) && a != b;
        let (first, other) =
            if is_swapped { (None, a) } else { (Some(a).filter(|_| held != Some(a)), b) };
        first.into_iter().chain([other]).for_each(|at| is_read[at] = true);
        all.push(Instruction { index, step, first, other, is_swapped, is_stored: false });
    }
    results.for_each(|at| is_read[at] = true);
    all.iter_mut().for_each(|instruction| instruction.is_stored = is_read[instruction.index]);
    all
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
        let program = instructions(steps, outputs.iter().map(|output| output.0));
        for range in pieces(0..outputs[0].1.len(), VALUES_PER_TASK / 2) {
            let parts = outputs.iter_mut().map(|(step, rest)| {
                (*step, rest.split_off_mut(..range.len()).expect("they are equally long"))
            });
            tasks.push((shared.len(), range.start, Vec::from_iter(parts)));
        }
        shared.push((steps, program, sources));
    }
    threads.at_most(total / VALUES_PER_TASK).for_each_of(tasks, &|_,
                                                                  (
        formula,
        start,
        mut outputs,
    )| {
        let (steps, program, sources) = &shared[formula];
        with_simd!(simd => stretch(simd, (steps, program), sources, start, &mut outputs));
    });
}

/// The outputs are the part of the arrays from `start` on.
#[inline(always)]
fn stretch<S: Simd>(
    simd: S,
    (steps, program): (&[Step], &[Instruction]),
    sources: &[Source],
    start: usize,
    outputs: &mut [(usize, &mut [f32])],
) {
    let (len, size) = (outputs[0].1.len(), VECTORS * S::F32_LANES);
    let mut slots = Scratch::new(steps.len() * size);
    let mut arrays = Vec::new();
    for (index, (step, slot)) in steps.iter().zip(slots.chunks_mut(size)).enumerate() {
        match *step {
            Step::Load(source) => match sources[source] {
                Source::Values(&[number]) => slot.fill(number),
                array => arrays.push((index, array)),
            },
            _ => assert!(step.operands().into_iter().flatten().all(|at| at < index)),
        }
    }
    // A block of each step's values: in its slot, or for an array where it lies.
    let slots = slots.as_mut_ptr();
    let mut places =
        Vec::from_iter((0..steps.len()).map(|at| slots.wrapping_add(at * size).cast_const()));
    for block in pieces(0..len, size) {
        for &(index, array) in &arrays {
            let values = match array {
                Source::Values(all) => &all[start..][block.clone()],
                Source::Output(at) => &outputs[at].1[block.clone()],
            };
            (0..size).step_by(16).for_each(|at| prefetch(values.as_ptr().wrapping_add(AHEAD + at)));
            // A result that is only a load must not be read from an output that has been written.
            places[index] = if block.len() == size && outputs.iter().all(|output| output.0 != index)
            {
                values.as_ptr()
            } else {
                let slot = slots.wrapping_add(index * size);
                // SAFETY: the slot has room for a block, and nothing else refers to it now.
                unsafe { slot.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
                slot
            };
        }
        // SAFETY: each place has a whole block, and the slots have one for each step.
        unsafe { run(simd, program, &places, slots) };
        for (step, out) in &mut *outputs {
            let (out, from) = (&mut out[block.clone()], places[*step]);
            // SAFETY: a result's place is its slot.
            for_spans(
                simd,
                block.len(),
                inlined!(|at: Span<S>| at.store(out, unsafe { at.read(from) })),
            );
        }
    }
}

/// # Safety
/// A block can be read at each place, and written to the slot of each instruction.
#[inline(always)]
unsafe fn run<S: Simd>(simd: S, program: &[Instruction], places: &[*const f32], slots: *mut f32) {
    let (mut held, one) = ([Vector::splat(simd, 0.0); VECTORS], Vector::splat(simd, 1.0));
    for &Instruction { index, step, first, other, is_swapped, is_stored } in program {
        macro_rules! each {
            ($place:expr, |$own:pat_param, $other:pat_param| $value:expr) => {{
                let place = $place;
                for at in 0..VECTORS {
                    let $own = held[at];
                    // SAFETY: the caller's promise.
                    let $other = unsafe { Span::whole(simd, at * S::F32_LANES).read(place) };
                    held[at] = $value;
                }
            }};
        }
        if let Some(first) = first {
            each!(places[first], |_, x| x);
        }
        match step {
            Step::Load(_) => unreachable!("a load is no instruction"),
            Step::Add(..) => each!(places[other], |a, b| a + b),
            Step::Multiply(..) => each!(places[other], |a, b| a * b),
            Step::Subtract(..) if is_swapped => each!(places[other], |b, a| a - b),
            Step::Subtract(..) => each!(places[other], |a, b| a - b),
            Step::Divide(..) if is_swapped => each!(places[other], |b, a| a / b),
            Step::Divide(..) => each!(places[other], |a, b| a / b),
            Step::Negate(_) => each!(slots, |a, _| a * -1.0),
            Step::Sign(_) => {
                each!(slots, |a, _| a.greater(0.0).select(1.0, a.less(0.0).select(-1.0, a)))
            }
            Step::Sqrt(_) => each!(slots, |a, _| a.sqrt()),
            Step::Rsqrt(_) => each!(slots, |a, _| one / a.sqrt()),
        }
        if is_stored {
            for (at, value) in held.into_iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    Span::whole(simd, (index * VECTORS + at) * S::F32_LANES).write(slots, value)
                };
            }
        }
    }
}
