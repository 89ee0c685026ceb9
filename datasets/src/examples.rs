//! A dataset of examples that are made one at a time, and collated.

use gradlo_core::bytes::{Bytes, filled};
use gradlo_core::functional::{check_alike, refilled, type_of};
use gradlo_core::{Result, Tensor, Tree};
use rayon::prelude::*;

use crate::dataset::check_indices;
use crate::rows::stacked;
use crate::{Dataset, usage};

/// The dataset of a function from an index to a tree. A batch is made on all cores, and its trees
/// are stacked along a new first axis. Each [`Sequence`] in them is padded first.
///
/// ```
/// # use gradlo::{datasets::{Examples, Sequence}, prelude::*};
/// let texts = [vec![7, 8, 9], vec![5]];
/// let dataset = Examples::new(texts.len(), move |index| {
///     let tokens = Tensor::from_slice(&texts[index], [texts[index].len()]);
///     Ok((Sequence::new(tokens), Tensor::from(index as i32)))
/// });
/// let (tokens, labels) = dataset.buckets([4, 16]).batch(&[0, 1])?;
/// assert_eq!(tokens.values.to_vec::<i32>()?, [7, 8, 9, 0, 5, 0, 0, 0]);
/// assert_eq!(tokens.mask.sum().item::<i32>()?, 4);
/// # Ok::<(), gradlo::Error>(())
/// ```
pub struct Examples<T> {
    len: usize,
    make: Box<dyn Fn(usize) -> Result<T> + Send + Sync>,
    buckets: Option<Vec<usize>>,
}

/// A tensor whose length differs from example to example. In a batch both of its tensors have an
/// axis of examples in front, and the length of a bucket.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[non_exhaustive]
pub struct Sequence {
    /// `[length, …]`. The padding is zeros.
    pub values: Tensor,
    /// bool `[length]`, which is false for the padding.
    pub mask: Tensor,
}

impl Sequence {
    /// The sequence along the first axis of `values`.
    #[track_caller]
    pub fn new(values: Tensor) -> Self {
        assert!(values.ndim() > 0, "Sequence: {} has no length", type_of(&values));
        Self { mask: Tensor::full([values.shape()[0]], true), values }
    }

    fn len(&self) -> usize {
        [&self.values, &self.mask]
            .iter()
            .filter_map(|x| x.shape().first().copied())
            .max()
            .unwrap_or(0)
    }
}

impl<T: Tree> Examples<T> {
    /// `len` examples, which `make` gives by their index.
    pub fn new(len: usize, make: impl Fn(usize) -> Result<T> + Send + Sync + 'static) -> Self {
        Self { len, make: Box::new(make), buckets: None }
    }

    /// The lengths that sequences are padded to: the least that holds the longest of the batch.
    /// Each one means a compilation. Without this they are the powers of two from 16 on.
    #[must_use]
    pub fn buckets(self, lengths: impl Into<Vec<usize>>) -> Self {
        Self { buckets: Some(lengths.into()), ..self }
    }

    /// The length for each sequence of an example.
    fn lengths(&self, examples: &[T], indices: &[usize]) -> Result<Vec<usize>> {
        let mut lengths = vec![0; examples[0].named_parts::<Sequence>().len()];
        for (example, index) in examples.iter().zip(indices) {
            for (length, (path, sequence)) in
                lengths.iter_mut().zip(example.named_parts::<Sequence>())
            {
                let len = sequence.len();
                let bucket = match &self.buckets {
                    Some(buckets) => buckets.iter().copied().filter(|&bucket| bucket >= len).min(),
                    None => Some(len.next_power_of_two().max(16)),
                };
                let Some(bucket) = bucket else {
                    return usage(format!(
                        "the sequence `{path}` of example {index} is {len} long, which no bucket \
                         holds: shorten it, or add a bucket"
                    ));
                };
                *length = bucket.max(*length);
            }
        }
        Ok(lengths)
    }
}

/// Makes each sequence of an example as long as its entry of `lengths`.
fn pad(example: &mut impl Tree, lengths: &[usize]) -> Result<()> {
    let longer = |x: &Tensor, len| {
        let (old, rest) = (Bytes::of(x)?, x.shape().get(1..).unwrap_or_default());
        filled(x.dtype(), &[&[len], rest].concat(), |new| new[..old.len()].copy_from_slice(&old))
    };
    let sequences = example.named_parts::<Sequence>().into_iter().zip(lengths);
    let padded = sequences.map(|((_, Sequence { values, mask }), &len)| {
        Ok(Sequence { values: longer(values, len)?, mask: longer(mask, len)? })
    });
    let mut padded = padded.collect::<Result<Vec<_>>>()?.into_iter();
    example
        .update_parts(|_, old: &mut Sequence| padded.next().into_iter().for_each(|new| *old = new));
    Ok(())
}

impl<T: Tree> Dataset for Examples<T> {
    type Batch = T;

    fn len(&self) -> usize {
        self.len
    }

    fn batch(&self, indices: &[usize]) -> Result<T> {
        self.share(indices, indices)
    }

    /// If there are sequences, the other processes' examples are made too, for their lengths.
    fn share(&self, indices: &[usize], all: &[usize]) -> Result<T> {
        check_indices(indices, self.len).and(check_indices(all, self.len))?;
        if indices.is_empty() {
            return usage("a batch cannot have 0 examples");
        }
        let mut examples =
            indices.par_iter().map(|&index| (self.make)(index)).collect::<Result<Vec<_>>>()?;
        let mut lengths = self.lengths(&examples, indices)?;
        if !lengths.is_empty() {
            let own: std::collections::HashSet<_> = indices.iter().collect();
            let others = all.par_iter().filter(|index| !own.contains(index));
            let others = others.map(|&index| self.lengths(&[(self.make)(index)?], &[index]));
            for theirs in others.collect::<Result<Vec<_>>>()? {
                lengths.iter_mut().zip(theirs).for_each(|(len, other)| *len = other.max(*len));
            }
            examples.par_iter_mut().try_for_each(|example| pad(example, &lengths))?;
        }
        let first = &examples[0];
        let bytes = |(example, index): (&T, &usize)| -> Result<Vec<_>> {
            check_alike(first, example).or_else(|how| {
                usage(format!(
                    "the examples {} and {index} cannot be stacked: {how}. What differs must be \
                     the values of a tensor, or the length of a Sequence",
                    indices[0]
                ))
            })?;
            example.named_tensors().into_iter().map(|(_, tensor)| Bytes::of(tensor)).collect()
        };
        let all = examples.par_iter().zip(indices).map(bytes).collect::<Result<Vec<_>>>()?;
        let stack = |(at, (_, like)): (usize, (_, &Tensor))| {
            stacked(
                like.dtype(),
                like.shape(),
                &all.iter().map(|example| &example[at]).collect::<Vec<_>>(),
            )
        };
        Ok(refilled(
            first,
            first.named_tensors().into_iter().enumerate().map(stack).collect::<Result<_>>()?,
        ))
    }
}

impl<T> std::fmt::Debug for Examples<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Examples({})", self.len)
    }
}
