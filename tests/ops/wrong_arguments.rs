//! Random arguments either work or panic with gradlo's message at the caller's line. They never
//! reach an error or an abort in XLA. `GRADLO_TEST_ROUNDS` multiplies the number of tries.

use gradlo::prelude::*;
use gradlo::{ConvOptions, Interpolation, PadMode, Padding};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::check::{Array, DTYPES, JAX, inputs};
use crate::panics::caught;
use crate::table::ROWS;

struct Dice(TestRng);

impl Dice {
    fn below(&mut self, end: usize) -> usize {
        self.0.random_range(0..end)
    }

    fn of<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// Mostly small, and now and then absurd.
    fn size(&mut self) -> usize {
        let absurd = self.of(&[1 << 50, usize::MAX, usize::MAX / 2]);
        self.of(&[0, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 5, absurd])
    }

    fn axis(&mut self) -> isize {
        self.of(&[0, 0, 0, 1, 1, -1, -1, -1, 2, -2, -3, 4, isize::MAX, isize::MIN])
    }

    /// Mostly `len` of them.
    fn some<T>(&mut self, len: usize, each: impl Fn(&mut Self) -> T) -> Vec<T> {
        let len = if self.below(6) == 0 { self.below(4) } else { len };
        (0..len).map(|_| each(self)).collect()
    }

    fn filled(&mut self, dtype: DType, shape: Vec<usize>) -> Tensor {
        let values = (0..shape.iter().product()).map(|_| self.of(&[0.0, 0.0, 1.0, -1.0, 2.0]));
        Array { dtype, values: values.collect(), shape }.tensor()
    }

    fn tensor(&mut self, usual: DType, rank: usize) -> Tensor {
        let dtype = if self.below(5) == 0 { self.of(DTYPES).0 } else { usual };
        let shape = self.some(rank, |dice| dice.of(&[0, 1, 2, 2, 2, 2, 3, 3]));
        self.filled(dtype, shape)
    }

    fn like(&mut self, x: &Tensor) -> Tensor {
        self.tensor(x.dtype(), x.ndim())
    }

    /// A valid input with one thing changed, or none.
    fn spoiled(&mut self, Array { mut dtype, mut shape, .. }: Array) -> Tensor {
        let (at, size) = (self.below(shape.len() + 1), self.below(4));
        match self.below(6) {
            0 => dtype = self.of(DTYPES).0,
            1 => shape.insert(at, size),
            2 => shape.truncate(at),
            3 => shape.iter_mut().skip(at).take(1).for_each(|old| *old = size),
            _ => {}
        }
        self.filled(dtype, shape)
    }

    fn padding(&mut self, axes: usize) -> Padding {
        let each = Padding::Each(self.some(axes, |dice| (dice.size(), dice.size())));
        let all = Padding::All(self.size());
        self.of(&[Padding::Valid, Padding::Same, Padding::Same, all, each])
    }

    fn conv(&mut self) -> ConvOptions {
        let options = ConvOptions::default().padding(self.padding(1)).stride(self.size());
        match self.below(5) {
            0 => options.dilation(self.some(1, Self::size)),
            1 => options.groups(self.size()),
            2 => options.output_padding(self.axis()),
            _ => options,
        }
    }

    fn formula(&mut self) -> String {
        let label = |dice: &mut Self| {
            dice.of(&["i", "i", "i", "j", "j", "j", "k", "...", "...", "é", ".", "->"])
        };
        let [a, b, c] = [2, 2, 1].map(|len| self.some(len, label).concat());
        format!("{a},{b}{}", self.of(&[format!("->{c}"), String::new()]))
    }
}

type Call = fn(&mut Dice, &Tensor) -> Tensor;

