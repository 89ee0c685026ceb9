//! Checkpoints: what they keep, and what happens when saving or reading goes wrong.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};

use gradlo::datasets::{Place, Rows};
use gradlo::prelude::*;
use gradlo::train::{Best, Checkpoints, Folder, Storage};
use gradlo::{Error, ErrorKind, Result};

use crate::common::{assert_error, assert_trees_close, mesh, values, wave};

fn save(checkpoints: &mut Checkpoints, step: usize) -> Result<()> {
    checkpoints
        .save(step, &Tensor::full([64], step as i32), &format!("at {step}"))
        .and_then(|()| checkpoints.wait())
}

fn saved(steps: &[usize]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut checkpoints = Checkpoints::open(&folder).unwrap();
    steps.iter().for_each(|&step| save(&mut checkpoints, step).unwrap());
    folder
}

/// The latest step, after checking that all of it is of that step.
fn restore(checkpoints: &mut Checkpoints) -> Result<usize> {
    let mut state = Tensor::placeholder([64], DType::I32);
    let restored = checkpoints.restore::<String>(&mut state)?.unwrap();
    assert_eq!(
        (values(&state), restored.user),
        (vec![restored.step as f64; 64], format!("at {}", restored.step))
    );
    Ok(restored.step)
}

fn latest(folder: impl AsRef<Path>) -> Result<usize> {
    restore(&mut Checkpoints::open_read_only(folder).unwrap())
}

#[derive(Tree)]
struct State {
    model: Linear,
    optimizer: Optimizer<Linear>,
    rng: Rng,
}

/// Trains up to step `end` on so many devices, from the folder's checkpoint if it has one.
fn train(folder: &Path, devices: usize, end: usize) -> State {
    let model = Linear::new(&mut Rng::new(0), 3, 2);
    let rule = adamw(0.1).clip_norm(1.0).accumulate(2).schedule(Schedule::cosine(5, 0.1));
    let mut state = State { optimizer: Optimizer::new(&model, rule), model, rng: Rng::new(1) };
    let loader = Loader::new(Rows::new(wave(&[40, 3], 0, DType::F32)).unwrap(), 8)
        .shuffle(3)
        .on(&mesh(devices));
    let step = replicate(&mesh(devices), |state: &mut State, x: Tensor| {
        let x = x + state.rng.shared().normal([3]);
        let grads = grad(&state.model, |model| model.forward(&x).square().mean());
        state.optimizer.update(&mut state.model, grads.pmean());
    });
    let mut checkpoints = Checkpoints::open(folder).unwrap();
    let place = checkpoints
        .restore::<Place>(&mut state)
        .unwrap()
        .map_or(loader.place(0), |restored| restored.user);
    loader
        .resume(&place, end)
        .unwrap()
        .for_each(|batch| step.call(&mut state, batch.unwrap()).unwrap());
    checkpoints.save(end, &state, &loader.place(end)).unwrap();
    state
}

#[test]
fn across_devices_a_run_goes_on_with_the_same_bits_or_on_other_devices() {
    let [unbroken, same, other] = [&[(8, 12)][..], &[(8, 3), (8, 12)], &[(1, 3), (8, 7), (2, 12)]]
        .map(|legs| {
            let folder = tempfile::tempdir().unwrap();
            legs.iter()
                .map(|&(devices, end)| train(folder.path(), devices, end))
                .collect::<Vec<_>>()
                .pop()
                .unwrap()
        });
    assert_trees_close(&same, &unbroken, 0.0, "the same devices");
    assert_trees_close(&other, &unbroken, 1e-5, "other devices");
}

/// The fixture is `train(folder, 1, 3)` of the first version. Never write it anew.
#[test]
fn a_checkpoint_of_format_1_still_resumes() {
    let [old, new] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (fixture, copy) = (Folder::new(crate::reference("checkpoint-format-1")), Folder::new(&old));
    for name in fixture.list().unwrap() {
        copy.put(&name, &fixture.get(&name).unwrap().unwrap()).unwrap();
    }
    assert_eq!(Checkpoints::with_storage_read_only(copy).steps().unwrap(), [3]);
    assert_trees_close(&train(old.path(), 1, 12), &train(new.path(), 1, 12), 1e-5, "format 1");
}

