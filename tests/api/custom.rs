//! Derivatives that the user gives. Each rule here differs from the true derivative, to be seen.

use gradlo::prelude::*;

use crate::common::{assert_panics, mesh, values};

/// x · y, with the gradient (2y, 3x).
fn by_vjp(x: &Tensor, y: &Tensor) -> Tensor {
    let forward = |(x, y): &(Tensor, Tensor)| (x * y, (x.clone(), y.clone()));
    custom_vjp((x, y), forward, |(x, y), dz| (dz * y * 2, dz * x * 3))
}

/// The same, by a forward rule.
fn by_jvp(x: &Tensor, y: &Tensor) -> Tensor {
    custom_jvp((x, y), |(x, y)| x * y, |(x, y), (dx, dy)| dx * y * 2 + dy * x * 3)
}

#[test]
fn a_rule_holds_under_every_transformation() {
    for product in [by_vjp, by_jvp] {
        let (x, y, many) = (Tensor::from(5.0), Tensor::from(7.0), Tensor::linspace(1.0, 8.0, 8));
        let one = Tensor::from(1.0);
        let by_scan = |x: &Tensor| scan((), &many, |(), y| product(x, y)).sum();
        let shared = replicate(&mesh(8), |x: &Tensor, y: Tensor| {
            let loss = |x: &Tensor| vmap(&y, |y| product(x, y)).sum();
            grad(x, loss).pmean() + grad(x, |x| loss(x).pmean())
        });
        let found = [
            product(&x, &y),
            grad(&x, |x| product(x, &y)),
            jvp(&y, &one, |y| product(&x, y)).1,
            grad(&x, |x| vmap(&many, |y| product(x, y)).sum()),
            vmap(&many, |y| grad(y, |y| product(&x, y))).sum(),
            grad(&x, by_scan),
            jvp(&x, &one, |x| remat(x, by_scan)).1,
            hessian(&x, |x| product(x, x)),
            grad(&x, |x| grad(x, |x| product(x, x).square())),
            shared.call(&x, &many).unwrap(),
        ];
        // Of (x²)², the first derivative is 2 · x² · 5x, and the rule applies again to its x².
        let expected = [35.0, 14.0, 15.0, 72.0, 120.0, 72.0, 72.0, 5.0, 1500.0, 18.0];
        assert_eq!(found.map(|found| values(&found)[0]), expected);
    }
}

#[test]
fn a_captured_tensor_keeps_its_gradient() {
    let (x, w) = (Tensor::from(5.0), Tensor::from(7.0));
    let scaled = |(x, w): (&Tensor, &Tensor)| custom_vjp(x, |x| (x * w, ()), |(), dy| dy * w * 2);
    for (dx, dw) in [grad((&x, &w), scaled), jacfwd((&x, &w), scaled)] {
        assert_eq!((values(&dx), values(&dw)), (vec![14.0], vec![5.0]));
    }
}

#[test]
fn a_backward_rule_need_not_be_linear() {
    let clipped = |x: &Tensor| custom_vjp(x, |x| (x.clone(), ()), |(), dy| dy.clip(-1, 1));
    let slopes = grad(&Tensor::ones([2]), |x| clipped(x).vecdot(&Tensor::new([0.5f32, 9.0])));
    assert_eq!(values(&slopes), [0.5, 1.0]);
}

#[test]
fn a_rule_gives_a_loop_a_reverse_derivative() {
    let newton = |a: &Tensor| {
        let mut x = a.clone();
        while_loop(&mut x, |x| (x * x - a).abs().greater(1e-6), |x| *x = (&*x + a / &*x) / 2);
        (x.clone(), x)
    };
    let slope = grad(&Tensor::from(4.0), |a| custom_vjp(a, newton, |x, dx| dx / (x * 2)));
    assert_eq!(values(&slope), [0.25]);
}

#[test]
fn a_result_that_is_kept_as_a_residual_follows_the_rule_to_any_order() {
    let exp = |x: &Tensor| {
        let forward = |x: &Tensor| {
            let y = x.stop_gradient().exp();
            (y.clone(), y)
        };
        custom_vjp(x, forward, |y, dy| y * dy)
    };
    let zero = Tensor::from(0.0);
    assert_eq!(
        [hessian(&zero, exp), grad(&zero, |x| grad(x, exp))].map(|x| values(&x)),
        [[1.0]; 2]
    );
}

#[test]
fn a_result_that_the_devices_share_gets_the_cotangent_of_all() {
    let found = replicate(&mesh(8), |w: &Tensor, x: Tensor| {
        let mean = |w: &Tensor| (w * &x).pmean();
        let exact =
            |w: &Tensor| custom_vjp(w, |w| (mean(w), w.clone()), |w, dy| vjp(w, mean).1.call(dy));
        let averaged = |w: &Tensor| custom_vjp(w, |w| (w.clone(), ()), |(), dy| dy.pmean());
        let summed = |(w, x): &(Tensor, Tensor)| (vjp(w, |w| w * x).1.call(&x.ones_like()), ());
        [
            grad(w, |w| (exact(w) * &x).sum()).pmean(),
            grad(w, |w| (averaged(w) * &x).sum()).pmax(),
            custom_vjp((w, &x), summed, |(), dy| (dy.clone(), dy.clone())).pmax(),
        ]
    });
    let found = found.call(&Tensor::ones([1]), Tensor::linspace(0.0, 7.0, 8)).unwrap();
    assert_eq!(found.map(|x| values(&x)[0]), [12.25, 3.5, 28.0]);
}

#[test]
fn a_forward_rule_must_be_linear() {
    let x = Tensor::ones([2]);
    assert_panics("not linear in the tangent", || custom_jvp(&x, |x| x.sin(), |_, dx| dx * dx));
    assert_panics("does not use the tangent", || custom_jvp(&x, |x| x.sin(), |x, _| x.cos()));
    let flat = grad(&x, |x| custom_jvp(x, |x| x.sin(), |_, dx| dx.zeros_like()).sum());
    assert_eq!(values(&flat), [0.0; 2]);
}

#[test]
fn a_rule_of_the_wrong_shape_is_refused() {
    let x = Tensor::ones([2]);
    assert_panics(
        "backward must return a tree like the point, but f32[2] has become f32[]",
        || custom_vjp(&x, |x| (x.sum(), ()), |(), dy| dy.clone()),
    );
    assert_panics("the derivative must be like the result", || {
        custom_jvp(&x, |x| x.sum(), |_, dx| dx * 1)
    });
}
