//! Sums of products over named axes, as a sequence of matrix products.

use std::collections::BTreeMap;

use super::dense_transposed;
use super::matmul::Form;
use super::reduce::Reduction;
use crate::Tensor;
use crate::error::{OrPanic, ensure};
use crate::graph::{SiteGuard, fused};
use crate::shape::Dims;

/// Finding a cheap order takes time that grows with the cube of this.
const MAX_OPERANDS: usize = 32;

/// The sum of products that `formula` describes, as in NumPy, of 1 to 32 tensors of one dtype.
///
/// Each letter names an axis, and `...` all that are left. Letters that do not follow the `->` are
/// summed over. Without `->`, the result has the letters that occur once, in alphabetical order.
/// Axes of size 1 broadcast. Each step multiplies the two operands whose product is smallest.
///
/// ```
/// # use gradlo::prelude::*;
/// let (queries, keys) = (Tensor::ones([2, 5, 4, 8]), Tensor::ones([2, 7, 4, 8]));
/// assert_eq!(einsum("bqhd,bkhd->bhqk", [&queries, &keys]).shape(), [2, 4, 5, 7]);
/// ```
#[track_caller]
pub fn einsum<'a>(formula: &str, operands: impl IntoIterator<Item = &'a Tensor>) -> Tensor {
    let sum = Sum::parse(formula, operands.into_iter().collect());
    sum.map_err(|why| format!("in {formula:.80}, {why}")).or_panic("einsum").evaluate()
}

impl Tensor {
    /// The sum of products over the pairs of `axes` of this tensor and `other_axes` of `other`. The
    /// result has the other axes of this tensor, and then those of `other`.
    #[must_use]
    #[track_caller]
    pub fn tensordot(
        &self,
        other: &Self,
        axes: impl AsRef<[isize]>,
        other_axes: impl AsRef<[isize]>,
    ) -> Self {
        Sum::of_pairs(self, other, axes.as_ref(), other_axes.as_ref())
            .or_panic("tensordot")
            .evaluate()
    }
}

/// A letter, or an axis that `...` stands for, counted from the last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Unnamed(std::cmp::Reverse<usize>),
    Letter(char),
}

fn unnamed(from_last: usize) -> Label {
    Label::Unnamed(std::cmp::Reverse(from_last))
}

struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

struct Sum {
    terms: Vec<Term>,
    result: Vec<Label>,
    sizes: BTreeMap<Label, usize>,
}

/// The labels of one operand, where `spare` tells from the number of letters how many `...` is.
fn labels(text: &str, spare: impl Fn(usize) -> usize) -> Result<Vec<Label>, String> {
    let letters = |text: &str| -> Result<Vec<_>, String> {
        let letter = |c: char| match c.is_alphabetic() {
            true => Ok(Label::Letter(c)),
            false => Err(format!("{c:?} is not a letter")),
        };
        text.chars().map(letter).collect()
    };
    let Some((before, after)) = text.split_once("...") else { return letters(text) };
    let (before, after) = (letters(before)?, letters(after)?);
    let between = (0..spare(before.len() + after.len())).rev().map(unnamed).collect();
    Ok([before, between, after].concat())
}

