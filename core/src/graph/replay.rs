//! Records a graph's operations again, on other tensors or on a batch of them.

use super::{Graph, SiteGuard, Trace, Value, apply, input};
use crate::Tensor;
use crate::shape::Dims;

/// A value under `vmap`.
#[derive(Clone)]
pub(crate) struct Mapped {
    pub tensor: Tensor,
    /// Whether it has one more axis, in front, with an entry for each example. If not, all
    /// examples share it.
    pub is_mapped: bool,
}

impl Mapped {
    pub fn each(tensor: Tensor) -> Self {
        Self { tensor, is_mapped: true }
    }

    pub fn shared(tensor: Tensor) -> Self {
        Self { tensor, is_mapped: false }
    }

    /// Pairs each tensor with whether it is mapped.
    pub fn all(tensors: impl IntoIterator<Item = Tensor>, marked: &[bool]) -> Vec<Self> {
        let pairs = tensors.into_iter().zip(marked);
        pairs.map(|(tensor, &is_mapped)| Self { tensor, is_mapped }).collect()
    }

    /// The tensor with an entry for each of `size` examples.
    pub fn for_each(&self, size: usize) -> Tensor {
        match self.is_mapped {
            true => self.tensor.clone(),
            false => self.tensor.broadcast_to([&[size], self.tensor.shape()].concat()),
        }
    }

    /// The tensor in the form that `is_mapped` names, which must not lose an axis.
    pub fn in_form(&self, is_mapped: bool, size: usize) -> Tensor {
        if is_mapped { self.for_each(size) } else { self.tensor.clone() }
    }
}

/// The inputs of an operation under `vmap`. At least one of them is mapped.
pub(crate) struct Batch<'a> {
    pub inputs: &'a [Mapped],
    pub size: usize,
}

impl Batch<'_> {
    /// The input at `at`, with an entry for each example.
    pub fn get(&self, at: usize) -> Tensor {
        self.inputs[at].for_each(self.size)
    }

    /// Applies an operation to all inputs, each with an entry for each example.
    pub fn bind(&self, op: impl super::Op) -> Tensor {
        let inputs: Vec<_> = (0..self.inputs.len()).map(|at| self.get(at)).collect();
        super::bind(op, &inputs.iter().collect::<Vec<_>>())
    }

    /// Applies an operation whose inputs and results have a first axis of independent entries, with
    /// the examples as more of those. An input's may be 1, and a shared scalar stays as it is.
    pub fn merged(&self, op: impl super::Op) -> super::Tensors {
        let entries = self.get(0).shape()[1];
        let merge = |at: usize| {
            let (Mapped { tensor, is_mapped }, all) = (&self.inputs[at], self.get(at));
            if !is_mapped && (tensor.ndim() == 0 || (tensor.shape()[0] == 1 && entries != 1)) {
                return tensor.clone();
            }
            let rest = &all.shape()[2..];
            all.broadcast_to([&[self.size, entries], rest].concat())
                .reshaped(&[&[self.size * entries], rest].concat())
        };
        let inputs: Vec<_> = (0..self.inputs.len()).map(merge).collect();
        let results = apply(std::sync::Arc::new(op), &Vec::from_iter(&inputs));
        results
            .iter()
            .map(|y| y.reshaped(&[&[self.size, entries], &y.shape()[1..]].concat()))
            .collect()
    }

    /// One example's shape, after the number of examples.
    pub fn shape(&self, each: &[usize]) -> Dims {
        std::iter::once(self.size).chain(each.iter().copied()).collect()
    }

    /// Where one example's axes are in the batch.
    pub fn axes(&self, each: &[usize]) -> Dims {
        each.iter().map(|axis| axis + 1).collect()
    }
}

impl Graph {
    /// Records the graph into the open trace.
    pub fn call(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let inputs: Vec<_> = inputs.iter().cloned().map(Mapped::shared).collect();
        self.call_mapped(&inputs, 0).into_iter().map(|output| output.tensor).collect()
    }

    /// Records the graph for `size` examples at once.
    pub fn call_mapped(&self, inputs: &[Mapped], size: usize) -> Vec<Mapped> {
        let mut values: Vec<Option<Mapped>> = vec![None; self.types.len()];
        self.inputs.iter().zip(inputs).for_each(|(&at, input)| values[at] = Some(input.clone()));
        let get = |values: &[Option<Mapped>], wanted: &[Value]| -> Vec<Mapped> {
            wanted.iter().map(|&value| values[value].clone().expect("it is defined")).collect()
        };
        for node in &self.nodes {
            let (_site, inputs) = (SiteGuard::new(node.site), get(&values, &node.inputs));
            let results = if inputs.iter().any(|input| input.is_mapped) {
                node.op.batch(&Batch { inputs: &inputs, size })
            } else {
                let tensors: Vec<_> = inputs.iter().map(|input| &input.tensor).collect();
                let is_as_traced = || {
                    let mut pairs = tensors.iter().zip(&node.inputs);
                    pairs.all(|(tensor, &value)| tensor.ty() == &self.types[value])
                };
                let results = match node.op.nested() {
                    Some(nested) if !is_as_traced() => {
                        nested.rebuild(&tensors.into_iter().cloned().collect::<Vec<_>>())
                    }
                    _ => apply(node.op.clone(), &tensors).into_vec(),
                };
                results.into_iter().map(Mapped::shared).collect()
            };
            node.outputs.iter().zip(results).for_each(|(&at, result)| values[at] = Some(result));
        }
        get(&values, &self.outputs)
    }

    /// Which outputs are mapped if the marked inputs are. It records nothing.
    pub fn maps(&self, marked: &[bool], size: usize) -> Vec<bool> {
        let _trial = Trace::open_nested();
        let example = |(ty, &is_mapped): (&crate::shape::Type, _)| {
            let tensor = Mapped::shared(input(ty.clone())).in_form(is_mapped, size);
            Mapped { tensor, is_mapped }
        };
        let inputs: Vec<_> = self.input_types().zip(marked).map(example).collect();
        self.call_mapped(&inputs, size).iter().map(|output| output.is_mapped).collect()
    }
}
