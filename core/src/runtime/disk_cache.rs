//! Compiled programs on disk.
//!
//! An entry is a SHA-256 of its name and its content, and then the content. It is written under
//! another name and renamed, so any number of processes may share the folder.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use gradlo_pjrt::{Client, install};
use sha2::{Digest, Sha256};

const LIMIT: u64 = 1 << 30;
const CHECKSUM: usize = 32;

pub(super) struct DiskCache {
    folder: PathBuf,
    /// All besides its key that decides whether an entry can run here.
    context: String,
    limit: u64,
    /// The bytes that may be written before the folder is measured again.
    allowance: AtomicU64,
    warning: Once,
}

impl DiskCache {
    pub fn new(folder: PathBuf, plugin: &Path, client: &Client) -> Self {
        let file = fs::metadata(plugin).map(|file| (file.len(), file.modified().ok())).ok();
        let kinds: Vec<_> = client.devices().iter().map(|device| device.kind()).collect();
        let (version, platform) = (env!("CARGO_PKG_VERSION"), client.platform_version());
        let context = format!("{version} {plugin:?} {file:?} {platform} {kinds:?} {}", processor());
        Self::with(folder, context, LIMIT)
    }

    fn with(folder: PathBuf, context: String, limit: u64) -> Self {
        Self { folder, context, limit, allowance: AtomicU64::new(0), warning: Once::new() }
    }

    fn name(&self, key: &[u8]) -> String {
        hex::encode(Sha256::new_with_prefix(key).chain_update(&self.context).finalize())
    }

    /// The content at `key`, unless it is absent or damaged, or someone else could have written it.
    pub fn load(&self, key: &[u8]) -> Option<Vec<u8>> {
        let name = self.name(key);
        let (mut file, mut bytes) = (File::open(self.folder.join(&name)).ok()?, Vec::new());
        file.metadata().ok().filter(install::is_safe)?;
        file.read_to_end(&mut bytes).ok()?;
        let (stored, content) = bytes.split_at_checked(CHECKSUM)?;
        if stored != checksum(&name, content) {
            return None;
        }
        // The time orders eviction. A cache that cannot be written still serves.
        let _ = file.set_modified(SystemTime::now());
        bytes.drain(..CHECKSUM);
        Some(bytes)
    }

    /// A failure costs only time, so it is a warning, given once.
    pub fn store(&self, key: &[u8], content: &[u8]) {
        if let Err(error) = self.write(&self.name(key), content) {
            self.warning.call_once(|| {
                eprintln!(
                    "gradlo: cannot write to {}, so each run compiles anew: {error}. Set \
                     GRADLO_CACHE_DIR to a folder that only you can write to",
                    self.folder.display()
                );
            });
        }
    }

    fn write(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let size = (CHECKSUM + content.len()) as u64;
        if size > self.limit / 2 {
            return Ok(());
        }
        install::create_private_dir(&self.folder)?;
        if self
            .allowance
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(size))
            .is_err()
        {
            // Measuring costs a system call for each entry, so make room for many writes at once.
            let ahead = self.limit / 16;
            self.shrink_to(self.limit - size - ahead)?;
            self.allowance.store(ahead, Ordering::Relaxed);
        }
        // The error of `tempfile` would repeat the path.
        let mut file =
            tempfile::NamedTempFile::new_in(&self.folder).map_err(|error| error.kind())?;
        file.write_all(&[&checksum(name, content)[..], content].concat())?;
        file.persist(self.folder.join(name)).map(drop).map_err(|error| error.error)
    }

    /// Removes the entries that have gone unused longest, and leaves other files alone.
    fn shrink_to(&self, room: u64) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let is_ours = name.starts_with(".tmp")
                || hex::decode(name).is_ok_and(|hash| hash.len() == CHECKSUM);
            let file = entry.metadata().ok().filter(|_| is_ours)?;
            Some((file.modified().ok()?, file.len(), entry.path()))
        };
        let mut entries: Vec<_> = self.folder.read_dir()?.flatten().filter_map(describe).collect();
        entries.sort_unstable();
        let mut total = 0;
        for (_, size, path) in entries.into_iter().rev() {
            total += size;
            if total > room {
                // Another process may have been quicker.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

fn checksum(name: &str, content: &[u8]) -> [u8; CHECKSUM] {
    Sha256::new_with_prefix(name).chain_update(content).finalize().into()
}

/// The model and features of the first core. Machines that share a home folder may differ in them.
fn processor() -> String {
    let lines =
        File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines());
    let stable = ["model", "flags", "Features", "CPU part"];
    let first_core = lines.map_while(Result::ok).take_while(|line| !line.is_empty());
    first_core.filter(|line| stable.iter().any(|name| line.starts_with(name))).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// Whatever the umask.
    fn private_folder() -> tempfile::TempDir {
        tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir().unwrap()
    }

    #[test]
    fn serves_only_whole_entries_of_the_same_context() {
        let folder = private_folder();
        let cache = |context: &str| DiskCache::with(folder.path().into(), context.into(), LIMIT);
        cache("zen").store(b"a", b"code");
        assert_eq!(cache("zen").load(b"a").unwrap(), b"code");
        assert_eq!(cache("arm").load(b"a"), None);

        let path = |key: &[u8]| folder.path().join(cache("zen").name(key));
        fs::copy(path(b"a"), path(b"b")).unwrap();
        assert_eq!(cache("zen").load(b"b"), None);
        File::options().write(true).open(path(b"a")).unwrap().set_len(CHECKSUM as u64 + 3).unwrap();
        assert_eq!(cache("zen").load(b"a"), None);
    }

    #[test]
    fn stays_under_its_limit_and_keeps_what_is_used() {
        let folder = private_folder();
        fs::write(folder.path().join("notes.txt"), "").unwrap();
        let cache = DiskCache::with(folder.path().into(), String::new(), 4000);
        for key in 0..100 {
            cache.store(&[key], &[0; 100]);
            assert!(cache.load(&[0]).is_some());
            let sizes = folder
                .path()
                .read_dir()
                .unwrap()
                .map(|entry| entry.unwrap().metadata().unwrap().len());
            assert!(sizes.sum::<u64>() <= 4000);
        }
        assert!(cache.load(&[1]).is_none() && cache.load(&[99]).is_some());
        assert!(folder.path().join("notes.txt").exists());
    }
}
