//! One compiled call of each family of operations and transformations, on a batch of any size.
//! `peers/jax_operations.py` defines the same ones.

use gradlo::prelude::*;
use gradlo::{ConvOptions, Interpolation, Padding};

use crate::workloads::Step;

/// The name, the shape of an example, that of a second input, and the function of the two.
type Row = (&'static str, &'static [usize], &'static [usize], fn(&Tensor, &Tensor) -> Tensor);

pub const ROWS: &[Row] = &[
    ("softmax", &[1000], &[1000], |x, w| grad(x, |x| (x.softmax(-1) * w).sum())),
    ("var", &[1000], &[], |x, _| x.var_along(-1)),
    ("argmax", &[1000], &[], |x, _| x.argmax(-1)),
    ("cumsum", &[1000], &[], |x, _| x.cumsum(-1)),
    ("sort", &[1000], &[], |x, _| x.sort(-1)),
    ("top_k", &[1000], &[], |x, _| x.top_k(10).0),
    ("take", &[20], &[5000, 128], |x, w| grad(w, |w| w.take(&indices(x, 5000), 0).square().sum())),
    ("slices", &[200, 64], &[200], |x, w| {
        let mut cache = x.clone();
        scan(&mut cache, &indices(w, 200), |cache, at| {
            *cache =
                cache.dynamic_update_slice(at, &cache.dynamic_slice(&(199 - at), 1, 1).sin(), 1);
        });
        cache
    }),
    ("einsum", &[64, 4, 32], &[], |x, _| einsum("bqhd,bkhd->bhqk", [x, x])),
    ("conv", &[16, 16, 16], &[3, 3, 16, 32], |x, w| {
        grad(w, |w| x.conv(w, &ConvOptions::default().padding(Padding::Same)).square().sum())
    }),
    ("window_max", &[32, 32, 16], &[], |x, _| {
        grad(x, |x| x.window_max([1, 2, 2, 1], [1, 2, 2, 1], Padding::Valid).square().sum())
    }),
    ("resize", &[48, 48, 3], &[], |x, _| {
        x.resize([x.shape()[0], 75, 75, 3], Interpolation::Linear)
    }),
    ("cholesky", &[32, 32], &[], |x, _| (x + Tensor::eye(32) * 32).cholesky()),
    ("normal", &[1000], &[], |x, w| Rng::new(0).fold_in(indices(w, 9)).normal(x.shape()) + x),
    ("vmap", &[64], &[64, 64], |x, w| {
        vmap(x, |x| grad(w, |w| x.matmul(w).tanh().matmul(w).square().sum()).norm())
    }),
    ("scan", &[100, 128], &[128, 128], |x, w| {
        grad(w, |w| {
            let mut hidden = x.slice((.., 0));
            scan(&mut hidden, &x.swapaxes(0, 1), |h, x| *h = (h.matmul(w) * 0.01 + x).tanh());
            hidden.sum()
        })
    }),
    ("remat", &[256], &[256, 256], |x, w| {
        let block =
            |x: Tensor, w: &Tensor| remat(&x, |x| (x.matmul(w) * 0.01).tanh().matmul(w).sin());
        grad(w, |w| (0..8).fold(x.clone(), |x, _| block(x, w)).sum())
    }),
];

fn indices(uniform: &Tensor, end: i32) -> Tensor {
    (uniform * end).cast(DType::I32)
}

pub fn prepare(name: &str, batch: usize) -> anyhow::Result<Step> {
    let Some(&(_, example, second, function)) = ROWS.iter().find(|row| row.0 == name) else {
        anyhow::bail!("--op must be one of {:?}", Vec::from_iter(ROWS.iter().map(|row| row.0)));
    };
    let rng = &mut Rng::new(0);
    let inputs = (rng.uniform([&[batch], example].concat()), rng.uniform(second));
    inputs.wait()?;
    let compiled = jit(function);
    Ok(Box::new(move || compiled.call(&inputs.0, &inputs.1)?.wait()))
}
