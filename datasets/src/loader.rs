//! Cuts a dataset into batches.

use std::ops::Range;
use std::sync::Arc;

use gradlo_core::{Mesh, Result, Tensor, Tree};
use serde::{Deserialize, Serialize};

use crate::order::Shuffle;
use crate::{Augment, Batch, Batches, Dataset, Draws, usage};

/// Yields a dataset in batches of type `B`, each prepared while the one before is in use. What a
/// step gets depends only on the seed and the step, never on threads or devices.
///
/// | Loader | If the batch size does not divide the examples |
/// |---|---|
/// | In order | The last batch is shorter |
/// | [Shuffled](Self::shuffle), for training | The remainder is left out, a different one in each epoch |
/// | [Padded](Self::padded), for evaluation | The last batch is filled up, and a mask marks the real examples |
pub struct Loader<B> {
    read: Arc<Read<B>>,
    order: Order,
    mesh: Option<Mesh>,
    /// How often it has been mapped, so that each function has random numbers of its own.
    maps: u64,
}

type Read<B> = dyn Fn(&Share) -> Result<B> + Send + Sync;

/// What this process reads of one batch.
struct Share {
    /// The examples of the whole batch, of which those from `real` on are padding.
    all: Vec<usize>,
    real: usize,
    /// Which of them this process reads, and their examples.
    rows: Vec<usize>,
    own: Vec<usize>,
    /// The seed and the epoch.
    key: [u64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Order {
    examples: usize,
    batch_size: usize,
    seed: Option<u64>,
}

/// How far a run has come in its data. Keep it in a checkpoint, for [`Loader::resume`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    step: usize,
    #[serde(flatten)]
    order: Order,
}

impl<B> Clone for Loader<B> {
    fn clone(&self) -> Self {
        Self { read: self.read.clone(), mesh: self.mesh.clone(), ..*self }
    }
}

impl<B> std::fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Loader({})", self.order)
    }
}

impl<B: Tree> Loader<B> {
    /// Batches of `batch_size` examples, counted over all devices.
    pub fn new(dataset: impl Dataset<Batch = B>, batch_size: usize) -> Self {
        let order = Order { examples: dataset.len(), batch_size, seed: None };
        let read =
            move |Share { own, all, .. }: &Share| checked(dataset.share(own, all)?, own.len());
        Self { read: Arc::new(read), order, mesh: None, maps: 0 }
    }

    /// Gives each epoch an order of its own, which depends only on `seed` and the epoch's number.
    #[must_use]
    pub fn shuffle(self, seed: u64) -> Self {
        Self { order: Order { seed: Some(seed), ..self.order }, ..self }
    }

    /// Splits each batch over the devices of `mesh`, ready for `replicate`. In a job, each process
    /// reads only the examples of its own devices.
    #[must_use]
    pub fn on(self, mesh: &Mesh) -> Self {
        Self { mesh: Some(mesh.clone()), ..self }
    }

    /// Sends each batch through `function`, on the loader's thread, with [`Draws`] for each
    /// example. In a job it gets only this process's rows, so mix examples inside the step instead.
    #[must_use]
    pub fn map<C: Tree>(
        self,
        function: impl Fn(B, &mut [Draws]) -> Result<C> + Send + Sync + 'static,
    ) -> Loader<C> {
        let Self { read, order, mesh, maps } = self;
        let read = move |share @ Share { own, key: [seed, epoch], .. }: &Share| {
            let draws = own.iter().map(|&index| Draws::new(&[*seed, *epoch, maps, index as u64]));
            checked(function(read(share)?, &mut draws.collect::<Vec<_>>())?, own.len())
        };
        Loader { read: Arc::new(read), order, mesh, maps: maps + 1 }
    }

    /// Yields every example exactly once, in batches of one shape, each with a mask.
    #[must_use]
    pub fn padded(self) -> Padded<B> {
        Padded(self)
    }

    /// The number of batches in an epoch.
    pub fn steps_per_epoch(&self) -> usize {
        let Order { examples, batch_size, seed } = self.order;
        if seed.is_some() {
            examples / batch_size.max(1)
        } else {
            examples.div_ceil(batch_size.max(1))
        }
    }

    /// The batches of the epoch with this number.
    pub fn epoch(&self, number: usize) -> Batches<B> {
        let len = self.check_shuffle().map(|()| self.steps_per_epoch());
        self.start(len, move |step| (number, step), self.read.clone(), 0)
    }

    /// The batches of these steps, which are counted from the start of epoch 0 and run on from one
    /// epoch into the next.
    pub fn steps(&self, steps: Range<usize>) -> Batches<B> {
        let (each, start) = (self.steps_per_epoch(), steps.start);
        let len = match self.order.examples {
            0 => usage("the dataset has no examples"),
            _ => self.check_shuffle().map(|()| steps.len()),
        };
        self.start(
            len,
            move |step| ((start + step) / each, (start + step) % each),
            self.read.clone(),
            0,
        )
    }

