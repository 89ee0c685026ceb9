//! Collectives, data and checkpoints across the processes of a job.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use gradlo::datasets::{Examples, Sequence};
use gradlo::prelude::*;
use gradlo::train::{Checkpoints, Mean, Metrics};

use crate::child::child;
use crate::common::{assert_error, assert_trees_close, wave};
use crate::job::{job, succeed};

fn all_collectives(x: Tensor) -> Vec<Tensor> {
    let mut all = vec![x.psum(), x.pmax(), (&x * 1e6).cast(DType::I64).psum().cast(DType::F64)];
    for (axis, size) in [("rows", 2), ("cols", 4)] {
        let moved = |x: &Tensor| {
            let shifted = x.ppermute(axis, (1..size).map(|to| (to - 1, to)));
            [x.all_gather(axis, 1), x.all_to_all(axis, 2, 1), x.all_to_all(axis, 1, 1), shifted]
        };
        for dtype in [DType::F32, DType::Bf16, DType::I8] {
            let x = (&x * 50).cast(dtype);
            all.extend([x.psum_over(axis), x.psum_scatter(axis, 2)].into_iter().chain(moved(&x)));
        }
        all.extend(moved(&x.greater(0)));
        all.push(&x + axis_index(axis).cast(DType::F32));
        all.push(grad(&x, |x| {
            moved(x).iter().fold(x.psum_scatter(axis, 1).sin().sum(), |sum, y| sum + y.sin().sum())
        }));
        all.push(vmap(&x.cast(DType::F64), |row| row.psum_over(axis)));
    }
    // Only some groups take the branch, and a loop's only collective is in its test.
    let is_first_row = axis_index("rows").equal(0);
    all.push(cond(&is_first_row, &x, |x| x.psum_over("cols") + x, |x| x.clone()));
    let mut grown = x.abs();
    while_loop(&mut grown, |x| x.sum().psum().less(1e4), |x| *x *= 2);
    all.push(grown.psum_over("rows"));
    all
}

/// Each process has 8 devices of its own, on which XLA's collectives give the expected values.
#[test]
fn every_collective_on_any_mesh_agrees_with_xlas_own() {
    let rank = child(|| {
        let (all, x) = (gradlo::devices()?, wave(&[16, 4, 8], 0, DType::F32));
        let on = |devices: &[gradlo::Device]| {
            let mesh = Mesh::new(devices, &[("rows", 2), ("cols", 4)])?;
            shard_map(&mesh, [Spec::batch()], [Spec::batch()], all_collectives).call(&x)
        };
        let expected = on(&gradlo::local_devices()?)?;
        // Rows within processes and one left out; uneven shares in a jumble; one foreign process.
        for ids in
            [[0, 1, 2, 3, 8, 9, 10, 11], [17, 3, 9, 0, 1, 16, 7, 2], [8, 9, 10, 11, 12, 13, 14, 15]]
        {
            let found = gradlo::process_allgather(&on(&ids.map(|id| all[id]))?)?;
            for (at, (found, expected)) in found.iter().zip(&expected).enumerate() {
                let tolerance = if found.dtype() == DType::Bf16 { 1e-2 } else { 2e-6 };
                assert_trees_close(found, expected, tolerance, &format!("result {at} on {ids:?}"));
            }
        }
        Ok(())
    });
    succeed(job(&rank, 3, 8));
}

#[test]
fn many_collectives_of_one_size_with_steps_in_flight_never_cross() {
    let rank = child(|| {
        let mesh = Mesh::new(&gradlo::devices()?, &[("rows", 3), ("cols", 2)])?;
        // The sums are independent and follow unequal work, so XLA would take them in any order.
        let sums = |axis: &'static str| {
            replicate(&mesh, move |step: Tensor, noise: Tensor| {
                let index = axis_index("rows") * 2 + axis_index("cols");
                let sum = |at: i32| {
                    let len = 96 + 16 * (at % 4);
                    let work = noise.slice((0, ..len, ..len)) + at;
                    let mut work = ((&index * 5 + &step + at).remainder(4), work);
                    while_loop(
                        &mut work,
                        |work| work.0.greater(0),
                        |work| *work = (&work.0 - 1, work.1.sin().abs()),
                    );
                    let work = (0..at % 3).fold(work.1, |x, _| x.matmul(&x).tanh());
                    let one = work.min().greater_equal(0).cast(DType::I32);
                    ((&step * 100 + at) * 10 * one + &index)
                        .broadcast_to([64])
                        .psum_over(axis)
                        .psum()
                };
                Vec::from_iter((0..12).map(sum))
            })
        };
        let (functions, own) = ([sums("rows"), sums("cols")], gradlo::process_index()?);
        let noise = mesh.shard(&wave(&[6, 144, 144], 0, DType::F32).abs())?;
        let mut started = Vec::new();
        for step in 0..60 {
            std::thread::sleep(Duration::from_micros((step * 7919 + own as u64 * 3571) % 3000));
            started.push(functions[step as usize % 2].call(step as i32, &noise)?);
        }
        for (step, sums) in started.iter().enumerate() {
            for (at, sum) in sums.iter().enumerate() {
                let expected = (step * 100 + at) * 60 + 15;
                assert_eq!(sum.to_vec::<i32>()?, [expected as i32; 64], "step {step}, sum {at}");
            }
        }
        Ok(())
    });
    // It is around XLA's own products, which are asynchronous, that replicas go different ways.
    let mut ranks = job(&rank, 3, 2);
    ranks.iter_mut().for_each(|rank| _ = rank.env("GRADLO_KERNELS", "0"));
    succeed(ranks);
}

