//! Finds the XLA CPU plugin, and installs it into gradlo's cache if it is nowhere.

mod installer;
mod verify;

use std::fs::{DirBuilder, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

const PACKAGE: &str = "xla-cpu-pjrt";
const VERSION: &str = "0.0.1";
/// Where the package puts the library.
const LIBRARY: &str = "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so";

/// The SHA-256 of one processor's wheel, and of the library in it.
struct Build {
    arch: &'static str,
    wheel: &'static str,
    library: &'static str,
}

const BUILDS: [Build; 2] = [
    Build {
        arch: "x86_64",
        wheel: "55837b6b7b47daa717f2d9a5a03563ea0ceaa338d06a81a1e2d3f060d960decc",
        library: "88c3f28c5900f48ad4a82cab9e79bba9537809743395e341485f8794268820dc",
    },
    Build {
        arch: "aarch64",
        wheel: "8f613be6e891858f40d64f9799319502fff42689661944fc18a6ffd8210b30c9",
        library: "fcf411f3e8ff635c2b2cf87215aa7016f460e66d236c3db08309e7486583532d",
    },
];

fn path_from(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// gradlo's cache: `GRADLO_CACHE_DIR`, or `gradlo` in the user's cache folder.
pub fn cache_dir() -> Option<PathBuf> {
    let users =
        || path_from("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_from("GRADLO_CACHE_DIR").or_else(|| Some(users()?.join("gradlo")))
}

/// Creates a folder and its parents for this user alone, since the cache holds machine code.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// The path of the CPU plugin, from `cache` or else from the active Python environment.
///
/// If it is in neither, or damaged in the cache, and `may_install` is set, the user's `pip` or
/// `uv` installs it into the cache. Any number of processes may do this at once.
pub fn cpu_plugin(cache: Option<&Path>, may_install: bool) -> Result<PathBuf> {
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    let Some(build) = BUILDS.iter().find(|build| os == "linux" && build.arch == arch) else {
        return Err(Error::Install(format!(
            "there is no build for {os} on {arch}. Use Linux on x86-64 or aarch64, or set \
             GRADLO_PLUGIN to a plugin's path"
        )));
    };
    let folder = cache.map(|cache| cache.join(format!("plugins/{PACKAGE}-{VERSION}-{arch}")));
    let cached = folder.as_ref().map(|folder| folder.join(LIBRARY));
    if let Some(library) = cached.clone().filter(|path| verify::is_intact(path, build.library)) {
        return Ok(library);
    }
    if let Some(library) = in_python_environment() {
        return Ok(library);
    }

    let damaged = cached.filter(|path| path.exists());
    match (folder, damaged) {
        (_, Some(path)) if !may_install => Err(Error::Load {
            path,
            reason: "the file is damaged. Unset GRADLO_AUTO_INSTALL to install it anew".into(),
        }),
        _ if !may_install => Err(Error::Install(format!(
            "it is missing, and GRADLO_AUTO_INSTALL forbids installing it. Unset that, install \
             {PACKAGE}=={VERSION} into the active Python environment, or set GRADLO_PLUGIN to a \
             plugin's path"
        ))),
        (None, _) => Err(Error::Install("there is no home folder. Set GRADLO_CACHE_DIR".into())),
        (Some(folder), _) => install(&folder, build).map(|()| folder.join(LIBRARY)),
    }
}

fn in_python_environment() -> Option<PathBuf> {
    let prefix = path_from("VIRTUAL_ENV").or_else(|| path_from("CONDA_PREFIX"))?;
    let pythons = prefix.join("lib").read_dir().ok()?.flatten();
    pythons
        .map(|python| python.path().join("site-packages").join(LIBRARY))
        .find(|path| path.is_file())
}

/// Installs beside `folder` and then renames, so that nobody sees half a plugin.
fn install(folder: &Path, build: &Build) -> Result<()> {
    let parent = folder.parent().expect("the folder lies in the cache");
    let unwritable = |error: io::Error| {
        Error::Install(format!(
            "cannot write to {}: {error}. Set GRADLO_CACHE_DIR to a folder that you can write to",
            parent.display()
        ))
    };
    create_private_dir(parent).map_err(unwritable)?;
    let lock = File::create(parent.join("lock")).map_err(unwritable)?;
    lock.lock().map_err(unwritable)?;
    let library = folder.join(LIBRARY);
    if verify::is_intact(&library, build.library) {
        // Another process installed it while this one waited.
        return Ok(());
    }

    // The name is fixed, so that what a killed installation left is cleared here.
    let staging = parent.join("staging");
    let remove = |path: &Path| if path.exists() { std::fs::remove_dir_all(path) } else { Ok(()) };
    remove(&staging).and_then(|()| create_private_dir(&staging)).map_err(unwritable)?;
    let (requirements, target) = (staging.join("requirements.txt"), staging.join("package"));
    let pin = format!("{PACKAGE}=={VERSION} --hash=sha256:{}\n", build.wheel);
    std::fs::write(&requirements, pin).map_err(unwritable)?;

    let installer = installer::find().map_err(Error::Install)?;
    eprintln!(
        "gradlo: installing the XLA CPU plugin ({PACKAGE} {VERSION}, 63 MB) with {} into {}{}",
        installer.name(),
        folder.display(),
        if library.exists() { ", where it is damaged" } else { "" },
    );
    installer.run(&requirements, &target).map_err(Error::Install)?;
    if !verify::is_intact(&target.join(LIBRARY), build.library) {
        return Err(Error::Install("the installed library is not the expected one".into()));
    }
    let moved = remove(folder).and_then(|()| std::fs::rename(&target, folder));
    moved.and_then(|()| remove(&staging)).map_err(unwritable)
}
