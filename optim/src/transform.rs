//! What a link of an optimizer's chain is, and what it is made of.

use std::ops::{Deref, DerefMut};

use gradlo_core::functional::{Shard, widened};
use gradlo_core::tree::{Walk, WalkMut};
use gradlo_core::{DType, Param, Tensor, Tree};

/// One link of a [`Rule`](crate::Rule): it changes the updates on their way from the gradients to
/// the step. It is a tree that holds its settings and its state.
///
/// ```
/// # use gradlo::{optim::{Rule, Transform, Update}, prelude::*};
/// #[derive(Tree)]
/// struct Sign;
///
/// impl Transform for Sign {
///     const NAME: &str = "sign";
///     fn apply(&mut self, updates: &mut [Update]) {
///         updates.iter_mut().for_each(|update| update.value = update.value.sign());
///     }
/// }
///
/// let mut x = Param::new(Tensor::from(1.0));
/// Optimizer::new(&x, Rule::new(0.25).then(Sign)).update(&mut x, Param::new(7.0.into()));
/// assert_eq!(x.item::<f32>()?, 0.75);
/// # Ok::<(), gradlo::Error>(())
/// ```
pub trait Transform: Tree {
    /// Its part in the paths of an optimizer's tensors, and so in checkpoints.
    const NAME: &'static str;

    /// Makes the state for these parameters, whose updates are zeros.
    fn start(&mut self, _updates: &[Update]) {}

    /// Replaces the `value` of each update. They come in the order that `start` saw.
    fn apply(&mut self, updates: &mut [Update]);
}

/// The update of one parameter. Half-precision floats have been cast to f32.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update {
    /// The parameter's path in the model.
    pub path: String,
    /// The parameter's values.
    pub param: Tensor,
    /// At first the gradient. In the end, the learning rate times this is subtracted.
    pub value: Tensor,
    pub(crate) shard: Shard,
}

impl Update {
    pub(crate) fn new(path: String, param: &Param, value: &Tensor) -> Self {
        Self { path, param: widened(param), value: widened(value), shard: Shard::of(param) }
    }

    /// The sum of a tensor like the parameter, with the shards of other devices if it is split.
    pub fn whole_sum(&self, x: &Tensor) -> Tensor {
        self.shard.sum(x)
    }

    /// As [`whole_sum`](Self::whole_sum), for the mean.
    pub fn whole_mean(&self, x: &Tensor) -> Tensor {
        self.shard.sum(x) / self.shard.whole_shape().iter().product::<usize>().max(1)
    }
}

/// A setting that is a run-time value, which [`Optimizer::set`](crate::Optimizer::set) finds by the
/// name of its field.
#[derive(Clone, Debug)]
pub struct Hyper {
    /// A scalar. It is f64 until an optimizer gives it the dtype of its model.
    value: Tensor,
    is_share: bool,
}

impl Hyper {
    /// A number that is not negative.
    #[track_caller]
    pub fn new(value: f64) -> Self {
        Self::checked(value, false)
    }

    /// A number from 0 up to, but without, 1.
    #[track_caller]
    pub fn share(value: f64) -> Self {
        Self::checked(value, true)
    }

    #[track_caller]
    fn checked(value: f64, is_share: bool) -> Self {
        let end = if is_share { 1.0 } else { f64::INFINITY };
        assert!(
            (0.0..end).contains(&value),
            "an optimizer's setting of {value} must be at least 0, and below {end}"
        );
        Self { value: Tensor::new(value), is_share }
    }

    /// The value, in the dtype of `x`.
    pub fn like(&self, x: &Tensor) -> Tensor {
        self.value.cast(x.dtype())
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.value
    }

    #[track_caller]
    pub(crate) fn set(&mut self, value: f64) {
        let old = std::mem::replace(self, Self::checked(value, self.is_share)).value;
        self.narrow(old.dtype());
        // A stack of optimizers has one for each.
        if old.ndim() > 0 {
            self.value = self.value.broadcast_to(old.shape());
        }
    }

    /// This happens on the host, since not every device has f64.
    pub(crate) fn narrow(&mut self, dtype: DType) {
        if let (DType::F32, Ok(value)) = (dtype, self.value.item::<f64>()) {
            self.value = Tensor::new(value as f32);
        }
    }
}

impl Tree for Hyper {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        self.value.visit(walk);
        walk.part(self);
    }

    fn visit_mut(&mut self, walk: &mut WalkMut) {
        self.value.visit_mut(walk);
        walk.part(self);
    }

    fn duplicate(&self) -> Self {
        self.clone()
    }
}

/// A tensor for each parameter, used as a slice. As a tree it has the parameters' paths.
#[derive(Clone, Debug, Default)]
pub struct PerParam {
    paths: std::sync::Arc<[String]>,
    tensors: Vec<Tensor>,
}

impl PerParam {
    /// What `make` gives for each update.
    pub fn new(updates: &[Update], make: impl FnMut(&Update) -> Tensor) -> Self {
        let paths = updates.iter().map(|update| update.path.clone()).collect();
        Self { paths, tensors: updates.iter().map(make).collect() }
    }

    /// Zeros like each parameter.
    pub fn zeros(updates: &[Update]) -> Self {
        Self::new(updates, |update| update.param.zeros_like())
    }
}

impl Deref for PerParam {
    type Target = [Tensor];

    fn deref(&self) -> &[Tensor] {
        &self.tensors
    }
}

impl DerefMut for PerParam {
    fn deref_mut(&mut self) -> &mut [Tensor] {
        &mut self.tensors
    }
}

impl Tree for PerParam {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        walk.plain(&self.tensors.len());
        self.paths.iter().zip(&self.tensors).for_each(|(path, tensor)| walk.child(path, tensor));
    }

    fn visit_mut(&mut self, walk: &mut WalkMut) {
        self.tensors.visit_mut(walk);
    }

    fn duplicate(&self) -> Self {
        self.clone()
    }
}

/// The one setting that `name` names, by its path or by the end of that.
#[track_caller]
pub(crate) fn find_hyper<'a>(tree: &'a impl Tree, name: &str) -> (String, &'a Hyper) {
    let all = tree.named_parts::<Hyper>();
    let named = all.iter().filter(|(path, _)| format!(".{path}").ends_with(&format!(".{name}")));
    let mut named: Vec<_> = named.collect();
    // A link for all parameters comes before those for groups.
    if named.len() > 1 {
        named.retain(|(path, _)| !path.contains('('));
    }
    let [found] = named[..] else {
        let paths: Vec<_> = all.iter().map(|(path, _)| path).collect();
        panic!(
            "{name:?} does not name exactly one of this optimizer's settings, which are {paths:?}"
        );
    };
    found.clone()
}

#[track_caller]
pub(crate) fn set_hyper(tree: &mut impl Tree, name: &str, value: f64) {
    let (found, old) = find_hyper(tree, name);
    let mut new = old.clone();
    new.set(value);
    tree.update_parts(|path, hyper: &mut Hyper| {
        if path == found {
            *hyper = new.clone();
        }
    });
}