#[test]
fn hosts_build_read_gather_and_broadcast_tensors() {
    let rank = child(|| {
        let runtime = gradlo::init(Options::default())?;
        let (mesh, own) = (Mesh::all(&runtime), runtime.process_index() as i32);
        assert_eq!(mesh.local_rows(8)?, Vec::from_iter((0..4).map(|row| row + 4 * own as usize)));
        let x = mesh.shard_local(&(Tensor::arange(4) + 10 * own))?;
        assert_error(x.to_vec::<i32>(), &["i32[8]", "gradlo::process_allgather"]);
        assert_error((&x + 1).wait(), &["gradlo::process_allgather"]);
        let second = &x.local_shards()?[1];
        assert_eq!(
            (second.start()[0] as i32, second.values()?.to_vec()?),
            (4 * own + 2, vec![10 * own + 2, 10 * own + 3])
        );
        assert_eq!(gradlo::process_allgather(&x)?.to_vec::<i32>()?, [0, 1, 2, 3, 10, 11, 12, 13]);
        assert_eq!(
            gradlo::process_broadcast(&x, 1)?.to_vec::<i32>()?,
            [0, 1, 2, 3, 10, 11, 12, 13]
        );
        let only_one = if own == 1 { x.clone() } else { Tensor::placeholder([8], DType::I32) };
        assert_error(gradlo::process_broadcast(&only_one, 1), &["process 0 must pass it too"]);

        // The bits arrive as they are, also of more than one transfer's worth.
        let sent = (
            Tensor::new([-0.0, f32::NAN, 1e-42]),
            Tensor::new([true, false]),
            Tensor::arange(5_000_001),
        );
        let given = if own == 1 {
            sent.clone()
        } else {
            eval_shape(|| sent.map_tensors(Tensor::zeros_like))
        };
        let received = gradlo::process_broadcast(&given, 1)?;
        assert!(Weights::of(&received)?.to_bytes()? == Weights::of(&sent)?.to_bytes()?);
        assert_error(
            gradlo::process_broadcast(&Tensor::zeros([own as usize]), 0),
            &["process 1 passes f32[1]"],
        );
        assert_error(gradlo::process_broadcast(&given, 0), &["on process 0", "placeholder"]);

        let shares =
            pmap(|x: Tensor| (x.psum(), axis_index(Mesh::DATA))).call(Tensor::full([2], own))?;
        assert_eq!(
            (shares.0.to_vec()?, shares.1.to_vec()?),
            (vec![2, 2], vec![2 * own, 2 * own + 1])
        );

        // Both processes hold both halves of this batch.
        let shared =
            Mesh::new(mesh.devices(), &[("model", 2), ("data", 2)])?.batch_over(&["data"])?;
        let total = replicate(&shared, |x: Tensor| x.sum().psum());
        assert_eq!(total.call(shared.shard_local(&Tensor::arange(4))?)?.item::<i32>()?, 6);
        assert_error(
            total.call(shared.shard_local(&Tensor::full([4], own))?),
            &["same rows", "different values"],
        );
        gradlo::barrier()
    });
    succeed(job(&rank, 2, 2));
}