#[test]
fn pruning_keeps_what_was_asked_for_and_deletes_only_checkpoints() {
    let (folder, elsewhere) = (saved(&[1]), saved(&[2]));
    let mine = [
        "notes.txt",
        "step-00000001/notes.txt",
        "step-1/manifest.json",
        "step-00000003/state-final.safetensors",
        "step-x/state-0.safetensors",
    ];
    let leftovers =
        ["step-00000099/state-0.safetensors", "step-00000098/manifest.json.aB3xyz.partial"];
    mine.iter().chain(&leftovers).for_each(|name| Folder::new(&folder).put(name, b"x").unwrap());
    std::os::unix::fs::symlink(
        elsewhere.path().join("step-00000002"),
        folder.path().join("step-00000002"),
    )
    .unwrap();
    let scores = [0.9, 0.2, f64::NAN, 0.7, 0.1, 0.2, 0.8, 0.8, 0.9, 0.9];
    for (step, score) in (3..).zip(scores) {
        // The scores must outlast the process.
        let mut checkpoints = Checkpoints::open(&folder)
            .unwrap()
            .keep_last(2)
            .keep_every(5)
            .keep_best(Best::Lowest, 2);
        checkpoints.save_scored(step, &Tensor::from(0), &(), score).unwrap();
    }
    let mut checkpoints = Checkpoints::open_read_only(&folder).unwrap();
    assert_eq!(checkpoints.steps().unwrap(), [4, 5, 7, 10, 11, 12]);
    assert_eq!(
        [Best::Lowest, Best::Highest].map(|best| checkpoints.best(best).unwrap()),
        [Some(7), Some(11)]
    );
    assert!(mine.iter().all(|name| folder.path().join(name).exists()));
    assert!(
        !["step-00000099", "step-00000098", "step-00000006"]
            .iter()
            .any(|name| folder.path().join(name).exists())
    );
    assert_eq!(latest(&elsewhere).unwrap(), 2);
}

#[test]
fn a_damaged_checkpoint_is_named_and_never_loaded() {
    let folder = saved(&[1, 2]);
    let mut reader = Checkpoints::open_read_only(&folder).unwrap();
    for file in ["state-0.safetensors", "manifest.json"] {
        let path = folder.path().join("step-00000002").join(file);
        let whole = fs::read(&path).unwrap();
        let flips =
            (0..whole.len()).map(|at| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat());
        for damaged in flips.chain((0..whole.len()).step_by(7).map(|len| whole[..len].to_vec())) {
            fs::write(&path, damaged).unwrap();
            assert_error(reader.weights(2), &["step 2 is damaged", file]);
        }
        assert_eq!(latest(&folder).unwrap(), 1);
        fs::write(&path, whole).unwrap();
    }
    fs::remove_file(folder.path().join("step-00000002/state-0.safetensors")).unwrap();
    let mut checkpoints = Checkpoints::open(&folder).unwrap().keep_last(2);
    assert_eq!(restore(&mut checkpoints).unwrap(), 1);
    save(&mut checkpoints, 2).unwrap();
    assert_eq!(latest(&folder).unwrap(), 2);

    // With none that is whole, the run must not start from scratch.
    ["1", "2"].iter().for_each(|step| {
        fs::write(folder.path().join(format!("step-0000000{step}/manifest.json")), "").unwrap()
    });
    assert_error(latest(&folder), &["step 1 is damaged"]);
}

#[test]
fn misuse_is_refused_and_loses_nothing() {
    let folder = saved(&[5]);
    let mut checkpoints = Checkpoints::open(&folder).unwrap().keep_last(1);
    assert_error(Checkpoints::open(&folder), &["another run is writing"]);
    assert_error(save(&mut checkpoints, 5), &["has a checkpoint of step 5"]);
    assert_error(checkpoints.save(6, &Tensor::from(0), &Some(f64::INFINITY)), &["JSON"]);
    assert_error(latest(folder.path().join("step-00000005")), &["is one checkpoint"]);
    checkpoints.save(6, &Tensor::placeholder([1], DType::F32), &()).unwrap();
    assert_error(checkpoints.wait(), &["saving step 6 failed", "placeholder"]);
    assert_error(
        checkpoints.restore::<String>(&mut Tensor::ones([3])),
        &["step 5", "i32[64] instead of f32[3]"],
    );
    assert_error(checkpoints.restore::<u8>(&mut Tensor::full([64], 0)), &["another type"]);
    assert_error(
        save(&mut Checkpoints::open_read_only(&folder).unwrap(), 6),
        &["only for reading"],
    );
    assert_eq!(latest(&folder).unwrap(), 5);
}

