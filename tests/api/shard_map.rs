//! Tensors and models that are split along several named axes.

use gradlo::prelude::*;

use crate::common::{Mlp, assert_error, assert_panics, assert_trees_close, batch, values};

fn grid() -> Mesh {
    Mesh::new(&gradlo::devices().unwrap(), &[("data", 2), ("model", 4)]).unwrap()
}

#[test]
fn each_device_gets_its_block_and_the_blocks_are_joined_again() {
    let x = Tensor::arange(3 * 8 * 2 * 8).reshape([3, 8, 2, 8]);
    let specs = [
        (Spec::whole(), [3, 8, 2, 8], [0, 0]),
        (Spec::split(-1, "model"), [3, 8, 2, 2], [0, 2]),
        (Spec::split(1, "model").and(3, "data"), [3, 2, 2, 4], [4, 32]),
        (Spec::split(1, "data").and(1, "model"), [3, 1, 2, 8], [64, 16]),
    ];
    for (spec, part, [per_row, per_column]) in specs {
        let results = [spec.clone(), Spec::split(0, "data").and(0, "model")];
        let both = shard_map(&grid(), [spec], results, |x: Tensor| {
            assert_eq!(x.shape(), part);
            (&x + 1, x.flatten().slice(..1))
        });
        let (joined, corners) = both.call(&x).unwrap();
        assert_eq!(values(&joined), values(&(&x + 1)));
        let expected = (0..8).map(|at| f64::from(at / 4 * per_row + at % 4 * per_column));
        assert_eq!(values(&corners), Vec::from_iter(expected));
        assert_eq!(values(&both.call(joined).unwrap().0), values(&(&x + 2)));
    }
}

/// Three steps of descent with the given layout of the model, against one device.
fn check_training(model_spec: Spec, losses: fn(&Mlp, &Batch) -> Tensor) {
    let descend = |model: &mut Mlp, batch: Batch, losses: fn(&Mlp, &Batch) -> Tensor| {
        let (loss, gradient) = value_and_grad(&*model, |model| losses(model, &batch).mean());
        *model = model.zip_tensors(&gradient.pmean(), |param, slope| param - slope * 0.5);
        loss.pmean()
    };
    let specs = [model_spec, Spec::split(0, "data")];
    let sharded = shard_map(&grid(), specs, [Spec::whole()], |model: &mut Mlp, batch: Batch| {
        descend(model, batch, losses)
    });
    let (mut found, mut expected) = (Mlp::new(6, 8, 4), Mlp::new(6, 8, 4));
    for _ in 0..3 {
        let loss = sharded.call(&mut found, batch(16, 6, 4)).unwrap();
        assert_trees_close(
            &loss,
            &descend(&mut expected, batch(16, 6, 4), Mlp::losses),
            1e-5,
            "loss",
        );
    }
    assert_trees_close(&found, &expected, 1e-5, "model");
    assert_eq!(sharded.compile_count(), 1);
}

#[test]
fn a_tensor_parallel_model_trains_as_on_one_device() {
    let spec = Spec::by_path(|path| match path {
        "hidden.weight" | "hidden.bias" => Spec::split(-1, "model"),
        "output.weight" => Spec::split(0, "model"),
        _ => Spec::whole(),
    });
    check_training(spec, |model, batch| {
        let hidden = model.hidden.forward(&batch.images).relu();
        let logits = hidden.matmul(&model.output.weight).psum_over("model");
        cross_entropy(&(logits + model.output.bias.as_ref().unwrap()), &batch.labels)
    });
}

#[test]
fn a_model_that_is_sharded_along_the_batch_axis_trains_as_on_one_device() {
    check_training(Spec::split(0, "data"), |shards, batch| {
        shards.map_tensors(|shard| shard.all_gather("data", 0)).losses(batch)
    });
}

#[test]
fn a_gathered_parameter_is_no_longer_a_shard() {
    let (model, rows) = (Mlp::new(6, 8, 4), Spec::split(0, "data"));
    let slope =
        |model: &Mlp, batch: &Batch| grad(model, |model| model.losses(batch).mean()).pmean();
    let gathered =
        shard_map(&grid(), [rows.clone(), rows], [Spec::whole()], |shards: &Mlp, batch: Batch| {
            slope(&shards.map_tensors(|shard| shard.all_gather("data", 0)), &batch)
        });
    let found = gathered.call(&model, batch(16, 6, 4)).unwrap();
    assert_trees_close(&found, &slope(&model, &batch(16, 6, 4)), 1e-5, "gradient");
}

#[test]
fn an_axis_that_splits_nothing_is_never_counted_or_waited_for_unasked() {
    let run = |function: fn(&Tensor) -> Tensor| {
        let rows = [Spec::split(0, "data")];
        shard_map(&grid(), rows, [Spec::whole()], move |x: Tensor| function(&x))
            .call(Tensor::ones([8]))
    };
    assert_eq!(values(&run(|x| x.ones_like().sum().psum()).unwrap()), [8.0]);
    assert_eq!(values(&run(|_| Tensor::from(1).psum_over("model")).unwrap()), [4.0]);
    assert_panics("Name the axis", || run(|_| Tensor::from(1).psum()));
    assert_panics("never reach the ppermute", || {
        run(|x| cond(&axis_index("data").equal(0), x, |x| x.ppermute("model", [(0, 1)]), |x| x * 1))
    });
}

#[test]
fn draws_differ_only_along_the_axes_of_the_batch() {
    let specs = [Spec::whole(), Spec::split(0, "data")];
    let draw = shard_map(&grid(), specs, [Spec::split(0, "data")], |rng: &mut Rng, x: Tensor| {
        rng.uniform(x.shape())
    });
    let drawn = values(&draw.call(&mut Rng::new(0), Tensor::zeros([2])).unwrap());
    assert_ne!(drawn[0], drawn[1]);
}

#[test]
fn mistakes() {
    let run = |arguments: &[Spec], result: Spec| {
        shard_map(&grid(), arguments, [result], |x: Tensor| x).call(Tensor::zeros([8, 6]))
    };
    let whole = Spec::whole;
    assert_error(run(&[whole(), whole()], whole()), &["shard_map: there are 2 specs for 1"]);
    assert_error(run(&[Spec::split(0, "rows")], whole()), &["has no axis \"rows\""]);
    assert_error(run(&[Spec::split(2, "data")], whole()), &["f32[8, 6] has no axis 2"]);
    assert_error(run(&[Spec::split(1, "model")], whole()), &["axis 1", "6", "4 devices"]);
    assert_error(run(&[Spec::split(0, "data").and(1, "data")], whole()), &["used twice"]);
    assert_error(run(&[Spec::split(0, "model").and(0, "data")], whole()), &["mesh's order"]);
    assert_error(
        run(&[Spec::split(0, "model")], Spec::split(0, "data")),
        &["differs", "[\"model\"]"],
    );
}
