//! How the learning rate changes with the steps.

use std::f64::consts::PI;

use gradlo_core::functional::type_of;
use gradlo_core::{DType, Tensor, Tree, one_program};

/// A factor of the learning rate for each step, counted from 0. It is computed on the device.
///
/// ```
/// # use gradlo::prelude::*;
/// let schedule = Schedule::warmup(2).then(Schedule::linear(2, 1.0, 0.5));
/// assert_eq!(schedule.at(&Tensor::arange(6)).to_vec::<f32>()?, [0.0, 0.5, 1.0, 0.75, 0.5, 0.5]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[must_use]
pub struct Schedule {
    /// Each with the number of its steps. The last goes on for ever.
    pieces: Vec<(usize, Curve)>,
}

#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
enum Curve {
    Constant,
    Linear { from: f64, to: f64 },
    Cosine { to: f64 },
    Step { factor: f64 },
    Milestones { steps: Vec<usize>, factor: f64 },
}

impl Schedule {
    /// Always 1.
    pub fn constant() -> Self {
        Self { pieces: vec![(0, Curve::Constant)] }
    }

    /// A straight line over `steps`, which then stays at `to`.
    #[track_caller]
    pub fn linear(steps: usize, from: f64, to: f64) -> Self {
        Self::of(steps, &[from, to], Curve::Linear { from, to })
    }

    /// A straight line from 0 to 1.
    #[track_caller]
    pub fn warmup(steps: usize) -> Self {
        Self::linear(steps, 0.0, 1.0)
    }

    /// Half a cosine from 1 over `steps`, which then stays at `to`.
    #[track_caller]
    pub fn cosine(steps: usize, to: f64) -> Self {
        Self::of(steps, &[to], Curve::Cosine { to })
    }

    /// 1, and `factor` times as much after `every` steps, again and again.
    #[track_caller]
    pub fn step(every: usize, factor: f64) -> Self {
        assert!(every > 0, "Schedule::step: it cannot change every 0 steps");
        Self::of(every, &[factor], Curve::Step { factor })
    }

    /// 1, and `factor` times as much from each of `steps` on.
    #[track_caller]
    pub fn milestones(steps: impl Into<Vec<usize>>, factor: f64) -> Self {
        let steps = steps.into();
        Self::of(
            steps.iter().copied().max().unwrap_or(0),
            &[factor],
            Curve::Milestones { steps, factor },
        )
    }

    #[track_caller]
    fn of(steps: usize, factors: &[f64], curve: Curve) -> Self {
        assert!(
            factors.iter().all(|factor| (0.0..f64::INFINITY).contains(factor)),
            "Schedule: the factors {factors:?} must be finite, and not negative"
        );
        Self { pieces: vec![(steps, curve)] }
    }

    /// This schedule for its steps, and then `next` from its own step 0.
    #[track_caller]
    pub fn then(mut self, next: Self) -> Self {
        assert!(
            !matches!(self.pieces.last(), Some((_, Curve::Constant | Curve::Step { .. }))),
            "Schedule::then: a constant or step schedule never ends. To hold the rate for some \
             steps, use Schedule::linear(steps, 1.0, 1.0)"
        );
        self.pieces.extend(next.pieces);
        self
    }

    /// The f32 factors at integer `steps`.
    #[track_caller]
    pub fn at(&self, steps: &Tensor) -> Tensor {
        assert!(steps.dtype().is_integer(), "Schedule::at: {} are not integers", type_of(steps));
        one_program!(self.factor(&steps.cast(DType::I32), DType::F32))
    }

    pub(crate) fn factor(&self, steps: &Tensor, dtype: DType) -> Tensor {
        let limited = |count: usize| count.min(i32::MAX as usize);
        let (mut factor, mut start) = (steps.ones_like().cast(dtype), 0usize);
        for (len, curve) in &self.pieces {
            let own = steps - limited(start);
            let share = || match len {
                0 => own.ones_like().cast(dtype),
                _ => (own.cast(dtype) / *len).minimum(1),
            };
            let power =
                |factor: f64, times: Tensor| share().full_like(factor).pow(times.cast(dtype));
            let value = match curve {
                Curve::Constant => share(),
                Curve::Linear { from, to } => *from + (to - from) * share(),
                Curve::Cosine { to } => *to + (1.0 - to) / 2.0 * (1 + (PI * share()).cos()),
                Curve::Step { factor } => power(*factor, own.floor_divide(limited(*len))),
                Curve::Milestones { steps, factor } => {
                    let passed =
                        steps.iter().map(|&step| own.greater_equal(limited(step)).cast(DType::I32));
                    power(*factor, passed.fold(own.zeros_like(), |a, b| a + b))
                }
            };
            factor = own.greater_equal(0).select(value, factor);
            start = start.saturating_add(*len);
        }
        factor
    }
}
