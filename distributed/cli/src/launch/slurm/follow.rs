//! Follows a submitted job: its state from `scontrol`, and its output from its file.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::batch::STARTED;
use crate::launch::interrupt;
use crate::launch::output::{self, ENDED, say};
use crate::launch::supervisor::{LOST, TERMINATED};
use crate::launch::tool::{self, Wait};

const TICK: Duration = Duration::from_millis(100);
const FINAL: [&str; 10] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
    FORGOTTEN,
];
/// Why a job would wait for ever.
const HOPELESS: [&str; 4] =
    ["BadConstraints", "PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit"];
const FORGOTTEN: &str = "unknown to Slurm";

/// What `scontrol show job` prints.
struct Description(Vec<u8>);

impl Description {
    /// `None` means to ask again later.
    fn of(id: &str) -> Option<Self> {
        match tool::call(
            tool::command("scontrol").args(["show", "job", id]),
            Wait::ToTheEnd,
            |_| Ok(()),
        ) {
            Ok(text) => Some(Self(text)),
            Err(error) => error.to_string().contains("Invalid job id").then_some(Self(Vec::new())),
        }
    }

    fn word(&self, name: &str) -> Option<String> {
        let text = String::from_utf8_lossy(&self.0);
        text.split_whitespace()
            .find_map(|word| Some(word.strip_prefix(name)?.strip_prefix('=')?.into()))
    }

    /// It has a line of its own, and may hold any character.
    fn output(&self) -> Option<PathBuf> {
        let find = |text: &[u8], part: &[u8]| text.windows(part.len()).position(|at| at == part);
        let rest = &self.0[find(&self.0, b"\n   StdOut=")? + 11..];
        Some(
            OsStr::from_bytes(
                find(rest, b"\n   ").map_or(rest.trim_ascii_end(), |end| &rest[..end]),
            )
            .into(),
        )
    }
}

pub struct Follower {
    id: String,
    ranks: usize,
    /// The output, and how much of it has been shown.
    output: Option<(PathBuf, u64)>,
    /// The ranks that have ended in the latest run, with their statuses.
    ended: Vec<(usize, u8)>,
    /// The ranks whose latest line is empty, and is held back. The script puts one before the
    /// status, so that Slurm never breaks that.
    blank: HashSet<usize>,
}

impl Follower {
    /// It must be made at once, to leave out what the output file held before.
    pub fn new(id: &str, ranks: usize) -> Self {
        let path = Description::of(id).and_then(|job| job.output());
        let output = path.map(|path| {
            let is_own = path.to_string_lossy().contains(id);
            let earlier = path.metadata().ok().filter(|_| !is_own).map_or(0, |file| file.len());
            (path, earlier)
        });
        Self { id: id.into(), ranks, output, ended: Vec::new(), blank: HashSet::new() }
    }

    /// Waits a moment for the scheduler's first word. With several partitions, that is about one.
    pub fn check_can_start(&self) -> anyhow::Result<()> {
        for _ in 0..20 {
            let Some(job) = Description::of(&self.id) else { break };
            let [state, reason, partition] =
                ["JobState", "Reason", "Partition"].map(|name| job.word(name).unwrap_or_default());
            anyhow::ensure!(
                !HOPELESS.contains(&&reason[..]) || partition.contains(','),
                "the job asks for more than the partition {partition} has or allows ({reason})"
            );
            if state != "PENDING" || reason != "None" || interrupt::pause(3 * TICK).is_err() {
                break;
            }
        }
        Ok(())
    }

