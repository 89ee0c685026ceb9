//! Meshes, `replicate`, `pmap` and the collectives.

use gradlo::prelude::*;

use crate::common::{Mlp, assert_error, assert_panics, batch, mesh, values};

#[test]
fn the_devices_are_those_of_the_one_line() {
    let counts = [
        gradlo::device_count,
        gradlo::local_device_count,
        gradlo::process_count,
        gradlo::process_index,
    ];
    assert_eq!(counts.map(|count| count().unwrap()), [8, 8, 1, 0]);
    assert_eq!(gradlo::local_devices().unwrap(), gradlo::devices().unwrap());
    assert_eq!(gradlo::devices().unwrap()[7].to_string(), "cpu:7");
    gradlo::init(Options::default().host_device_count(8)).unwrap();
    assert_error(
        gradlo::init(Options::default().host_device_count(4)),
        &["too late", "4 host devices", "with 8"],
    );
    assert_error(gradlo::init(Options::default().plugin("other.so")), &["too late", "other.so"]);
}

#[test]
fn pmap_maps_the_first_axis() {
    let rows = Tensor::arange(6).reshape([3, 2]);
    let mapped = pmap(|row: Tensor, whole: &Tensor, shift: Tensor| {
        assert_eq!((row.shape(), whole.shape()), (&[2][..], &[3, 2][..]));
        (row.sum() + shift, row.psum(), row.pmean(), axis_index(Mesh::DATA), Tensor::from(1).psum())
    });
    let (sums, total, mean, index, count) = mapped.call(&rows, &rows, 10).unwrap();
    assert_eq!(
        [&sums, &index, &count].map(values),
        [[11.0, 15.0, 19.0], [0.0, 1.0, 2.0], [3.0; 3]]
    );
    assert_eq!([&total, &mean].map(values), [[6.0, 9.0].repeat(3), [2.0, 3.0].repeat(3)]);
}

#[test]
fn pmap_names_what_it_lacks() {
    let add = pmap(|a: Tensor, b: Tensor| a + b);
    assert_error(
        add.call(Tensor::arange(9), 1),
        &["needs 9 devices", "cpu platform has 8", "GRADLO_HOST_DEVICE_COUNT=9"],
    );
    assert_error(add.call(Tensor::arange(2), Tensor::arange(3)), &["i32[2]", "i32[3]", "differ"]);
    assert_error(add.call(1, 1), &["nothing to map"]);
    assert_error(add.call(Tensor::arange(0), 1), &["empty"]);
}

#[test]
fn results_are_used_like_any_other_tensor() {
    let step = |x: Tensor| (&x * 2, x.sum().psum(), x.zeros_like());
    let (rows, total, zeros) = replicate(&mesh(8), step).call(Tensor::arange(16)).unwrap();
    assert_eq!(
        values(&(&rows + &total + zeros)),
        Vec::from_iter((0..16).map(|x| f64::from(2 * x + 120)))
    );
    assert_eq!(values(&replicate(&mesh(2), step).call(&rows).unwrap().1), [240.0]);
    assert_eq!(values(&jit(step).call(&rows).unwrap().1), [240.0]);

    let reversed = Vec::from_iter(gradlo::devices().unwrap().into_iter().rev());
    let reversed = Mesh::new(&reversed[..4], &[("data", 4)]).unwrap();
    let (rows, total, _) = replicate(&reversed, step).call(&rows).unwrap();
    assert_eq!((values(&rows)[1], values(&(total + 1))[0]), (4.0, 241.0));
}

#[test]
fn collectives_follow_the_named_axes() {
    let grid = Mesh::new(&gradlo::devices().unwrap(), &[("rows", 2), ("cols", 4)]).unwrap();
    let along = replicate(&grid, |x: Tensor| {
        let position = axis_index("rows") * 10 + axis_index("cols");
        let each = [x.psum_over("rows"), x.psum_over("cols"), position, x.psum_over("rows").psum()];
        each.map(|result| result + x.zeros_like())
    });
    let [columns, rows, position, all] =
        along.call(Tensor::arange(8)).unwrap().each_ref().map(values);
    assert_eq!(columns, [4.0, 6.0, 8.0, 10.0].repeat(2));
    assert_eq!(rows, [[6.0; 4], [22.0; 4]].concat());
    assert_eq!((position, all), (vec![0.0, 1.0, 2.0, 3.0, 10.0, 11.0, 12.0, 13.0], vec![28.0; 8]));
    assert_error(
        replicate(&grid, |x: Tensor| x.pmean_over("rows")).call(Tensor::arange(8)),
        &["same along [\"rows\"]"],
    );
    assert_panics("has no axis \"depth\"", || replicate(&grid, || axis_index("depth")).call());
    assert_panics("outside replicate, pmap and shard_map", || axis_index("rows"));
}

#[test]
fn a_batch_that_does_not_divide_names_both_numbers() {
    let (mesh, batch) = (mesh(8), batch(100, 2, 2));
    let message = ["a batch of 100", "8 devices", "`images`"];
    assert_error(replicate(&mesh, |batch: Batch| batch).call(batch.clone()), &message);
    assert_error(mesh.shard(&batch), &message);
}

