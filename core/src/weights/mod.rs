//! Tensors by name, between trees and safetensors files.

mod format;
mod shards;

use std::collections::BTreeMap;
use std::path::Path;

use rayon::prelude::*;

use crate::bytes::{self, Bytes};
use crate::tree::{self, describe};
use crate::{DType, Error, ErrorKind, Result, Tensor, Tree, eval_shape};

/// Tensors by name: the content of a safetensors file, or of a tree by its paths.
///
/// A file is mapped into memory, so only the tensors that are used are read. Loading copies them,
/// and the tree then no longer depends on the file.
///
/// ```
/// # use gradlo::prelude::*;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("layer.safetensors");
/// let new = || Linear::new(&mut Rng::new(0), 3, 2);
/// Weights::of(&new())?.save(&path)?;
/// let layer = Weights::open(&path)?.load(new)?; // draws no random numbers
///
/// // A file in PyTorch's layout.
/// let theirs = Weights::from_iter([("fc.weight", Tensor::ones([2, 3])), ("fc.bias", Tensor::ones([2]))]);
/// let layer = theirs.within("fc").transpose("weight", [1, 0]).load(new)?;
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Weights {
    tensors: BTreeMap<String, Tensor>,
    /// Where they come from, for messages.
    source: Option<String>,
    /// A name that two tensors were given. It is an error to go on with only one of them.
    clash: Option<String>,
}

/// A message lists so many names of each kind.
const LISTED: usize = 40;

impl Weights {
    /// All tensors of a tree, by their paths.
    pub fn of(tree: &impl Tree) -> Result<Self> {
        let tensors = tree.named_tensors().into_iter().map(|(path, x)| (path, x.clone()));
        let weights = Self::from_iter(tensors);
        weights.check_names().map(|()| weights)
    }

    /// All that training can change: the tensors of a tree but for its frozen parameters. After a
    /// fine-tune those are its adapters, its new head and the statistics of its batch norms.
    pub fn trained(tree: &impl Tree) -> Result<Self> {
        let mut weights = Self::of(tree)?;
        for leaf in tree::Walk::named(tree).leaves.iter().filter(|leaf| leaf.is_frozen) {
            weights.tensors.remove(&leaf.path);
        }
        Ok(weights)
    }

