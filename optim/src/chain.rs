//! Transformations of any types in a row, each for some of the parameters.

use gradlo_core::tree::{Walk, WalkMut};
use gradlo_core::{Select, Tree};

use crate::{Transform, Update};

/// [`Transform`] as a trait object.
trait Erased: Tree {
    fn start(&mut self, updates: &[Update]);
    fn apply(&mut self, updates: &mut [Update]);
    fn boxed(&self) -> Box<dyn Erased>;
}

impl<T: Transform> Erased for T {
    fn start(&mut self, updates: &[Update]) {
        Transform::start(self, updates);
    }

    fn apply(&mut self, updates: &mut [Update]) {
        Transform::apply(self, updates);
    }

    fn boxed(&self) -> Box<dyn Erased> {
        Box::new(self.duplicate())
    }
}

pub(crate) struct Link {
    pub name: String,
    transform: Box<dyn Erased>,
    /// Which parameters it is for, until [`Chain::start`] has found them.
    only: Option<Select>,
    /// For each parameter, whether it is one of them. Empty stands for all.
    pub chosen: Vec<bool>,
}

impl Link {
    pub fn new<T: Transform>(transform: T, only: Option<Select>) -> Self {
        Self { name: T::NAME.into(), transform: Box::new(transform), only, chosen: Vec::new() }
    }

    /// Adds its first parameter and the number of others to its name, so that a checkpoint cannot
    /// hand one group the settings of another.
    pub fn name_its_group(&mut self, updates: &[Update]) {
        if let [first, others @ ..] = &self.own(updates).1[..] {
            self.name = format!("{}({}+{})", self.name, first.path, others.len());
        }
    }

    fn own(&self, updates: &[Update]) -> (Vec<usize>, Vec<Update>) {
        let all = updates.iter().cloned().enumerate();
        all.filter(|(at, _)| self.chosen.get(*at) != Some(&false)).unzip()
    }
}

impl Clone for Link {
    fn clone(&self) -> Self {
        let Self { name, transform, only, chosen } = self;
        Self {
            name: name.clone(),
            transform: transform.boxed(),
            only: only.clone(),
            chosen: chosen.clone(),
        }
    }
}

/// As a tree it names its links, so their order has no part in a checkpoint.
#[derive(Clone, Default)]
pub(crate) struct Chain(pub Vec<Link>);

#[track_caller]
pub(crate) fn choose(which: &Select, updates: &[Update]) -> Vec<bool> {
    which.among(
        "Optimizer::new, of the parameters that are not frozen",
        updates.iter().map(|update| (&update.path[..], &update.param)),
    )
}

impl Chain {
    #[track_caller]
    pub fn start(&mut self, updates: &[Update]) {
        let mut earlier = Vec::new();
        for link in &mut self.0 {
            if let Some(only) = link.only.take() {
                link.chosen = choose(&only, updates);
                link.name_its_group(updates);
            }
            earlier.push(link.name.clone());
            if let count @ 2.. = earlier.iter().filter(|name| **name == link.name).count() {
                link.name = format!("{}_{count}", link.name);
            }
            let (_, own) = link.own(updates);
            link.transform.start(&own);
        }
    }

    pub fn apply(&mut self, updates: &mut [Update]) {
        for link in &mut self.0 {
            let (places, mut own) = link.own(updates);
            if !own.is_empty() {
                link.transform.apply(&mut own);
            }
            places.into_iter().zip(own).for_each(|(at, update)| updates[at].value = update.value);
        }
    }
}

impl Tree for Chain {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        walk.plain(&self.0.len());
        for Link { name, transform, chosen, .. } in &self.0 {
            // Two types may have one name.
            let transform: &dyn Tree = &**transform;
            walk.plain(&(name, chosen, transform.type_id()));
            walk.child(name, transform);
        }
    }

    fn visit_mut(&mut self, walk: &mut WalkMut) {
        self.0.iter_mut().for_each(|link| link.transform.visit_mut(walk));
    }

    fn duplicate(&self) -> Self {
        self.clone()
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_list().entries(self.0.iter().map(|link| &link.name)).finish()
    }
}
