//! What `scan` and `while_loop` share: tracing a step until the types of its carries are stable.

use super::fill_gaps;
use crate::autodiff::only;
use crate::error::ensure;
use crate::graph::{self, Traced, trace_nested};
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::tree::{Walk, describe};
use crate::{Tensor, Tree};

/// From the state and some more tensors to the new state, and then any more.
pub(super) type Step<'a> = &'a dyn Fn(&[Tensor], &[Tensor]) -> Result<Vec<Tensor>, String>;

/// The state of a loop.
pub(super) struct Carries {
    initial: Vec<Tensor>,
    /// A tensor that the step hands back untouched is captured, and so is not kept for each step.
    is_carried: Vec<bool>,
    /// The mesh axes along which each may come to vary.
    varying: Vec<AxisSet>,
}

impl Carries {
    pub fn new(initial: &[Tensor]) -> Self {
        let varying = initial.iter().map(|tensor| tensor.ty().varying).collect();
        Self { initial: initial.into(), is_carried: vec![true; initial.len()], varying }
    }

    /// The whole state inside a nested trace, whose next inputs are the carried tensors.
    pub fn inputs(&self) -> Vec<Tensor> {
        let each = |(at, initial): (usize, &Tensor)| match self.is_carried[at] {
            true => graph::input(initial.ty().with_varying(self.varying[at])),
            false => initial.clone(),
        };
        self.initial.iter().enumerate().map(each).collect()
    }

    /// Lets all carried tensors vary along `axes`, and says whether that is news.
    pub fn widen(&mut self, axes: AxisSet) -> bool {
        let is_news = only(&self.is_carried, &self.varying).iter().any(|&old| old | axes != old);
        self.varying.iter_mut().for_each(|varying| *varying = *varying | axes);
        is_news
    }

    /// Traces `step` on the state and tensors of the `others` types. The graph has only the carried
    /// part of the state.
    pub fn trace(&mut self, others: &[Type], step: Step) -> Result<Traced, String> {
        let scope = graph::scope();
        loop {
            scope.iter().for_each(|scope| scope.doubts.borrow_mut().push(None));
            let mut is_stable = true;
            let traced = trace_nested(|| {
                let before = self.inputs();
                let others: Vec<_> = others.iter().cloned().map(graph::input).collect();
                let mut after = step(&before, &others)?;
                let more = after.split_off(before.len());
                for (at, (before, after)) in before.iter().zip(&mut after).enumerate() {
                    let is_carried = before.identity() != after.identity();
                    let varying = self.varying[at] | after.ty().varying;
                    is_stable &= (is_carried, varying) == (self.is_carried[at], self.varying[at]);
                    (self.is_carried[at], self.varying[at]) = (is_carried, varying);
                    *after = after.widen(varying);
                }
                Ok([only(&self.is_carried, &after), more].concat())
            })?;
            let doubt =
                scope.as_ref().and_then(|scope| Some((scope, scope.doubts.borrow_mut().pop()??)));
            if is_stable {
                return doubt.map_or(Ok(()), |(scope, doubt)| scope.doubt(doubt)).map(|()| traced);
            }
        }
    }

    /// The first values of the carried tensors.
    pub fn initial(&self) -> Vec<Tensor> {
        let carried = (0..self.initial.len()).filter(|&at| self.is_carried[at]);
        carried.map(|at| self.initial[at].widen(self.varying[at])).collect()
    }

    /// The whole state and any further results, from the results of the loop.
    pub fn finish(self, mut results: Vec<Tensor>) -> Vec<Tensor> {
        let more = results.split_off(self.is_carried.iter().filter(|is| **is).count());
        let pairs = self.initial.into_iter().zip(self.is_carried);
        let known = pairs.map(|(initial, is_carried)| (!is_carried).then_some(initial)).collect();
        [fill_gaps(known, results), more].concat()
    }
}

/// Spreads marks on a step's inputs, of which the first `carries` come back as its first outputs,
/// until no more are added. `passes` gives the marks on the outputs, which this returns.
pub(super) fn settle(
    marked: &mut [bool],
    carries: usize,
    passes: impl Fn(&[bool]) -> Vec<bool>,
) -> Vec<bool> {
    loop {
        let mut passed = passes(marked);
        let is_stable = (0..carries).all(|at| marked[at] || !passed[at]);
        (0..carries).for_each(|at| marked[at] |= passed[at]);
        if is_stable {
            passed[..carries].copy_from_slice(&marked[..carries]);
            return passed;
        }
    }
}

/// Checks that a step has kept the shapes and dtypes of the state.
pub(super) fn check_carried(like: &dyn Tree, after: &[Tensor]) -> Result<(), String> {
    for (leaf, after) in Walk::named(like).leaves.iter().zip(after) {
        ensure!(
            leaf.tensor.ty().fits(after.ty()),
            "a step turns the state {} into {}, but must keep its shape and dtype. Start from a \
             tensor like that",
            describe(&leaf.path, leaf.tensor),
            after.ty()
        );
    }
    Ok(())
}
