//! All checkpoints of a storage: which there are, and which are kept.

use std::collections::{BTreeMap, BTreeSet};

use gradlo_core::Result;

use super::manifest::{self, DAMAGED, Failure, MANIFEST, Manifest};
use crate::Storage;

/// Which scores are good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Best {
    /// As of a loss.
    Lowest,
    /// As of an accuracy.
    Highest,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Keep {
    pub last: Option<usize>,
    pub every: Option<usize>,
    pub best: Option<(Best, usize)>,
}

/// The score, if any, of each step whose checkpoint is whole as far as is known.
pub(super) type Scores = BTreeMap<usize, Option<f64>>;

/// The steps that have this file.
fn having(names: &[String], wanted: &str) -> BTreeSet<usize> {
    let files = names.iter().filter_map(|name| manifest::parse(name));
    files.filter(|(_, file)| *file == wanted).map(|(step, _)| step).collect()
}

/// The steps that have a manifest, in rising order.
pub(super) fn committed(storage: &dyn Storage) -> Result<Vec<usize>> {
    Ok(having(&storage.list()?, MANIFEST).into_iter().collect())
}

pub(super) fn scores(storage: &dyn Storage) -> Result<Scores> {
    let (mut scores, names) = (Scores::new(), storage.list()?);
    for &step in having(&names, MANIFEST).difference(&having(&names, DAMAGED)) {
        match Manifest::read(storage, step) {
            Ok(manifest) => _ = scores.insert(step, manifest.score),
            Err(Failure::Damaged(_)) => {}
            Err(Failure::Other(error)) => return Err(error),
        }
    }
    Ok(scores)
}

/// The steps that have a score, the best first. Of equal ones the earlier is better.
pub(super) fn ranked(scores: &Scores, best: Best) -> Vec<usize> {
    let sign = if best == Best::Lowest { 1.0 } else { -1.0 };
    let mut scored: Vec<_> =
        scores.iter().filter_map(|(&step, &score)| Some((step, sign * score?))).collect();
    scored.sort_by(|a, b| a.1.total_cmp(&b.1));
    scored.into_iter().map(|(step, _)| step).collect()
}

impl Keep {
    /// The steps that no rule keeps. The latest always stays, and without a rule all do.
    pub fn surplus(self, scores: &Scores) -> Vec<usize> {
        let mut kept: BTreeSet<_> =
            scores.keys().rev().take(self.last.unwrap_or(1).max(1)).copied().collect();
        kept.extend(
            self.best
                .into_iter()
                .flat_map(|(best, count)| ranked(scores, best).into_iter().take(count)),
        );
        let is_kept = |step: usize| {
            self == Self::default()
                || kept.contains(&step)
                || self.every.is_some_and(|every| step.is_multiple_of(every))
        };
        scores.keys().copied().filter(|&step| !is_kept(step)).collect()
    }
}

/// Removes the checkpoints of these steps, and what saves that never ended have left behind. The
/// manifests go first, so that no checkpoint is ever there in part.
pub(super) fn remove(storage: &dyn Storage, steps: &[usize]) -> Result<()> {
    steps.iter().try_for_each(|&step| storage.delete(&manifest::name(step, MANIFEST)))?;
    let names = storage.list()?;
    let whole = having(&names, MANIFEST);
    let is_loose =
        |name: &&String| manifest::parse(name).is_some_and(|(step, _)| !whole.contains(&step));
    names.iter().filter(is_loose).try_for_each(|name| storage.delete(name))
}
