//! Arithmetic on the elements of several arrays, with several results, in one pass over memory.

use crate::scratch::Scratch;
use crate::simd::{Simd, Span, Vector, prefetch, prefetch_to_write, with_simd};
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

fn instructions(steps: &[Step], results: &[usize]) -> Vec<Instruction> {
    let (mut all, mut is_read) = (Vec::<Instruction>::new(), vec![false; steps.len()]);
    for (index, &step) in steps.iter().enumerate() {
        assert!(step.operands().into_iter().flatten().all(|at| at < index));
        // A result that is only a load is copied, as its array may be written before it is.
        let copy = results.contains(&index).then_some([index; 2]);
        let Some([a, b]) = step.operands().or(copy) else { continue };
        let held = all.last().map(|last| last.index);
        let is_swapped = held == Some(b) && a != b;
        let (first, other) =
            if is_swapped { (None, a) } else { (Some(a).filter(|_| held != Some(a)), b) };
        first.into_iter().chain([other]).for_each(|at| is_read[at] = true);
        all.push(Instruction { index, step, first, other, is_swapped, is_stored: false });
    }
    results.iter().for_each(|&at| is_read[at] = true);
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
    let lengths = Vec::from_iter(formulas.iter().map(|formula| formula.outputs[0].1.len()));
    let (mut shared, mut tasks, total) = (Vec::new(), Vec::new(), lengths.iter().sum::<usize>());
    for Formula { steps, sources, mut outputs } in formulas {
        let program = instructions(steps, &Vec::from_iter(outputs.iter().map(|output| output.0)));
        for range in pieces(0..outputs[0].1.len(), VALUES_PER_TASK / 2) {
            let parts = outputs.iter_mut().map(|(step, rest)| {
                (*step, rest.split_off_mut(..range.len()).expect("they are equally long"))
            });
            tasks.push((shared.len(), range.start, Vec::from_iter(parts)));
        }
        shared.push((steps, program, sources));
    }
    // A core gets the rows of each gradient that it has made.
    tasks.sort_by_key(|task| task.1 * threads.limit() / lengths[task.0]);
    threads.at_most(total / VALUES_PER_TASK).for_each_of(tasks, &|_, task| {
        let (formula, start, mut outputs) = task;
        let (steps, program, sources) = &shared[formula];
        with_simd!(simd => stretch(simd, (steps, program), sources, start, &mut outputs));
    });
}

/// Where a block of a step's values lies: in its slot, or in an array.
#[derive(Clone, Copy)]
struct Place {
    start: *const f32,
    /// All ones for an array, and else zero.
    mask: usize,
}

impl Place {
    #[inline(always)]
    fn at(self, offset: usize) -> *const f32 {
        self.start.wrapping_add(offset & self.mask)
    }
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
    let outputs = Vec::from_iter(outputs.iter_mut().map(|(step, out)| (*step, out.as_mut_ptr())));
    let (mut slots, mut arrays) = (Scratch::new(steps.len() * size), Vec::new());
    for (index, (step, slot)) in steps.iter().zip(slots.chunks_mut(size)).enumerate() {
        let Step::Load(source) = *step else { continue };
        match sources[source] {
            Source::Values(&[number]) => slot.fill(number),
            Source::Values(all) => arrays.push((index, all[start..][..len].as_ptr(), false)),
            Source::Output(at) => arrays.push((index, outputs[at].1.cast_const(), true)),
        }
    }
    let slots = slots.as_mut_ptr();
    let slot = |step: usize| slots.wrapping_add(step * size);
    let mut places = Vec::from_iter((0..steps.len()).map(|at| Place { start: slot(at), mask: 0 }));
    arrays.iter().for_each(|&(index, start, _)| places[index] = Place { start, mask: usize::MAX });
    for offset in (0..len).step_by(size) {
        let count = size.min(len - offset);
        for &(index, array, is_written) in &arrays {
            let block = array.wrapping_add(offset);
            let lines = (0..size / 16).map(|line| block.wrapping_add(AHEAD + 16 * line));
            match is_written {
                true => lines.for_each(prefetch_to_write),
                false => lines.for_each(prefetch),
            }
            if count < size {
                // SAFETY: the array has `len` values, and the slot has room for a block.
                unsafe { slot(index).copy_from_nonoverlapping(block, count) };
                places[index] = Place { start: slot(index), mask: 0 };
            }
        }
        // SAFETY: each place has a whole block, and the slots have one for each step.
        unsafe { run(simd, program, (&places, offset), slots) };
        for &(step, out) in &outputs {
            // SAFETY: the output has `len` values, and a result is in its slot.
            unsafe {
                match count == size {
                    true => {
                        for at in 0..VECTORS {
                            let at = Span::whole(simd, at * S::F32_LANES);
                            at.write(out.add(offset), at.read(slot(step)));
                        }
                    }
                    false => out.add(offset).copy_from_nonoverlapping(slot(step), count),
                }
            }
        }
    }
}

/// # Safety
/// A block can be read at the offset of each place, and written to the slot of each instruction.
#[inline(always)]
unsafe fn run<S: Simd>(
    simd: S,
    program: &[Instruction],
    (places, offset): (&[Place], usize),
    slots: *mut f32,
) {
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
            each!(places[first].at(offset), |_, x| x);
        }
        let other = places[other].at(offset);
        match step {
            Step::Load(_) => {}
            Step::Add(..) => each!(other, |a, b| a + b),
            Step::Multiply(..) => each!(other, |a, b| a * b),
            Step::Subtract(..) if is_swapped => each!(other, |b, a| a - b),
            Step::Subtract(..) => each!(other, |a, b| a - b),
            Step::Divide(..) if is_swapped => each!(other, |b, a| a / b),
            Step::Divide(..) => each!(other, |a, b| a / b),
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
