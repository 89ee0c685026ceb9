//! Lets a run save before it obeys a signal.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use gradlo_core::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Notes SIGTERM and Ctrl-C, which then no longer end the process. A second Ctrl-C does.
///
/// ```
/// # use std::process::ExitCode;
/// fn main() -> gradlo::Result<ExitCode> {
///     let stop = gradlo::train::Stop::on_signals()?;
///     for _ in 0..100 {
///         // Take a step.
///         if stop.is_requested() {
///             break;
///         }
///     }
///     // Save, and wait for that.
///     Ok(stop.exit_code())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Stop {
    signal: Arc<AtomicUsize>,
}

impl Stop {
    /// Starts to listen, for the rest of the process.
    pub fn on_signals() -> Result<Self> {
        let (signal, was_interrupted) =
            (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        flag::register_conditional_default(SIGINT, was_interrupted.clone())?;
        flag::register(SIGINT, was_interrupted)?;
        for number in [SIGINT, SIGTERM] {
            flag::register_usize(number, signal.clone(), number as usize)?;
        }
        Ok(Self { signal })
    }

    /// Whether one of the signals has come.
    pub fn is_requested(&self) -> bool {
        self.signal.load(Ordering::Relaxed) != 0
    }

    /// Success, or else 128 plus the signal, so that no scheduler takes the run for finished.
    pub fn exit_code(&self) -> ExitCode {
        match self.signal.load(Ordering::Relaxed) {
            0 => ExitCode::SUCCESS,
            signal => ExitCode::from(128 + signal as u8),
        }
    }
}
