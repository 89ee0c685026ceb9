//! NumPy's indexing, for reading and for updated copies.

use std::ops::{
    Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive,
};

use super::gather::{Windows, Write};
use super::operand::{ToTensor, pair};
use super::reduce::Reduction;
use super::slice::Span;
use super::take::{check_indices, check_values, position};
use crate::dtype::Scalar;
use crate::error::{OrPanic, ensure};
use crate::graph::{SiteGuard, fused};
use crate::shape::{self, Dims, Type};
use crate::{DType, Operand, Tensor};

impl Tensor {
    /// The part at `indices`, as in NumPy: one index, or a tuple with one for each of the first
    /// axes. Negative positions count from the end, and one out of range is a mistake.
    ///
    /// | Index | NumPy | Effect on its axis |
    /// |---|---|---|
    /// | `2`, `-1` | the same | picks one entry, and drops the axis |
    /// | `..`, `1..4`, `..-1`, `1..=3` | `:`, `1:4`, `:-1`, `1:4` | keeps a range |
    /// | [`Step`]`(1.., 2)`, `Step(.., -1)` | `1::2`, `::-1` | keeps every other entry; reverses |
    /// | [`NewAxis`] | `None` | adds an axis of size 1 |
    /// | [`Ellipsis`] | `...` | stands for `..` on all axes that are not named |
    /// | `&tensor` of integers | an array | picks entries, as [`Tensor::take`] does; several broadcast together |
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let x = Tensor::arange(12).reshape([3, 4]);
    /// assert_eq!(x.slice((-1, 1..)).to_vec::<i32>()?, [9, 10, 11]);
    /// assert_eq!(x.slice((Ellipsis, NewAxis, Step(.., 2))).shape(), [3, 1, 2]);
    /// assert_eq!(x.slice((&Tensor::new([0, 2]), &Tensor::new([3, 0]))).to_vec::<i32>()?, [3, 8]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn slice(&self, indices: impl Indices) -> Self {
        let plan = Plan::new(self.ty(), &indices).or_panic("slice");
        let _site = SiteGuard::caller();
        fused!(plan.read(self))
    }

    /// The places at `indices`, as [`Tensor::slice`] takes them, to make a copy that differs there.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let x = Tensor::full([4], 0).at(1..3).set(7);
    /// assert_eq!(x.at(&Tensor::new([0, 0, 1])).add(1).to_vec::<i32>()?, [2, 8, 7, 0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[track_caller]
    pub fn at(&self, indices: impl Indices) -> At<'_> {
        At { tensor: self, plan: Plan::new(self.ty(), &indices).or_panic("at") }
    }
}

/// Some places of a tensor, from [`Tensor::at`]. Each method returns a copy of the whole tensor,
/// and takes values that broadcast to the places. Inside `jit`, XLA spares the copy where it can.
#[must_use = "call set, add, max or min, which return the changed copy"]
pub struct At<'a> {
    tensor: &'a Tensor,
    plan: Plan,
}

impl At<'_> {
    /// Replaces the elements. Of several values for one place, the last wins.
    #[track_caller]
    #[must_use = "it returns a changed copy"]
    pub fn set(&self, values: impl Operand) -> Tensor {
        self.write("set", Write::Set, &values)
    }

    /// Adds to the elements. All values for one place count.
    #[track_caller]
    #[must_use = "it returns a changed copy"]
    pub fn add(&self, values: impl Operand) -> Tensor {
        self.tensor.ty().check_number().or_panic("add");
        self.write("add", Write::Combine(Reduction::Sum), &values)
    }

    /// Keeps the largest of each element and its values. Ties share the gradient equally.
    #[track_caller]
    #[must_use = "it returns a changed copy"]
    pub fn max(&self, values: impl Operand) -> Tensor {
        self.write("max", Write::Combine(Reduction::Max), &values)
    }

    /// Keeps the smallest of each element and its values. Ties share the gradient equally.
    #[track_caller]
    #[must_use = "it returns a changed copy"]
    pub fn min(&self, values: impl Operand) -> Tensor {
        self.write("min", Write::Combine(Reduction::Min), &values)
    }

    #[track_caller]
    fn write(&self, name: &str, write: Write, values: &dyn ToTensor) -> Tensor {
        let [_, values] = pair(self.tensor, values).or_panic(name);
        check_values(values.ty(), &self.plan.shape()).or_panic(name);
        let _site = SiteGuard::caller();
        fused!(self.plan.write(self.tensor, write, &values))
    }
}

