//! Weights in several files with an index, as `transformers` lays them out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use serde_json::{Value, json};

use super::{Weights, format};
use crate::Result;
use crate::bytes::{Bytes, replace_file, unreadable, unwritable};

impl Weights {
    /// The name of the weights in a folder, if they are one file.
    #[doc(hidden)]
    pub const FILE: &str = "model.safetensors";
    /// The name of their index, if they are several.
    #[doc(hidden)]
    pub const INDEX: &str = "model.safetensors.index.json";

    /// Parts of at most `bytes` each. A larger tensor is a part of its own.
    #[doc(hidden)]
    pub fn split(&self, bytes: usize) -> Vec<Self> {
        let empty = || Self { clash: self.clash.clone(), ..Self::default() };
        let (mut parts, mut part, mut filled) = (Vec::new(), empty(), 0);
        for (name, tensor) in self.iter() {
            if filled > 0 && filled + tensor.ty().bytes() > bytes {
                parts.push(std::mem::replace(&mut part, empty()));
                filled = 0;
            }
            filled += tensor.ty().bytes();
            part.extend([(name, tensor.clone())]);
        }
        parts.push(part);
        parts
    }

    /// Writes `model.safetensors` into a folder, or else files of at most `shard_bytes` each and
    /// their index. The weights that were there stay whole until the new ones are,
    /// and are then removed.
    pub fn save_in(&self, folder: impl AsRef<Path>, shard_bytes: usize) -> Result<()> {
        let (folder, parts) = (folder.as_ref(), self.split(shard_bytes));
        let (file, index) = (folder.join(Self::FILE), folder.join(Self::INDEX));
        let old = Self::files_in_index(&index).unwrap_or_default();
        let stale = if let [whole] = &parts[..] {
            whole.save(&file)?;
            index
        } else {
            // A name that the old index uses would mix the two, if this were interrupted.
            let names = |round: usize| -> Vec<_> {
                let (count, tag) = (parts.len(), ".new".repeat(round));
                (1..=count)
                    .map(|at| format!("model{tag}-{at:05}-of-{count:05}.safetensors"))
                    .collect()
            };
            let names = (0..).map(names).find(|names| names.iter().all(|name| !old.contains(name)));
            let mut places = BTreeMap::new();
            for (part, name) in parts.iter().zip(names.expect("the old names are finite")) {
                part.save(folder.join(&name))?;
                places.extend(part.iter().map(|(tensor, _)| (tensor, name.clone())));
            }
            let total: usize = self.iter().map(|(_, tensor)| tensor.ty().bytes()).sum();
            let content = json!({"metadata": {"total_size": total}, "weight_map": places});
            replace_file(&index, |file| write!(file, "{content:#}"))?;
            file
        };
        let old = old.iter().filter(|name| *name != Self::FILE).map(|name| folder.join(name));
        for path in [stale].into_iter().chain(old).filter(|path| path.exists()) {
            std::fs::remove_file(&path).map_err(|error| unwritable(&path, error))?;
        }
        Ok(())
    }

    /// The names of the files that an index lists, which lie beside it.
    #[doc(hidden)]
    pub fn files_in_index(index: impl AsRef<Path>) -> Result<BTreeSet<String>> {
        let index = index.as_ref();
        let content: Value =
            serde_json::from_slice(&Bytes::map(index)?).map_err(|why| unreadable(index, why))?;
        let places = content["weight_map"].as_object();
        let places = places.ok_or_else(|| unreadable(index, "it has no `weight_map`"))?;
        let is_plain = |name: &&str| {
            name.ends_with(".safetensors")
                && Path::new(name).components().eq([Component::Normal(name.as_ref())])
        };
        let name = |file: &Value| {
            let wrong = || unreadable(index, format!("{file} is no safetensors file beside it"));
            file.as_str().filter(is_plain).map(String::from).ok_or_else(wrong)
        };
        places.values().map(name).collect()
    }
}

pub(super) fn open(path: &Path) -> Result<Weights> {
    if path.is_dir() {
        let mut files = [Weights::FILE, Weights::INDEX].into_iter().map(|name| path.join(name));
        let absent = format!("it has neither {} nor {}", Weights::FILE, Weights::INDEX);
        return open(&files.find(|file| file.is_file()).ok_or_else(|| unreadable(path, absent))?);
    }
    if path.extension().is_none_or(|extension| extension != "json") {
        return format::read(&Bytes::map(path)?).map_err(|why| unreadable(path, why));
    }
    let mut weights = Weights::default();
    for name in Weights::files_in_index(path)? {
        weights.extend(open(&path.with_file_name(name))?);
    }
    weights.check_names().map_err(|why| unreadable(path, why)).map(|()| weights)
}
