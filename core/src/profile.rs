//! Where the time of some calls goes.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::Result;
use crate::cache::lock;

/// Where several things happen at once, the time counts for the last of these kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// The host's work, which starts by waiting for a run.
    Copy,
    /// From the call of a program until its results are ready.
    Run,
    /// Waiting for other processes.
    Waiting,
    Host,
    Kernel,
}

#[derive(Clone, Debug)]
struct Event {
    kind: Kind,
    name: String,
    thread: usize,
    times: [Instant; 2],
}

static PROFILES: AtomicUsize = AtomicUsize::new(0);
static OPEN_RUNS: AtomicUsize = AtomicUsize::new(0);
static EVENTS: Mutex<Vec<Event>> = Mutex::new(Vec::new());

/// Times what happens while it lives, if a profile is being taken.
pub(crate) struct Timed(Option<Event>);

impl Timed {
    pub fn start(kind: Kind, name: impl FnOnce() -> String) -> Self {
        static THREADS: AtomicUsize = AtomicUsize::new(1);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Ordering::Relaxed));
        Self((PROFILES.load(Ordering::Relaxed) > 0).then(|| {
            OPEN_RUNS.fetch_add(usize::from(kind == Kind::Run), Ordering::Relaxed);
            Event { kind, name: name(), thread: THREAD.with(|id| *id), times: [Instant::now(); 2] }
        }))
    }
}

impl Drop for Timed {
    fn drop(&mut self) {
        let Some(mut event) = self.0.take() else { return };
        event.times[1] = Instant::now();
        let (mut events, is_run) = (lock(&EVENTS), event.kind == Kind::Run);
        events.extend((PROFILES.load(Ordering::Relaxed) > 0).then_some(event));
        OPEN_RUNS.fetch_sub(is_run.into(), Ordering::Release);
    }
}

/// Runs `body`, waits for the runs that it started, and says where the time went. That covers all
/// threads of this process. Take one step before it, unless you want to see compiling.
///
/// ```
/// # use gradlo::prelude::*;
/// let x = Rng::new(0).normal([256, 256]);
/// let (_, profile) = gradlo::profile(|| x.matmul(&x).softmax(-1));
/// println!("{profile}");
/// # let folder = tempfile::tempdir().unwrap();
/// profile.save_trace(folder.path().join("trace.json"))?; // for Perfetto
/// # Ok::<(), gradlo::Error>(())
/// ```
pub fn profile<T>(body: impl FnOnce() -> T) -> (T, Profile) {
    struct Taking;
    impl Drop for Taking {
        fn drop(&mut self) {
            let mut events = lock(&EVENTS);
            if PROFILES.fetch_sub(1, Ordering::Relaxed) == 1 {
                *events = Vec::new();
            }
        }
    }
    PROFILES.fetch_add(1, Ordering::Relaxed);
    let (_taking, start) = (Taking, Instant::now());
    let result = body();
    // Other threads may go on starting runs, so it waits only for as many as have started by now.
    let count = |events: &[Event]| events.iter().filter(|event| event.kind == Kind::Run).count();
    let (runs, returned) = {
        let events = lock(&EVENTS);
        (count(&events) + OPEN_RUNS.load(Ordering::Acquire), Instant::now())
    };
    while count(&lock(&EVENTS)) < runs {
        std::thread::sleep(Duration::from_micros(200));
    }
    let events: Vec<_> =
        lock(&EVENTS).iter().filter(|event| event.times[0] >= start).cloned().collect();
    let end = events.iter().map(|event| event.times[1]).fold(returned, Instant::max);
    (result, Profile { events, times: [start, end] })
}

/// What [`profile`] has seen. It prints as a table, with the largest share first.
///
/// Each of gradlo's CPU kernels and each [`Kernel`](crate::Kernel) has a row for each shape. XLA
/// does not report the parts of its own code, so those are one row, as is all work on an
/// accelerator. The rows add up to the time on the clock: kernels that run at once share theirs.
#[derive(Clone, Debug)]
pub struct Profile {
    events: Vec<Event>,
    times: [Instant; 2],
}

/// A row of a [`Profile`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ProfileRow<'a> {
    /// What took the time.
    pub name: &'a str,
    /// How often it was called.
    pub calls: usize,
    /// Its share of the time on the clock.
    pub time: Duration,
}

impl Profile {
    /// The rows of the table.
    pub fn rows(&self) -> Vec<ProfileRow<'_>> {
        let mut rows: HashMap<&str, (usize, Duration)> = HashMap::new();
        let mut moments = vec![(self.times[1], None)];
        for (index, event) in self.events.iter().enumerate() {
            rows.entry(&event.name).or_default().0 += 1;
            moments.extend(event.times.map(|time| (time, Some((event.kind, index)))));
        }
        moments.sort_unstable();
        let (mut active, mut before) = (BTreeSet::<(Kind, usize)>::new(), self.times[0]);
        for (time, changed) in moments {
            let passed = time - std::mem::replace(&mut before, time);
            if let Some(&(kind, _)) = active.last() {
                let sharing = active.range((kind, 0)..);
                let share = passed / sharing.clone().count() as u32;
                sharing
                    .for_each(|&(_, at)| rows.entry(&self.events[at].name).or_default().1 += share);
            } else {
                rows.entry("the host, while nothing runs").or_default().1 += passed;
            }
            if let Some(event) = changed.filter(|event| !active.remove(event)) {
                active.insert(event);
            }
        }
        let mut rows: Vec<_> = rows
            .into_iter()
            .map(|(name, (calls, time))| ProfileRow { name, calls, time })
            .collect();
        rows.sort_by_key(|row| (std::cmp::Reverse(row.time), row.name));
        rows
    }

    /// Writes each event to a file in the Trace Event Format, which Perfetto opens.
    pub fn save_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let micros = |time: Instant| (time - self.times[0]).as_secs_f64() * 1e6;
        let events = self.events.iter().enumerate().flat_map(|(id, Event { kind, name, thread, times })| {
            let ([start, end], category) = (times.map(micros), format!("{kind:?}").to_lowercase());
            // Runs overlap without nesting, which the format allows only to asynchronous events.
            match kind {
                Kind::Run => [("b", start), ("e", end)]
                    .map(|(phase, at)| json!({"name": "run", "cat": category, "ph": phase, "id": id, "ts": at, "pid": 1, "tid": thread}))
                    .into(),
                _ => vec![json!({"name": name, "cat": category, "ph": "X", "ts": start, "dur": end - start, "pid": 1, "tid": thread})],
            }
        });
        let (path, text) =
            (path.as_ref(), json!({"traceEvents": Vec::from_iter(events)}).to_string());
        std::fs::write(path, text).map_err(|error| crate::bytes::unwritable(path, error))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let total = (self.times[1] - self.times[0]).as_secs_f64();
        writeln!(f, " share         ms    calls")?;
        for ProfileRow { name, calls, time } in self.rows() {
            let (seconds, calls) =
                (time.as_secs_f64(), if calls > 0 { calls.to_string() } else { String::new() });
            writeln!(
                f,
                "{:5.1}% {:10.3} {calls:>8}  {name}",
                100.0 * seconds / total,
                1e3 * seconds
            )?;
        }
        write!(f, "100.0% {:10.3}", 1e3 * total)
    }
}
