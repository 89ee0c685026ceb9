//! How the next token is chosen from its logits.

use gradlo_core::{DType, KeepDims, Rng, Tensor, Tree};

/// How the next token is chosen. The default is greedy.
#[derive(Clone, Debug, Default, Tree)]
#[tree(crate = gradlo_core)]
#[must_use]
pub struct Sampling {
    /// Tensors, so that a new seed or temperature compiles nothing.
    random: Option<(Rng, Tensor)>,
    top_k: Option<usize>,
    top_p: Option<Tensor>,
}

impl Sampling {
    /// Always the most likely token.
    pub fn greedy() -> Self {
        Self::default()
    }

    /// Draws from `softmax(logits / temperature)`. A temperature of 0 is greedy.
    #[track_caller]
    pub fn random(temperature: f64, seed: u64) -> Self {
        assert!(
            (0.0..f64::INFINITY).contains(&temperature),
            "Sampling: {temperature} is no temperature"
        );
        let temperature = temperature as f32;
        Self {
            random: (temperature > 0.0).then(|| (Rng::new(seed), temperature.into())),
            ..Self::default()
        }
    }

    /// Draws only from the `count` most likely tokens, and any that are as likely.
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: Some(count.max(1)), ..self }
    }

    /// Of those, draws only from the fewest whose probabilities add up to `share`.
    #[track_caller]
    pub fn top_p(self, share: f64) -> Self {
        assert!((0.0..=1.0).contains(&share), "Sampling: the share {share} is not in 0 to 1");
        Self { top_p: Some((share as f32).into()), ..self }
    }

    /// An i32 token for each vector of logits along the last axis.
    #[track_caller]
    pub fn choose(&mut self, logits: &Tensor) -> Tensor {
        let Some((rng, temperature)) = &mut self.random else { return logits.argmax(-1) };
        gradlo_core::one_program!({
            let logits = logits.cast(DType::F32);
            let mut logits = (&logits - logits.max_along(KeepDims(-1))) / &*temperature;
            let from = |logits: &Tensor, least: Tensor| {
                logits.less(least).select(f32::NEG_INFINITY, logits)
            };
            if let Some(count) = self.top_k.filter(|count| Some(count) < logits.shape().last()) {
                logits = from(&logits, logits.top_k(count).0.min_along(KeepDims(-1)));
            }
            if let Some(share) = &self.top_p {
                let sorted = logits.sort_descending(-1);
                let chances = sorted.softmax(-1);
                let is_needed = (chances.cumsum(-1) - chances).less(share);
                logits = from(&logits, is_needed.select(sorted, 0).min_along(KeepDims(-1)));
            }
            rng.categorical(&logits)
        })
    }
}
