//! `cond`, `while_loop`, `scan` and `remat`: state, mistakes, and many devices.

use gradlo::prelude::*;

use crate::common::{assert_panics, mesh, values};

#[test]
fn a_scan_goes_either_way_and_may_be_empty() {
    let digits =
        |number: &mut Tensor, digit: &Tensor| std::mem::replace(number, &*number * 10 + digit);
    let (mut number, given) = (Tensor::from(0), Tensor::new([1, 2, 3]));
    assert_eq!(values(&scan_reverse(&mut number, &given, digits)), [32.0, 3.0, 0.0]);
    assert_eq!(scan(&mut number, &given.slice(..0), digits).shape(), [0]);
    assert_eq!(values(&number), [321.0]);
    let slope = grad(&Tensor::from(2.0), |x| {
        let mut power = x.clone();
        scan(&mut power, &Tensor::zeros([0]), |power, _| *power *= x);
        power
    });
    assert_eq!(values(&slope), [1.0]);
}

#[test]
fn state_is_written_back_under_a_gradient() {
    let (mut calls, mut rng) = (Tensor::from(0), Rng::new(0));
    let noise = Rng::new(0).normal([3]);
    let slope = grad(&Tensor::ones([3]), |x| {
        let noisy = remat((&mut calls, &mut rng), |(calls, rng)| {
            *calls += 1;
            (x * rng.normal([3])).square()
        });
        cond(&x.sum().greater(0), &mut calls, |calls| *calls += 10, |calls| *calls += 100);
        noisy.sum()
    });
    assert_eq!(values(&slope), values(&(noise.square() * 2)), "the draw was not replayed");
    assert_eq!(values(&calls), [11.0]);
    assert_ne!(values(&rng.normal([3])), values(&noise));
}

#[test]
fn the_branch_that_is_not_taken_adds_no_nan() {
    let root = |x: &Tensor| cond(&x.greater(0), (), |()| x.sqrt(), |()| -x);
    let points = Tensor::new([4.0f32, -1.0]);
    assert_eq!(values(&grad(&points, |x| vmap(x, root).sum())), [0.25, -1.0]);
    assert_eq!(values(&vmap(&points, |x| grad(x, root))), [0.25, -1.0]);
}

fn collatz_steps(start: &Tensor) -> Tensor {
    let (mut n, mut steps) = (start.clone(), Tensor::from(0));
    while_loop(
        (&mut n, &mut steps),
        |(n, _)| n.greater(1),
        |(n, steps)| {
            *n = cond(&(&*n & 1).equal(0), (), |()| &*n >> 1, |()| &*n * 3 + 1);
            *steps += 1;
        },
    );
    steps
}

#[test]
fn examples_and_devices_leave_a_loop_at_their_own_time() {
    let (starts, steps) = (Tensor::arange(8) + 1, [0.0, 1.0, 7.0, 2.0, 5.0, 8.0, 16.0, 3.0]);
    assert_eq!(values(&vmap(&starts, collatz_steps)), steps);
    assert_eq!(values(&pmap(|n: Tensor| collatz_steps(&n)).call(&starts).unwrap()), steps);
}

#[test]
fn carries_widen_only_as_far_as_they_must() {
    let step = replicate(&mesh(8), |rng: &mut Rng, count: &mut Tensor, x: Tensor| {
        // The data reaches `late` only at the second step.
        let (mut early, mut late) = (Tensor::zeros([1]), Tensor::zeros([1]));
        scan((rng, count, &mut early, &mut late), &Tensor::arange(2), |(rng, count, a, b), _| {
            (*b, *a) = (a.clone(), &x + rng.uniform([1]).floor());
            *count += 1;
        });
        late.psum()
    });
    let mut count = Tensor::from(0);
    let total = step.call(&mut Rng::new(0), &mut count, Tensor::linspace(0.0, 7.0, 8)).unwrap();
    assert_eq!((values(&total), values(&count)), (vec![28.0], vec![2.0]));
}

#[test]
fn a_gradient_through_a_condition_that_differs_is_that_of_one_device() {
    let loss = |w: &Tensor, x: &Tensor| cond(&x.greater(2), (), |()| w * w * x, |()| w + 0);
    let (w, x) = (Tensor::from(3.0), Tensor::linspace(0.0, 7.0, 8));
    let each = pmap(|w: &Tensor, x: Tensor| {
        (grad(w, |w| loss(w, &x)).pmean(), grad(w, |w| loss(w, &x).pmean()))
    });
    let (of_gradients, of_loss) = each.call(&w, &x).unwrap();
    assert_eq!([values(&of_gradients), values(&of_loss)], [[153.0 / 8.0; 8]; 2]);
}

