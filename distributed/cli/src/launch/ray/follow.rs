//! Follows the jobs of a run, one for each rank: their output and their ends.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::api::{self, Api, Job, Node};
use crate::launch::output::{self, say};
use crate::launch::supervisor::{Ends, LOST, TERMINATED};

pub const TICK: Duration = Duration::from_millis(250);
/// How long the dashboard may be out of reach.
const PATIENCE: Duration = Duration::from_secs(300);
/// A rank's own output follows this line, which it prints once its gate is open. Until then Ray
/// writes to the log too, even after it has started the rank.
pub const STARTED: &str = "gradlo: started";

#[derive(Clone)]
pub struct Rank {
    pub index: usize,
    pub id: String,
    pub node: Node,
}

/// A place in a log: its bytes so far without the ends of lines, and the empty lines since the last
/// of those. The tail and the file agree on the first, though not always on where lines end.
type Place = (usize, usize);

/// Shows each line of a log once, however often it is read from its start.
#[derive(Default)]
struct Log {
    shown: Place,
    has_started: bool,
    is_closed: bool,
}

impl Log {
    /// Takes the line at a reader's place, and moves that on. Returns what is to be shown of it.
    fn take<'a>(&mut self, place: &mut Place, line: &'a [u8]) -> Option<&'a [u8]> {
        let start = place.0;
        *place = if line.is_empty() { (start, place.1 + 1) } else { (start + line.len(), 0) };
        if *place <= self.shown || self.is_closed {
            return None;
        }
        let new = self.has_started.then(|| &line[self.shown.0.saturating_sub(start)..]);
        self.shown = *place;
        self.has_started |= line == STARTED.as_bytes();
        new
    }

    fn offer(&mut self, rank: usize, place: &mut Place, line: &[u8]) {
        if let Some(new) = self.take(place, line) {
            output::show(rank, new, std::io::stdout());
        }
    }
}

/// Reports the end of each rank. Returns the jobs that were stopped, or given up.
pub fn follow(api: &Api, ranks: Vec<Rank>, ends: &Ends) -> Vec<String> {
    let mut running: Vec<_> =
        ranks.into_iter().map(|rank| (rank, Arc::<Mutex<Log>>::default())).collect();
    for (rank, log) in running.clone() {
        let api = api.clone();
        std::thread::spawn(move || tail(&api, &rank, &log));
    }
    let (mut stopped, mut heard) = (Vec::new(), Instant::now());
    while !running.is_empty() {
        std::thread::sleep(TICK + TICK * running.len() as u32 / 16);
        for (rank, log) in std::mem::take(&mut running) {
            let job = match api.job(&rank.id) {
                Err(error) if api::is_absent(&error) || heard.elapsed() > PATIENCE => {
                    say(format_args!(
                        "cannot follow the job {}, which may still be running: {error:#}",
                        rank.id
                    ));
                    stopped.push(rank.id);
                    ends.report(rank.index, LOST);
                    continue;
                }
                job => job.inspect(|_| heard = Instant::now()).ok(),
            };
            match job.filter(Job::has_ended) {
                Some(job) => {
                    ends.report(rank.index, close(api, &rank, &job, &log));
                    stopped.extend((job.status == "STOPPED").then_some(rank.id));
                }
                None => running.push((rank, log)),
            }
        }
    }
    stopped
}

/// A lost node takes its log along, so that is read as it grows.
fn tail(api: &Api, rank: &Rank, log: &Mutex<Log>) {
    let (lock, mut pause) = (|| log.lock().expect("none panics"), TICK);
    while !lock().is_closed {
        let (mut place, mut line) = ((0, 0), String::new());
        for text in api.tail(&rank.id).into_iter().flatten() {
            for part in text.split_inclusive('\n') {
                line += part;
                if line.ends_with('\n') {
                    lock().offer(rank.index, &mut place, &line.as_bytes()[..line.len() - 1]);
                    line.clear();
                }
            }
        }
        pause = (2 * pause).min(PATIENCE / 10);
        std::thread::sleep(pause);
    }
}

/// Shows the rest of the log, and returns the status. The rest comes from the file, since the tail
/// lags, and breaks off at bytes that are not UTF-8.
fn close(api: &Api, rank: &Rank, job: &Job, log: &Mutex<Log>) -> u8 {
    let Rank { index, id, node } = rank;
    let status = match job.driver_exit_code {
        Some(code) => (if code < 0 { 128 - code } else { code }) as u8,
        None if job.status == "STOPPED" => TERMINATED,
        None => LOST,
    };
    let mut log = log.lock().expect("none panics");
    let path = format!(
        "/api/v0/logs/file?node_id={}&filename=job-driver-{id}.log&lines=-1&timeout=20",
        node.node_id
    );
    match api.call("GET", &path, b"") {
        Ok(file) => {
            // The tail has Python's lines, which also end at a carriage return.
            let mut place = (0, 0);
            for line in output::lines(file) {
                let parts = line.strip_suffix(b"\r").unwrap_or(&line).split(|byte| *byte == b'\r');
                parts.for_each(|part| log.offer(*index, &mut place, part));
            }
        }
        Err(error) if status != LOST => {
            say(format_args!("the output of process {index} may lack its end: {error:#}"))
        }
        Err(_) => {}
    }
    log.is_closed = true;
    if job.driver_exit_code.is_none() && status == LOST {
        let cause = job.message.as_ref().and_then(|text| text.lines().next()).unwrap_or_default();
        say(format_args!("process {index} on {} is lost: {cause}", node.node_ip));
    }
    status
}

#[test]
fn the_lines_of_ray_are_not_shown_and_those_of_the_rank_are_once() {
    let lines = ["gradlo: waiting on x86_64", "Running entrypoint for job", STARTED, "a", "", "b"];
    let (mut log, mut shown) = (Log::default(), Vec::new());
    for read in [&lines[..4], &lines] {
        let mut place = (0, 0);
        shown.extend(read.iter().filter_map(|line| log.take(&mut place, line.as_bytes())));
    }
    assert_eq!(shown, ["a", "", "b"].map(str::as_bytes));
}
