//! The files of a pretrained model, in a folder or on the Hugging Face hub.

use std::path::{Path, PathBuf};

use gradlo_core::bytes::unreadable;
use gradlo_core::{Error, ErrorKind, Result, Weights};

/// A folder, or a repository of the Hugging Face hub such as `openai-community/gpt2`. A name may
/// end with `@` and a branch, a tag or a commit.
///
/// The hub needs the feature `download`. Its files are kept in the cache that `transformers` uses,
/// and all come from the commit that was first seen.
#[derive(Clone, Debug)]
pub struct Repo(Source);

#[derive(Clone, Debug)]
enum Source {
    Folder(PathBuf),
    #[cfg(feature = "download")]
    Hub(crate::hub::Hub),
}

impl Repo {
    /// The folder of that name if there is one, and otherwise the repository.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        let name = name.as_ref();
        if name.is_dir() {
            return Ok(Self(Source::Folder(name.into())));
        }
        #[cfg(feature = "download")]
        if let Some(hub) = name.to_str().filter(|_| !name.exists()).and_then(crate::hub::Hub::new) {
            return Ok(Self(Source::Hub(hub)));
        }
        Err(unreadable(
            name,
            match cfg!(feature = "download") {
                true => "it is neither a folder nor a name of the form owner/model",
                false => {
                    "it is no folder, and the Hugging Face hub needs gradlo's feature `download`"
                }
            },
        ))
    }

    /// The path of one of its files, such as `tokenizer.json`, which is downloaded if need be.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.ok_or_else(|| Error::new(ErrorKind::Io, format!("{self} has no {name}")))
    }

    /// As [`file`](Self::file), for one that it may lack.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match &self.0 {
            Source::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.is_file())),
            #[cfg(feature = "download")]
            Source::Hub(hub) => hub.find(name),
        }
    }

    /// One of its JSON files, such as `config.json`.
    pub fn json<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<T> {
        let path = self.file(name)?;
        let text = std::fs::read_to_string(&path).map_err(|error| unreadable(&path, error))?;
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| unreadable(&path, error))
    }

    /// Its safetensors, in one file or in several.
    pub fn weights(&self) -> Result<Weights> {
        if let Some(file) = self.find(Weights::FILE)? {
            return Weights::open(file);
        }
        let Some(index) = self.find(Weights::INDEX)? else {
            let message = format!(
                "{self} has no {}. PyTorch's own files must be converted first",
                Weights::FILE
            );
            return Err(Error::new(ErrorKind::Io, message));
        };
        Weights::files_in_index(&index)?.iter().try_for_each(|name| self.file(name).map(drop))?;
        Weights::open(index)
    }
}

impl std::fmt::Display for Repo {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.0 {
            Source::Folder(folder) => folder.display().fmt(f),
            #[cfg(feature = "download")]
            Source::Hub(hub) => f.write_str(&hub.name),
        }
    }
}