impl Sum {
    fn parse(formula: &str, operands: Vec<&Tensor>) -> Result<Self, String> {
        let formula: String = formula.split_whitespace().collect();
        let (inputs, output) = formula.split_once("->").unzip();
        let inputs: Vec<_> = inputs.unwrap_or(&formula).split(',').collect();
        let (named, given) = (inputs.len(), operands.len());
        ensure!(named == given, "{named} operands are named, but {given} are given");
        ensure!(
            given <= MAX_OPERANDS,
            "{given} operands are more than the limit of {MAX_OPERANDS}"
        );
        let term = |(text, tensor): (&str, &Tensor)| {
            let labels = labels(text, |letters| tensor.ndim().saturating_sub(letters))?;
            ensure!(labels.len() == tensor.ndim(), "{text:.40} does not fit {}", tensor.ty());
            Ok(Term { tensor: tensor.clone(), labels })
        };
        let terms = inputs.into_iter().zip(operands).map(term).collect::<Result<Vec<_>, _>>()?;

        let mut counts = BTreeMap::new();
        terms
            .iter()
            .flat_map(|term| &term.labels)
            .for_each(|&l| *counts.entry(l).or_insert(0) += 1);
        let is_unnamed = |label: &Label| matches!(label, Label::Unnamed(_));
        let spare = counts.keys().filter(|label| is_unnamed(label)).count();
        let result = match output {
            Some(text) => labels(text, |_| spare)?,
            None => counts.keys().copied().filter(|l| is_unnamed(l) || counts[l] == 1).collect(),
        };
        for label in &result {
            if let (None, Label::Letter(letter)) = (counts.remove(label), label) {
                return Err(format!("the result has {letter:?} twice, or no operand has it"));
            }
        }
        Self::new(terms, result)
    }

    fn of_pairs(a: &Tensor, b: &Tensor, axes: &[isize], b_axes: &[isize]) -> Result<Self, String> {
        let (axes, b_axes) = (a.ty().axes(axes)?, b.ty().axes(b_axes)?);
        let sizes = |x: &Tensor, axes: &Dims| Vec::from_iter(axes.iter().map(|&at| x.shape()[at]));
        ensure!(
            sizes(a, &axes) == sizes(b, &b_axes),
            "the axes {axes:?} of {} and {b_axes:?} of {} differ in size or number",
            a.ty(),
            b.ty()
        );
        let of_b =
            |at| b_axes.iter().position(|&axis| axis == at).map_or(a.ndim() + at, |i| axes[i]);
        let [a_labels, b_labels]: [Vec<_>; 2] =
            [(0..a.ndim()).map(unnamed).collect(), (0..b.ndim()).map(of_b).map(unnamed).collect()];
        let is_free = |label: &Label| a_labels.contains(label) != b_labels.contains(label);
        let result = a_labels.iter().chain(&b_labels).copied().filter(is_free).collect();
        let terms = [(a, a_labels), (b, b_labels)];
        Self::new(terms.map(|(x, labels)| Term { tensor: x.clone(), labels }).into(), result)
    }

    fn new(terms: Vec<Term>, result: Vec<Label>) -> Result<Self, String> {
        let (first, mut sizes) = (terms[0].tensor.ty(), BTreeMap::new());
        first.check_number()?;
        for Term { tensor, labels } in &terms {
            first.check_same_dtype(tensor.ty())?;
            for (axis, (&label, &size)) in labels.iter().zip(tensor.shape()).enumerate() {
                let known = sizes.entry(label).or_insert(size);
                let same = labels.iter().position(|&other| other == label).unwrap_or(axis);
                ensure!(
                    (size == *known || size == 1 || *known == 1) && tensor.shape()[same] == size,
                    "axis {axis} of {} has the name of an axis of size {known}",
                    tensor.ty()
                );
                *known = if size == 1 { *known } else { size };
            }
        }
        first
            .with_shape(&Vec::from_iter(result.iter().map(|label| sizes[label])))
            .check_limits()?;
        Ok(Self { terms, result, sizes })
    }

    #[track_caller]
    fn evaluate(mut self) -> Tensor {
        let _site = SiteGuard::caller();
        fused!({
            self.terms =
                std::mem::take(&mut self.terms).into_iter().map(|t| self.plain(t)).collect();
            while let Some((i, j)) = self.cheapest_pair() {
                let needed = self.needed_after(i, j);
                let (b, a) = (self.terms.remove(j), self.terms.remove(i));
                self.terms.push(self.product(a, b, &needed));
            }
            let last = self.terms.remove(0);
            last.summed_to(&self.result).arranged(&self.result)
        })
    }

