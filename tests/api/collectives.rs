//! Each collective against the same function on one device: values, derivatives and `vmap`.

use gradlo::prelude::*;

use crate::common::{assert_panics, assert_trees_close, values, wave};

/// Takes and gives the parts of all devices, stacked along the axes of the mesh.
type Whole = fn(&Tensor) -> Tensor;

const ROW: &str = "row";
const COLUMN: &str = "column";

fn grid() -> Mesh {
    Mesh::new(&gradlo::devices().unwrap(), &[(ROW, 2), (COLUMN, 4)]).unwrap()
}

/// The value, the tangent, the gradient, the tangent of that, and a batch of two values.
fn derivatives(x: &Tensor, function: &dyn Fn(&Tensor) -> Tensor) -> Vec<Tensor> {
    let direction = x.cos();
    let loss = |x: &Tensor| (function(&(x * x)).sin().sum() * x.sum()).psum();
    let (value, tangent) = jvp(x, &direction, function);
    let (gradient, curvature) = jvp(x, &direction, |x| grad(x, loss));
    let [first, second] = vmap(&Tensor::stack([x, &direction], 0), function).split(0);
    vec![value, tangent, gradient, curvature, first.squeeze(0), second.squeeze(0)]
}

fn check(on_each: Whole, on_one: Whole) {
    let (x, spec) = (wave(&[2, 4, 4, 3], 0, DType::F64), Spec::split(0, ROW).and(1, COLUMN));
    let parts = shard_map(&grid(), [spec.clone()], [spec], |x: Tensor| {
        let all = derivatives(&x.squeeze([0, 1]), &on_each);
        all.map_tensors(|part| part.slice((NewAxis, NewAxis)))
    });
    let whole = jit(|x: Tensor| {
        let direction = x.cos();
        let loss = |x: &Tensor| {
            let sums = |x: &Tensor| x.reshape([2, 4, -1]).sum_along(-1);
            (sums(&on_one(&(x * x)).sin()) * sums(x)).sum()
        };
        let (value, tangent) = jvp(&x, &direction, on_one);
        let (gradient, curvature) = jvp(&x, &direction, |x| grad(x, loss));
        vec![value.clone(), tangent, gradient, curvature, value, on_one(&direction)]
    });
    assert_trees_close(&parts.call(&x).unwrap(), &whole.call(&x).unwrap(), 1e-12, "collective");
}

fn spread(reduced: Tensor) -> Tensor {
    reduced.broadcast_to([&[2, 4], &reduced.shape()[2..]].concat())
}

macro_rules! table {
    ($($name:ident: $on_each:expr, $on_one:expr;)*) => {$(
        #[test]
        fn $name() {
            check($on_each, $on_one);
        }
    )*};
}

table! {
    sum: |x| x.psum(), |x| spread(x.sum_along(KeepDims([0, 1])));
    mean: |x| x.pmean(), |x| spread(x.mean_along(KeepDims([0, 1])));
    max: |x| x.pmax(), |x| spread(x.max_along(KeepDims([0, 1])));
    min: |x| x.pmin(), |x| spread(x.min_along(KeepDims([0, 1])));
    sum_over: |x| x.psum_over(ROW), |x| spread(x.sum_along(KeepDims(0)));
    mean_over: |x| x.pmean_over(COLUMN), |x| spread(x.mean_along(KeepDims(1)));
    max_over: |x| x.pmax_over(COLUMN), |x| spread(x.max_along(KeepDims(1)));
    min_over: |x| x.pmin_over(ROW), |x| spread(x.min_along(KeepDims(0)));
    gather: |x| x.all_gather(ROW, -1), |x| spread(x.moveaxis(0, 2).reshape([1, 4, 4, 6]));
    scatter: |x| x.psum_scatter(COLUMN, 0), |x| x.sum_along(1).expand_dims(2);
    all_to_all: |x| x.all_to_all(COLUMN, 0, 1), |x| x.swapaxes(1, 2).reshape([2, 4, 1, 12]);
    ring: |x| x.ppermute(COLUMN, (0..4).map(|at| (at, (at + 1) % 4))), |x| x.roll(1, 1);
    one_way: |x| x.ppermute(ROW, [(1, 0)]), |x| x.slice(1..).pad([(0, 1), (0, 0), (0, 0), (0, 0)], 0);
    position: |x| x * axis_index(ROW).cast(x.dtype()), |x| x.at(0).set(0);
}

#[test]
fn nan_booleans_and_half_precision_cross_the_devices() {
    let x = Tensor::linspace(0.0, 7.0, 8);
    let found = pmap(|x: Tensor| {
        let with_nan = x.equal(5).select(f32::NAN, &x);
        let small = x.equal(0).select(256, 1).cast(DType::Bf16);
        [
            with_nan.pmax().is_nan(),
            with_nan.pmin().is_nan(),
            x.equal(5).pmax(),
            small.psum().equal(264),
        ]
    });
    assert_eq!(found.call(&x).unwrap().map(|all| values(&all)), [[1.0; 8]; 4]);
}

#[test]
fn mistakes() {
    let run = |function: Whole| pmap(move |x: Tensor| function(&x)).call(Tensor::ones([8, 4]));
    assert_panics("axis 0 of f32[4] does not divide among 8", || {
        run(|x| x.psum_scatter("data", 0))
    });
    assert_panics("already the same on all devices", || run(|x| x.pmean().psum_scatter("data", 0)));
    assert_panics("(2, 1) names a position twice", || {
        run(|x| x.ppermute("data", [(0, 1), (2, 1)]))
    });
    assert_panics("beyond the 8 devices", || run(|x| x.ppermute("data", [(0, 8)])));
    assert_panics("has no axis \"model\"", || run(|x| x.all_gather("model", 0)));
    assert_panics("no axis \"data\" outside", || Tensor::ones([4]).all_to_all("data", 0, 0));
}