    /// Returns the status of each rank in the order of their ends, and whether the job was
    /// cancelled. Until then it may be requeued, so no end is final.
    pub fn run(mut self) -> (Vec<(usize, u8)>, bool) {
        let (mut shown, mut changed) = (String::new(), Instant::now());
        let (state, job) = loop {
            if let Some(job) = Description::of(&self.id) {
                self.output = self.output.take().or_else(|| Some((job.output()?, 0)));
                let state = job.word("JobState").unwrap_or(FORGOTTEN.into());
                if FINAL.contains(&&state[..]) {
                    break (state, job);
                }
                let detail =
                    if state == "RUNNING" { job.word("NodeList") } else { job.word("Reason") };
                let detail = detail.filter(|it| it != "None").map(|it| format!(" ({it})"));
                let now = format!("{state}{}", detail.unwrap_or_default());
                if now != shown && state != "COMPLETING" {
                    say(format_args!("job {} is {now}", self.id));
                    (shown, changed) = (now, Instant::now());
                }
            }
            // The controller serves everyone, so a quiet job asks rarely.
            let (asked, ended) = (Instant::now(), self.ended.len());
            while asked.elapsed() < (changed.elapsed() / 10).clamp(5 * TICK, 100 * TICK) {
                std::thread::sleep(TICK);
                self.show_output();
                if self.ended.len() != ended {
                    changed = Instant::now();
                }
            }
        };
        // A shared file system may be behind.
        for _ in 0..20 {
            self.show_output();
            if self.ended.len() < self.ranks {
                std::thread::sleep(TICK);
            }
        }
        let code = job.word("ExitCode").and_then(|code| code.split(':').next()?.parse().ok());
        let others = match &state[..] {
            "COMPLETED" => 0,
            "CANCELLED" | "TIMEOUT" | "PREEMPTED" | "DEADLINE" => TERMINATED,
            _ => code.filter(|&code| code != 0).unwrap_or(LOST),
        };
        if others != 0 {
            say(format_args!("job {} is {state}", self.id));
        }
        if let Some((path, _)) =
            self.output.as_ref().filter(|(path, _)| !path.exists() && state != "CANCELLED")
        {
            say(format_args!(
                "its output {} is not there: the folder must exist, on all nodes too",
                path.display()
            ));
        }
        if self.ended.len() == self.ranks
            && self.ended.iter().all(|ended| ended.1 == 0)
            && state == "FAILED"
        {
            self.ended.clear();
        }
        let silent =
            (0..self.ranks).filter(|rank| !self.ended.iter().any(|ended| ended.0 == *rank));
        let silent: Vec<_> = silent.map(|rank| (rank, others)).collect();
        ([self.ended, silent].concat(), state == "CANCELLED")
    }

    /// Opening the file anew makes NFS look for changes.
    fn show_output(&mut self) {
        let Some((path, mut place)) = self.output.clone() else { return };
        let Ok(mut file) = File::open(&path) else { return };
        if file.metadata().is_ok_and(|file| file.len() < place) {
            place = 0;
        }
        let _ = file.seek(SeekFrom::Start(place));
        let (mut file, mut line) = (BufReader::new(file), Vec::new());
        while file.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
            place += line.len() as u64;
            self.show(&line[..line.len() - 1]);
            line.clear();
        }
        self.output = Some((path, place));
    }

    /// srun labels a rank's lines as in ` 7: text`.
    fn show(&mut self, line: &[u8]) {
        let labelled = line.iter().position(|byte| *byte == b':').and_then(|at| {
            let rank: usize = str::from_utf8(&line[..at]).ok()?.trim_start().parse().ok()?;
            Some((rank, line[at..].strip_prefix(b": ")?)).filter(|_| rank < self.ranks)
        });
        match labelled {
            Some((rank, text)) => {
                if self.blank.remove(&rank) && !text.starts_with(ENDED.as_bytes()) {
                    output::show(rank, b"", std::io::stdout());
                }
                if text.is_empty() {
                    self.blank.insert(rank);
                } else if let Some(status) = output::show_or_status(rank, text, std::io::stdout()) {
                    self.ended.retain(|ended| ended.0 != rank);
                    self.ended.push((rank, status));
                }
            }
            None if line == STARTED.as_bytes() => self.ended.clear(),
            None => say(String::from_utf8_lossy(line)),
        }
    }
}