#[test]
fn each_host_reads_its_share_and_the_batches_are_those_of_one() {
    let rank = child(|| {
        static READ: AtomicUsize = AtomicUsize::new(0);
        let mesh = Mesh::all(&gradlo::init(Options::default())?);
        let numbers = || {
            Examples::new(21, |index| {
                READ.fetch_add(1, Ordering::Relaxed);
                Ok(Tensor::from(index as f32))
            })
        };
        let sequences = || Examples::new(21, |index| Ok(Sequence::new(Tensor::ones([3 * index]))));
        let spread = Vec::from_iter(Loader::new(numbers(), 8).shuffle(3).on(&mesh).epoch(1));
        assert_eq!(READ.load(Ordering::Relaxed), 8);
        for (spread, whole) in spread.into_iter().zip(Loader::new(numbers(), 8).shuffle(3).epoch(1))
        {
            assert_trees_close(&gradlo::process_allgather(&spread?)?, &whole?, 0.0, "numbers");
        }
        for (spread, whole) in Loader::new(sequences(), 8)
            .on(&mesh)
            .steps(0..2)
            .zip(Loader::new(sequences(), 8).epoch(0))
        {
            assert_trees_close(&gradlo::process_allgather(&spread?)?, &whole?, 0.0, "sequences");
        }
        let (mean, mut metrics) = (
            replicate(&mesh, |(x, mask): (Tensor, Tensor)| Mean::masked(&x, &mask)),
            Metrics::default(),
        );
        for batch in Loader::new(numbers(), 10).padded().on(&mesh).epoch(0) {
            metrics.add("index", mean.call(batch?)?)?;
        }
        assert_eq!(metrics.take()?["index"], 10.0);
        Ok(())
    });
    succeed(job(&rank, 2, 2));
}

/// Rows, columns within rows, and whole tensors. `references/checkpoint-format-2` holds it.
pub fn stored_state() -> [Tensor; 4] {
    let counting = |shape: &[usize]| Tensor::arange(shape.iter().product()).reshape(shape);
    [counting(&[8, 3]), counting(&[2, 4, 6]).cast(DType::Bf16), counting(&[5]), counting(&[7])]
}

#[test]
fn all_hosts_write_a_checkpoint_that_any_number_of_them_restores() {
    let rank = child(|| {
        let (folder, own) = (std::env::var("FOLDER").unwrap(), gradlo::process_index()?);
        let mesh = Mesh::new(&gradlo::devices()?, &[("rows", 2), ("cols", 2)])?;
        let specs =
            [Spec::batch(), Spec::split(1, "cols").and(2, "rows"), Spec::whole(), Spec::whole()];
        let place = shard_map(
            &mesh,
            [Spec::by_path(move |path| specs[path.parse::<usize>().unwrap()].clone())],
            [],
            |all: &mut [Tensor; 4]| {
                all[..3].iter_mut().for_each(|x| *x *= 1);
            },
        );
        let mut state = stored_state();
        place.call(&mut state)?;
        let mut checkpoints = Checkpoints::open(&folder)?.keep_last(1);
        (1..=2).try_for_each(|step| checkpoints.save(step, &state, &"place".to_string()))?;
        assert_error(checkpoints.save(3, &state, &own), &["user's value differs"]);
        checkpoints.save(3, &Tensor::from(own as i32), &())?;
        assert_error(checkpoints.wait(), &["other values on process 1"]);
        checkpoints.save(3, &mesh.shard(&Tensor::full([4], own as i32))?, &())?;
        assert_error(checkpoints.wait(), &["other values on process 1"]);
        let alone = if own == 0 {
            checkpoints.restore::<String>(&mut state).map(drop)
        } else {
            gradlo::barrier()
        };
        assert_error(alone, &["process 0 is at a restore"]);
        assert_error(
            replicate(&mesh, |all: &[Tensor; 4]| all[0].sum()).call(&state),
            &["`0`", "fully_shard"],
        );
        assert!(mesh.shard(&Tensor::zeros([0, 4]))?.is_whole_here());
        assert_eq!(checkpoints.restore::<String>(&mut state)?.unwrap().step, 2);
        assert_trees_close(&state, &stored_state(), 0.0, "restored");
        assert_error(
            Checkpoints::open(format!("{folder}/of-{own}")),
            &["process 1", "all hosts share"],
        );
        Ok(())
    });
    let (folder, mut ranks) = (tempfile::tempdir().unwrap(), job(&rank, 2, 2));
    ranks.iter_mut().for_each(|rank| _ = rank.env("FOLDER", folder.path()));
    succeed(ranks);
    let files = folder.path().join("step-00000002").read_dir().unwrap();
    let mut names: Vec<_> = files.map(|file| file.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["manifest.json", "state-0.safetensors", "state-1.safetensors"]);
    for folder in [folder.path(), "tests/references/checkpoint-format-2".as_ref()] {
        let mut checkpoints = Checkpoints::open_read_only(folder).unwrap();
        let mut state = eval_shape(stored_state);
        assert_eq!(checkpoints.steps().unwrap(), [2]);
        assert_eq!(checkpoints.restore::<String>(&mut state).unwrap().unwrap().user, "place");
        assert_trees_close(&state, &stored_state(), 0.0, "restored alone");
    }
}
