//! Runs the ranks of a job, and ends them all when one fails.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Context;
use gradlo_job::ENDED_BY_PEER;
use rustix::process::Signal;
use signal_hook::iterator::Signals;

use super::{keeper, output};

/// After a failure the others have this long to end by themselves, with their own messages. Then
/// they get SIGTERM, and as long again.
const GRACE: Duration = Duration::from_secs(2);

enum Event {
    Signal(i32),
    Ended { rank: usize, code: u8 },
}

/// Each command is a [keeper](super::keeper). Returns the status of the rank that failed first.
pub fn run(ranks: impl Iterator<Item = Command>) -> anyhow::Result<u8> {
    keeper::adopt_orphans()?;
    let (mut signals, (sender, events)) =
        (Signals::new(keeper::FORWARDED.map(Signal::as_raw))?, mpsc::channel());
    let (mut orders, mut relays) = (Vec::new(), Vec::new());
    for (rank, mut command) in ranks.enumerate() {
        // In a group of its own it gets the terminal's Ctrl-C once, from here.
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot start process {rank}"))?;
        orders.extend(child.stdin.take());
        relays.extend(child.stdout.take().map(|from| output::relay(rank, from, std::io::stdout())));
        relays.extend(child.stderr.take().map(|from| output::relay(rank, from, std::io::stderr())));
        let sender = sender.clone();
        std::thread::spawn(move || {
            sender.send(Event::Ended { rank, code: child.wait().map_or(1, keeper::code) })
        });
    }
    std::thread::spawn(move || signals.forever().try_for_each(|at| sender.send(Event::Signal(at))));
    let failure = watch(&events, orders);
    keeper::end_descendants();
    relays.into_iter().for_each(|relay| _ = relay.join());
    let Some((rank, code)) = failure else { return Ok(0) };
    let signal = signal_hook::low_level::signal_name(i32::from(code) - 128);
    let how = signal.map(|name| format!(" ({name})")).unwrap_or_default();
    let _ = match code {
        ENDED_BY_PEER => {
            writeln!(std::io::stderr(), "gradlo: the job has failed, with status {code}")
        }
        _ => {
            writeln!(std::io::stderr(), "gradlo: process {rank} has ended with status {code}{how}")
        }
    };
    Ok(code)
}

/// Waits for all ranks, and returns the one to blame with its status.
fn watch(events: &Receiver<Event>, mut orders: Vec<ChildStdin>) -> Option<(usize, u8)> {
    let (mut left, mut failure, mut next, mut is_ending) =
        (orders.len(), None, None::<Instant>, false);
    let tell = |orders: &mut [ChildStdin], signal: i32| {
        orders.iter_mut().for_each(|order| _ = order.write_all(&[signal as u8]));
    };
    // A second Ctrl-C kills them.
    let mut was_interrupted = false;
    while left > 0 {
        match events.recv_timeout(
            next.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now())),
        ) {
            Ok(Event::Signal(signal)) => {
                if signal == Signal::INT.as_raw() && std::mem::replace(&mut was_interrupted, true) {
                    orders.clear();
                }
                tell(&mut orders, signal);
            }
            Ok(Event::Ended { rank, code }) => {
                left -= 1;
                // One that has ended for another's sake is not to blame.
                let is_news = failure.is_none_or(|(_, first)| first == ENDED_BY_PEER && !is_ending);
                if code != 0 && is_news {
                    failure = Some((rank, code));
                    next.get_or_insert(Instant::now() + GRACE);
                }
            }
            Err(RecvTimeoutError::Timeout) if !is_ending => {
                tell(&mut orders, Signal::TERM.as_raw());
                (is_ending, next) = (true, Some(Instant::now() + GRACE));
            }
            Err(_) => (orders, next) = (Vec::new(), None),
        }
    }
    failure
}
