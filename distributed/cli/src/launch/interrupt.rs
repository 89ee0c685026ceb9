//! The launcher's own signals, and waits that they break off.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use signal_hook::iterator::Signals;

/// What a launcher passes on to its ranks.
pub const FORWARDED: [Signal; 6] =
    [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

/// The signal that has asked the launcher to end, or 0.
static ENDING: AtomicI32 = AtomicI32::new(0);
static IS_CLEARING_UP: AtomicBool = AtomicBool::new(false);

/// The error of work that this signal has broken off.
#[derive(Debug)]
pub struct Interrupted(pub i32);

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "stopped by {}",
            signal_hook::low_level::signal_name(self.0).unwrap_or("a signal")
        )
    }
}

impl std::error::Error for Interrupted {}

/// From now on these signals go to `forward`, and no longer end the process.
pub fn listen(mut forward: impl FnMut(Signal) + Send + 'static) -> std::io::Result<()> {
    let heeded = FORWARDED.into_iter().filter(|&signal| signal != Signal::HUP || !is_under_nohup());
    let mut signals = Signals::new(heeded.map(Signal::as_raw))?;
    std::thread::spawn(move || {
        for signal in signals.forever().filter_map(Signal::from_named_raw) {
            let is_ending = !IS_CLEARING_UP.load(SeqCst) && !is_users(signal);
            if is_ending || signal == Signal::INT {
                ENDING.store(signal.as_raw(), SeqCst);
            }
            forward(signal);
        }
    });
    Ok(())
}

/// Whether a signal means only what the program makes of it.
pub fn is_users(signal: Signal) -> bool {
    [Signal::USR1, Signal::USR2].contains(&signal)
}

/// SIGHUP is the lowest bit of the ignored signals.
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & 1 == 1)
}

/// Forgets the signals so far. Only a new Ctrl-C breaks off what follows.
#[cfg(feature = "tpu")]
pub fn clear_up() {
    IS_CLEARING_UP.store(true, SeqCst);
    ENDING.store(0, SeqCst);
}

pub fn check() -> Result<(), Interrupted> {
    match ENDING.load(SeqCst) {
        0 => Ok(()),
        signal => Err(Interrupted(signal)),
    }
}

pub fn pause(time: Duration) -> Result<(), Interrupted> {
    let start = Instant::now();
    while check().is_ok() && start.elapsed() < time {
        std::thread::sleep(time.min(Duration::from_millis(50)));
    }
    check()
}
