//! Finds native libraries, and installs them into gradlo's cache.

mod installer;
mod packages;
mod verify;

use std::env::consts::{ARCH, OS};
use std::fs::{DirBuilder, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use packages::Build;
pub use packages::{CPU, CUDA, CUDA_PLUGIN, MPI, Package, TPU};

use crate::{Error, Result};

fn path_from(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// gradlo's cache: `GRADLO_CACHE_DIR`, or `gradlo` in the user's cache folder.
pub fn cache_dir() -> Option<PathBuf> {
    let users =
        || path_from("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_from("GRADLO_CACHE_DIR").or_else(|| Some(users()?.join("gradlo")))
}

/// Creates a folder and its parents for this user alone, since the cache holds machine code. One
/// that is there already must be [safe](is_safe).
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).recursive(true).create(path)?;
    match is_safe(&path.metadata()?) {
        true => Ok(()),
        false => Err(io::Error::other(
            "another user can change it, so it is not trusted until you delete it",
        )),
    }
}

/// Whether nobody but this user and root can have written a file or a folder.
pub fn is_safe(found: &Metadata) -> bool {
    // SAFETY: the call takes nothing, and cannot fail.
    [0, unsafe { libc::geteuid() }].contains(&found.uid()) && found.mode() & 0o022 == 0
}

/// Whether each step from the folder of plugins to a library is safe, up to one that no other user
/// can enter. An installer follows the umask, so what lies behind that may have any mode.
fn is_shielded(library: &Path, cache: &Path) -> bool {
    let steps = Vec::from_iter(library.ancestors().take_while(|step| *step != cache));
    for step in steps.into_iter().rev() {
        match step.metadata() {
            Ok(found) if is_safe(&found) && found.mode() & 0o011 == 0 => return true,
            Ok(found) if is_safe(&found) => {}
            _ => return false,
        }
    }
    true
}

impl Package {
    /// The library, if it is whole in `cache`, or else in the active Python environment.
    pub fn find(&self, cache: Option<&Path>) -> Option<PathBuf> {
        let cached = cache.and_then(|cache| {
            self.intact_in(&self.folder(cache)).filter(|library| is_shielded(library, cache))
        });
        cached.or_else(|| self.in_python_environment())
    }

    /// As [`find`](Self::find). What is missing or damaged is installed, if that is allowed.
    pub fn get(&self, cache: Option<&Path>, may_install: bool) -> Result<PathBuf> {
        if let Some(library) = self.find(cache) {
            return Ok(library);
        }
        if may_install {
            return self.install(cache);
        }
        let Self { name, version, .. } = self;
        Err(match cache.and_then(|cache| self.library_in(&self.folder(cache))) {
            Some(path) => self.failed(format!(
                "the file is damaged, or others can change it ({}). Unset GRADLO_AUTO_INSTALL to install it anew",
                path.display()
            )),
            None => self.failed_without_own(format!(
                "it is missing, and GRADLO_AUTO_INSTALL forbids installing it. Unset that, \
                 install {name}=={version} into the active Python environment"
            )),
        })
    }

    /// Has the user's `pip` or `uv` install it into the cache, unless it is there, and returns the
    /// library. Any number of processes may do this at once, and none sees half a package.
    pub fn install(&self, cache: Option<&Path>) -> Result<PathBuf> {
        let Self { title, name, version, size, .. } = self;
        if OS != "linux" || (self.build().is_none() && !self.builds.is_empty()) {
            return Err(self.failed_without_own(format!(
                "there is no build for {OS} on {ARCH}. Use Linux on x86-64 or aarch64"
            )));
        }
        let no_home = || self.failed("there is no home folder. Set GRADLO_CACHE_DIR".into());
        let cache = cache.ok_or_else(no_home)?;
        let folder = self.folder(cache);
        let parent = folder.parent().expect("the folder lies in the cache");
        let unwritable = |error: io::Error| {
            self.failed(format!(
                "cannot write to {}: {error}. Set GRADLO_CACHE_DIR to a folder that only you can \
                 write to",
                parent.display()
            ))
        };
        create_private_dir(parent).map_err(unwritable)?;
        let lock = File::create(parent.join("lock")).map_err(unwritable)?;
        lock.lock().map_err(unwritable)?;
        let (pins, listed) = (self.requirements(), folder.join(REQUIREMENTS));
        let has_companions = self.companions.is_empty()
            || std::fs::read_to_string(&listed).is_ok_and(|installed| installed == pins);
        let found = self.intact_in(&folder).filter(|library| is_shielded(library, cache));
        if let Some(library) = found.clone().filter(|_| has_companions) {
            return Ok(library);
        }

        // The name is fixed, so that what a killed installation left is cleared here.
        let staging = parent.join("staging");
        let remove =
            |path: &Path| if path.exists() { std::fs::remove_dir_all(path) } else { Ok(()) };
        remove(&staging).and_then(|()| create_private_dir(&staging)).map_err(unwritable)?;
        let (requirements, target) = (staging.join(REQUIREMENTS), staging.join("package"));
        std::fs::write(&requirements, pins).map_err(unwritable)?;

        let installer = installer::find().map_err(|cause| self.failed_without_own(cause))?;
        eprintln!(
            "gradlo: installing {title} ({name} {version}, {size}) with {} into {}{}",
            installer.name(),
            folder.display(),
            if found.is_none() && folder.exists() { ", where it is damaged" } else { "" },
        );
        installer.run(&requirements, self.arguments(), &target).map_err(|why| self.failed(why))?;
        let unexpected = || self.failed("the installed library is not the expected one".into());
        self.intact_in(&target).ok_or_else(unexpected)?;
        std::fs::rename(&requirements, target.join(REQUIREMENTS))
            .and_then(|()| std::fs::set_permissions(&target, Permissions::from_mode(0o700)))
            .and_then(|()| remove(&folder))
            .and_then(|()| std::fs::rename(&target, &folder))
            .and_then(|()| remove(&staging))
            .map_err(unwritable)?;
        self.intact_in(&folder).ok_or_else(unexpected)
    }

    fn build(&self) -> Option<&Build> {
        self.builds.iter().find(|build| build.arch == ARCH)
    }

    fn folder(&self, cache: &Path) -> PathBuf {
        cache.join(format!(
            "{PLUGINS}/{}-{}-{ARCH}",
            self.name,
            self.version.trim_end_matches(".*")
        ))
    }

    fn requirements(&self) -> String {
        let hash = self.build().map(|build| format!(" --hash=sha256:{}", build.wheel));
        let own = format!("{}=={}{}", self.name, self.version, hash.unwrap_or_default());
        [&[&own[..]], self.companions, &[""]].concat().join("\n")
    }

    fn arguments(&self) -> &'static [&'static str] {
        match (self.builds, self.is_in_prefix) {
            // The wheels ask for a recent Python, which nothing here runs.
            ([], _) => &["--python-version=3.12", "--target"],
            // With a target, pip would drop the package's `lib` folder.
            (_, true) => &["--no-deps", "--require-hashes", "--prefix"],
            (_, false) => &["--no-deps", "--require-hashes", "--target"],
        }
    }

    /// Debian's pip puts `local` after a prefix.
    fn library_in(&self, folder: &Path) -> Option<PathBuf> {
        ["", "local"].iter().map(|at| folder.join(at).join(self.library)).find(|at| at.is_file())
    }

    fn intact_in(&self, folder: &Path) -> Option<PathBuf> {
        let library = self.library_in(folder)?;
        self.build()
            .is_none_or(|build| verify::is_intact(&library, build.library))
            .then_some(library)
    }

    fn in_python_environment(&self) -> Option<PathBuf> {
        let prefix = path_from("VIRTUAL_ENV").or_else(|| path_from("CONDA_PREFIX"))?;
        if self.is_in_prefix {
            return self.library_in(&prefix);
        }
        let mut pythons = prefix.join("lib").read_dir().ok()?.flatten();
        pythons.find_map(|python| self.library_in(&python.path().join("site-packages")))
    }

    fn failed(&self, cause: String) -> Error {
        Error::Install(self.title, cause)
    }

    fn failed_without_own(&self, cause: String) -> Error {
        self.failed(format!("{cause}, or set {} to the path of a library", self.variable))
    }
}

const PLUGINS: &str = "plugins";
const REQUIREMENTS: &str = "requirements.txt";