#[test]
fn per_replica_values_cannot_pass_for_replicated_ones() {
    let (mesh, batch, mut model) = (mesh(8), batch(8, 2, 2), Mlp::new(2, 2, 2));
    let before = values(&model.hidden.weight);
    let gradients = |model: &Mlp, batch: Batch| grad(model, |model| model.losses(&batch).mean());
    let without_pmean = replicate(&mesh, |model: &mut Mlp, batch: Batch| {
        Optimizer::new(&*model, sgd(0.1)).update(model, gradients(&model.clone(), batch));
    });
    assert_error(
        without_pmean.call(&mut model, batch.clone()),
        &["hidden.weight", "differs between devices", "pmean"],
    );
    assert_eq!(values(&model.hidden.weight), before);
    assert_error(
        replicate(&mesh, gradients).call(&model, batch.clone()),
        &["hidden.weight", "pmean"],
    );
    assert_error(replicate(&mesh, |x: Tensor| x.mean()).call(&batch.images), &["f32[]", "pmean"]);
}

#[test]
fn summing_twice_is_refused() {
    let (mesh, x) = (mesh(8), Tensor::ones([8]));
    assert_panics("already the same on all devices", || {
        replicate(&mesh, |x: Tensor| x.psum().psum()).call(&x)
    });
    assert_panics("multiply it by 8", || replicate(&mesh, |x: &Tensor| x.psum()).call(&x));
    let summed_by_grad = |w: &Tensor, x: Tensor| grad(w, |w| (w * x).sum().psum()).psum();
    assert_panics("already the same", || replicate(&mesh, summed_by_grad).call(&1.0.into(), &x));
}

#[test]
fn a_mesh_is_checked() {
    let devices = gradlo::devices().unwrap();
    assert_error(Mesh::new(&devices, &[("a", 2), ("a", 2)]), &["two axes named"]);
    assert_error(Mesh::new(&devices, &[("a", 2), ("b", 2)]), &["uses 4 of the 8 devices"]);
    assert_error(Mesh::new(&[devices[0]; 2], &[("a", 2)]), &["cpu:0 twice"]);
    assert_error(Mesh::new(&devices[..2], &[("a", 4)]), &["needs 4 devices", "given 2 of the 8"]);
    let inner = replicate(&mesh(2), |x: Tensor| x);
    jit(|x: Tensor| assert_error(inner.call(x), &["outermost"])).call(Tensor::ones([2])).unwrap();
}

#[test]
fn a_long_queue_of_steps_and_eager_operations_drains() {
    let step = replicate(&mesh(8), |weight: &mut Tensor, x: Tensor| {
        *weight += 1;
        x.matmul(weight).mean().pmean()
    });
    let (mut weight, x) = (Tensor::zeros([256, 256]), Tensor::full([256, 256], 1f32 / 256.0));
    let mut total = Tensor::from(0.0);
    for _ in 0..300 {
        total += step.call(&mut weight, &x).unwrap() + weight.max();
    }
    assert_eq!(values(&total), [300.0 * 301.0]);
}

#[test]
fn a_constant_is_summed_once_over_each_axis() {
    let grid = Mesh::new(&gradlo::devices().unwrap(), &[("rows", 2), ("cols", 4)]).unwrap();
    let counts = replicate(&grid, || {
        let along_rows = Tensor::from(1).psum_over("rows");
        [along_rows.psum_over("cols"), along_rows.psum(), axis_index("rows").psum(), along_rows]
    });
    assert_eq!(counts.call().unwrap().each_ref().map(values), [[8.0], [8.0], [1.0], [2.0]]);
    assert_panics("already the same", || replicate(&grid, || Tensor::from(1).psum().psum()).call());
    let of_linear_loss = |w: &Tensor, x: Tensor| grad(w, |w| (w + x).sum().psum()).psum();
    assert_panics("already the same", || {
        replicate(&grid, of_linear_loss).call(&1.0.into(), Tensor::ones([8]))
    });
}

#[test]
fn generators_and_models_are_never_split_like_a_batch() {
    let draw = |mut rng: Rng, x: Tensor| (rng.uniform(x.shape()), rng);
    let (from_replicate, mut first) =
        replicate(&mesh(2), draw).call(Rng::new(1), Tensor::zeros([2])).unwrap();
    let (from_pmap, mut second) = pmap(draw).call(Rng::new(1), Tensor::zeros([2])).unwrap();
    assert_eq!(values(&from_replicate), values(&from_pmap));
    assert_eq!(values(&first.uniform([3])), values(&second.uniform([3])));
    assert_error(
        replicate(&mesh(2), |_: Mlp| ()).call(Mlp::new(2, 2, 2)),
        &["hidden.weight", "by value"],
    );
}

#[test]
fn pmean_leaves_replicated_integers_as_they_are() {
    let mut state = (Rng::new(3), Tensor::from(16_777_217), Tensor::from(0.0));
    let sync = replicate(&mesh(8), |state: &mut (Rng, Tensor, Tensor), x: Tensor| {
        state.2 = x.mean();
        *state = state.pmean();
    });
    sync.call(&mut state, Tensor::arange(8)).unwrap();
    assert_eq!((state.1.item::<i32>().unwrap(), values(&state.2)), (16_777_217, vec![3.5]));
    assert_eq!(values(&state.0.uniform([2])), values(&Rng::new(3).uniform([2])));
}