    fn check_shuffle(&self) -> Result<()> {
        match self.order {
            Order { examples, batch_size, seed: Some(_) } if batch_size > examples => usage(
                format!("a batch of {batch_size} is more than the {examples} examples to shuffle"),
            ),
            _ => Ok(()),
        }
    }

    /// The place of a run that has taken `steps` batches.
    pub fn place(&self, steps: usize) -> Place {
        Place { step: steps, order: self.order }
    }

    /// The [`steps`](Self::steps) from `place` up to `end`. It is an error if the place is that of
    /// a loader with another order, which would repeat some examples and skip others.
    pub fn resume(&self, place: &Place, end: usize) -> Result<Batches<B>> {
        if place.order != self.order {
            let [then, now] = [place.order, self.order];
            return usage(format!("the run began with {then}, and cannot go on with {now}"));
        }
        Ok(self.steps(place.step..end))
    }

    /// `locate` gives the epoch of each batch, and its number in that. A batch is filled up to
    /// `least` rows.
    fn start<C: Tree>(
        &self,
        len: Result<usize>,
        locate: impl Fn(usize) -> (usize, usize) + Send + 'static,
        read: Arc<Read<C>>,
        least: usize,
    ) -> Batches<C> {
        let (order, mesh) = (self.order, self.mesh.clone());
        let len =
            match if order.batch_size == 0 { usage("a batch cannot have 0 examples") } else { len }
            {
                Ok(len) => len,
                Err(mistake) => return Batches::start(1, move |_| Err(mistake.clone())),
            };
        Batches::start(len, move |step| {
            let (epoch, step) = locate(step);
            let mut all = order.indices(epoch, step);
            let real = all.len();
            all.resize(real.max(least), all[0]);
            // A process without a device in the mesh needs all rows, to learn the batch's shapes.
            let rows = mesh.as_ref().map(|mesh| mesh.local_rows(all.len())).transpose()?;
            let rows = rows.filter(|rows| !rows.is_empty());
            let has_rows = rows.is_some();
            let rows = rows.unwrap_or_else(|| (0..all.len()).collect());
            let (own, key) = (
                rows.iter().map(|&row| all[row]).collect(),
                [order.seed.unwrap_or(0), epoch as u64],
            );
            let share = Share { all, real, rows, own, key };
            let batch = read(&share)?;
            match &mesh {
                Some(mesh) if has_rows => mesh.shard_local_of(&batch, &share.all),
                Some(mesh) => mesh.shard(&batch),
                None => Ok(batch),
            }
        })
    }
}

impl Loader<Batch> {
    /// Changes each image at random.
    #[must_use]
    pub fn augment(self, augment: Augment) -> Self {
        self.map(move |batch, draws| {
            Ok(Batch { images: augment.apply(&batch.images, draws)?, ..batch })
        })
    }
}

impl Order {
    fn indices(self, epoch: usize, step: usize) -> Vec<usize> {
        let positions = (step * self.batch_size..self.examples).take(self.batch_size);
        match self.seed.map(|seed| Shuffle::new(self.examples, seed, epoch)) {
            Some(shuffle) => positions.map(|position| shuffle.at(position)).collect(),
            None => positions.collect(),
        }
    }
}

impl std::fmt::Display for Order {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "batches of {} from {} examples", self.batch_size, self.examples)?;
        self.seed.map_or(Ok(()), |seed| write!(f, " shuffled by the seed {seed}"))
    }
}

fn checked<B: Tree>(batch: B, rows: usize) -> Result<B> {
    for (path, tensor) in batch.named_tensors() {
        if tensor.shape().first().is_some_and(|&found| found != rows) {
            let shape = tensor.shape();
            return usage(format!(
                "the dataset gave `{path}` the shape {shape:?} for {rows} examples"
            ));
        }
    }
    Ok(batch)
}

/// A loader for evaluation. Made by [`Loader::padded`].
#[derive(Clone, Debug)]
pub struct Padded<B>(Loader<B>);

impl<B: Tree> Padded<B> {
    /// As [`Loader::on`]. The batch size need not divide among the devices.
    #[must_use]
    pub fn on(self, mesh: &Mesh) -> Self {
        Self(self.0.on(mesh))
    }

    /// The batches of an epoch, each with a boolean mask that is true for its real examples. The
    /// padding repeats a real example, so that it can give no NaN of its own.
    pub fn epoch(&self, number: usize) -> Batches<(B, Tensor)> {
        let Loader { read, order, mesh, .. } = &self.0;
        let rows = order
            .examples
            .min(order.batch_size)
            .next_multiple_of(mesh.as_ref().map_or(1, Mesh::batch_parts));
        let read = read.clone();
        let padded = move |share: &Share| {
            let mask = share.rows.iter().map(|&row| row < share.real).collect();
            Ok((read(share)?, Tensor::from_vec(mask, [share.rows.len()])))
        };
        let len = order.examples.div_ceil(order.batch_size.max(1));
        self.0.start(Ok(len), move |step| (number, step), Arc::new(padded), rows)
    }
}
