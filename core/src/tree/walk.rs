//! The visitors that trees show their fields to.

use std::any::Any;
use std::fmt::{Debug, Display, Write};
use std::hash::Hash;

use super::Tree;
use super::param::ParamId;
use crate::Tensor;
use crate::cache::Key;

/// Collects the tensors and the structure of a tree.
#[derive(Default)]
pub struct Walk<'tree> {
    pub(crate) leaves: Vec<Leaf<'tree>>,
    /// The structure. Settings enter it by their `Debug` text, which may not tell all apart.
    pub(crate) key: Key,
    pub(crate) settings: Vec<&'tree dyn Setting>,
    /// The derived types and `Param`s, each after those inside it. Only a named walk has them.
    pub(super) parts: Vec<Part<'tree>>,
    /// What [`Walk::tag`] was given.
    pub(crate) tags: Vec<Option<u64>>,
    /// Kept only for messages and names, since calls of compiled functions cannot afford it.
    names: Option<Names>,
}

#[derive(Default)]
struct Names {
    path: String,
    /// The path and description of all that was seen, and whether it is a tensor.
    seen: Vec<(String, String, bool)>,
}

pub(super) struct Part<'tree> {
    pub path: String,
    pub type_name: &'static str,
    pub value: &'tree dyn Any,
}

pub(crate) struct Leaf<'tree> {
    pub tensor: &'tree Tensor,
    pub param: Option<ParamId>,
    pub is_frozen: bool,
    /// Whether it is the key of an `Rng`, whose axis is no batch.
    pub is_key: bool,
    /// Empty unless the walk is named.
    pub path: String,
}

impl<'tree> Walk<'tree> {
    /// Visits a field that is a tree.
    pub fn child(&mut self, name: &dyn Display, tree: &'tree dyn Tree) {
        self.within(name, |walk| tree.visit(walk));
    }

    /// Records a field that holds no tensors.
    pub fn setting(&mut self, name: &dyn Display, value: &'tree dyn Setting) {
        let _ = write!(self.key, "{value:?}\0");
        self.settings.push(value);
        self.within(name, |walk| walk.note(&value, false));
    }

    /// Records what tells this value from others of its type, such as a variant or a length.
    /// Unequal values must hash differently.
    pub fn plain(&mut self, value: &(impl Hash + Debug + ?Sized)) {
        self.key.push(value);
        self.note(&value, false);
    }

    /// Records something that a compiled function depends on, and that is no part of the structure.
    #[doc(hidden)]
    pub fn tag(&mut self, tag: Option<u64>) {
        self.tags.push(tag);
    }

    /// Shows the value itself to [`Tree::named_parts`]. Call it after the fields, here and in
    /// [`WalkMut::part`], or in neither.
    pub fn part<T: Any>(&mut self, value: &'tree T) {
        self.named_part(std::any::type_name::<T>(), value);
    }

    fn named_part(&mut self, type_name: &'static str, value: &'tree dyn Any) {
        let path = self.names.as_ref().map(|names| names.path.clone());
        self.parts.extend(path.map(|path| Part { path, type_name, value }));
    }

    pub(super) fn leaf(&mut self, tensor: &'tree Tensor, param: Option<ParamId>) {
        let path = self.names.as_ref().map(|names| names.path.clone()).unwrap_or_default();
        self.leaves.push(Leaf { tensor, param, is_frozen: false, is_key: false, path });
        self.note(&format_args!("{}", tensor.ty()), true);
    }

    pub(crate) fn key(&mut self, key: &'tree Tensor) {
        self.child(&"key", key);
        self.leaves.last_mut().expect("it was just added").is_key = true;
    }

    fn within(&mut self, name: &dyn Display, visit: impl FnOnce(&mut Self)) {
        let outer = self.names.as_mut().map(|Names { path, .. }| {
            let outer = path.len();
            let _ = write!(path, "{}{name}", if outer == 0 { "" } else { "." });
            outer
        });
        visit(self);
        self.names.iter_mut().zip(outer).for_each(|(names, outer)| names.path.truncate(outer));
    }

    fn note(&mut self, value: &dyn Debug, is_tensor: bool) {
        if let Some(Names { path, seen }) = &mut self.names {
            seen.push((path.clone(), format!("{value:?}"), is_tensor));
        }
    }