/// An index that adds an axis of size 1.
#[derive(Clone, Copy, Debug)]
pub struct NewAxis;

/// An index that keeps all the axes that the others leave.
#[derive(Clone, Copy, Debug)]
pub struct Ellipsis;

/// An index that keeps every n-th entry of a range. With a negative step it starts from the
/// range's last entry, and goes backward.
#[derive(Clone, Copy, Debug)]
pub struct Step<R>(pub R, pub isize);

/// What [`Tensor::slice`] and [`Tensor::at`] take: an index, or a tuple of them.
pub trait Indices: ToIndices {}

impl<T: ToIndices> Indices for T {}

pub trait ToIndices {
    fn append_to(&self, all: &mut Vec<Index>);
}

pub trait ToBounds {
    fn bounds(&self) -> [Bound<i128>; 2];
}

pub enum Index {
    Entry(i128),
    Range([Bound<i128>; 2], isize),
    Tensor(Tensor),
    NewAxis,
    Ellipsis,
}

macro_rules! indices {
    ($($type:ty => |$value:pat_param| $index:expr;)*) => {$(
        impl ToIndices for $type {
            fn append_to(&self, all: &mut Vec<Index>) {
                let $value = self;
                all.push($index);
            }
        }
    )*};
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        indices!($integer => |&at| Index::Entry(at as i128););
        integers!(@ranges $integer; Range, RangeFrom, RangeTo, RangeInclusive, RangeToInclusive);
    )*};
    (@ranges $integer:ty; $($range:ident),*) => {$(
        indices!($range<$integer> => |range| Index::Range(range.bounds(), 1););
        impl ToBounds for $range<$integer> {
            fn bounds(&self) -> [Bound<i128>; 2] {
                [self.start_bound(), self.end_bound()].map(|bound| bound.map(|&at| at as i128))
            }
        }
    )*};
}

integers!(i32, i64, isize, usize);
indices! {
    RangeFull => |range| Index::Range(range.bounds(), 1);
    NewAxis => |_| Index::NewAxis;
    Ellipsis => |_| Index::Ellipsis;
    Tensor => |tensor| Index::Tensor(tensor.clone());
    &Tensor => |&tensor| Index::Tensor(tensor.clone());
}

impl ToBounds for RangeFull {
    fn bounds(&self) -> [Bound<i128>; 2] {
        [Bound::Unbounded; 2]
    }
}

impl<R: ToBounds> ToIndices for Step<R> {
    fn append_to(&self, all: &mut Vec<Index>) {
        all.push(Index::Range(self.0.bounds(), self.1));
    }
}

impl<I: ToIndices> ToIndices for Vec<I> {
    fn append_to(&self, all: &mut Vec<Index>) {
        self.iter().for_each(|index| index.append_to(all));
    }
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),*)),*) => {$(
        impl<$($name: ToIndices),*> ToIndices for ($($name,)*) {
            fn append_to(&self, all: &mut Vec<Index>) {
                $(self.$index.append_to(all);)*
            }
        }
    )*};
}
tuples!((A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3), (A 0, B 1, C 2, D 3, E 4),
    (A 0, B 1, C 2, D 3, E 4, F 5));

/// Indexing in two stages: a view by the indices that are known now, and then picks from that.
#[derive(Default)]
struct Plan {
    spans: Vec<Span>,
    reversed: Dims,
    view: Dims,
    /// The index tensors, and their axes in the view.
    tensors: Vec<Tensor>,
    indexed: Dims,
    /// Their axes in the tensor itself.
    sources: Dims,
    /// The shape that those broadcast to, and the axis of the result where it starts.
    picks: Dims,
    picks_at: usize,
}

