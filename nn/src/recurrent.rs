//! Recurrent layers, with PyTorch's formulas and order of gates.

use gradlo_core::functional::type_of;
use gradlo_core::{DType, Rng, Tensor, Tree, one_program, scan, scan_reverse};

use crate::Linear;

/// What [`Lstm`] and [`Gru`] do with sequences. Stack them in a `Vec`, and run a second one
/// [in reverse](Self::forward_reverse) for both directions.
///
/// ```
/// # use gradlo::{nn::Lstm, prelude::*};
/// let lstm = Lstm::new(&mut Rng::new(0), 3, 8);
/// let mut state = lstm.zero_state(2);
/// let outputs = lstm.forward(&Tensor::ones([2, 5, 3]), None, &mut state);
/// assert_eq!((outputs.shape(), state.0.shape()), (&[2, 5, 8][..], &[2, 8][..]));
/// ```
pub trait Recurrent: Sized {
    /// What goes from step to step: tensors of `[batch, width]`.
    type State: Tree;

    /// The state that a sequence starts with.
    fn zero_state(&self, batch: usize) -> Self::State;

    /// The part of a step that needs no state, and so is done for all steps at once.
    #[track_caller]
    fn project(&self, x: &Tensor) -> Tensor;

    /// The rest of a step: moves the state on, and returns the output.
    fn advance(&self, projected: &Tensor, state: &mut Self::State) -> Tensor;

    /// One step, from `[batch, inputs]` to `[batch, width]`.
    #[track_caller]
    fn step(&self, x: &Tensor, state: &mut Self::State) -> Tensor {
        check(self, x, 2, state);
        one_program!(self.advance(&self.project(x), state))
    }

    /// All steps, from `[batch, length, inputs]` to `[batch, length, width]`. Where the bool `mask`
    /// of `[batch, length]` is false, the state stays as it is and the output is zero.
    #[track_caller]
    fn forward(&self, x: &Tensor, mask: Option<&Tensor>, state: &mut Self::State) -> Tensor {
        run(self, x, mask, state, false)
    }

    /// As [`forward`](Self::forward), from the last step to the first. Each output stands where its
    /// input does.
    #[track_caller]
    fn forward_reverse(
        &self,
        x: &Tensor,
        mask: Option<&Tensor>,
        state: &mut Self::State,
    ) -> Tensor {
        run(self, x, mask, state, true)
    }
}

#[track_caller]
fn check<C: Recurrent>(cell: &C, x: &Tensor, rank: usize, state: &C::State) {
    let shape = if rank == 2 { "[batch, inputs]" } else { "[batch, length, inputs]" };
    assert!(x.ndim() == rank, "a recurrent layer takes {shape}, not {}", type_of(x));
    let zeros = gradlo_core::eval_shape(|| cell.zero_state(x.shape()[0]));
    for ((_, given), (_, wanted)) in state.named_tensors().into_iter().zip(zeros.named_tensors()) {
        assert!(
            given.shape() == wanted.shape() && given.dtype() == wanted.dtype(),
            "a recurrent layer needs a state of {} for {}, not {}",
            type_of(wanted),
            type_of(x),
            type_of(given)
        );
    }
}

#[track_caller]
fn run<C: Recurrent>(
    cell: &C,
    x: &Tensor,
    mask: Option<&Tensor>,
    state: &mut C::State,
    reverse: bool,
) -> Tensor {
    check(cell, x, 3, state);
    if let Some(mask) = mask {
        assert!(
            mask.dtype() == DType::Bool && mask.shape() == &x.shape()[..2],
            "a recurrent layer needs a bool mask of [batch, length] for {}, not {}",
            type_of(x),
            type_of(mask)
        );
    }
    let step = |state: &mut C::State, (x, mask): &(Tensor, Option<Tensor>)| {
        let before = state.duplicate();
        let output = cell.advance(x, state);
        let Some(mask) = mask else { return output };
        *state = state.zip_tensors(&before, |new, old| mask.select(new, old));
        mask.select(output, 0)
    };
    one_program!({
        let mask = mask.map(|mask| mask.expand_dims(-1).swapaxes(0, 1));
        // Padding may hold anything, and NaN would reach the gradients.
        let x = mask.iter().fold(x.swapaxes(0, 1), |x, mask| mask.select(x, 0));
        let steps = (cell.project(&x), mask);
        if reverse { scan_reverse(state, &steps, step) } else { scan(state, &steps, step) }
            .swapaxes(0, 1)
    })
}

macro_rules! cell {
    ($(#[$doc:meta])* $name:ident, $gates:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Tree)]
        #[tree(crate = gradlo_core)]
        #[non_exhaustive]
        pub struct $name {
            /// From the input to the gates.
            pub input: Linear,
            /// From the last output to the gates.
            pub hidden: Linear,
        }

        impl $name {
            /// An f32 layer whose outputs have `width` features.
            #[track_caller]
            pub fn new(rng: &mut Rng, inputs: usize, width: usize) -> Self {
                let gates = $gates * width;
                Self { input: Linear::new(rng, inputs, gates), hidden: Linear::new(rng, width, gates) }
            }

            fn zeros(&self, batch: usize) -> Tensor {
                Tensor::zeros([batch, self.hidden.weight.shape()[0]]).cast(self.hidden.weight.dtype())
            }
        }
    };
}

cell! {
    /// Long short-term memory, used through [`Recurrent`]. Its state is the output and the cell.
    Lstm, 4
}

impl Recurrent for Lstm {
    type State = (Tensor, Tensor);

    fn zero_state(&self, batch: usize) -> Self::State {
        (self.zeros(batch), self.zeros(batch))
    }

    fn project(&self, x: &Tensor) -> Tensor {
        self.input.forward(x)
    }

    fn advance(&self, projected: &Tensor, (output, cell): &mut Self::State) -> Tensor {
        let [admit, keep, candidate, emit] = (projected + self.hidden.forward(output)).split(-1);
        *cell = keep.sigmoid() * &*cell + admit.sigmoid() * candidate.tanh();
        *output = emit.sigmoid() * cell.tanh();
        output.clone()
    }
}

cell! {
    /// The gated recurrent unit, used through [`Recurrent`]. Its state is the output.
    Gru, 3
}

impl Recurrent for Gru {
    type State = Tensor;

    fn zero_state(&self, batch: usize) -> Tensor {
        self.zeros(batch)
    }

    fn project(&self, x: &Tensor) -> Tensor {
        self.input.forward(x)
    }

    fn advance(&self, projected: &Tensor, output: &mut Tensor) -> Tensor {
        let ([reset, keep, new], old) =
            (projected.split(-1), self.hidden.forward(output).split::<3>(-1));
        let candidate = (new + (reset + &old[0]).sigmoid() * &old[2]).tanh();
        *output = &candidate + (keep + &old[1]).sigmoid() * (&*output - &candidate);
        output.clone()
    }
}