    /// A term without axes that broadcast, and with the diagonal of those that share a name.
    fn plain(&self, Term { tensor, labels }: Term) -> Term {
        let is_full = |&at: &usize| tensor.shape()[at] == self.sizes[&labels[at]];
        let mut labels: Vec<_> = (0..labels.len()).filter(is_full).map(|at| labels[at]).collect();
        let mut tensor = tensor.reshaped(&self.shape(&labels));
        let repeat = |labels: &[Label]| {
            (0..labels.len())
                .find_map(|j| Some((labels[..j].iter().position(|&l| l == labels[j])?, j)))
        };
        while let Some((i, j)) = repeat(&labels) {
            let last = labels.len() - 1;
            tensor = tensor.moved(j, last).moved(i, last).diagonal(0).moved(last - 1, i);
            labels.remove(j);
        }
        Term { tensor, labels }
    }

    fn shape(&self, labels: &[Label]) -> Dims {
        labels.iter().map(|label| self.sizes[label]).collect()
    }

    fn count(&self, labels: &[Label]) -> usize {
        self.shape(labels).into_iter().fold(1, usize::saturating_mul)
    }

    /// The labels of two terms that the result or another term has too.
    fn needed_after(&self, i: usize, j: usize) -> Vec<Label> {
        let others = self.terms.iter().enumerate().filter(|&(at, _)| at != i && at != j);
        let is_needed = |label: &Label| {
            self.result.contains(label)
                || others.clone().any(|(_, term)| term.labels.contains(label))
        };
        let (a, b) = (&self.terms[i].labels, &self.terms[j].labels);
        a.iter()
            .chain(b.iter().filter(|label| !a.contains(label)))
            .copied()
            .filter(is_needed)
            .collect()
    }

    fn cheapest_pair(&self) -> Option<(usize, usize)> {
        let pairs = (0..self.terms.len()).flat_map(|j| (0..j).map(move |i| (i, j)));
        pairs.min_by_key(|&(i, j)| self.count(&self.needed_after(i, j)))
    }

    fn product(&self, a: Term, b: Term, needed: &[Label]) -> Term {
        let (a, b) = (
            a.summed_to(&[needed, &b.labels].concat()),
            b.summed_to(&[needed, &a.labels].concat()),
        );
        let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().partition(|l| b.labels.contains(l));
        let (batch, inner): (Vec<_>, Vec<_>) = shared.iter().partition(|l| needed.contains(l));
        let columns: Vec<_> = b.labels.iter().copied().filter(|l| !shared.contains(l)).collect();
        let matrices = |term: &Term, groups: [&[Label]; 3]| {
            // Merging the batch's axes would make XLA copy an operand that it updates in place.
            let sizes = [&self.shape(&batch)[..], &[self.count(groups[1]), self.count(groups[2])]];
            term.arranged(&groups.concat()).reshaped(&sizes.concat())
        };
        let left = matrices(&a, [&batch, &rows, &inner]);
        // A kernel reads the right operand where it lies, so that it need not be transposed first.
        let ends_inside = b.labels.last().is_some_and(|last| inner.contains(last));
        let product = if ends_inside && !columns.is_empty() && left.dtype().is_float() {
            let right = matrices(&b, [&batch, &columns, &inner]);
            if batch.is_empty() {
                dense_transposed(&left, &right)
            } else {
                Form::Right.dot(&left, &right)
            }
        } else {
            left.matmul(&matrices(&b, [&batch, &inner, &columns]))
        };
        let labels = [batch, rows, columns].concat();
        Term { tensor: product.reshaped(&self.shape(&labels)), labels }
    }
}

impl Term {
    fn summed_to(&self, kept: &[Label]) -> Self {
        let axes: Dims =
            (0..self.labels.len()).filter(|&at| !kept.contains(&self.labels[at])).collect();
        let labels = self.labels.iter().copied().filter(|label| kept.contains(label)).collect();
        Self { tensor: self.tensor.reduce(Reduction::Sum, &axes), labels }
    }

    /// The tensor with its axes in the order of `labels`.
    fn arranged(&self, labels: &[Label]) -> Tensor {
        let axis = |label| self.labels.iter().position(|own| own == label);
        self.tensor.permuted(&labels.iter().filter_map(axis).collect::<Dims>())
    }
}