impl Plan {
    fn new(ty: &Type, given: &dyn ToIndices) -> Result<Self, String> {
        let mut indices = Vec::new();
        given.append_to(&mut indices);
        let count = |kind: fn(&Index) -> bool| indices.iter().filter(|index| kind(index)).count();
        let named = count(|index| !matches!(index, Index::NewAxis | Index::Ellipsis));
        ensure!(named <= ty.rank(), "{named} indices are too many for {ty}");
        match count(|index| matches!(index, Index::Ellipsis)) {
            0 => indices.push(Index::Ellipsis),
            ellipses => ensure!(ellipses == 1, "only one Ellipsis can be used"),
        }

        let mut plan = Self::default();
        // As in NumPy, picks stay in place if no other kind of index stands among the tensors and
        // the integers. Otherwise they come first.
        let mut pickers = Vec::new();
        for (place, index) in indices.into_iter().enumerate() {
            let axis = plan.spans.len();
            if matches!(index, Index::Entry(_) | Index::Tensor(_)) {
                pickers.push((place, plan.view.len()));
            }
            match index {
                Index::NewAxis => plan.view.push(1),
                Index::Ellipsis => plan.keep(Span::whole(&ty.shape[axis..][..ty.rank() - named])),
                Index::Entry(at) => plan.spans.push(entry(ty, axis, at)?),
                Index::Range(bounds, step) => {
                    plan.reversed.extend((step < 0).then_some(axis));
                    plan.keep(vec![range(ty, axis, bounds, step)?]);
                }
                Index::Tensor(tensor) => {
                    check_indices(&tensor, ty, axis, 1)?;
                    plan.tensors.push(tensor);
                    plan.sources.push(axis);
                    plan.indexed.push(plan.view.len());
                    plan.keep(Span::whole(&ty.shape[axis..=axis]));
                }
            }
        }
        plan.picks = shape::broadcast_all(&Vec::from_iter(plan.tensors.iter().map(Tensor::ty)))?;
        let are_adjacent = pickers.windows(2).all(|pair| pair[0].0 + 1 == pair[1].0);
        plan.picks_at = pickers.first().filter(|_| are_adjacent).map_or(0, |first| first.1);
        let widest = [&plan.picks[..], &vec![1; plan.indexed.len() + 1], &plan.rest()].concat();
        ty.with_shape(&widest).check_limits().map(|()| plan)
    }

    fn keep(&mut self, spans: Vec<Span>) {
        self.view.extend(spans.iter().map(|span| span.len));
        self.spans.extend(spans);
    }

    /// The view's axes with the indexed ones first.
    fn order(&self) -> Dims {
        let others = (0..self.view.len()).filter(|axis| !self.indexed.contains(axis));
        self.indexed.iter().copied().chain(others).collect()
    }

    /// The view's sizes along the axes that no tensor indexes.
    fn rest(&self) -> Dims {
        self.order()[self.indexed.len()..].iter().map(|&axis| self.view[axis]).collect()
    }

    fn shape(&self) -> Dims {
        let mut shape = self.rest();
        shape.insert_from_slice(self.picks_at, &self.picks);
        shape
    }

    fn view_of(&self, x: &Tensor) -> Tensor {
        x.picked_anywhere(self.spans.clone()).flipped(self.reversed.clone()).reshaped(&self.view)
    }

    fn positions(&self) -> (Windows, Tensor) {
        let pairs = self.tensors.iter().zip(&self.indexed);
        let each: Vec<_> = pairs.map(|(at, &axis)| position(at, self.view[axis])).collect();
        let is_wide = each.iter().any(|at| at.dtype() == DType::I64);
        let dtype = if is_wide { DType::I64 } else { DType::I32 };
        let each: Vec<_> = each.iter().map(|at| at.cast(dtype).broadcast_to(&self.picks)).collect();
        (Windows::of_elements(0, each.len()), Tensor::stack(&each, -1))
    }

