//! The trees of the standard library.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Debug, Display};
use std::hash::{BuildHasher, Hash, Hasher};
use std::marker::PhantomData;

use super::{Tree, Walk, WalkMut};

/// Something that is hashed as one value, and shown as another.
pub(super) struct Shown<H, D>(pub H, pub D);

impl<H: Hash, D> Hash for Shown<H, D> {
    fn hash<S: Hasher>(&self, state: &mut S) {
        self.0.hash(state);
    }
}

impl<H, D: Debug> Debug for Shown<H, D> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.1.fmt(f)
    }
}

macro_rules! plain {
    ($value:ident => $hashed:expr; $($type:ty),*) => {$(
        impl Tree for $type {
            fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
                let $value = self;
                walk.plain(&Shown($hashed, self));
            }

            fn visit_mut(&mut self, _: &mut WalkMut) {}

            fn duplicate(&self) -> Self {
                Clone::clone(self)
            }
        }
    )*};
}
plain!(value => value; (), bool, char, i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);
plain!(value => value; String, crate::DType);
plain!(value => value.to_bits(); f32, f64);

impl<T: Send + Sync + 'static> Tree for PhantomData<T> {
    fn visit<'tree>(&'tree self, _: &mut Walk<'tree>) {}

    fn visit_mut(&mut self, _: &mut WalkMut) {}

    fn duplicate(&self) -> Self {
        Self
    }
}

impl<T: Tree> Tree for Box<T> {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        T::visit(self, walk);
    }

    fn visit_mut(&mut self, walk: &mut WalkMut) {
        T::visit_mut(self, walk);
    }

    fn duplicate(&self) -> Self {
        Box::new(T::duplicate(self))
    }
}

impl<T: Tree> Tree for Option<T> {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        walk.plain(&Shown(
            self.is_some(),
            format_args!("{}", if self.is_some() { "Some" } else { "None" }),
        ));
        self.iter().for_each(|tree| tree.visit(walk));
    }

    fn visit_mut(&mut self, walk: &mut WalkMut) {
        self.iter_mut().for_each(|tree| tree.visit_mut(walk));
    }

    fn duplicate(&self) -> Self {
        self.as_ref().map(T::duplicate)
    }
}

fn visit_len(walk: &mut Walk, len: usize) {
    walk.plain(&Shown(len, format_args!("{len} long")));
}

impl<T: Tree> Tree for Vec<T> {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        visit_len(walk, self.len());
        self.iter().enumerate().for_each(|(index, tree)| walk.child(&index, tree));
    }

    fn visit_mut(&mut self, walk: &mut WalkMut) {
        self.iter_mut().for_each(|tree| tree.visit_mut(walk));
    }

    fn duplicate(&self) -> Self {
        self.iter().map(T::duplicate).collect()
    }
}

impl<T: Tree, const N: usize> Tree for [T; N] {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        self.iter().enumerate().for_each(|(index, tree)| walk.child(&index, tree));
    }

    fn visit_mut(&mut self, walk: &mut WalkMut) {
        self.iter_mut().for_each(|tree| tree.visit_mut(walk));
    }

    fn duplicate(&self) -> Self {
        self.each_ref().map(T::duplicate)
    }
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),*)),*) => {$(
        impl<$($name: Tree),*> Tree for ($($name,)*) {
            fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
                $(walk.child(&$index, &self.$index);)*
            }

            fn visit_mut(&mut self, walk: &mut WalkMut) {
                $(self.$index.visit_mut(walk);)*
            }

            fn duplicate(&self) -> Self {
                ($(self.$index.duplicate(),)*)
            }
        }
    )*};
}
tuples!((A 0), (A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3), (A 0, B 1, C 2, D 3, E 4),
    (A 0, B 1, C 2, D 3, E 4, F 5));

/// Maps are walked in the order of their keys, so that equal maps give equal programs.
fn by_key<K: Ord, V>(entries: impl Iterator<Item = (K, V)>) -> Vec<(K, V)> {
    let mut entries: Vec<_> = entries.collect();
    entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    entries
}

macro_rules! map {
    ($map:ty $(, $hasher:ident)?) => {
        impl<K, T $(, $hasher)?> Tree for $map
        where
            K: Ord + Hash + Clone + Display + Send + Sync + 'static,
            T: Tree,
            $($hasher: BuildHasher + Default + Send + Sync + 'static,)?
        {
            fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
                visit_len(walk, self.len());
                for (key, tree) in by_key(self.iter()) {
                    walk.plain(&Shown(key, format_args!("a map with the key {key}")));
                    walk.child(key, tree);
                }
            }

            fn visit_mut(&mut self, walk: &mut WalkMut) {
                by_key(self.iter_mut()).into_iter().for_each(|(_, tree)| tree.visit_mut(walk));
            }

            fn duplicate(&self) -> Self {
                self.iter().map(|(key, tree)| (key.clone(), tree.duplicate())).collect()
            }
        }
    };
}
map!(BTreeMap<K, T>);
map!(HashMap<K, T, S>, S);
