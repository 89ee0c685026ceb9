//! The costs that the workloads are made of: dispatch, tracing, and the dense product.

#![allow(missing_docs)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use gradlo::prelude::*;

fn dispatch(criterion: &mut Criterion) {
    let x = Rng::new(0).normal([16]);
    let add = jit(|x: Tensor| &x + &x);
    let mut group = criterion.benchmark_group("dispatch");
    group.bench_function("eager", |run| run.iter(|| (&x + &x).wait().unwrap()));
    group.bench_function("eager with a number", |run| run.iter(|| (&x * 2.0).wait().unwrap()));
    group.bench_function("eager grad", |run| {
        run.iter(|| grad(&x, |x| (x * x).sum()).wait().unwrap())
    });
    group.bench_function("jit", |run| run.iter(|| add.call(&x).unwrap().wait().unwrap()));
}

fn tracing(criterion: &mut Criterion) {
    let (rng, x) = (&mut Rng::new(0), Tensor::zeros([8, 8]));
    let layers: Vec<_> = (0..100).map(|_| Linear::new(rng, 8, 8)).collect();
    let gradient = jit(|layers: &Vec<Linear>| {
        grad(layers, |layers| {
            layers.iter().fold(x.clone(), |x, layer| layer.forward(&x).relu()).sum()
        })
    });
    criterion.bench_function("trace, differentiate and lower 100 layers", |run| {
        run.iter(|| gradient.stablehlo(&layers).unwrap())
    });

    let mut group = criterion.benchmark_group("trace, differentiate and lower a chain of nodes");
    group.sample_size(10);
    for nodes in [1_000, 10_000, 100_000, 400_000] {
        let chain = |x: &Tensor| (0..nodes / 2).fold(x.clone(), |y, _| y.sin() * x).sum();
        let gradient = jit(|x: &Tensor| grad(x, chain));
        group.throughput(Throughput::Elements(nodes));
        group.bench_function(nodes.to_string(), |run| run.iter(|| gradient.stablehlo(&x).unwrap()));
    }
}

/// A weight with a leading axis takes the product past the kernel, to XLA's own code.
fn dense(criterion: &mut Criterion) {
    let sizes = [
        (8, 16, 16),
        (32, 32, 32),
        (64, 64, 64),
        (16, 784, 512),
        (2500, 256, 10),
        (2500, 784, 512),
        (333, 1000, 77),
    ];
    for (m, k, n) in sizes {
        let mut group =
            criterion.benchmark_group(format!("dense {m}x{k}x{n}, forward and backward"));
        group.throughput(Throughput::Elements(6 * (m * k * n) as u64));
        let rng = &mut Rng::new(0);
        let inputs = (rng.normal([m, k]), rng.normal([k, n]), rng.normal([n]));
        for (name, plain) in [("gradlo", false), ("xla", true)] {
            let step = jit(|inputs: &(Tensor, Tensor, Tensor)| {
                grad(inputs, |(x, weight, bias)| match plain {
                    true => (x.matmul(&weight.reshape([1, k, n])) + bias).relu().sum(),
                    false => gradlo::nn::dense(x, weight, Some(bias)).relu().sum(),
                })
            });
            group.bench_function(name, |run| {
                run.iter(|| step.call(&inputs).unwrap().wait().unwrap())
            });
        }
    }
}

criterion_group!(benches, dispatch, tracing, dense);
criterion_main!(benches);
