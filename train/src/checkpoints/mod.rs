//! Saves the state of a run in the background, and restores it.

mod crew;
mod manifest;
mod pieces;
mod shelf;

use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use crew::Crew;
use gradlo_core::{Error, ErrorKind, Result, Tree, Weights};
use manifest::{DAMAGED, Failure, MANIFEST, Manifest};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::to_raw_value;
pub use shelf::Best;
use shelf::{Keep, Scores};

use crate::{Folder, Storage};

/// The checkpoints of a run. Each holds all tensors of a tree, and any serde value of your own,
/// such as the place in the data. A kill at any moment leaves the last complete one whole.
///
/// A run can go on with any other mesh or number of processes. The plain numbers and settings of
/// the tree are not stored: they come from the program.
///
/// In a job, every process opens, saves, restores and removes, and each writes its share.
///
/// ```
/// # use gradlo::{prelude::*, train::Checkpoints};
/// # let folder = tempfile::tempdir()?;
/// let mut state = Tensor::from(0);
/// let mut checkpoints = Checkpoints::open(&folder)?.keep_last(3);
/// let start = checkpoints.restore::<()>(&mut state)?.map_or(0, |restored| restored.step);
/// for step in start + 1..=5 {
///     state += 1;
///     checkpoints.save(step, &state, &())?;
/// }
/// checkpoints.wait()?;
/// assert_eq!(checkpoints.steps()?, [3, 4, 5]);
/// # Ok::<(), gradlo::Error>(())
/// ```
pub struct Checkpoints {
    storage: Arc<dyn Storage>,
    crew: Crew,
    keep: Keep,
    /// It is `None` without the right to write.
    scores: Option<Scores>,
    /// The save that is under way.
    saving: Option<JoinHandle<Saved>>,
}

/// The scores after a save, and how it went.
type Saved = (Scores, Result<()>);

/// What a checkpoint holds besides its tensors.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restored<U> {
    /// The step that it was saved at.
    pub step: usize,
    /// Its score, if it has one.
    pub score: Option<f64>,
    /// Your own value.
    pub user: U,
}

