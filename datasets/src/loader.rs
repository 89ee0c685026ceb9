//! Cuts a dataset into batches.

use std::sync::Arc;

use gradlo_core::{Error, ErrorKind, Mesh, Result, Tensor, Tree};

use crate::{Dataset, Epoch, order};

/// Yields a dataset in batches, each prepared while the one before is in use.
///
/// | Loader | If the batch size does not divide the examples |
/// |---|---|
/// | In order | The last batch is shorter |
/// | [Shuffled](Self::shuffle), for training | The remainder is left out, a different one in each epoch |
/// | [Padded](Self::padded), for evaluation | The last batch is filled up, and a mask marks the real examples |
pub struct Loader<D> {
    dataset: Arc<D>,
    batch_size: usize,
    seed: Option<u64>,
    mesh: Option<Mesh>,
}

impl<D: Dataset> Loader<D> {
    /// Batches of `batch_size` examples, counted over all devices.
    pub fn new(dataset: D, batch_size: usize) -> Self {
        Self { dataset: Arc::new(dataset), batch_size, seed: None, mesh: None }
    }

    /// Gives each epoch an order of its own, which depends only on `seed` and the epoch's number.
    #[must_use]
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Splits each batch over the devices of `mesh`, ready for `replicate`.
    #[must_use]
    pub fn on(self, mesh: &Mesh) -> Self {
        Self { mesh: Some(mesh.clone()), ..self }
    }

    /// Yields every example exactly once, in batches of one shape, each with a mask.
    pub fn padded(self) -> Padded<D> {
        Padded(self)
    }

    /// The batches of the epoch with this number.
    pub fn epoch(&self, number: usize) -> Epoch<D::Batch> {
        let (len, size) = (self.dataset.len(), self.batch_size);
        let steps = match self.seed {
            Some(_) if size > len => {
                Err(format!("a batch of {size} is more than the {len} examples to shuffle"))
            }
            Some(_) => Ok(len / size.max(1)),
            None => Ok(len.div_ceil(size.max(1))),
        };
        self.start(number, steps, read)
    }

    fn start<B: Tree>(
        &self,
        number: usize,
        steps: Result<usize, String>,
        make: impl Fn(&D, &[usize]) -> Result<B> + Send + 'static,
    ) -> Epoch<B> {
        let steps =
            if self.batch_size == 0 { Err("a batch cannot have 0 examples".into()) } else { steps };
        let steps = match steps {
            Ok(steps) => steps,
            Err(mistake) => {
                return Epoch::start(1, move |_| Err(Error::new(ErrorKind::Usage, &mistake)));
            }
        };
        let (dataset, size, mesh) = (self.dataset.clone(), self.batch_size, self.mesh.clone());
        let len = dataset.len();
        let order = self
            .seed
            .map_or_else(|| (0..len).collect(), |seed| order::shuffled(len, seed, number as u64));
        Epoch::start(steps, move |step| {
            let batch =
                make(&dataset, order.chunks(size).nth(step).expect("the steps were counted"))?;
            match &mesh {
                Some(mesh) => mesh.shard(&batch),
                None => Ok(batch),
            }
        })
    }
}

fn read<D: Dataset>(dataset: &D, indices: &[usize]) -> Result<D::Batch> {
    let (batch, rows) = (dataset.batch(indices)?, indices.len());
    for (path, tensor) in batch.named_tensors() {
        if tensor.shape().first().is_some_and(|&found| found != rows) {
            let mistake = format!(
                "the dataset gave `{path}` the shape {:?} for {rows} examples",
                tensor.shape()
            );
            return Err(Error::new(ErrorKind::Usage, mistake));
        }
    }
    Ok(batch)
}

/// A loader for evaluation. Made by [`Loader::padded`].
pub struct Padded<D>(Loader<D>);

impl<D: Dataset> Padded<D> {
    /// As [`Loader::on`]. The batch size need not divide among the devices.
    #[must_use]
    pub fn on(self, mesh: &Mesh) -> Self {
        Self(self.0.on(mesh))
    }

    /// The batches of an epoch, each with a boolean mask that is true for its real examples. The
    /// padding repeats a real example, so that it can give no NaN of its own.
    pub fn epoch(&self, number: usize) -> Epoch<(D::Batch, Tensor)> {
        let Loader { dataset, batch_size, mesh, .. } = &self.0;
        let rows =
            dataset.len().min(*batch_size).next_multiple_of(mesh.as_ref().map_or(1, Mesh::size));
        let steps = dataset.len().div_ceil((*batch_size).max(1));
        self.0.start(number, Ok(steps), move |dataset, real| {
            let mut indices = real.to_vec();
            indices.resize(rows, real[0]);
            let mask = (0..rows).map(|row| row < real.len()).collect();
            Ok((read(dataset, &indices)?, Tensor::from_vec(mask, [rows])))
        })
    }
}
