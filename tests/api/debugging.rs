//! Finding out why a function recompiles, what it costs, and where a NaN or a tensor came from.

use std::sync::Mutex;

use gradlo::find_nans;
use gradlo::prelude::*;

use crate::common::{assert_error, assert_panics, mesh, values};

#[test]
fn a_recompile_is_counted_and_explained() {
    let scale =
        jit(|layer: &Linear, x: Tensor, twice: bool| layer.forward(&x) * (1 + i32::from(twice)));
    let layer = Linear::new(&mut Rng::new(0), 2, 2);
    let mut seen = Vec::new();
    for (rows, twice) in [(4, false), (4, false), (3, false), (3, true), (4, false)] {
        scale.call(&layer, Tensor::ones([rows, 2]), twice).unwrap();
        seen.push(scale.compile_count());
        if rows == 3 && !twice {
            let reason = "`argument2` was f32[4, 2] and has become f32[3, 2]";
            assert_eq!(scale.recompile_reason().unwrap(), reason);
        }
    }
    assert_eq!(seen, [1, 1, 2, 3, 3]);
    assert_eq!(scale.recompile_reason().unwrap(), "`argument3` was false and has become true");
}

#[test]
fn the_cost_counts_kernels_loops_and_the_dearer_branch() {
    let x = Tensor::placeholder([64, 64], DType::F32);
    let flops = |function: fn(&Tensor) -> Tensor| jit(function).compile(&x).unwrap().flops;
    let product = 2 * 64 * 64 * 64;
    assert_eq!(flops(|x| x.matmul(x).exp()), product + 64 * 64);
    assert_eq!(flops(|x| scan((), &Tensor::arange(5), |(), _| x.matmul(x))), 5 * product);
    assert_eq!(flops(|x| cond(&x.any(), x, |x| -x, |x| x.matmul(x))), product);
    let convolve =
        |x: &Tensor| x.reshape([1, 1024, 4]).conv(&Tensor::ones([3, 4, 8]), &Default::default());
    assert_eq!(flops(convolve), 2 * 1022 * 8 * 3 * 4);
    let cost =
        jit(|total: &mut Tensor, x: &Tensor| *total += x).compile(&mut x.clone(), &x).unwrap();
    assert_eq!((cost.argument_bytes, cost.result_bytes), (2 * 4 * 64 * 64, 0));
}

#[test]
fn the_first_nan_is_traced_to_its_line() {
    let line = line!() + 4;
    let step = replicate(&mesh(8), |total: &mut Tensor, x: Tensor| {
        let _harmless = (-&x).sqrt();
        let root = |x: &Tensor| {
            let root = x.sqrt();
            (root * 0.0).log() * 0.0
        };
        let each = scan((), &x, |(), x| cond(&x.less(0), x, root, Tensor::clone));
        *total += each.sum().psum();
    });
    let (mut total, mut x) = (Tensor::from(1.0) + 0, [1f32; 16]);
    find_nans(|| step.call(&mut total, Tensor::new(x))).unwrap();
    x[11] = -1.0;
    let place = format!("sqrt at {}:{line}:", file!());
    assert_error(find_nans(|| step.call(&mut total, Tensor::new(x))), &[&place]);
    assert_eq!(values(&total), [17.0], "the state has not been kept");
    x[11] = f32::NAN;
    assert_error(
        find_nans(|| step.call(&mut total, Tensor::new(x))),
        &["came in with an argument"],
    );
    step.call(&mut total, Tensor::new(x)).unwrap();
    assert!(values(&total)[0].is_nan());
}

#[test]
fn a_nan_is_found_in_eager_code_and_in_a_gradient() {
    let (x, here) = (Tensor::zeros([2]), |line: u32| format!("{}:{line}:", file!()));
    find_nans(|| {
        assert_error((&x / &x).sum().wait(), &["divide", &here(line!())]);
        assert_error((&x / &x).wait(), &[&here(line!())]);
        assert_error(grad(&x, |x| x.square().sum().sqrt()).wait(), &[&here(line!())]);
        x.is_nan().select(&x, (&x - 1).abs().log()).wait().unwrap();
    });
}

#[test]
fn an_escaped_tensor_says_where_it_came_from() {
    let (x, stash) = (Tensor::ones([2]), Mutex::new(Vec::new()));
    let place = format!("the tensor from {}:{}:", file!(), line!() + 1);
    let leak = |x: &Tensor| stash.lock().unwrap().push(x * 2);
    vmap(&x, leak);
    scan((), &x, |(), x| leak(x));
    cond(&Tensor::from(true), &x, leak, leak);
    remat(&x, leak);
    jit(leak).call(&x).unwrap();
    for escaped in stash.lock().unwrap().iter() {
        assert_error(escaped.to_vec::<f32>(), &[&place, "has left the transformation"]);
        assert_error(jit(|| escaped.clone()).call(), &[&place]);
        assert_panics(&place, || escaped.exp());
        assert_panics(&place, || vmap(&x, |x| x + escaped));
        assert_panics(&place, || remat((), |()| escaped.clone()));
    }
}

#[test]
fn a_graph_of_100_000_nodes_needs_little_stack() {
    let chain = |x: &Tensor| (0..50_000).fold(x.clone(), |y, _| y.sin() * x).sum();
    let lowered =
        move || jit(|x: &Tensor| vmap(x, |x| grad(x, chain))).stablehlo(&Tensor::ones([2]));
    gradlo::devices().unwrap();
    let thread = std::thread::Builder::new().stack_size(256 << 10).spawn(lowered).unwrap();
    assert_eq!(thread.join().unwrap().unwrap().matches("stablehlo.cosine").count(), 50_000);
}
