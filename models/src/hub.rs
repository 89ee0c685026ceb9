//! Files of the Hugging Face hub, in the cache and with the settings of `huggingface_hub`.
//!
//! In the cache, `refs/REVISION` holds a commit, `snapshots/COMMIT/` its files, and
//! `.no_exist/COMMIT/` an empty file for each that it lacks.

use std::path::PathBuf;

use gradlo_core::Result;
use gradlo_core::bytes::replace_file;
use gradlo_datasets::download::{Client, HeaderMap, StatusCode, copy_checked, failed};

#[derive(Clone, Debug)]
pub(crate) struct Hub {
    pub name: String,
    revision: String,
}

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    let cache = setting("XDG_CACHE_HOME")
        .map_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from);
    setting("HF_HOME").map_or(cache.join("huggingface"), PathBuf::from)
}

/// Whether a text can stand in an address and in a path as it is.
fn is_plain(text: &str) -> bool {
    text.split('/').all(|part| !part.starts_with('.') && gradlo_core::bytes::is_plain(part, "-_."))
}

fn is_hash(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

impl Hub {
    pub fn new(name: &str) -> Option<Self> {
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_valid = is_plain(name) && is_plain(revision) && name.matches('/').count() < 2;
        is_valid.then(|| Self { name: name.into(), revision: revision.into() })
    }

    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let cache = setting("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
        let folder = cache.join(format!("models--{}", self.name.replace('/', "--")));
        let reference = folder.join("refs").join(&self.revision);
        let known = std::fs::read_to_string(&reference).unwrap_or(self.revision.clone());
        let known = Some(known.trim()).filter(|commit| is_hash(commit, 40));
        let place = |kind: &str, commit: &str| folder.join(kind).join(commit).join(file);

        let endpoint = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let revision = known.unwrap_or(&self.revision).replace('/', "%2F");
        let mut address =
            format!("{}/{}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'), self.name);
        match known {
            _ if !is_plain(file) => {
                return Err(failed(&address, "that is no plain name of a file"));
            }
            Some(commit) if place("snapshots", commit).is_file() => {
                return Ok(Some(place("snapshots", commit)));
            }
            Some(commit) if place(".no_exist", commit).is_file() => return Ok(None),
            _ if setting("HF_HUB_OFFLINE")
                .is_some_and(|on| ["1", "true", "yes", "on"].contains(&&*on.to_lowercase())) =>
            {
                return Err(failed(&address, "it is not in the cache, and HF_HUB_OFFLINE is set"));
            }
            _ => {}
        }

        let token =
            setting("HF_TOKEN").or_else(|| std::fs::read_to_string(home().join("token")).ok());
        let client = Client::new(token.map(|token| token.trim().into()));
        let (mut status, mut headers) = client.head(&address)?;
        // A repository that has been renamed answers with its new path, and nothing else.
        let moved = header(&headers, "location").filter(|path| path.starts_with('/'));
        if let Some(path) = moved.filter(|_| !headers.contains_key("x-repo-commit")) {
            address = endpoint.split('/').take(3).collect::<Vec<_>>().join("/") + path;
            (status, headers) = client.head(&address)?;
        }
        let commit = header(&headers, "x-repo-commit").filter(|commit| is_hash(commit, 40));
        if status == StatusCode::NOT_FOUND && (known.is_some() || commit.is_some()) {
            // A mirror may only lack the file for now, and then names no commit.
            commit
                .iter()
                .try_for_each(|commit| replace_file(&place(".no_exist", commit), |_| Ok(())))?;
            return Ok(None);
        }
        let Some(commit) = commit.filter(|_| status.is_success() || status.is_redirection()) else {
            let advice = "check that it is a folder or a model there, and set HF_TOKEN for a \
                          private or gated one";
            return Err(failed(
                &address,
                format!("the hub answers {status}. For {}, {advice}", self.name),
            ));
        };
        // The tag of a large file is its SHA-256.
        let tag = header(&headers, "x-linked-etag").or(header(&headers, "etag"));
        let sha256 = tag
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"'))
            .filter(|tag| is_hash(tag, 64));
        let path = place("snapshots", commit);
        client.save(&address, &path, |body, file| copy_checked(body, file, sha256))?;
        if known.is_none() {
            replace_file(&reference, |file| file.write_all(commit.as_bytes()))?;
        }
        Ok(Some(path))
    }
}
