//! Compiled programs on disk, and the warning about tracing again and again.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gradlo::prelude::*;

use crate::child::{Outcome, child, count_devices};

/// Each entry with its inode, which changes when it is written anew.
fn entries(cache: &Path) -> Vec<(PathBuf, u64)> {
    let entries = fs::read_dir(cache.join("programs")).into_iter().flatten().map(Result::unwrap);
    entries.map(|entry| (entry.path(), entry.metadata().unwrap().ino())).collect()
}

#[test]
fn an_entry_is_reused_unless_it_is_damaged() {
    let (count, cache) = (child(count_devices), tempfile::tempdir().unwrap());
    let run = |devices| {
        assert_eq!(
            count().with_cache(cache.path()).env("GRADLO_HOST_DEVICE_COUNT", devices).succeeds(),
            devices
        );
        entries(cache.path())
    };
    let first = run("8");
    assert_eq!((first.len(), &run("8")), (1, &first));
    let damages: [fn(&mut Vec<u8>); 3] =
        [|bytes| bytes[500] ^= 1, |bytes| bytes.truncate(100), Vec::clear];
    for damage in damages {
        let mut bytes = fs::read(&first[0].0).unwrap();
        damage(&mut bytes);
        fs::write(&first[0].0, &bytes).unwrap();
        assert_eq!(run("8").len(), 1);
        assert_ne!(fs::read(&first[0].0).unwrap(), bytes);
    }
    assert_eq!(run("4").len(), 2);
}

#[test]
fn a_failed_compilation_stores_nothing() {
    let (count, cache) = (child(count_devices), tempfile::tempdir().unwrap());
    count()
        .with_cache(cache.path())
        .env("XLA_FLAGS", "--xla_no_such_flag")
        .says(1, &["did not compile"]);
    assert_eq!(entries(cache.path()), []);
}

#[test]
fn an_unwritable_cache_warns_once_and_the_run_goes_on() {
    let two_programs = child(|| (Tensor::from(1) + 1).wait().and_then(|()| count_devices()));
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(
        two_programs().with_cache(file.path()).says(0, &["cannot write to", "GRADLO_CACHE_DIR"]),
        "1"
    );
}

#[test]
fn repeated_tracing_warns_once_and_names_the_leaf() {
    let growing = child(|| {
        let first = jit(|batch: Batch| batch.images);
        (1..20).try_for_each(|rows| {
            first
                .compile(Batch { images: Tensor::zeros([3]), labels: Tensor::arange(rows) })
                .map(drop)
        })
    });
    growing().says(0, &[file!(), "`labels` was i32[7] and has become i32[8]"]);
}
