//! The axes and the state of `vmap`, Jacobians, and shapes without running.

use gradlo::ByPath;
use gradlo::prelude::*;

use crate::common::{assert_error, assert_panics, assert_trees_close, values, wave};

#[derive(Tree)]
struct Member {
    layer: Linear,
    seen: Tensor,
    rng: Rng,
}

fn member(rng: &mut Rng) -> Member {
    Member { layer: Linear::new(rng, 3, 2), seen: Tensor::zeros([2]), rng: rng.split() }
}

#[test]
fn any_axis_of_any_tensor_can_be_mapped() {
    let (a, b) = (wave(&[2, 5, 3], 0, DType::F32), wave(&[3, 5], 1, DType::F32));
    let (product, shared) =
        vmap_along((&a, &b, &b), (1, -1, None), (-1, None), |(a, b, all)| (a.matmul(b), all.sum()));
    assert_trees_close(
        &(product, shared),
        &(einsum("inj,jn->in", [&a, &b]), b.sum()),
        1e-6,
        "vmap",
    );
    let table = vmap(&Tensor::arange(2), |i| vmap(&Tensor::arange(3), |j| i * 10 + j));
    assert_eq!(table.to_array::<[[i32; 3]; 2]>().unwrap(), [[0, 1, 2], [10, 11, 12]]);
    let none = vmap(&Tensor::zeros([0, 4, 2]), |x| {
        grad(x, |x| x.window_max([2, 1], [1, 1], 0).matmul(&x.slice(..2)).sort(0).sum())
    });
    assert_eq!((none.shape(), values(&none)), (&[0, 4, 2][..], vec![]));
}

#[test]
fn an_ensemble_is_made_and_run_with_its_state() {
    let mut ensemble = vmap((&mut Rng::new(0), &Tensor::arange(4)), |(rng, _)| member(rng));
    let x = Tensor::ones([3]);
    let mut run = || {
        vmap(&mut ensemble, |member| {
            member.seen += member.layer.forward(&x);
            member.rng.uniform([])
        })
    };
    let mut draws = [values(&run()), values(&run())].concat();
    draws.sort_by(f64::total_cmp);
    draws.dedup();
    assert_eq!(draws.len(), 8);
    assert_trees_close(&ensemble.seen, &(ensemble.layer.weight.sum_along(1) * 2), 1e-6, "state");
}

#[test]
fn shared_state_must_stay_the_same_for_all_entries() {
    let mut state = (member(&mut Rng::new(0)), Tensor::eye(3));
    let only_data = || ByPath(|path| (path == "1").then_some(0));
    let draws = vmap_along(&mut state, only_data(), 0, |(member, _)| {
        member.seen += 1;
        member.rng.uniform([])
    });
    assert_eq!((values(&state.0.seen), values(&draws.diff(0))), (vec![1.0; 2], vec![0.0; 2]));
    assert_panics("the state `0.seen` (f32[2]) differs between the entries", || {
        vmap_along(&mut state, only_data(), 0, |(member, x)| member.seen += member.layer.forward(x))
    });
}

#[test]
fn mistakes() {
    let (x, scalar) = (Tensor::ones([3]), Tensor::from(1.0));
    assert_panics("have the sizes 3 and 2", || vmap((&x, &Tensor::ones([2])), |_| ()));
    assert_panics("`1` (f32[]) has no axis 0 to map", || vmap((&x, &scalar), |_| ()));
    assert_panics("there is no axis to map", || vmap(&Rng::new(0), |_| ()));
    assert_panics("the result f32[] differs between", || vmap_along(&x, 0, None, |x| x * 2));
    assert_panics("the result f32[] cannot gain an axis 1", || vmap_along(&x, 0, 1, |x| x * 2));
    assert_panics("hessian: needs floats", || hessian(&x, |x| x.argmax(0)));
    vmap(&x, |x| assert_error(x.item::<f32>(), &["is being traced", file!()]));
}

#[test]
fn jacobians_of_a_tree_agree_with_the_formula() {
    let (w, x) = (wave(&[2, 3], 0, DType::F64), wave(&[3], 1, DType::F64));
    let function = |(w, x, _): (&Tensor, &Tensor, &Tensor)| w.matmul(x).sin();
    let slopes = w.matmul(&x).cos();
    let expected = (
        einsum("ij,k", [&slopes.diag_embed(), &x]),
        slopes.expand_dims(1) * &w,
        Tensor::full([2, 1], 0),
    );
    let point = (&w, &x, &Tensor::arange(1));
    assert_trees_close(&jacfwd(point, function), &expected, 1e-12, "jacfwd");
    assert_trees_close(&jacrev(point, function), &expected, 1e-12, "jacrev");
    let curvature = einsum("i,ij,ik->ijk", [&-w.matmul(&x).sin(), &w, &w]);
    assert_trees_close(&hessian(&x, |x| w.matmul(x).sin()), &curvature, 1e-12, "hessian");
}

#[test]
fn shapes_come_without_values() {
    let x = Tensor::placeholder([1 << 20, 1 << 20], DType::Bf16);
    let slope = eval_shape(|| grad(&x, |x| vmap(x, |row| row.softmax(0).max()).sum()));
    assert_eq!((slope.shape(), slope.dtype()), (x.shape(), DType::Bf16));
    assert_error(slope.wait(), &["placeholder", file!()]);
}
