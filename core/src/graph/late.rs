//! Nodes that a rewrite makes just before lowering, and which therefore need no other rule.

use std::sync::Arc;

use super::{Batch, Input, Lowering, Mapped, Nested, Op, Ssa, Types};
use crate::Tensor;
use crate::autodiff::{Reverse, Tangents};
use crate::cache::Key;
use crate::mesh::AxisSet;
use crate::shape::Type;

type Lower = dyn Fn(&mut Lowering, &[&Ssa], &[Type]) -> Vec<Ssa> + Send + Sync;

pub(crate) fn late(
    name: &'static str,
    lower: impl Fn(&mut Lowering, &[&Ssa], &[Type]) -> Vec<Ssa> + Send + Sync + 'static,
) -> Arc<dyn Op> {
    Arc::new(Late(name, Box::new(lower)))
}

struct Late(&'static str, Box<Lower>);

const ONLY_LOWERED: &str = "a late node is only ever lowered";

impl Op for Late {
    fn name(&self) -> &'static str {
        self.0
    }

    fn write_key(&self, _: &mut Key) {
        unreachable!("{ONLY_LOWERED}")
    }

    fn infer(&self, _: &[&Type]) -> Result<Types, String> {
        unreachable!("{ONLY_LOWERED}")
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa> {
        self.1(code, inputs, results)
    }

    fn jvp(&self, _: &[Tensor], _: &[Tensor], _: &[Option<Tensor>]) -> Tangents {
        unreachable!("{ONLY_LOWERED}")
    }

    fn transpose(&self, _: &[Input], _: &[Option<Tensor>]) -> Tangents {
        unreachable!("{ONLY_LOWERED}")
    }

    fn batch(&self, _: &Batch) -> Vec<Mapped> {
        unreachable!("{ONLY_LOWERED}")
    }

    fn reverse(&self, _: &[bool], _: AxisSet) -> Result<Option<Reverse>, String> {
        unreachable!("{ONLY_LOWERED}")
    }

    fn nested(&self) -> Option<&dyn Nested> {
        None
    }
}
