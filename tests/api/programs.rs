//! Seeded random programs under random nestings of the transformations, against a plain evaluation
//! on the host that takes derivatives by differences. `GRADLO_TEST_ROUNDS` multiplies their number.

use gradlo::prelude::*;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::common::{assert_close, mesh, values, wave};

type Vector = [f64; 3];

const MATRIX: [Vector; 3] = [[0.5, -0.3, 0.2], [0.1, 0.7, -0.4], [-0.6, 0.2, 0.3]];
const DIRECTION: Vector = [0.8, -0.5, 0.3];

/// A function of two vectors: `X`, and `W` which it captures.
#[derive(Debug)]
enum Program {
    X,
    W,
    Unary(Unary, Box<Program>),
    Add(Box<[Program; 2]>),
    Multiply(Box<[Program; 2]>),
    /// Applies the body to the argument's value as its `X`, with the present `X` as its `W`.
    Nest {
        how: How,
        body: Box<Program>,
        argument: Box<Program>,
    },
}

#[derive(Clone, Copy, Debug)]
enum Unary {
    Sin,
    Tanh,
    Matmul,
    Softmax,
    Cumsum,
    Take,
    Set,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum How {
    Jit,
    Remat,
    Cond,
    Scan,
    While,
    Vmap,
    CustomVjp,
    CustomJvp,
    Grad,
    Jvp,
    Jacrev,
    Jacfwd,
}

use How::*;

/// What may still be nested: differences lose their digits after two orders, and a `while_loop`
/// has no reverse mode.
#[derive(Clone, Copy)]
struct Room {
    depth: u32,
    orders: u32,
    is_reversed: bool,
}

fn generate(rng: &mut TestRng, room: Room) -> Program {
    let inner = |rng: &mut TestRng, less: u32| {
        generate(rng, Room { depth: room.depth.saturating_sub(less), ..room })
    };
    match if room.depth == 0 { 0 } else { rng.random_range(1..9) } {
        0 if rng.random_bool(0.6) => Program::X,
        0 => Program::W,
        1 => Program::Add(Box::new([inner(rng, 1), inner(rng, 2)])),
        2 | 3 => Program::Multiply(Box::new([inner(rng, 1), inner(rng, 2)])),
        4 => {
            use Unary::*;
            let all = [Sin, Tanh, Matmul, Softmax, Cumsum, Take, Set];
            Program::Unary(all[rng.random_range(0..all.len())], Box::new(inner(rng, 1)))
        }
        _ => {
            let mut all =
                vec![Jit, Remat, Cond, Cond, Scan, Scan, Vmap, Vmap, CustomVjp, CustomJvp];
            all.extend([While; 3].iter().filter(|_| !room.is_reversed));
            all.extend([Grad, Grad, Jvp, Jacrev, Jacfwd].iter().filter(|_| room.orders > 0));
            let how = all[rng.random_range(0..all.len())];
            let body = generate(
                rng,
                Room {
                    depth: room.depth - 1,
                    orders: room.orders - u32::from(matches!(how, Grad | Jvp | Jacrev | Jacfwd)),
                    is_reversed: room.is_reversed || matches!(how, Grad | Jacrev | CustomVjp),
                },
            );
            Program::Nest { how, body: Box::new(body), argument: Box::new(inner(rng, 3)) }
        }
    }
}

impl Program {
    fn run(&self, x: &Tensor, w: &Tensor) -> Tensor {
        match self {
            Self::X => x.clone(),
            Self::W => w.clone(),
            Self::Add(both) => both[0].run(x, w) + both[1].run(x, w),
            Self::Multiply(both) => both[0].run(x, w) * both[1].run(x, w),
            Self::Unary(op, a) => {
                let a = a.run(x, w);
                match op {
                    Unary::Sin => a.sin(),
                    Unary::Tanh => a.tanh(),
                    Unary::Matmul => a.matmul(&Tensor::new(MATRIX)),
                    Unary::Softmax => a.softmax(0),
                    Unary::Cumsum => a.cumsum(0),
                    Unary::Take => a.take(&Tensor::new([2, 0, 2]), 0),
                    Unary::Set => a.at(1).set(a.sum()),
                }
            }
            Self::Nest { how, body, argument } => nest(*how, body, &argument.run(x, w), x),
        }
    }

