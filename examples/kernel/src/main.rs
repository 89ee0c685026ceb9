//! A kernel in Rust with its derivative: the recurrence `h[t] = decay[t] · h[t − 1] + x[t]` of
//! state-space models. It learns the decay of a signal, and prints where the time goes.

use gradlo::prelude::*;
use gradlo::{Kernel, KernelCall};

/// From the decays and `x`, both `[batch, length]`, to `h`.
#[derive(Hash)]
struct Recurrence;

impl Kernel for Recurrence {
    const NAME: &str = "recurrence";

    fn results(&self, inputs: &[Tensor]) -> Vec<(DType, Vec<usize>)> {
        assert!(inputs[0].ndim() == 2 && inputs[0].shape() == inputs[1].shape());
        vec![(DType::F32, inputs[0].shape().into())]
    }

    fn run(&self, call: &mut KernelCall) {
        let (len, out) = (call.shape(0)[1], call.output::<f32>());
        let inputs = call.input::<f32>(0).chunks(len).zip(call.input::<f32>(1).chunks(len));
        call.for_each(out.chunks_mut(len).zip(inputs), |_, (out, (decays, x))| {
            let mut state = 0.0;
            for (out, (decay, x)) in out.iter_mut().zip(decays.iter().zip(x)) {
                state = decay * state + x;
                *out = state;
            }
        });
    }

    /// This runs on a GPU or TPU.
    fn definition(&self, inputs: &[Tensor]) -> Option<Vec<Tensor>> {
        let steps = [0, 1].map(|at| inputs[at].matrix_transpose());
        let states =
            scan(&mut inputs[1].slice((.., 0)).zeros_like(), &steps, |state, [decay, x]| {
                *state = decay * &*state + x;
                state.clone()
            });
        Some(vec![states.matrix_transpose()])
    }

    /// The cotangents follow the same recurrence, backwards in time.
    fn backward(&self, inputs: &[Tensor], h: &[Tensor], dh: &[Tensor]) -> Option<Vec<Tensor>> {
        let delayed = |x: &Tensor| x.pad([(0, 0), (1, 0)], 0).slice((.., ..-1));
        let dx = Self.call([&delayed(&inputs[0].flip(1)), &dh[0].flip(1)])[0].flip(1);
        Some(vec![&dx * delayed(&h[0]), dx])
    }
}

fn smoothed(decay: &Tensor, x: &Tensor) -> Tensor {
    Recurrence.call([&decay.broadcast_to(x.shape()), x]).remove(0)
}

fn main() -> gradlo::Result<()> {
    let x = Rng::new(0).normal([16, 4096]);
    let target = smoothed(&Tensor::from(0.7), &x);
    let step = jit(|decay: &mut Tensor| {
        *decay -= 0.05 * grad(&*decay, |decay| (smoothed(decay, &x) - &target).square().mean());
    });
    let mut decay = Tensor::from(0.1);
    step.call(&mut decay)?;
    let (steps, profile) = gradlo::profile(|| (0..100).try_for_each(|_| step.call(&mut decay)));
    steps?;
    println!("The decay is {:.3}\n\n{profile}", decay.item::<f32>()?);
    Ok(())
}

#[test]
fn the_kernel_and_its_gradient_agree_with_the_definition() -> gradlo::Result<()> {
    let rng = &mut Rng::new(0);
    let inputs = [rng.uniform([3, 41]), rng.normal([3, 41])];
    let found = value_and_grad(&inputs, |x| Recurrence.call(x)[0].sin().sum());
    let expected = value_and_grad(&inputs, |x| Recurrence.definition(x).unwrap()[0].sin().sum());
    for (_, difference) in found.zip_tensors(&expected, |a, b| (a - b).abs().max()).named_tensors()
    {
        assert!(difference.item::<f32>()? < 1e-4);
    }
    main()
}