/// A folder that does something before each change.
struct Hooked<F>(Folder, F);

impl<F> std::fmt::Display for Hooked<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl<F: Fn() -> Result<()> + Send + Sync + 'static> Storage for Hooked<F> {
    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.1().and_then(|()| self.0.put(name, bytes))
    }

    fn get(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.0.get(name)
    }

    fn list(&self) -> Result<Vec<String>> {
        self.0.list()
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.1().and_then(|()| self.0.delete(name))
    }

    fn lock(&mut self) -> Result<()> {
        self.0.lock()
    }
}

#[test]
fn a_failure_at_any_change_leaves_a_whole_checkpoint() {
    let outcome = |(allowed, is_lasting): (usize, bool)| {
        let (folder, count) = (saved(&[1]), Arc::new(AtomicUsize::new(0)));
        let hook = move || match count.fetch_add(1, Ordering::Relaxed) {
            at if at == allowed || (is_lasting && at > allowed) => {
                Err(Error::new(ErrorKind::Io, "the disk is full"))
            }
            _ => Ok(()),
        };
        let is_saved = save(
            &mut Checkpoints::with_storage(Hooked(Folder::new(&folder), hook))
                .unwrap()
                .keep_last(1),
            2,
        )
        .is_ok();
        let step = latest(&folder).unwrap();
        save(&mut Checkpoints::open(&folder).unwrap().keep_last(1), 3).unwrap();
        assert_eq!(
            Folder::new(&folder).list().unwrap().len(),
            2,
            "the next save left something behind"
        );
        (is_saved, step)
    };
    for is_lasting in [false, true] {
        let outcomes: Vec<_> = (0..6).map(|allowed| outcome((allowed, is_lasting))).collect();
        assert_eq!(
            outcomes,
            [(false, 1), (false, 1), (false, 1), (false, 2), (false, 2), (true, 2)]
        );
    }
}

#[test]
fn training_goes_on_while_the_state_of_that_moment_is_saved() {
    let (folder, (release, released)) = (tempfile::tempdir().unwrap(), channel::<()>());
    let released: Mutex<Receiver<()>> = Mutex::new(released);
    let hook = move || released.lock().unwrap().recv().or(Ok(()));
    let mut checkpoints = Checkpoints::with_storage(Hooked(Folder::new(&folder), hook)).unwrap();
    let (step, mut state) = (jit(|x: &mut Tensor| *x += 1), Tensor::full([64], 0));
    step.call(&mut state).unwrap();
    checkpoints.save(1, &state, &"at 1".to_string()).unwrap();
    (0..3).for_each(|_| step.call(&mut state).unwrap());
    assert_eq!(values(&state)[0], 4.0);
    drop(release);
    assert_eq!(restore(&mut checkpoints).unwrap(), 1);
}

#[test]
fn a_damaged_checkpoint_never_takes_the_place_of_the_best() {
    let (folder, state) = (tempfile::tempdir().unwrap(), &mut Tensor::from(0));
    let open = || Checkpoints::open(&folder).unwrap().keep_last(2).keep_best(Best::Lowest, 1);
    for (step, score) in [(1, 0.9), (2, 0.1), (3, 0.2), (4, 0.8), (5, 0.8), (6, 0.8)] {
        if step == 3 {
            fs::write(folder.path().join("step-00000002/state-0.safetensors"), "").unwrap();
        }
        let mut checkpoints = open();
        checkpoints.restore::<()>(state).unwrap();
        checkpoints.save_scored(step, state, &(), score).unwrap();
    }
    let mut checkpoints = open();
    assert_eq!(
        (checkpoints.best(Best::Lowest).unwrap(), checkpoints.steps().unwrap()),
        (Some(3), vec![2, 3, 5, 6])
    );
    [2, 5, 6].into_iter().for_each(|step| checkpoints.remove(step).unwrap());
    checkpoints.save(4, state, &()).unwrap();
    assert_eq!(checkpoints.steps().unwrap(), [3, 4]);
}
