//! Links that keep running sums or averages of each element.

use gradlo_core::{Tensor, Tree};

use crate::{Hyper, PerParam, Transform, Update};

/// Moves an average towards `x`.
pub(super) fn blend(average: &Tensor, x: &Tensor, decay: &Tensor) -> Tensor {
    decay * average + (1 - decay) * x
}

/// What an average that started at zero falls short by, after `steps`.
fn bias(decay: &Tensor, steps: &Tensor) -> Tensor {
    1 - decay.pow(steps.cast(decay.dtype()))
}

/// Moves an average of the updates on, and returns it without its bias. With `nesterov` it looks
/// one step ahead.
pub(super) fn first_moment(
    average: &mut Tensor,
    g: &Tensor,
    decay: &Hyper,
    steps: &Tensor,
    nesterov: bool,
) -> Tensor {
    let decay = decay.like(g);
    *average = blend(average, g, &decay);
    match nesterov {
        true => {
            blend(&(&*average / bias(&decay, &(steps + 1))), &(g / bias(&decay, steps)), &decay)
        }
        false => &*average / bias(&decay, steps),
    }
}

/// `velocity ← momentum · velocity + g`, which is then the update, as in Optax and PyTorch.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Momentum {
    momentum: Hyper,
    velocity: PerParam,
    is_nesterov: bool,
}

impl Momentum {
    /// The link with this setting.
    #[track_caller]
    pub fn new(momentum: f64) -> Self {
        Self { momentum: Hyper::share(momentum), velocity: PerParam::default(), is_nesterov: false }
    }

    /// Makes the update `g + momentum · velocity`.
    #[must_use]
    pub fn nesterov(self) -> Self {
        Self { is_nesterov: true, ..self }
    }
}

impl Transform for Momentum {
    const NAME: &'static str = "momentum";

    fn start(&mut self, updates: &[Update]) {
        self.velocity = PerParam::zeros(updates);
    }

    fn apply(&mut self, updates: &mut [Update]) {
        for (Update { value, .. }, velocity) in updates.iter_mut().zip(&mut *self.velocity) {
            let momentum = self.momentum.like(value);
            *velocity = &momentum * &*velocity + &*value;
            *value =
                if self.is_nesterov { momentum * &*velocity + &*value } else { velocity.clone() };
        }
    }
}

/// `m / (√v + epsilon)`, for averages of `g` and `g²` that forget by `beta1` and `beta2` and are
/// freed of their bias. The defaults are 1e-8, 0.9 and 0.999.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Adam {
    beta1: Hyper,
    beta2: Hyper,
    epsilon: Hyper,
    steps: Tensor,
    first: PerParam,
    second: PerParam,
    is_nesterov: bool,
}

impl Default for Adam {
    fn default() -> Self {
        Self {
            beta1: Hyper::share(0.9),
            beta2: Hyper::share(0.999),
            epsilon: Hyper::new(1e-8),
            steps: 0.into(),
            first: PerParam::default(),
            second: PerParam::default(),
            is_nesterov: false,
        }
    }
}

impl Adam {
    /// Lets `m` look one step ahead, which makes it NAdam.
    #[must_use]
    pub fn nesterov(self) -> Self {
        Self { is_nesterov: true, ..self }
    }
}

impl Transform for Adam {
    const NAME: &'static str = "adam";

    fn start(&mut self, updates: &[Update]) {
        (self.first, self.second) = (PerParam::zeros(updates), PerParam::zeros(updates));
    }

    fn apply(&mut self, updates: &mut [Update]) {
        self.steps += 1;
        for (at, Update { value, .. }) in updates.iter_mut().enumerate() {
            let first = first_moment(
                &mut self.first[at],
                value,
                &self.beta1,
                &self.steps,
                self.is_nesterov,
            );
            let beta2 = self.beta2.like(value);
            self.second[at] = blend(&self.second[at], &value.square(), &beta2);
            let second = &self.second[at] / bias(&beta2, &self.steps);
            *value = first / (second.sqrt() + self.epsilon.like(value));
        }
    }
}

/// `g / √(v + epsilon)`, for an average of `g²` that forgets by `decay`. The defaults are 1e-8 and
/// 0.9.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Rms {
    decay: Hyper,
    epsilon: Hyper,
    second: PerParam,
}

impl Default for Rms {
    fn default() -> Self {
        Self { decay: Hyper::share(0.9), epsilon: Hyper::new(1e-8), second: PerParam::default() }
    }
}

impl Transform for Rms {
    const NAME: &'static str = "rms";

    fn start(&mut self, updates: &[Update]) {
        self.second = PerParam::zeros(updates);
    }

    fn apply(&mut self, updates: &mut [Update]) {
        for (Update { value, .. }, second) in updates.iter_mut().zip(&mut *self.second) {
            *second = blend(second, &value.square(), &self.decay.like(value));
            *value *= (&*second + self.epsilon.like(value)).rsqrt();
        }
    }
}

/// `g / √(s + epsilon)`, for the sum of 0.1 and all `g²` so far. The default is 1e-7.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Adagrad {
    epsilon: Hyper,
    sum: PerParam,
}

impl Default for Adagrad {
    fn default() -> Self {
        Self { epsilon: Hyper::new(1e-7), sum: PerParam::default() }
    }
}

impl Transform for Adagrad {
    const NAME: &'static str = "adagrad";

    fn start(&mut self, updates: &[Update]) {
        self.sum = PerParam::new(updates, |update| update.param.full_like(0.1));
    }

    fn apply(&mut self, updates: &mut [Update]) {
        for (Update { value, .. }, sum) in updates.iter_mut().zip(&mut *self.sum) {
            *sum += value.square();
            *value *= (&*sum + self.epsilon.like(value)).rsqrt();
        }
    }
}

/// The sign of `beta1 · m + (1 − beta1) · g`, for an average of `g` that forgets by `beta2`. The
/// defaults are 0.9 and 0.99.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Lion {
    beta1: Hyper,
    beta2: Hyper,
    first: PerParam,
}

impl Default for Lion {
    fn default() -> Self {
        Self { beta1: Hyper::share(0.9), beta2: Hyper::share(0.99), first: PerParam::default() }
    }
}

impl Transform for Lion {
    const NAME: &'static str = "lion";

    fn start(&mut self, updates: &[Update]) {
        self.first = PerParam::zeros(updates);
    }

    fn apply(&mut self, updates: &mut [Update]) {
        for (Update { value, .. }, first) in updates.iter_mut().zip(&mut *self.first) {
            let direction = blend(first, value, &self.beta1.like(value)).sign();
            *first = blend(first, value, &self.beta2.like(value));
            *value = direction;
        }
    }
}
