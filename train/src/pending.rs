//! Results of steps that are read once they are there, so that the host never holds a device up.

use std::collections::VecDeque;

use gradlo_core::functional::type_of;
use gradlo_core::{DType, Error, ErrorKind, Result, Tensor, Tree, bf16, f16};

/// Trees in the order of their steps, each with a note.
pub(crate) struct Pending<N, T>(VecDeque<(N, T)>);

impl<N, T> Default for Pending<N, T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<N, T: Tree> Pending<N, T> {
    pub fn push(&mut self, note: N, tree: T) {
        self.0.push_back((note, tree));
    }

    /// The oldest, if it has been computed or if the caller `will_wait` for it.
    pub fn pop(&mut self, will_wait: bool) -> Option<(N, T)> {
        self.0.pop_front_if(|(_, tree)| will_wait || tree.is_ready())
    }
}

pub(crate) fn check_scalar(name: &str, x: &Tensor) -> Result<()> {
    let mistake = || format!("the value of {name} is {}, not a scalar: take its mean", type_of(x));
    if x.size() == 1 { Ok(()) } else { Err(Error::new(ErrorKind::Usage, mistake())) }
}

/// Converts on the host. A cast would queue up behind the steps that have been started.
pub(crate) fn number(x: &Tensor) -> Result<f64> {
    match x.dtype() {
        DType::F32 => x.item::<f32>().map(f64::from),
        DType::F16 => x.item::<f16>().map(f64::from),
        DType::Bf16 => x.item::<bf16>().map(f64::from),
        DType::I32 => x.item::<i32>().map(f64::from),
        DType::I64 => x.item::<i64>().map(|value| value as f64),
        _ => x.cast(DType::F64).item(),
    }
}