    fn plain(&self, x: Vector, w: Vector) -> Vector {
        match self {
            Self::X => x,
            Self::W => w,
            Self::Add(both) => add(both[0].plain(x, w), both[1].plain(x, w), 1.0),
            Self::Multiply(both) => {
                let [a, b] = both.each_ref().map(|part| part.plain(x, w));
                [0, 1, 2].map(|at| a[at] * b[at])
            }
            Self::Unary(op, a) => {
                let a = a.plain(x, w);
                match op {
                    Unary::Sin => a.map(f64::sin),
                    Unary::Tanh => a.map(f64::tanh),
                    Unary::Matmul => [0, 1, 2].map(|j| dot(a, MATRIX.map(|row| row[j]))),
                    Unary::Softmax => a.map(|own| own.exp() / dot(a.map(f64::exp), [1.0; 3])),
                    Unary::Cumsum => [a[0], a[0] + a[1], a[0] + a[1] + a[2]],
                    Unary::Take => [a[2], a[0], a[2]],
                    Unary::Set => [a[0], dot(a, [1.0; 3]), a[2]],
                }
            }
            Self::Nest { how, body, argument } => {
                nest_plainly(*how, &|a| body.plain(a, x).map(f64::sin), argument.plain(x, w))
            }
        }
    }
}

/// The sine keeps values small, and gives every body all its derivatives.
fn nest(how: How, body: &Program, a: &Tensor, w: &Tensor) -> Tensor {
    let of_both = |(a, w): &(Tensor, Tensor)| body.run(a, w).sin();
    let (f, direction) = (|a: &Tensor| body.run(a, w).sin(), Tensor::new(DIRECTION));
    let (mut state, is_above) = (a.clone(), a.sum().greater(0.123));
    match how {
        Jit => jit(f).call(a).unwrap(),
        Remat => remat(a, f),
        Cond => cond(&is_above, a, f, |a| a * a),
        Scan => {
            let all =
                scan_reverse(&mut state, &Tensor::stack([a, &direction], 0), |state, entry| {
                    std::mem::replace(state, f(&(&*state + entry)))
                });
            state + all.slice(0)
        }
        While => {
            let mut left = is_above.select(2, 1);
            while_loop(
                (&mut state, &mut left),
                |(_, left)| left.greater(0),
                |(state, left)| {
                    (*state, *left) = (f(state), &*left - 1);
                },
            );
            state
        }
        Vmap => vmap_along(&Tensor::stack([a, &-a], 1), 1, -1, f).diff(1).squeeze(1),
        CustomVjp => custom_vjp(
            (a, w),
            |both| (of_both(both), both.clone()),
            |both, dy| vjp(both, of_both).1.call(dy),
        ),
        CustomJvp => custom_jvp((a, w), of_both, |both, tangent| jvp(both, tangent, of_both).1),
        Grad => grad(a, |a| f(a).vecdot(&direction)),
        Jvp => jvp(a, &direction, f).1,
        Jacrev => direction.matmul(&jacrev(a, f)),
        Jacfwd => jacfwd(a, f).matmul(&direction),
    }
}

fn nest_plainly(how: How, f: &dyn Fn(Vector) -> Vector, a: Vector) -> Vector {
    let is_above = dot(a, [1.0; 3]) > 0.123;
    match how {
        Jit | Remat | CustomVjp | CustomJvp => f(a),
        Cond if is_above => f(a),
        Cond => a.map(|a| a * a),
        Scan => {
            let between = f(add(a, DIRECTION, 1.0));
            add(f(add(between, a, 1.0)), between, 1.0)
        }
        While if is_above => f(f(a)),
        While => f(a),
        Vmap => add(f(a.map(|a| -a)), f(a), -1.0),
        Jvp | Jacfwd => slope(f, a, DIRECTION),
        Grad | Jacrev => gradient(f, a),
    }
}

fn add(a: Vector, b: Vector, times: f64) -> Vector {
    [0, 1, 2].map(|at| a[at] + times * b[at])
}

fn dot(a: Vector, b: Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// A central difference of the fourth order.
fn slope(f: &dyn Fn(Vector) -> Vector, at: Vector, direction: Vector) -> Vector {
    const STEP: f64 = 1e-4;
    let stencil = [(-2.0, 1.0), (-1.0, -8.0), (1.0, 8.0), (2.0, -1.0)];
    stencil.iter().fold([0.0; 3], |sum, (steps, weight)| {
        add(sum, f(add(at, direction, steps * STEP)), weight / (12.0 * STEP))
    })
}

/// That of the product of `f` with `DIRECTION`.
fn gradient(f: &dyn Fn(Vector) -> Vector, at: Vector) -> Vector {
    let unit = |axis| [0, 1, 2].map(|other| f64::from(other == axis));
    [0, 1, 2].map(|axis| dot(slope(f, at, unit(axis)), DIRECTION))
}

/// Checks `count` programs of a device's own `X` and a shared `W` by `check`, which also gets the
/// plain result for each of 8 examples.
fn programs(
    count: usize,
    room: Room,
    check: impl Fn(&Program, &Tensor, &Tensor, &[Vector], Vector),
) {
    let rounds = std::env::var("GRADLO_TEST_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let rng = &mut TestRng::from_seed(RngAlgorithm::ChaCha, &[count as u8; 32]);
    let (x, w) = (wave(&[8, 3], 0, DType::F64), wave(&[3], 1, DType::F64));
    for _ in 0..count * rounds {
        let program = generate(rng, room);
        println!("{program:?}");
        check(&program, &x, &w, &x.to_array::<[Vector; 8]>().unwrap(), w.to_array().unwrap());
    }
}

#[test]
fn values_agree_eagerly_and_on_8_devices() {
    programs(
        60,
        Room { depth: 5, orders: 2, is_reversed: false },
        |program, x, w, rows, shared| {
            let expected = Vec::from_iter(rows.iter().flat_map(|&row| program.plain(row, shared)));
            assert_close(&values(&program.run(&x.slice(0), w)), &expected[..3], 2e-4, "eager");
            let on_each = pmap(|x: Tensor, w: &Tensor| program.run(&x, w));
            assert_close(&values(&on_each.call(x, w).unwrap()), &expected, 2e-4, "pmap");
        },
    );
}

#[test]
fn gradients_agree_under_jit_and_on_8_devices() {
    programs(50, Room { depth: 4, orders: 1, is_reversed: true }, |program, x, w, rows, shared| {
        let mean = |w| rows.iter().fold([0.0; 3], |sum, &x| add(sum, program.plain(x, w), 0.125));
        let step = |w: &Tensor, x: Tensor| {
            let loss =
                |w: &Tensor| vmap(&x, |x| program.run(x, w)).matmul(&Tensor::new(DIRECTION)).mean();
            [grad(w, loss).pmean(), grad(w, |w| loss(w).pmean())]
        };
        let one = jit(|w: &Tensor, x: Tensor| step(w, x)[0].clone()).call(w, x).unwrap();
        for found in replicate(&mesh(8), step).call(w, x).unwrap().iter().chain([&one]) {
            assert_close(&values(found), &gradient(&mean, shared), 2e-4, "gradient");
        }
    });
}