    /// Opens a `.safetensors` file, the `.index.json` of several, or a folder that has
    /// `model.safetensors` or `model.safetensors.index.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { source: Some(path.display().to_string()), ..shards::open(path)? })
    }

    /// Reads the content of a safetensors file.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        let failed = |why| Error::new(ErrorKind::Io, format!("cannot read the weights: {why}"));
        format::read(&Bytes::from(bytes)).map_err(failed)
    }

    /// The tensor of that name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// The names and tensors, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (&name[..], tensor))
    }

    /// Replaces each entry by those that `function` returns: none, one or several.
    #[must_use]
    pub fn flat_map<I>(self, mut function: impl FnMut(String, Tensor) -> I) -> Self
    where
        I: IntoIterator<Item = (String, Tensor)>,
    {
        let mut mapped = Self { tensors: BTreeMap::new(), ..self };
        mapped.extend(self.tensors.into_iter().flat_map(|(name, tensor)| function(name, tensor)));
        mapped
    }

    /// Gives each tensor a new name.
    #[must_use]
    pub fn rename(self, mut function: impl FnMut(&str) -> String) -> Self {
        self.flat_map(|name, tensor| [(function(&name), tensor)])
    }

    /// Only the tensors whose names start with `path` and a dot, without that start.
    #[must_use]
    pub fn within(self, path: &str) -> Self {
        self.flat_map(|name, x| Some((name.strip_prefix(path)?.strip_prefix('.')?.into(), x)))
    }

    /// Only the chosen tensors.
    #[must_use]
    #[track_caller]
    pub fn only(mut self, which: impl Into<crate::Select>) -> Self {
        let mut chosen = which.into().among("Weights::only", self.iter()).into_iter();
        self.tensors.retain(|_, _| chosen.next() == Some(true));
        self
    }

    /// Reorders the axes of the chosen tensors, as [`Tensor::transpose`] does.
    #[must_use]
    #[track_caller]
    pub fn transpose(mut self, which: impl Into<crate::Select>, axes: impl AsRef<[isize]>) -> Self {
        let chosen = which.into().among("Weights::transpose", self.iter());
        for (tensor, _) in self.tensors.values_mut().zip(chosen).filter(|pair| pair.1) {
            *tensor = tensor.transpose(&axes);
        }
        self
    }

    /// Casts the floats, and leaves the other tensors alone.
    #[must_use]
    pub fn cast_floats(self, dtype: DType) -> Self {
        self.flat_map(|name, x| [(name, if x.dtype().is_float() { x.cast(dtype) } else { x })])
    }

    /// The tree that `new` makes, with these values. `new` is only traced, so its initialization
    /// costs nothing. See [`load_into`](Self::load_into).
    #[track_caller]
    pub fn load<T: Tree>(&self, new: impl Fn() -> T) -> Result<T> {
        let mut tree = eval_shape(new);
        self.load_into(&mut tree).map(|()| tree)
    }

    /// Replaces every tensor of a tree. If any is missing, unexpected, or of another shape or
    /// dtype, the error names them, and the tree is left as it was.
    pub fn load_into(&self, tree: &mut impl Tree) -> Result<()> {
        self.check_fit(&Self::of(tree)?)?;
        let paths: Vec<_> = tree.named_tensors().into_iter().map(|(path, _)| path).collect();
        let loaded = paths.par_iter().map(|path| bytes::owned(&self.tensors[path]));
        let loaded = loaded.collect::<Result<Vec<_>>>()?;
        // A cast or a transpose may still be reading the file.
        loaded.wait()?;
        tree::fill(tree, &mut loaded.into_iter());
        Ok(())
    }

    /// As [`load_into`](Self::load_into), for only some tensors of the tree, such as its adapters.
    /// There must be some, and the others stay as they are.
    pub fn load_part_into(&self, tree: &mut impl Tree) -> Result<()> {
        self.check_not_empty()?;
        let mut all = self.clone();
        all.extend(Self::of(tree)?.into_iter().filter(|(name, _)| self.get(name).is_none()));
        all.load_into(tree)
    }

    fn check_not_empty(&self) -> Result<()> {
        match self.tensors.is_empty() {
            true => {
                Err(Error::usage("there are no tensors: check the path that `within` was given"))
            }
            false => Ok(()),
        }
    }

    /// Checks that these have the names, shapes and dtypes of `expected`, and no others.
    #[doc(hidden)]
    pub fn check_fit(&self, expected: &Self) -> Result<()> {
        self.check_names()?;
        let absent_from = |all: &Self, others: &Self| -> Vec<_> {
            let absent = all.iter().filter(|(name, _)| others.get(name).is_none());
            absent.map(|(name, tensor)| describe(name, tensor)).collect()
        };
        let misfits = expected.iter().filter_map(|(name, wanted)| {
            let found = self.get(name).filter(|found| !found.ty().fits(wanted.ty()))?;
            Some(format!("`{name}` is {} instead of {}", found.ty(), wanted.ty()))
        });
        let kinds = [
            ("Missing", absent_from(expected, self)),
            ("Unexpected", absent_from(self, expected)),
            ("Misshapen", misfits.collect()),
        ];
        let line = |(kind, mut all): (&str, Vec<String>)| {
            let more = all.split_off(all.len().min(LISTED)).len();
            all.extend((more > 0).then(|| format!("and {more} more")));
            (!all.is_empty()).then(|| format!("\n  {kind}: {}", all.join(", ")))
        };
        let report: String = kinds.into_iter().filter_map(line).collect();
        if report.is_empty() {
            return Ok(());
        }
        let of = self.source.as_ref().map(|source| format!(" of {source}")).unwrap_or_default();
        Err(Error::new(
            ErrorKind::Mismatch,
            format!("the tensors{of} do not fit the tree:{report}"),
        ))
    }

    /// Writes one safetensors file. An old one is replaced only when the new one is whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_not_empty().and(self.check_writable())?;
        bytes::replace_file(path.as_ref(), |file| format::write(self, file))
    }

    /// The content of a safetensors file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.check_writable()?;
        let mut bytes = Vec::new();
        bytes.reserve_exact(self.iter().map(|(name, x)| x.ty().bytes() + name.len() + 128).sum());
        format::write(self, &mut bytes)?;
        Ok(bytes)
    }

    fn check_writable(&self) -> Result<()> {
        self.check_names()?;
        if self.get(format::METADATA).is_some() {
            return Err(Error::usage(format!(
                "safetensors reserves the name {}",
                format::METADATA
            )));
        }
        self.tensors.wait()
    }

    fn check_names(&self) -> Result<()> {
        let clash = |name| Err(Error::usage(format!("two tensors have the name `{name}`")));
        self.clash.as_ref().map_or(Ok(()), clash)
    }
}

impl<S: Into<String>> Extend<(S, Tensor)> for Weights {
    fn extend<I: IntoIterator<Item = (S, Tensor)>>(&mut self, entries: I) {
        for (name, tensor) in entries {
            let name = name.into();
            if self.tensors.insert(name.clone(), tensor).is_some() {
                self.clash = Some(name);
            }
        }
    }
}

impl<S: Into<String>> FromIterator<(S, Tensor)> for Weights {
    fn from_iter<I: IntoIterator<Item = (S, Tensor)>>(entries: I) -> Self {
        let mut weights = Self::default();
        weights.extend(entries);
        weights
    }
}

impl IntoIterator for Weights {
    type Item = (String, Tensor);
    type IntoIter = std::collections::btree_map::IntoIter<String, Tensor>;

    fn into_iter(self) -> Self::IntoIter {
        self.tensors.into_iter()
    }
}

/// Shows the names and types, and reads no values.
impl std::fmt::Debug for Weights {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_map().entries(self.iter().map(|(name, x)| (name, x.ty().to_string()))).finish()
    }
}