/// The operations that take more than tensors.
const CALLS: &[Call] = &[
    |d, x| x.reshape(d.some(2, Dice::axis)),
    |d, x| x.transpose(d.some(x.ndim(), Dice::axis)),
    |d, x| x.broadcast_to(d.some(3, Dice::size)),
    |d, x| x.expand_dims(d.axis()).squeeze(&d.some(1, Dice::axis)[..]),
    |d, x| x.moveaxis(d.axis(), d.axis()).swapaxes(d.axis(), d.axis()),
    |d, x| Tensor::concat([x, &d.like(x)], d.axis()),
    |d, x| Tensor::stack(x.unstack(d.axis()), d.axis()),
    |d, x| x.split::<2>(d.axis())[1].repeat(d.size(), d.axis()),
    |d, x| x.tile(d.some(2, Dice::size)),
    |d, x| x.roll(d.axis(), d.axis()).diff(d.axis()).flip(d.axis()),
    |d, x| x.pad(d.some(x.ndim(), |d| (d.size(), d.size())), d.axis()),
    |d, x| {
        x.pad_with(d.some(x.ndim(), |d| (d.size(), 1)), d.of(&[PadMode::Reflect, PadMode::Wrap]))
    },
    |d, x| x.slice_along(d.size()..d.size(), d.axis()),
    |d, x| x.slice((Step(d.axis().., d.axis()), Ellipsis, d.axis())),
    |d, x| x.slice((d.tensor(DType::I32, 1), NewAxis, ..=d.size(), d.tensor(DType::U8, 0))),
    |d, x| x.at((Step(..d.axis(), d.axis()), d.tensor(DType::I64, 1))).set(d.tensor(x.dtype(), 1)),
    |d, x| x.at((d.tensor(DType::I8, 2), d.axis())).add(d.size()),
    |d, x| x.take(&(d.tensor(DType::I32, 2) * 2), d.axis()),
    |d, x| x.take_along_axis(&d.tensor(DType::I32, x.ndim()), d.axis()),
    |d, x| x.put_along_axis(&d.tensor(DType::I32, x.ndim()), 1, d.axis()),
    |d, x| x.dynamic_slice(&d.tensor(DType::I32, 0), d.size(), d.axis()),
    |d, x| x.dynamic_update_slice(&d.tensor(DType::I32, 0), &d.like(x), d.axis()),
    |d, _| d.tensor(DType::U8, 1).one_hot(d.size()),
    |d, x| x.var_along(&d.some(1, Dice::axis)[..]).max_along(KeepDims(d.axis())),
    |d, x| x.softmax(d.axis()).cumprod(d.axis()).logsumexp_along(d.axis()),
    |d, x| x.sort(d.axis()).top_k(d.size()).0.argmin(d.axis()),
    |d, x| x.tril(d.axis()).diagonal(d.axis()).powi(d.axis() as i32),
    |d, x| x.tensordot(&d.like(x), d.some(1, Dice::axis), d.some(1, Dice::axis)),
    |d, x| einsum(&d.formula(), [x, &d.like(x)]),
    |d, x| d.tensor(x.dtype(), 3).conv(&d.tensor(x.dtype(), 3), &d.conv()),
    |d, x| d.tensor(x.dtype(), 3).conv_transpose(&d.tensor(x.dtype(), 3), &d.conv()),
    |d, x| x.window_sum(d.some(2, Dice::size), d.some(2, Dice::size), d.padding(2)),
    |d, x| x.window_max(d.some(2, Dice::size), d.some(2, Dice::size), d.padding(2)),
    |d, x| x.resize(d.some(2, Dice::size), d.of(&[Interpolation::Nearest, Interpolation::Cubic])),
    |d, _| Tensor::eye(d.size()) * Tensor::linspace(0.0, 1.0, d.size()),
    |d, x| Rng::new(0).fold_in(d.tensor(DType::I32, 0)).categorical(x),
    |d, x| Rng::new(0).bernoulli(d.some(2, Dice::size), x),
    |d, _| Rng::new(0).integers(d.some(2, Dice::size), d.axis() as i32..d.axis() as i32),
    |d, _| Rng::new(0).truncated_normal([d.size()], d.axis() as f32..d.axis() as f32),
    |d, _| Rng::new(0).permutation(d.size()),
    |d, x| vmap_along((x, &d.like(x)), (d.axis(), d.axis()), d.axis(), |(a, b)| a * b),
    |d, x| scan(&mut d.tensor(x.dtype(), 1), x, |sum, x| std::mem::replace(sum, &*sum + x)),
    |d, x| cond(&d.tensor(DType::Bool, 0), &d.like(x), |y| y.clone(), |_| x.clone()),
    |d, x| custom_vjp(x, |x| (x.clone(), ()), |(), dy| dy.sum_along(KeepDims(0))) * d.size(),
    |d, x| jvp(x, &d.like(x), |x| jacrev(x, Tensor::square)).1,
];

/// Tries `call` on one device, alone or under a gradient. Returns whether it worked.
fn attempt(what: &str, call: impl FnOnce() -> Tensor) -> bool {
    match caught(call) {
        Ok(result) => {
            result.wait().map(|()| true).unwrap_or_else(|error| panic!("{what}: {error}"))
        }
        Err((message, place)) => {
            let name = message.split_once(": ").map_or("?", |(name, _)| name);
            let is_ours =
                name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
            assert!(is_ours && place.starts_with("tests/"), "{what}: {message} at {place}");
            false
        }
    }
}

/// Runs `body` for each of `count` things, and checks that both outcomes are common.
fn fuzz(count: usize, tries: usize, body: impl Fn(&mut Dice, usize) -> bool) {
    let rounds = std::env::var("GRADLO_TEST_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let (dice, total) =
        (&mut Dice(TestRng::deterministic_rng(RngAlgorithm::ChaCha)), count * tries * rounds);
    let worked = (0..total).filter(|at| body(dice, at % count)).count();
    assert!((total / 10..total * 9 / 10).contains(&worked), "{worked} of {total} calls worked");
}

#[test]
#[ignore = "it compiles for a minute, and CI runs it"]
fn wrong_tensors() {
    fuzz(ROWS.len(), 8, |dice, row| {
        let (name, _, op) = ROWS[row];
        let valid = inputs(&JAX[name][0], DType::F32);
        let given: Vec<_> = valid.into_iter().map(|input| dice.spoiled(input)).collect();
        attempt(&format!("{name} of {given:?}"), || {
            // One program holds the value and its gradient.
            let mut value = None;
            grad(&given, |x| value.insert(op(x)).cast(DType::F32).sum()).wait().unwrap();
            value.unwrap()
        })
    });
}

#[test]
#[ignore = "it compiles for a minute, and CI runs it"]
fn wrong_parameters() {
    fuzz(CALLS.len(), 60, |dice, call| {
        let x = dice.tensor(DType::F32, 2);
        attempt(&format!("call {call} on {x:?}"), || CALLS[call](dice, &x))
    });
}