    /// A walk that has seen nothing yet.
    pub(crate) fn new(named: bool) -> Self {
        Self { names: named.then(Names::default), ..Self::default() }
    }

    pub(crate) fn unnamed(tree: &'tree dyn Tree) -> Self {
        let mut walk = Self::new(false);
        tree.visit(&mut walk);
        walk
    }

    pub(crate) fn named(tree: &'tree dyn Tree) -> Self {
        let mut walk = Self::new(true);
        tree.visit(&mut walk);
        walk
    }

    pub(crate) fn has_settings<'a>(
        &self,
        others: impl ExactSizeIterator<Item = &'a dyn Setting>,
    ) -> bool {
        self.settings.len() == others.len()
            && self.settings.iter().zip(others).all(|(a, b)| a.equals(b))
    }

    pub(super) fn has_structure_of(&self, other: &Walk) -> bool {
        self.key == other.key && self.has_settings(other.settings.iter().copied())
    }

    /// What a named walk saw, with or without the types of the tensors.
    pub(crate) fn outline(self, with_tensors: bool) -> Outline {
        let seen = self.names.expect("the walk is named").seen.into_iter();
        Outline(
            seen.filter(|seen| with_tensors || !seen.2)
                .map(|(path, value, _)| (path, value))
                .collect(),
        )
    }
}

/// The parts of a tree in words, to say how two trees differ.
pub(crate) struct Outline(Vec<(String, String)>);

impl Outline {
    pub fn change_to(&self, other: &Self) -> String {
        match self.0.iter().zip(&other.0).find(|(a, b)| a != b) {
            Some(((path, a), (_, b))) if path.is_empty() => format!("{a} has become {b}"),
            Some(((path, a), (_, b))) => format!("`{path}` was {a} and has become {b}"),
            None => "a `#[tree(static)]` field or a captured tensor has changed".into(),
        }
    }
}

/// A tensor as messages name it.
pub(crate) fn describe(path: &str, tensor: &Tensor) -> String {
    if path.is_empty() { tensor.ty().to_string() } else { format!("`{path}` ({})", tensor.ty()) }
}

/// Hands out the tensors of a tree, to be replaced.
pub struct WalkMut<'a> {
    leaf: &'a mut dyn FnMut(&mut Tensor, Option<&mut ParamId>),
    part: &'a mut dyn FnMut(&mut dyn Any),
}

impl WalkMut<'_> {
    pub(crate) fn run(
        tree: &mut dyn Tree,
        mut each: impl FnMut(&mut Tensor, Option<&mut ParamId>),
    ) {
        tree.visit_mut(&mut WalkMut { leaf: &mut each, part: &mut |_| {} });
    }

    pub(super) fn run_on_parts(tree: &mut dyn Tree, part: &mut dyn FnMut(&mut dyn Any)) {
        tree.visit_mut(&mut WalkMut { leaf: &mut |_, _| {}, part });
    }

    /// Shows the value itself to [`Tree::update_parts`]. See [`Walk::part`].
    pub fn part(&mut self, value: &mut dyn Any) {
        (self.part)(value);
    }

    pub(super) fn leaf(&mut self, tensor: &mut Tensor, param: Option<&mut ParamId>) {
        (self.leaf)(tensor, param);
    }
}

/// What a `#[tree(static)]` field can be: anything with `Clone`, `PartialEq` and `Debug`.
pub trait Setting: Any + Debug + Send + Sync {
    #[doc(hidden)]
    fn equals(&self, other: &dyn Setting) -> bool;
    #[doc(hidden)]
    fn boxed_setting(&self) -> Box<dyn Setting>;
}

impl<T: Any + Clone + PartialEq + Debug + Send + Sync> Setting for T {
    /// A value with a NaN in it equals nothing, not even itself. Its text then has to decide.
    #[allow(clippy::eq_op)]
    fn equals(&self, other: &dyn Setting) -> bool {
        (other as &dyn Any).downcast_ref::<T>().is_some_and(|other| self == other || self != self)
    }

    fn boxed_setting(&self) -> Box<dyn Setting> {
        Box::new(self.clone())
    }
}