    fn read(&self, x: &Tensor) -> Tensor {
        if self.tensors.is_empty() {
            return self.view_of(x);
        }
        let ((windows, positions), picks) = (self.positions(), self.picks.len());
        let picked = windows.gather(&self.view_of(x).permuted(&self.order()), &positions);
        picked.regrouped(picks, self.indexed.len(), &[]).moved_block(picks, self.picks_at)
    }

    /// Writes one block without gaps, which XLA does in place.
    fn write_window(&self, x: &Tensor, write: Write, values: &Tensor) -> Tensor {
        let along =
            |(axis, span): (usize, &Span)| match self.sources.iter().position(|&at| at == axis) {
                Some(at) => {
                    (position(&self.tensors[at], span.len).cast(DType::I64).reshaped(&[]), 1)
                }
                None => (Tensor::new(span.start as i64), span.len),
            };
        let (starts, sizes): (Vec<_>, Dims) = self.spans.iter().enumerate().map(along).unzip();
        let block = values.reshaped(&sizes).flipped(self.reversed.clone());
        Windows { batch: 0, sizes }.scatter(write, x, &Tensor::stack(&starts, 0), &block)
    }

    fn write(&self, x: &Tensor, write: Write, values: &Tensor) -> Tensor {
        let values = values.broadcast_to(self.shape());
        let is_dense = x.ndim() > 0 && self.spans.iter().all(|span| span.step == 1);
        if is_dense && self.picks.iter().all(|&size| size == 1) {
            return self.write_window(x, write, &values);
        }
        let view = self.view_of(x);
        let view = match write {
            _ if !self.tensors.is_empty() => {
                let ((windows, positions), picks) = (self.positions(), self.picks.len());
                let values =
                    values.moved_block(self.picks_at, picks).regrouped(picks, 0, &windows.sizes);
                let order = self.order();
                windows
                    .scatter(write, &view.permuted(&order), &positions, &values)
                    .unpermuted(&order)
            }
            Write::Set => values,
            Write::Combine(reduction) => reduction.combine(&view, &values),
        };
        let sizes: Dims = self.spans.iter().map(|span| span.len).collect();
        let block = view.reshaped(&sizes).flipped(self.reversed.clone());
        let spread = |y: &Tensor| y.spread(self.spans.clone(), x.shape(), Scalar::zero(y.dtype()));
        match sizes[..] == *x.shape() {
            true => block,
            false => spread(&Tensor::full(&sizes, true)).select(spread(&block), x),
        }
    }
}

fn from_start(at: i128, size: usize) -> i128 {
    if at < 0 { at + size as i128 } else { at }
}

fn entry(ty: &Type, axis: usize, at: i128) -> Result<Span, String> {
    let start = from_start(at, ty.shape[axis]);
    let fits = (0..ty.shape[axis] as i128).contains(&start);
    ensure!(fits, "the index {at} is out of range for axis {axis} of {ty}");
    Ok(Span { start: start as usize, len: 1, step: 1 })
}

fn range(ty: &Type, axis: usize, bounds: [Bound<i128>; 2], step: isize) -> Result<Span, String> {
    ensure!(step != 0, "a step cannot be 0");
    let size = ty.shape[axis];
    let (start, first) = match bounds[0] {
        Bound::Included(at) | Bound::Excluded(at) => (from_start(at, size), at.to_string()),
        Bound::Unbounded => (0, String::new()),
    };
    let (end, last) = match bounds[1] {
        Bound::Included(at) => (from_start(at, size) + 1, format!("={at}")),
        Bound::Excluded(at) => (from_start(at, size), at.to_string()),
        Bound::Unbounded => (size as i128, String::new()),
    };
    let fits = 0 <= start && start <= end && end <= size as i128;
    ensure!(fits, "{first}..{last} is out of range for axis {axis} of {ty}");
    let (start, end) = (start as usize, end as usize);
    let len = (end - start).div_ceil(step.unsigned_abs());
    let span = Span { start, len, step: if len > 1 { step.unsigned_abs() } else { 1 } };
    Ok(if step > 0 { span } else { Span { start: start + end - span.end(), ..span } })
}

impl std::fmt::Debug for At<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "At({:?} of {})", self.plan.shape(), self.tensor.ty())
    }
}
