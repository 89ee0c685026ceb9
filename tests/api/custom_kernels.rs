//! Kernels that users write.

use gradlo::prelude::*;
use gradlo::{Kernel, KernelCall};

use crate::common::{assert_error, assert_panics, assert_trees_close, mesh, wave};

/// `x^power · y`. It panics on a negative `x`.
#[derive(Clone, Copy, Hash)]
struct Power {
    power: i32,
    has_backward: bool,
    has_definition: bool,
}

const BARE: Power = Power { power: 3, has_backward: false, has_definition: false };

impl Kernel for Power {
    const NAME: &str = "power";

    fn results(&self, inputs: &[Tensor]) -> Vec<(DType, Vec<usize>)> {
        vec![(DType::F32, inputs[0].shape().into())]
    }

    fn run(&self, call: &mut KernelCall) {
        let (out, x, y) = (call.output::<f32>(), call.input::<f32>(0), call.input::<f32>(1));
        call.for_each(out, |at, out| {
            assert!(x[at] >= 0.0, "{} is negative", x[at]);
            // Results start as zeros.
            *out += x[at].powi(self.power) * y[at];
        });
    }

    fn definition(&self, x: &[Tensor]) -> Option<Vec<Tensor>> {
        self.has_definition.then(|| vec![x[0].powi(self.power) * &x[1]])
    }

    fn backward(&self, x: &[Tensor], _: &[Tensor], dy: &[Tensor]) -> Option<Vec<Tensor>> {
        let lower = Self { power: self.power - 1, ..*self };
        self.has_backward.then(|| {
            [lower.call([&x[0], &(&x[1] * &dy[0] * self.power)]), self.call([&x[0], &dy[0]])]
                .concat()
        })
    }
}

#[test]
fn a_kernel_works_under_every_transformation() {
    let (x, weight) = (wave(&[4, 6], 0, DType::F32) + 1.5, wave(&[6], 1, DType::F32));
    let all = |power: &(dyn Fn(&Tensor, &Tensor) -> Tensor + Sync)| {
        let loss = |x: &Tensor, weight: &Tensor| vmap(x, |x| power(x, weight)).sin().mean();
        let on_devices = replicate(&mesh(4), |weight: &Tensor, x: Tensor| {
            grad(weight, |weight| loss(&x, weight)).pmean()
        });
        vec![
            power(&x, &x),
            jvp(&x, &x, |x| loss(x, &weight)).1,
            grad(&x, |x| grad(x, |x| remat(x, |x| loss(x, &weight))).square().sum()),
            on_devices.call(&weight, &x).unwrap(),
        ]
    };
    let expected = all(&|x, y| x.powi(3) * y);
    for kernel in [Power { has_backward: true, ..BARE }, Power { has_definition: true, ..BARE }] {
        assert_trees_close(&all(&|x, y| kernel.call([x, y]).remove(0)), &expected, 1e-4, "power");
    }
}

#[test]
fn a_panic_on_one_device_is_an_error_on_all() {
    let step = replicate(&mesh(8), |x: Tensor| BARE.call([&x, &x])[0].sum().psum().sqrt().pmax());
    for at in [0, 5] {
        let x = Tensor::arange(8).equal(at).select(-2.0, 1.0);
        assert_error(
            step.call(x).and_then(|y| y.wait()),
            &["the kernel power panicked: -2 is negative"],
        );
    }
    assert_eq!(step.call(Tensor::full([16], 1.0f32)).unwrap().item::<f32>().unwrap(), 4.0);
}

#[derive(Hash)]
struct Tabled;

impl Kernel for Tabled {
    const NAME: &str = "tabled";

    fn results(&self, _: &[Tensor]) -> Vec<(DType, Vec<usize>)> {
        vec![(DType::F32, vec![2])]
    }

    fn run(&self, call: &mut KernelCall) {
        call.output().copy_from_slice(&[1f32, 2.0]);
    }

    fn definition(&self, _: &[Tensor]) -> Option<Vec<Tensor>> {
        Some(vec![Tensor::new([1f32, 2.0])])
    }
}

#[test]
fn mistakes_name_their_cause() {
    let (x, whole) = (Tensor::ones([2]), Tensor::arange(2));
    assert_error(BARE.call([&x, &whole])[0].wait(), &["power", "input 1 holds i32, not f32"]);
    assert_error(BARE.call([&x])[0].wait(), &["there is no input 1 among 1"]);
    assert_panics("power: a kernel has no bools", || BARE.call([&x, &x.greater(0)]));
    assert_panics("an array of its own, f32[2]. Pass that as an input", || Tabled.call([]));
    let defined = Power { has_definition: true, ..BARE };
    assert_panics("the definition gives (f32[3, 2]), not (f32[2])", || {
        defined.call([&x, &Tensor::ones([3, 2])])
    });
    let (message, _) =
        crate::panics::caught(|| grad(&x, |x| BARE.call([x, x])[0].sum())).unwrap_err();
    assert!(
        message.contains("power at tests/api/custom_kernels.rs")
            && message.contains("no derivative"),
        "{message}"
    );
}

#[test]
fn a_kernel_outlives_its_function_until_the_run_ends_and_no_longer() {
    use std::sync::Arc;
    use std::time::{Duration, Instant};

    #[derive(Hash)]
    struct Slow(Arc<u32>);

    impl Kernel for Slow {
        const NAME: &str = "slow";

        fn results(&self, _: &[Tensor]) -> Vec<(DType, Vec<usize>)> {
            vec![(DType::U32, vec![1])]
        }

        fn run(&self, call: &mut KernelCall) {
            std::thread::sleep(Duration::from_millis(50));
            call.output::<u32>()[0] = call.input::<u32>(0)[0] + *self.0;
        }
    }
    let setting = Arc::new(7);
    let once = |x: Tensor| Slow(setting.clone()).call([&x]).remove(0);
    let sums = pmap(|x: Tensor| once(once(x))).call(Tensor::full([2, 1], 1u32)).unwrap();
    assert_eq!(sums.to_vec::<u32>().unwrap(), [15, 15]);
    let start = Instant::now();
    while Arc::strong_count(&setting) > 1 {
        assert!(start.elapsed() < Duration::from_secs(60), "the kernel is still held");
        std::thread::yield_now();
    }
}
