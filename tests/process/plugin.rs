//! Plugins that are missing, damaged or of another kind, and installing one.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::child::{Outcome, child, count_devices, installed_plugin};

/// Builds a shared library from Rust source.
fn library(folder: &Path, source: &str) -> PathBuf {
    let (file, library) = (folder.join("fake.rs"), folder.join("fake.so"));
    fs::write(&file, source).unwrap();
    let rustc = Command::new("rustc")
        .args(["--crate-type=cdylib", "-Awarnings", "-o"])
        .args([&library, &file])
        .status();
    assert!(rustc.unwrap().success());
    library
}

/// The head of `PJRT_Api`, with a version and no functions.
fn api_of_version(major: u32, minor: u32) -> String {
    format!(
        "static API: [u32; 10] = [40, 0, 0, 0, 24, 0, 0, 0, {major}, {minor}];
         #[no_mangle] extern \"C\" fn GetPjrtApi() -> *const u32 {{ \
         Box::leak(Box::new(API)).as_ptr() }}"
    )
}

#[test]
fn a_plugin_that_cannot_be_used_gives_one_message() {
    let (count, folder) = (child(count_devices), tempfile::tempdir().unwrap());
    let refused = |path: &Path, cause| {
        for devices in ["", "8"] {
            let parts = ["cannot load the PJRT plugin", path.to_str().unwrap(), cause];
            count()
                .env("GRADLO_PLUGIN", path)
                .env("GRADLO_HOST_DEVICE_COUNT", devices)
                .says(1, &parts);
        }
    };
    let path = folder.path().join("plugin.so");
    refused(&path, "No such file");
    fs::write(&path, "<html>".repeat(100)).unwrap();
    refused(&path, "not a 64-bit shared library");
    let mut head = fs::File::open(installed_plugin()).unwrap().take(1 << 20);
    std::io::copy(&mut head, &mut fs::File::create(&path).unwrap()).unwrap();
    refused(&path, "cut short");
    refused(&library(folder.path(), ""), "no GetPjrtApi");
    refused(&library(folder.path(), &api_of_version(0, 20)), "it has PJRT API 0.20");
    refused(&library(folder.path(), &api_of_version(1, 200)), "it has PJRT API 1.200");
    refused(&library(folder.path(), &api_of_version(0, 200)), "it cannot start");
}

#[test]
fn an_installation_that_cannot_be_made_gives_one_message() {
    let (count, folder) = (child(count_devices), tempfile::tempdir().unwrap());
    let empty = folder.path();
    count()
        .env("GRADLO_CACHE_DIR", empty)
        .env("PATH", empty)
        .says(1, &["neither pip nor uv", "GRADLO_PLUGIN"]);
    count()
        .env("GRADLO_CACHE_DIR", empty)
        .env("GRADLO_AUTO_INSTALL", "0")
        .says(1, &["forbids installing"]);
    fs::write(empty.join("file"), "").unwrap();
    count()
        .env("GRADLO_CACHE_DIR", empty.join("file/cache"))
        .says(1, &["cannot write to", "GRADLO_CACHE_DIR"]);
}

#[test]
fn sixteen_processes_install_once_together_and_mend_a_damaged_plugin() {
    let (count, folder) = (child(count_devices), tempfile::tempdir().unwrap());
    // This pip copies the real plugin to the folder after `--target`.
    let pip = folder.path().join("pip3");
    let script = "#!/bin/sh\nPATH=/usr/bin:/bin\n[ \"$1\" = install ] || exit 0\nwhile [ \"$1\" \
                  != --target ]; do shift; done\nmkdir -p \"$2/xla_plugins/xla_cpu_pjrt\" && cp \
                  \"$REAL\" \"$2/xla_plugins/xla_cpu_pjrt\"\n";
    fs::write(&pip, script).unwrap();
    fs::set_permissions(&pip, fs::Permissions::from_mode(0o755)).unwrap();
    let start = || {
        let mut command = count();
        command
            .env("GRADLO_CACHE_DIR", folder.path())
            .env("PATH", folder.path())
            .env("REAL", installed_plugin());
        command
    };
    let children =
        [(); 16].map(|()| start().stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    let outputs = children.map(|child| child.wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    assert_eq!(outputs.iter().filter(|output| !output.stderr.is_empty()).count(), 1, "{outputs:?}");

    let set_mode = |mode| {
        fs::set_permissions(folder.path().join("plugins"), fs::Permissions::from_mode(mode))
            .unwrap()
    };
    set_mode(0o777);
    start().says(1, &["plugins: another user can change it"]);
    set_mode(0o700);

    let plugins =
        fs::read_dir(folder.path().join("plugins")).unwrap().map(|entry| entry.unwrap().path());
    let installed = plugins
        .map(|path| path.join("xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"))
        .find(|path| path.exists())
        .unwrap();
    // Others can reach the library, and then also write it.
    let open = |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode));
    installed.ancestors().take(5).try_for_each(|path| open(path, 0o755)).unwrap();
    assert_eq!(start().env("GRADLO_AUTO_INSTALL", "0").outcome().0, 0);
    open(&installed, 0o775).unwrap();
    start().env("GRADLO_AUTO_INSTALL", "0").says(1, &["others can change it"]);
    set_mode(0o700);
    fs::File::options().write(true).open(installed).unwrap().set_len(1 << 20).unwrap();
    start().env("GRADLO_AUTO_INSTALL", "0").says(1, &["the file is damaged"]);
    assert_eq!(start().says(0, &["installing the XLA CPU plugin", "damaged"]), "1");
}
