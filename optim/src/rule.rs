//! An update rule: its chain, and what stands around that.

use gradlo_core::Select;

use crate::chain::{Chain, Link, choose};
use crate::transform::set_hyper;
use crate::transforms::{ClipNorm, ClipValue, Momentum, Scale, WeightDecay};
use crate::{Hyper, Schedule, Transform, Update};

/// How gradients become steps. Start from [`adamw`](crate::adamw) or one of its siblings, or chain
/// [`transforms`](crate::transforms) yourself.
///
/// Whatever the order of the calls, gradients are accumulated, clipped, sent through the chain, and
/// then scaled by the rate and its schedule.
///
/// ```
/// # use gradlo::prelude::*;
/// let rule = adamw(3e-4)
///     .betas(0.9, 0.95)
///     .weight_decay(0.1)
///     .weight_decay_for(!Select::matrices(), 0.0)
///     .clip_norm(1.0)
///     .schedule(Schedule::warmup(100).then(Schedule::cosine(900, 0.1)));
/// let optimizer = Optimizer::new(&Linear::new(&mut Rng::new(0), 4, 4), rule);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Rule {
    pub(crate) learning_rate: Hyper,
    pub(crate) schedule: Schedule,
    pub(crate) accumulate: usize,
    pub(crate) skips: bool,
    clips: Chain,
    chain: Chain,
    scales: Chain,
    /// The rates of weight decay. The last that chooses a parameter holds for it.
    decays: Vec<(Select, Hyper)>,
    /// How many links of the chain come before the decay, if not all.
    decay_at: Option<usize>,
}

impl Rule {
    /// A rule with an empty chain, which is plain gradient descent.
    #[track_caller]
    pub fn new(learning_rate: f64) -> Self {
        Self {
            learning_rate: Hyper::new(learning_rate),
            schedule: Schedule::constant(),
            accumulate: 1,
            skips: false,
            clips: Chain::default(),
            chain: Chain::default(),
            scales: Chain::default(),
            decays: Vec::new(),
            decay_at: None,
        }
    }

    /// Adds a link to the chain.
    pub fn then(mut self, transform: impl Transform) -> Self {
        self.chain.0.push(Link::new(transform, None));
        self
    }

    /// Adds a link that only the chosen parameters go through.
    pub fn then_for(mut self, which: impl Into<Select>, transform: impl Transform) -> Self {
        self.chain.0.push(Link::new(transform, Some(which.into())));
        self
    }

    /// Changes the setting of a link by the name of its field, such as `"decay"`.
    #[track_caller]
    pub fn set(mut self, name: &str, value: f64) -> Self {
        set_hyper(&mut self.chain, name, value);
        self
    }

    /// How slowly the two averages of Adam or Lion forget.
    #[track_caller]
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        self.set("beta1", beta1).set("beta2", beta2)
    }

    /// What keeps a divisor from zero.
    #[track_caller]
    pub fn epsilon(self, epsilon: f64) -> Self {
        self.set("epsilon", epsilon)
    }

    /// Adds [`Momentum`] to the chain, or changes the momentum that it has.
    #[track_caller]
    pub fn momentum(self, momentum: f64) -> Self {
        let settings = gradlo_core::Tree::named_parts::<Hyper>(&self.chain);
        let has = |name| settings.iter().any(|(path, _)| path.ends_with(name));
        let has_one = has(".momentum");
        assert!(has_one || !has(".beta1"), "momentum: this rule has its own: set it with betas");
        if has_one { self.set("momentum", momentum) } else { self.then(Momentum::new(momentum)) }
    }

    /// Adds `rate` times each parameter to its update. Each rule says where in its chain; in one of
    /// your own it is at the end.
    #[track_caller]
    pub fn weight_decay(mut self, rate: f64) -> Self {
        if self.decays.is_empty() {
            self.decays.push(("*".into(), Hyper::new(rate)));
        }
        self.decays[0].1 = Hyper::new(rate);
        self
    }

    /// Gives the chosen parameters another rate of weight decay, which may be 0.
    #[track_caller]
    pub fn weight_decay_for(self, which: impl Into<Select>, rate: f64) -> Self {
        let mut rule = if self.decays.is_empty() { self.weight_decay(0.0) } else { self };
        rule.decays.push((which.into(), Hyper::new(rate)));
        rule
    }

    /// Puts the weight decay after the links so far.
    pub(crate) fn decay_here(self) -> Self {
        Self { decay_at: Some(self.chain.0.len()), ..self }
    }

    /// Multiplies the learning rate of the chosen parameters by `factor`.
    #[track_caller]
    pub fn scale_rate(mut self, which: impl Into<Select>, factor: f64) -> Self {
        self.scales.0.push(Link::new(Scale::new(factor), Some(which.into())));
        self
    }

    /// Clips the gradients by [`ClipNorm`].
    #[track_caller]
    pub fn clip_norm(mut self, max_norm: f64) -> Self {
        self.clips.0.push(Link::new(ClipNorm::new(max_norm), None));
        self
    }

    /// Clips the gradients by [`ClipValue`].
    #[track_caller]
    pub fn clip_value(mut self, max_value: f64) -> Self {
        self.clips.0.push(Link::new(ClipValue::new(max_value), None));
        self
    }

    /// Multiplies the learning rate by a factor that follows the number of steps taken.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Takes a step only at every `count`-th update, with the mean of their gradients.
    #[track_caller]
    pub fn accumulate(self, count: usize) -> Self {
        assert!((1..1 << 31).contains(&count), "accumulate: {count} is no number of updates");
        Self { accumulate: count, ..self }
    }

    /// Ignores an update whose gradients hold NaN or an infinity, and
    /// [counts](crate::Optimizer::skipped) it.
    pub fn skip_non_finite(self) -> Self {
        Self { skips: true, ..self }
    }

    /// All links in their order, with state for these parameters.
    #[track_caller]
    pub(crate) fn start(self, updates: &[Update]) -> Chain {
        let (mut decays, mut free) = (Vec::new(), vec![true; updates.len()]);
        for (at, (which, rate)) in self.decays.into_iter().enumerate().rev() {
            let mut link = Link::new(WeightDecay { weight_decay: rate.clone() }, None);
            link.chosen = choose(&which, updates);
            for (chosen, free) in link.chosen.iter_mut().zip(&mut free) {
                (*chosen, *free) = (*chosen && *free, *free && !*chosen);
            }
            if at > 0 {
                link.name_its_group(updates);
            }
            // The general rate stays even at 0, so that it can be set later.
            if at == 0 || rate.tensor().item::<f64>().is_ok_and(|rate| rate > 0.0) {
                decays.insert(0, link);
            }
        }
        let mut links = self.chain.0;
        let at = self.decay_at.unwrap_or(links.len());
        links.splice(at..at, decays);
        let mut chain = Chain([self.clips.0, links, self.scales.0].concat());
        chain.start(updates);
        chain
    }
}
