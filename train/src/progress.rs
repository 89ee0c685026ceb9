//! Shows how far a run has come.

use std::io::IsTerminal;
use std::ops::Range;
use std::time::{Duration, Instant};

use gradlo_core::{Result, Tensor};
use indicatif::{FormattedDuration, ProgressBar, ProgressStyle};

use crate::pending::{Pending, check_scalar, number};

/// Shows the step, the loss, the rate and the time left on stderr: as a bar on a terminal, and
/// otherwise as a line every 10 seconds. It counts the steps that have ended, and waits for none.
///
/// ```
/// # use gradlo::{prelude::*, train::Progress};
/// let mut progress = Progress::new(0..100);
/// for _ in 0..100 {
///     progress.step(&Tensor::from(0.5))?;
/// }
/// progress.finish()?; // step 100/100, loss: 0.5000, 2815.31 steps/s, 00:00:00 left
/// # Ok::<(), gradlo::Error>(())
/// ```
pub struct Progress {
    /// The steps that have not ended.
    left: Range<usize>,
    pending: Pending<(), Tensor>,
    loss: Option<Tensor>,
    bar: Option<ProgressBar>,
    /// When it saw the first steps end, and how far they reached. The rate leaves out the
    /// compilation before that.
    first: Option<(Instant, usize)>,
    made: (Instant, usize),
    /// When it last showed something, and the step then.
    shown: (Instant, Option<usize>),
}

impl Progress {
    /// For a run that has taken `steps.start` steps already, and ends after `steps.end`.
    pub fn new(steps: Range<usize>) -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {msg}").expect("the template is valid");
        let bar = ProgressBar::new(steps.end as u64).with_style(style);
        let bar = (std::io::stderr().is_terminal() && !bar.is_hidden()).then_some(bar);
        let (now, pending) = (Instant::now(), Pending::default());
        Self {
            made: (now, steps.start),
            left: steps,
            pending,
            loss: None,
            bar,
            first: None,
            shown: (now, None),
        }
    }

    /// Notes that a step with this loss has been started. The error may be that of an earlier step.
    pub fn step(&mut self, loss: &Tensor) -> Result<()> {
        check_scalar("the loss", loss)?;
        self.pending.push((), loss.clone());
        self.advance(false)
    }

    /// Prints a line on stdout, above the bar.
    pub fn println(&self, line: impl std::fmt::Display) {
        match &self.bar {
            Some(bar) => bar.suspend(|| println!("{line}")),
            None => println!("{line}"),
        }
    }

    /// Waits for the steps, and leaves the last state on the screen.
    pub fn finish(mut self) -> Result<()> {
        // A bar would leave the cursor at the end of its line, so a plain line takes its place.
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
            self.shown.1 = None;
        }
        self.advance(true)
    }

    fn advance(&mut self, is_last: bool) -> Result<()> {
        while let Some(((), loss)) = self.pending.pop(is_last) {
            (self.loss, self.left.start) = (Some(loss), self.left.start + 1);
        }
        let (Some(loss), done) = (&self.loss, self.left.start) else { return Ok(()) };
        let first = *self.first.get_or_insert((Instant::now(), done));
        let pause =
            if self.bar.is_some() { Duration::from_millis(100) } else { Duration::from_secs(10) };
        if !(is_last || self.shown.0.elapsed() >= pause) || self.shown.1 == Some(done) {
            return Ok(());
        }
        let loss = number(loss)?;
        let (since, from) = if first.1 < done { first } else { self.made };
        let rate = (done - from) as f64 / since.elapsed().as_secs_f64();
        let left = FormattedDuration(
            Duration::try_from_secs_f64(self.left.len() as f64 / rate).unwrap_or_default(),
        );
        let is_small = loss != 0.0 && loss.abs() < 0.01;
        let loss = if is_small { format!("{loss:.2e}") } else { format!("{loss:.4}") };
        let line =
            format!("step {done}/{}, loss: {loss}, {rate:.2} steps/s, {left} left", self.left.end);
        match &self.bar {
            Some(bar) => {
                bar.set_position(done as u64);
                bar.set_message(line);
            }
            None => eprintln!("{line}"),
        }
        self.shown = (Instant::now(), Some(done));
        Ok(())
    }
}

impl std::fmt::Debug for Progress {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Progress({:?} left)", self.left)
    }
}
