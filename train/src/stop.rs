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
    /// The signal that the processes of a job have agreed to stop for.
    agreed: Arc<AtomicUsize>,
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
        Ok(Self { signal, agreed: Arc::default() })
    }

    /// Whether one of the signals has come. In a job, all processes must ask at the same points,
    /// and all get the same answer: whether any of them has had one.
    pub fn is_requested(&self) -> bool {
        let own = self.signal.load(Ordering::Relaxed);
        let all = match gradlo_core::functional::joined_job() {
            None => vec![own],
            Some(job) => job.meet(&job.all(), "Stop::is_requested", &own).unwrap_or_else(|cause| {
                // The job then ends this process.
                job.fail(&format!("cannot go on: {cause}"));
                vec![own]
            }),
        };
        let signal = all.into_iter().max().unwrap_or(own);
        self.agreed.store(signal, Ordering::Relaxed);
        if let Some(job) = gradlo_core::functional::joined_job().filter(|_| signal != 0) {
            job.agree_on_status(128 + signal as i32);
        }
        signal != 0
    }

    /// Success, or else 128 plus the signal, so that no scheduler takes the run for finished.
    pub fn exit_code(&self) -> ExitCode {
        let is_alone = gradlo_core::functional::joined_job().is_none();
        match if is_alone { &self.signal } else { &self.agreed }.load(Ordering::Relaxed) {
            0 => ExitCode::SUCCESS,
            signal => ExitCode::from(128 + signal as u8),
        }
    }
}
