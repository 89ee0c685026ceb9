//! Runs a job on any back end: ends all ranks when one fails, passes signals on, and starts the job
//! again.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use gradlo_job::ENDED_BY_PEER;
use rustix::process::Signal;

use super::interrupt::{self, Interrupted};
use super::output::say;

/// After a failure the others have this long to end by themselves, with their own messages. Then
/// they get SIGTERM, and as long again.
pub const GRACE: Duration = Duration::from_secs(2);
/// The status of a rank whose host has gone, as `ssh` gives it.
pub const LOST: u8 = 255;
pub const TERMINATED: u8 = 128 + 15;
const KILLED: u8 = 128 + 9;

/// A way to start the ranks of a job.
pub trait Backend {
    /// Starts all ranks or none, and returns their number. Each must get one [`Ends::report`],
    /// after its last output.
    fn start(&mut self, restarts: usize, ends: Ends) -> anyhow::Result<usize>;

    /// Passes a signal to the ranks that still run.
    fn signal(&mut self, signal: Signal);

    /// Clears up after all have ended. It is an error if the job must not be started again.
    fn finish(&mut self) -> anyhow::Result<()> {
        Ok(())
    }

    /// Whether a job with these statuses has lost its machines, and this back end can get new ones.
    /// That does not count as a failure.
    fn was_preempted(&mut self, _statuses: &[u8]) -> anyhow::Result<bool> {
        Ok(false)
    }

    /// How to find a job that can go on without its launcher.
    fn unattended(&self) -> Option<String> {
        None
    }
}

/// Takes the status of each rank.
#[derive(Clone)]
pub struct Ends {
    sender: Sender<Event>,
    restarts: usize,
}

impl Ends {
    pub fn report(&self, rank: usize, code: u8) {
        let _ = self.sender.send(Event::Ended { restarts: self.restarts, rank, code });
    }
}

enum Event {
    Signal(Signal),
    Ended { restarts: usize, rank: usize, code: u8 },
}

#[derive(Default)]
struct Outcome {
    /// The rank to blame, and its status.
    failure: Option<(usize, u8)>,
    statuses: Vec<u8>,
}

/// Returns the status of the rank that failed first, in the last run.
pub fn run(backend: &mut dyn Backend, max_restarts: usize) -> anyhow::Result<u8> {
    let (sender, events) = mpsc::channel();
    let ends = sender.clone();
    interrupt::listen(move |signal| _ = sender.send(Event::Signal(signal)))?;
    let (mut restarts, mut failures) = (0, 0);
    loop {
        // A host that is being taken away may still answer when the job starts again.
        let may_try_again = restarts > 0 && failures < max_restarts;
        let was_preempted = match backend.start(restarts, Ends { sender: ends.clone(), restarts }) {
            Err(error) if may_try_again && interrupt::check().is_ok() => {
                say(format_args!("{error:#}"));
                false
            }
            started => {
                let Outcome { failure, statuses } = watch(backend, &events, started?, restarts)?;
                let finished = backend.finish();
                let Some((rank, code)) = failure else { return Ok(0) };
                say(blame(rank, code));
                if interrupt::check().is_err() {
                    return Ok(code);
                }
                let was_preempted = finished.and_then(|()| backend.was_preempted(&statuses));
                match was_preempted.inspect_err(|error| say(format_args!("{error:#}"))) {
                    Ok(was_preempted) if was_preempted || failures < max_restarts => was_preempted,
                    _ => return Ok(code),
                }
            }
        };
        if !was_preempted {
            failures += 1;
            say(format_args!("starting the job again ({failures} of {max_restarts})"));
        }
        interrupt::pause(Duration::from_secs(1))?;
        restarts += 1;
    }
}

fn blame(rank: usize, code: u8) -> String {
    let signal = signal_hook::low_level::signal_name(i32::from(code) - 128);
    let how = signal.map(|name| format!(" ({name})")).unwrap_or_default();
    match code {
        ENDED_BY_PEER => format!("the job has failed, with status {code}"),
        _ => format!("process {rank} has ended with status {code}{how}"),
    }
}

/// Waits for all ranks. A second Ctrl-C kills them, and a third waits no longer.
fn watch(
    backend: &mut dyn Backend,
    events: &Receiver<Event>,
    ranks: usize,
    run: usize,
) -> anyhow::Result<Outcome> {
    let (mut outcome, mut next, mut is_ending) = (Outcome::default(), None::<Instant>, false);
    let (mut interrupts, mut has_killed) = (0, false);
    while outcome.statuses.len() < ranks {
        match events.recv_timeout(
            next.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now())),
        ) {
            Ok(Event::Signal(signal)) => {
                interrupts += usize::from(signal == Signal::INT);
                let unattended = backend.unattended().filter(|_| signal == Signal::HUP);
                let unended = (interrupts > 2).then(|| "the job may still be running".into());
                if let Some(state) = unattended.or(unended) {
                    return Err(anyhow::Error::new(Interrupted(signal.as_raw())).context(state));
                }
                has_killed |= interrupts > 1;
                backend.signal(if interrupts > 1 { Signal::KILL } else { signal });
            }
            // It is left from a start that has failed.
            Ok(Event::Ended { restarts, .. }) if restarts != run => {}
            Ok(Event::Ended { rank, code, .. }) => {
                outcome.statuses.push(code);
                // One that has ended for another's sake is not to blame.
                let is_ours = (is_ending && code == TERMINATED) || (has_killed && code == KILLED);
                let is_news =
                    outcome.failure.is_none_or(|(_, first)| first == ENDED_BY_PEER && !is_ours);
                if code != 0 && is_news {
                    next = next.or(outcome.failure.is_none().then(|| Instant::now() + GRACE));
                    outcome.failure = Some((rank, code));
                }
            }
            Err(RecvTimeoutError::Timeout) if !is_ending => {
                backend.signal(Signal::TERM);
                (is_ending, next) = (true, Some(Instant::now() + GRACE));
            }
            Err(_) => {
                backend.signal(Signal::KILL);
                (has_killed, next) = (true, None);
            }
        }
    }
    Ok(outcome)
}