impl Checkpoints {
    /// Opens a folder to save in, and keeps other runs from writing there. All checkpoints are
    /// kept, until a `keep_` method says which. Call it after `gradlo::init`.
    ///
    /// With the feature `buckets`, the folder may be a `gs://` or `s3://` address.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Self::writing(storage_at(folder.as_ref())?)
    }

    /// Opens checkpoints only to read them, which is possible while a run writes more.
    pub fn open_read_only(folder: impl AsRef<Path>) -> Result<Self> {
        storage_at(folder.as_ref()).map(Self::reading)
    }

    /// As [`open`](Self::open), in a storage of your own.
    pub fn with_storage(storage: impl Storage) -> Result<Self> {
        Self::writing(Box::new(storage))
    }

    /// As [`open_read_only`](Self::open_read_only), in a storage of your own.
    pub fn with_storage_read_only(storage: impl Storage) -> Self {
        Self::reading(Box::new(storage))
    }

    fn writing(mut storage: Box<dyn Storage>) -> Result<Self> {
        let crew = Crew::gather(&mut *storage)?;
        let mut checkpoints = Self::reading(storage);
        checkpoints.crew = crew;
        checkpoints.scores = Some(shelf::scores(&*checkpoints.storage)?);
        Ok(checkpoints)
    }

    fn reading(storage: Box<dyn Storage>) -> Self {
        Self {
            storage: storage.into(),
            crew: Crew::default(),
            keep: Keep::default(),
            scores: None,
            saving: None,
        }
    }

    /// Keeps the latest `count`, besides those that other rules keep.
    #[must_use]
    pub fn keep_last(mut self, count: usize) -> Self {
        self.keep.last = Some(count);
        self
    }

    /// Keeps those whose step is a multiple of `steps`, and the latest.
    #[must_use]
    pub fn keep_every(mut self, steps: usize) -> Self {
        self.keep.every = Some(steps);
        self
    }

    /// Keeps the `count` with the best [scores](Self::save_scored), and the latest.
    #[must_use]
    pub fn keep_best(mut self, best: Best, count: usize) -> Self {
        self.keep.best = Some((best, count));
        self
    }

    /// Starts to save the state as it is now, after waiting for the save before. If that failed,
    /// this returns its error and saves nothing. Steps must rise.
    pub fn save<U: Serialize + DeserializeOwned + PartialEq>(
        &mut self,
        step: usize,
        state: &impl Tree,
        user: &U,
    ) -> Result<()> {
        self.save_scored(step, state, user, f64::NAN)
    }

    /// As [`save`](Self::save), with a score for [`keep_best`](Self::keep_best). One that is not
    /// finite counts as none.
    pub fn save_scored<U: Serialize + DeserializeOwned + PartialEq>(
        &mut self,
        step: usize,
        state: &impl Tree,
        user: &U,
        score: f64,
    ) -> Result<()> {
        // JSON has no NaN, for one. That must show now, and not when the run is to go on.
        let is_users = |text: &str| serde_json::from_str::<U>(text).is_ok_and(|back| back == *user);
        let text =
            to_raw_value(user).ok().filter(|text| is_users(text.get())).ok_or_else(|| {
                usage(
                    "the user's value does not come back from JSON as it is. Its floats must be \
                     finite, and the keys of its maps strings or numbers"
                        .into(),
                )
            })?;
        let weights = Weights::of(state)?;
        self.wait()?;
        let all = self
            .crew
            .in_order(&format!("the save of step {step}"), (score, text.get().to_string()))?;
        if !all.iter().all(|theirs| is_users(&theirs.1)) {
            return Err(usage(
                "the user's value differs between the processes, and a checkpoint holds one".into(),
            ));
        }
        let score = Some(all[0].0).filter(|score| score.is_finite());
        let (storage, crew, keep) = (self.storage.clone(), self.crew.clone(), self.keep);
        let mut scores = self.own_scores()?.clone();
        if let Some(latest) = scores.keys().next_back().filter(|&&latest| latest >= step) {
            return Err(usage(format!(
                "cannot save step {step}, since {storage} has a checkpoint of step {latest}. \
                 Restore that and go on from it, or remove it, or use another folder"
            )));
        }
        let save = move || {
            // A damaged checkpoint of this step makes way.
            let outcome = crew
                .lead(|| shelf::remove(&*storage, &[step]))
                .and_then(|()| manifest::write((&*storage, &crew), step, weights, score, text));
            if outcome.is_ok() {
                scores.insert(step, score);
            }
            let surplus = if outcome.is_ok() { keep.surplus(&scores) } else { vec![step] };
            surplus.iter().for_each(|step| _ = scores.remove(step));
            let removed = crew.lead(|| shelf::remove(&*storage, &surplus));
            let tell = |what: String| {
                move |error: Error| Error::new(error.kind(), format!("{what} failed: {error}"))
            };
            let outcome = outcome.map_err(tell(format!("saving step {step}"))).and(
                removed.map_err(tell(format!("step {step} is saved, but removing older ones"))),
            );
            (scores, outcome)
        };
        self.saving =
            Some(std::thread::Builder::new().name("gradlo-checkpoint".into()).spawn(save)?);
        Ok(())
    }

    /// Waits for the save that is under way, and returns its error. Call it before the program
    /// ends.
    pub fn wait(&mut self) -> Result<()> {
        let Some(thread) = self.saving.take() else { return Ok(()) };
        let (scores, outcome) =
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.scores = Some(scores);
        outcome
    }

    /// Puts the latest checkpoint into `state`, whose tensors may be placeholders. It returns
    /// `None` if there is no checkpoint.
    ///
    /// A damaged checkpoint is named on stderr, and the one before it is taken. If all are damaged,
    /// that is an error.
    pub fn restore<U: DeserializeOwned>(
        &mut self,
        state: &mut impl Tree,
    ) -> Result<Option<Restored<U>>> {
        self.crew.in_order("a restore", ())?;
        let latest = self.restore_latest(state);
        let steps = self
            .crew
            .meet(latest.as_ref().map(|at| at.as_ref().map(|at| at.step)).map_err(Error::clone))?;
        match steps.iter().position(|step| *step != steps[0]) {
            Some(other) => Err(Error::new(
                ErrorKind::Io,
                format!(
                    "the latest whole checkpoint in {} is {:?} for process 0, and {:?} for \
                     process {other}",
                    self.storage, steps[0], steps[other]
                ),
            )),
            None => latest,
        }
    }

    fn restore_latest<U: DeserializeOwned>(
        &mut self,
        state: &mut impl Tree,
    ) -> Result<Option<Restored<U>>> {
        let mut steps = self.steps()?;
        while let Some(step) = steps.pop() {
            match self.load(step, state) {
                Err(Failure::Damaged(error)) if !steps.is_empty() => {
                    eprintln!("gradlo: {error}. Trying the one before it");
                }
                outcome => return Ok(Some(outcome?)),
            }
        }
        match self.storage.get(MANIFEST)? {
            Some(_) => Err(usage(format!(
                "{} is one checkpoint: open the folder that holds it",
                self.storage
            ))),
            None => Ok(None),
        }
    }

    /// As [`restore`](Self::restore), for the checkpoint of one step and no other.
    pub fn restore_step<U: DeserializeOwned>(
        &mut self,
        step: usize,
        state: &mut impl Tree,
    ) -> Result<Restored<U>> {
        self.wait()?;
        self.crew.in_order(&format!("the restore of step {step}"), ())?;
        Ok(self.load(step, state)?)
    }

    /// Deletes the checkpoint of a step. To go back in a run, delete those after it.
    pub fn remove(&mut self, step: usize) -> Result<()> {
        self.wait()?;
        self.own_scores()?.remove(&step);
        // No process is still reading it, once all have come here.
        self.crew.in_order(&format!("the removal of step {step}"), ())?;
        self.crew.lead(|| shelf::remove(&*self.storage, &[step]))
    }

    fn own_scores(&mut self) -> Result<&mut Scores> {
        self.scores
            .as_mut()
            .ok_or_else(|| usage(format!("{} is open only for reading", self.storage)))
    }

    /// Reads and checks a checkpoint. The writer notes beside it whether it is damaged, so that no
    /// later run keeps it in the place of a whole one.
    fn read(&mut self, step: usize) -> Result<(Weights, Manifest), Failure> {
        let (storage, note) = (&*self.storage, manifest::name(step, DAMAGED));
        let read = Manifest::read(storage, step)
            .and_then(|manifest| Ok((manifest.weights(storage, &self.crew)?, manifest)));
        let is_leader = self.crew.index() == 0;
        match (&read, &mut self.scores) {
            (Err(Failure::Damaged(error)), Some(scores)) if scores.contains_key(&step) => {
                scores.remove(&step);
                is_leader.then(|| storage.put(&note, error.to_string().as_bytes())).transpose()?;
            }
            (Ok((_, manifest)), Some(scores)) if !scores.contains_key(&step) => {
                scores.insert(step, manifest.score);
                is_leader.then(|| storage.delete(&note)).transpose()?;
            }
            _ => {}
        }
        read
    }

    fn load<U: DeserializeOwned>(
        &mut self,
        step: usize,
        state: &mut impl Tree,
    ) -> Result<Restored<U>, Failure> {
        let (weights, manifest) = self.read(step)?;
        let unfit = |cause: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::Mismatch,
                format!("cannot restore step {step} from {}: {cause}", self.storage),
            )
        };
        let user = serde_json::from_str(manifest.user.get());
        let user = user.map_err(|error| {
            unfit(&format_args!("the user's value is of another type: {error}"))
        })?;
        weights.load_into(state).map_err(|error| unfit(&error))?;
        Ok(Restored { step, score: manifest.score, user })
    }

    /// The tensors of one checkpoint, to load a part of them: `weights(step)?.within("model")`.
    pub fn weights(&mut self, step: usize) -> Result<Weights> {
        self.wait()?;
        Ok(self.read(step)?.0)
    }

    /// The steps that have a checkpoint, in rising order. It waits for the save that is under way.
    pub fn steps(&mut self) -> Result<Vec<usize>> {
        self.wait()?;
        shelf::committed(&*self.storage)
    }

    /// The step with the best score, if any has one.
    pub fn best(&mut self, best: Best) -> Result<Option<usize>> {
        self.wait()?;
        Ok(shelf::ranked(&shelf::scores(&*self.storage)?, best).first().copied())
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        if let Some(Ok((_, Err(error)))) = self.saving.take().map(JoinHandle::join) {
            eprintln!("gradlo: {error}");
        }
    }
}

impl std::fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Checkpoints({})", self.storage)
    }
}

fn storage_at(folder: &Path) -> Result<Box<dyn Storage>> {
    #[cfg(feature = "buckets")]
    if gradlo_core::bytes::is_address(folder) {
        return Ok(Box::new(crate::bucket::Bucket::new(&folder.to_string_lossy())?));
    }
    Ok(Box::new(Folder::new(folder)))
}

fn usage(mistake: String) -> Error {
    Error::new(ErrorKind::Usage, mistake)
}