#[test]
fn a_collective_needs_a_condition_that_is_the_same_on_all_devices() {
    let x = Tensor::arange(8);
    assert_panics("some would never reach the psum at tests/", || {
        let inner = |x: &Tensor| remat(x, |x| x.psum());
        pmap(|x: Tensor| cond(&x.less(3), &x, inner, Tensor::zeros_like)).call(&x)
    });
    assert_panics("while_loop: the condition differs between devices along [\"data\"]", || {
        pmap(|mut x: Tensor| while_loop(&mut x, |x| x.less(9), |x| *x += x.pmax())).call(&x)
    });
    let draw =
        pmap(|rng: &mut Rng, x: Tensor| cond(&x.less(3), rng, |rng| _ = rng.bits([]), |_| {}));
    crate::common::assert_error(draw.call(&mut Rng::new(0), &x), &["`&mut rng.split()`"]);
    let agreed = pmap(|mut x: Tensor| {
        while_loop(&mut x, |x| x.pmin().less(20), |x| *x += x.pmax());
        x
    });
    assert_eq!(values(&agreed.call(&x).unwrap())[..2], [21.0, 22.0]);
}

#[test]
fn a_carry_that_the_loss_ignores_adds_no_nan() {
    let slopes = grad(&Tensor::new([0.0f32, 1.0]), |x| {
        let (mut doubled, mut logged) = (x.clone(), x.zeros_like());
        scan((&mut doubled, &mut logged), &Tensor::arange(2), |(doubled, logged), _| {
            *logged += doubled.sqrt();
            *doubled *= 2;
        });
        doubled.sum()
    });
    assert_eq!(values(&slopes), [4.0, 4.0]);
}

#[test]
fn a_half_precision_gradient_is_summed_over_the_steps_in_f32() {
    let ones = Tensor::ones([1024]).cast(DType::Bf16);
    assert_eq!(values(&grad(&ones.slice(0), |w| scan((), &ones, |(), x| w * x).sum())), [1024.0]);
}

#[test]
fn a_carry_can_be_summed_over_devices_only_if_it_comes_to_differ() {
    let totals = |step: fn(&Tensor) -> Tensor| {
        replicate(&mesh(8), move |x: Tensor| {
            let mut own = Tensor::from(0);
            scan(&mut own, &x, |own, x| std::mem::replace(own, &*own + step(x)).psum())
        })
    };
    let x = Tensor::arange(16);
    assert_eq!(values(&totals(Tensor::clone).call(&x).unwrap()), [0.0, 56.0]);
    assert_panics("already the same on all devices", || totals(|x| x.psum()).call(&x));
}

#[test]
fn a_long_chain_of_conditions_is_traced_once() {
    fn chain(x: &Tensor, limit: &Tensor, left: i32) -> Tensor {
        match left {
            0 => x.clone(),
            _ => cond(&limit.greater(left), (), |()| x * left, |()| chain(x, limit, left - 1)),
        }
    }
    let x = Tensor::ones([2]);
    let (_, slopes) = jvp(&x, &x, |x| vmap(x, |x| chain(x, &Tensor::from(8), 30)));
    assert_eq!(values(&slopes), [7.0, 7.0]);
}

#[test]
fn mistakes() {
    let (x, yes) = (Tensor::ones([3]), Tensor::from(true));
    assert_panics("the condition is bool[3], not a bool scalar", || {
        cond(&x.less(0), (), |()| (), |()| ())
    });
    assert_panics("f32[3] has become f32[]", || cond(&yes, &x, |x| x + 1, |x| x.sum()));
    assert_panics("leave f32[] and f32[3] in the state", || {
        cond(&yes, &mut x.clone(), |x| *x = x.sum(), |_| {})
    });
    assert_panics("`1` was 0 and has become 1", || {
        cond(&yes, &mut (x.clone(), 0), |s| s.1 = 1, |_| {})
    });
    assert_panics("turns the state f32[] into f32[3]", || {
        scan(&mut Tensor::from(0.0), &x, |sum, _| *sum += &x)
    });
    assert_panics("the first axes of `0` (f32[3]) and `1` (i32[2]) differ", || {
        scan((), (&x, &Tensor::arange(2)), |(), _| ())
    });
    assert_panics("there is no reverse-mode derivative", || {
        grad(&x, |x| {
            let mut x = x.clone();
            remat(&mut x, |x| while_loop(x, |x| x.sum().less(9), |x| *x *= 2));
            x.sum()
        })
    });
    assert_panics("add: cannot broadcast", || scan((), &x, |(), _| &x + Tensor::ones([2])));
}
