//! Choosing parts of a tree by their paths.

use std::fmt;
use std::sync::Arc;

use wildmatch::WildMatch;

use crate::Tensor;

/// Which parameters or layers something applies to. A pattern of paths, in which `*` stands for any
/// text, converts into it, and so does a list of patterns. `!` takes all the others.
///
/// A pattern that matches nothing is a mistake, so that a misspelt name cannot pass unnoticed.
///
/// ```
/// # use gradlo::prelude::*;
/// let mut model = [0, 1].map(|seed| Linear::new(&mut Rng::new(seed), 4, 4));
/// model.freeze(!Select::from(["1.*", "*.bias"]));
/// assert!(model[0].weight.is_frozen() && !model[1].weight.is_frozen());
/// ```
#[derive(Clone)]
pub struct Select {
    test: Test,
    is_inverted: bool,
}

#[derive(Clone)]
enum Test {
    Patterns(Vec<String>),
    Function(Arc<Chooser>),
}

type Chooser = dyn Fn(&str, &Tensor) -> bool + Send + Sync;

impl Select {
    /// Those for whose path and tensor `test` holds. A layer is judged by its weight.
    pub fn new(test: impl Fn(&str, &Tensor) -> bool + Send + Sync + 'static) -> Self {
        Self { test: Test::Function(Arc::new(test)), is_inverted: false }
    }

    /// Those with two or more axes: no biases, and no gains of norms. In layers that are stacked
    /// for `scan` those have two as well, so choose by path there.
    pub fn matrices() -> Self {
        Self::new(|_, tensor| tensor.ndim() > 1)
    }

    /// Whether each candidate is chosen. Panics, in the name of `operation`, if a pattern matches
    /// none of them.
    #[track_caller]
    #[doc(hidden)]
    pub fn among<'a>(
        &self,
        operation: &str,
        candidates: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Vec<bool> {
        let candidates: Vec<_> = candidates.into_iter().collect();
        let mut chosen = vec![false; candidates.len()];
        match &self.test {
            Test::Function(test) => chosen = candidates.iter().map(|c| test(c.0, c.1)).collect(),
            Test::Patterns(patterns) => {
                for pattern in patterns {
                    let (matcher, mut is_used) = (WildMatch::new(pattern), false);
                    for (chosen, (path, _)) in chosen.iter_mut().zip(&candidates) {
                        let matches = matcher.matches(path);
                        (*chosen, is_used) = (*chosen || matches, is_used || matches);
                    }
                    assert!(
                        is_used,
                        "{operation}: {pattern:?} matches no path. It must match a whole one, \
                         with * for any text. The first paths are {:?}",
                        candidates.iter().take(8).map(|c| c.0).collect::<Vec<_>>()
                    );
                }
            }
        }
        chosen.into_iter().map(|chosen| chosen != self.is_inverted).collect()
    }
}

impl<S: AsRef<str>> From<&[S]> for Select {
    fn from(patterns: &[S]) -> Self {
        let patterns = patterns.iter().map(|pattern| pattern.as_ref().into()).collect();
        Self { test: Test::Patterns(patterns), is_inverted: false }
    }
}

impl<S: AsRef<str>, const N: usize> From<[S; N]> for Select {
    fn from(patterns: [S; N]) -> Self {
        patterns[..].into()
    }
}

impl<S: AsRef<str>> From<Vec<S>> for Select {
    fn from(patterns: Vec<S>) -> Self {
        patterns[..].into()
    }
}

macro_rules! from_text {
    ($($text:ty),*) => {$(
        impl From<$text> for Select {
            fn from(pattern: $text) -> Self {
                [pattern].into()
            }
        }
    )*};
}
from_text!(&str, String, &String);

impl std::ops::Not for Select {
    type Output = Self;

    fn not(self) -> Self {
        Self { is_inverted: !self.is_inverted, ..self }
    }
}

impl fmt::Debug for Select {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let not = if self.is_inverted { "!" } else { "" };
        match &self.test {
            Test::Patterns(patterns) => write!(f, "{not}{patterns:?}"),
            Test::Function(_) => write!(f, "{not}Select::new(…)"),
        }
    }
}
