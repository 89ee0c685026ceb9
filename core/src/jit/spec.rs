//! How the tensors of a tree are split over a mesh.

use std::sync::Arc;

use super::layout::{Leaf, Split};

/// How the tensors of a tree are split over a mesh. Scalars and `Rng`s are never split.
#[derive(Clone, Default)]
pub struct Spec {
    by_leaf: Option<Arc<Choose>>,
    is_batch: bool,
    is_whole_inside: bool,
    cuts: Vec<(isize, String)>,
    stored_over: Vec<String>,
}

type Choose = dyn Fn(&Leaf) -> Spec + Send + Sync;

impl Spec {
    /// Each device has all of each tensor.
    pub fn whole() -> Self {
        Self::default()
    }

    /// Splits the first axis of each tensor along the mesh's [batch axes](crate::Mesh::batch_over),
    /// as a loader does.
    pub fn batch() -> Self {
        Self { is_batch: true, ..Self::default() }
    }

    /// Splits `axis` of each tensor along the mesh axis `over`.
    pub fn split(axis: isize, over: &str) -> Self {
        Self::whole().and(axis, over)
    }

    /// Splits along one more mesh axis. Several that split one axis go in the mesh's order.
    #[must_use]
    pub fn and(mut self, axis: isize, over: &str) -> Self {
        self.cuts.push((axis, over.into()));
        self
    }

    /// Keeps only a part of each tensor on each device along the mesh axis `over`, while the
    /// function still sees what the rest of this spec says. Tensors are gathered where they are
    /// used whole, and work on single elements, such as an optimizer's, is done on the parts.
    ///
    /// It cuts the first axis that divides evenly and is not split yet. A tensor without one, or of
    /// under 1,024 elements, stays whole.
    #[must_use]
    pub fn fully_sharded(mut self, over: &str) -> Self {
        self.stored_over.push(over.into());
        self
    }

    /// Chooses a spec for each tensor by its path, such as `layers.0.weight`.
    pub fn by_path(choose: impl Fn(&str) -> Spec + Send + Sync + 'static) -> Self {
        Self::by_leaf(move |leaf| choose(leaf.path))
    }

    /// For a result that the function returns whole, of which each device keeps its own part.
    #[doc(hidden)]
    #[must_use]
    pub fn whole_inside(self) -> Self {
        Self { is_whole_inside: true, ..self }
    }

    /// As [`by_path`](Self::by_path), with all that is known of the tensor.
    #[doc(hidden)]
    pub fn by_leaf(choose: impl Fn(&Leaf) -> Spec + Send + Sync + 'static) -> Self {
        Self { by_leaf: Some(Arc::new(choose)), ..Self::default() }
    }

    fn resolved(&self, leaf: &Leaf) -> Self {
        let chosen = self.by_leaf.as_ref().map(|choose| choose(leaf).resolved(leaf));
        let mut all = chosen.unwrap_or_default();
        all.is_whole_inside |= self.is_whole_inside;
        all.is_batch |= self.is_batch;
        all.cuts.extend_from_slice(&self.cuts);
        all.stored_over.extend_from_slice(&self.stored_over);
        all
    }
}

impl Split {
    /// What a spec says of one tensor.
    pub fn of(spec: &Spec, leaf: &Leaf) -> Self {
        if leaf.is_key || leaf.shape.is_empty() {
            return Self::Whole;
        }
        let Spec { is_batch, is_whole_inside, cuts, stored_over, .. } = spec.resolved(leaf);
        Self::Named { is_batch, is_whole_inside, cuts, stored_over }
    }
}

impl std::fmt::Debug for Spec {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "Spec(batch: {}, split: {:?}, fully sharded: {:?}, by path: {})",
            self.is_batch,
            self.cuts,
            self.stored_over,
            self.by_leaf.is_some()
        )
    }
}
