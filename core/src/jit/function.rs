//! A compiled function apart from its Rust signature: its cache of traces, and its calls.

use std::sync::{Arc, Mutex, MutexGuard};

use super::layout::Layout;
use super::stage::{self, Capture, Plan, Staged};
use super::{Argument, Body, Cost};
use crate::cache::{Cache, lock};
use crate::graph::{self, Site};
use crate::runtime::Program;
use crate::tree::{self, AnyTree, Outline, ParamId, Setting, Walk, WalkMut};
use crate::{Error, ErrorKind, Result, Tensor};

/// The traces that one function remembers.
const CAPACITY: usize = 64;
/// A few shapes are normal, such as a short last batch. This many traces look like a mistake.
const WARN_AT: usize = 8;

pub(super) struct Function<'f> {
    body: Box<Body<'f>>,
    layout: Option<Box<dyn Layout>>,
    /// Where it was made.
    pub site: Site,
    entries: Cache<Arc<Entry>>,
    history: Mutex<History>,
    pub warns: bool,
}

#[derive(Default)]
pub(super) struct History {
    pub count: usize,
    pub reason: Option<String>,
    /// The arguments of the latest trace, and whether it looked for NaN.
    last: Option<(Outline, bool)>,
}

struct Entry {
    program: Program,
    plan: Plan,
    settings: Vec<Box<dyn Setting>>,
}

impl<'f> Function<'f> {
    pub fn new(body: Box<Body<'f>>, layout: Option<Box<dyn Layout>>, site: Site) -> Self {
        Self {
            body,
            layout,
            site,
            entries: Cache::new(CAPACITY),
            history: Mutex::default(),
            warns: true,
        }
    }

    pub fn name(&self) -> &'static str {
        self.layout.as_ref().map_or("jit", |layout| layout.name())
    }

    /// Says which transformation a mistake was made with.
    fn named(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Usage => Error::usage(format!("{}: {error}", self.name())),
            _ => error,
        }
    }

    pub fn call(&self, arguments: &mut [Argument]) -> Result<Box<dyn AnyTree>> {
        let result = if graph::is_tracing() { self.inline(arguments) } else { self.run(arguments) };
        result.map_err(|error| self.named(error))
    }

    pub fn compile(&self, arguments: &[Argument]) -> Result<Cost> {
        let prepared = self
            .check_outermost()
            .and_then(|()| self.prepare(arguments, &mut stage::walk(arguments, false)));
        prepared.and_then(|(entry, _)| entry.program.cost()).map_err(|error| self.named(error))
    }

    pub fn stablehlo(&self, arguments: &[Argument]) -> Result<String> {
        let staged = self.check_outermost().and_then(|()| self.stage(arguments));
        staged.map(|staged| staged.module.text).map_err(|error| self.named(error))
    }

    fn check_outermost(&self) -> Result<()> {
        match graph::is_tracing() {
            true => Err(Error::usage(
                "`compile` and `stablehlo` cannot be done inside another transformation: do it outside",
            )),
            false => Ok(()),
        }
    }

    fn stage(&self, arguments: &[Argument]) -> Result<Staged> {
        stage::stage(&*self.body, self.layout.as_deref(), arguments, self.site)
    }

    /// Records the function into the open trace.
    fn inline(&self, arguments: &mut [Argument]) -> Result<Box<dyn AnyTree>> {
        if self.layout.is_some() {
            return Err(Error::usage(
                "it must be the outermost transformation. Move grad or jit inside the function \
                 that it runs",
            ));
        }
        let mut tensors =
            arguments.iter().flat_map(|argument| tree::tensors(argument.tree())).cloned();
        let (result, after) = stage::run_body(&*self.body, arguments, &mut tensors)?;
        let mut after = after.into_iter();
        update(arguments, |tensor| *tensor = after.next().expect("the structure is unchanged"));
        Ok(result)
    }

    fn run(&self, arguments: &mut [Argument]) -> Result<Box<dyn AnyTree>> {
        let mut walk = stage::walk(arguments, false);
        let (entry, captures) = self.prepare(arguments, &mut walk)?;
        let inputs: Vec<_> = walk.leaves.iter().map(|leaf| leaf.tensor).chain(&captures).collect();
        let mut outputs = match entry.program.run(&inputs) {
            Ok(outputs) => outputs.into_iter(),
            Err(error) => {
                update(arguments, |tensor| {
                    if tensor.was_donated() {
                        *tensor = Tensor::failed(tensor.ty().clone(), error.clone());
                    }
                });
                return Err(error);
            }
        };
        let mut next = || outputs.next().expect("the program has an output for each");
        let mut result = entry.plan.result.boxed();
        WalkMut::run(&mut *result, |tensor, param| {
            *tensor = next();
            // The results of two calls are not clones of each other.
            param.into_iter().for_each(|id| *id = ParamId::new());
        });
        let mut updates = entry.plan.updates.iter();
        update(arguments, |tensor| {
            if updates.next() == Some(&true) {
                *tensor = next();
            }
        });
        Ok(result)
    }

    /// The entry for these arguments, made now if need be, and the tensors that it captures.
    fn prepare(
        &self,
        arguments: &[Argument],
        walk: &mut Walk,
    ) -> Result<(Arc<Entry>, Vec<Tensor>)> {
        walk.leaves.iter().for_each(|leaf| walk.key.push(leaf.tensor.ty()));
        walk.key.push(&(&walk.tags, graph::is_finding_nans()));
        if let Some(entry) = self.entries.get(walk.key.as_bytes())
            && walk.has_settings(entry.settings.iter().map(|setting| &**setting))
            && let Some(captures) = entry.plan.captures.iter().map(Capture::get).collect()
        {
            return Ok((entry, captures));
        }
        let Staged { module, interface, plan, captures } = self.stage(arguments)?;
        let settings =
            walk.settings.iter().map(|setting| Setting::boxed_setting(*setting)).collect();
        let entry = Arc::new(Entry { program: Program::new(&module, interface)?, plan, settings });
        self.entries.insert(walk.key.as_bytes(), entry.clone());
        self.count_trace(stage::walk(arguments, true).outline(true));
        Ok((entry, captures))
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        lock(&self.history)
    }

    fn count_trace(&self, outline: Outline) {
        let (History { count, reason, last }, finds_nans) =
            (&mut *self.history(), graph::is_finding_nans());
        *count += 1;
        *reason = last.as_ref().map(|(last, found_nans)| match *found_nans == finds_nans {
            true => last.change_to(&outline),
            false => "find_nans has been turned on or off".into(),
        });
        *last = Some((outline, finds_nans));
        if let Some(reason) = reason.as_ref().filter(|_| self.warns && *count == WARN_AT) {
            eprintln!(
                "gradlo: the {} at {} has been traced {WARN_AT} times, last because {reason}. \
                 Keep shapes fixed, and pass what changes as a tensor argument",
                self.name(),
                self.site,
            );
        }
    }
}

/// Visits the tensors of the `&mut` arguments.
fn update(arguments: &mut [Argument], mut each: impl FnMut(&mut Tensor)) {
    for argument in arguments {
        if let Argument::Mutable(tree) = argument {
            WalkMut::run(&mut **tree, |tensor, _| each(tensor));
        }
    }
}
