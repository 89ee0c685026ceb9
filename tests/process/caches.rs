//! Compiled programs on disk, and the warning about tracing again and again.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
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
fn the_cache_is_private_and_what_others_can_write_is_not_run() {
    let (count, folder) = (child(count_devices), tempfile::tempdir().unwrap());
    let (cache, programs) = (folder.path().join("new"), folder.path().join("new/programs"));
    count().with_cache(&cache).succeeds();
    let first = entries(&cache);
    for path in [&cache, &programs, &first[0].0] {
        assert_eq!(path.metadata().unwrap().mode() & 0o077, 0, "{path:?}");
    }
    let open = |path: &Path| fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
    open(&first[0].0);
    count().with_cache(&cache).succeeds();
    let second = entries(&cache);
    assert_ne!(first, second, "it was not compiled anew");

    open(&second[0].0);
    open(&programs);
    count().with_cache(&cache).says(0, &["another user can change it"]);
    assert_eq!(entries(&cache), second);
}

#[test]
fn a_new_position_or_value_compiles_nothing_outside_jit() {
    let run = child(|| {
        let (mut x, rounds) = (Tensor::linspace(0.0, 39.0, 40), std::env::var("ROUNDS").unwrap());
        for at in 1..=rounds.parse().unwrap() {
            assert_eq!(x.slice(at).item::<f32>()?, at as f32);
            let slope =
                grad(&x, |x| (x.slice_along(at..at + 2, 0) * Tensor::full([2], at as f32)).sum());
            assert_eq!(
                slope.slice(at - 1..at + 3).to_vec::<f32>()?,
                [0.0, at as f32, at as f32, 0.0]
            );
            x = x.at(at).set(-1);
        }
        Ok(())
    });
    let cache = tempfile::tempdir().unwrap();
    let [few, many] = ["2", "30"].map(|rounds| {
        run().with_cache(cache.path()).env("ROUNDS", rounds).succeeds();
        entries(cache.path()).len()
    });
    assert_eq!(few, many);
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
