//! Runs gradlo and its peers in turn, so that a busy machine slows all of them alike.

use std::io::{BufRead, BufReader};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, ensure};
use clap::ValueEnum;

use crate::peers::Peer;
use crate::report::{Report, median};
use crate::workloads::{Sizes, Workload};

/// The workload, batch and devices of each standard row.
const ROWS: [(Workload, usize, usize); 11] = [
    (Workload::Mlp, 20_000, 8),
    (Workload::Mlp, 0, 8),
    (Workload::Cnn, 0, 8),
    (Workload::Gpt, 0, 8),
    (Workload::Psum, 0, 8),
    (Workload::Mlp, 20_000, 1),
    (Workload::Mlp, 0, 1),
    (Workload::Cnn, 0, 1),
    (Workload::Resnet18, 0, 1),
    (Workload::Gpt, 0, 1),
    (Workload::Eager, 0, 1),
];

#[derive(clap::Args)]
pub struct Comparison {
    /// One workload, with the sizes below. Without it: the standard rows, and the time to start
    workload: Option<Workload>,
    #[command(flatten)]
    sizes: Sizes,
    /// How often each is run
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// PyTorch has no virtual devices, and is installed only for a row on one device
    #[arg(long, value_delimiter = ',', default_value = "jax,torch")]
    peers: Vec<Peer>,
    /// The Python, 3.12 or later, to install the peers with
    #[arg(long)]
    python: Option<PathBuf>,
    /// Install nothing, and run the peers that this Python has
    #[arg(long, requires = "python")]
    installed: bool,
}

/// Makes the command of one round.
type Contender<'a> = Box<dyn Fn() -> anyhow::Result<Command> + 'a>;

impl Comparison {
    pub fn run(&self) -> anyhow::Result<()> {
        println!("| Workload | Peer | ms | Peak MB | gradlo is faster by |\n|---|---|---|---|---|");
        if self.workload == Some(Workload::Op) && self.sizes.op.is_none() {
            return self.operations();
        }
        if let Some(workload) = self.workload {
            return self.steps(workload, &self.sizes);
        }
        let sizes = |batch, devices| Sizes {
            batch: NonZeroUsize::new(batch),
            devices,
            ..self.sizes.clone()
        };
        let devices = if self.sizes.platform == "cpu" { 8 } else { self.sizes.devices };
        for &(workload, batch, count) in ROWS.iter().filter(|row| row.2 == 1 || row.2 == devices) {
            self.steps(workload, &sizes(batch, count))?;
        }
        match self.peers.contains(&Peer::Jax) {
            true => self.starts(&arguments(Workload::Mlp, &sizes(0, devices))),
            false => Ok(()),
        }
    }

    fn operations(&self) -> anyhow::Result<()> {
        let batches = self.sizes.batch.map_or(vec![5, 600], |batch| vec![batch.get()]);
        for (name, ..) in crate::operations::ROWS {
            for &batch in &batches {
                let (op, batch) = (Some(name.to_string()), NonZeroUsize::new(batch));
                self.steps(Workload::Op, &Sizes { op, batch, ..self.sizes.clone() })?;
            }
        }
        Ok(())
    }

    fn peer(&self, peer: Peer) -> Command {
        peer.command(self.python.as_deref().filter(|_| self.installed))
    }

    fn steps(&self, workload: Workload, sizes: &Sizes) -> anyhow::Result<()> {
        let mut contenders: Vec<Contender> = vec![Box::new(ours)];
        for &peer in &self.peers {
            let variants: &[&[&str]] = match (peer, workload, sizes.devices) {
                (Peer::Jax, Workload::Decode, _) => continue,
                (Peer::Jax, ..) | (Peer::Torch, Workload::Eager | Workload::Decode, 1) => &[&[]],
                (
                    Peer::Torch,
                    Workload::Mlp | Workload::Cnn | Workload::Resnet18 | Workload::Gpt,
                    1,
                ) => &[&[], &["--compile"]],
                (Peer::Torch, ..) => continue,
            };
            if !self.installed {
                peer.install(self.python.as_deref())?;
            }
            contenders.extend(
                variants
                    .iter()
                    .map(|&flags| Box::new(move || Ok(with(self.peer(peer), flags))) as _),
            );
        }
        let arguments = arguments(workload, sizes);
        let rounds = self.rounds(&contenders, &arguments, sizes.seconds)?;
        print(&format!("`{arguments}`"), &rounds, |(report, _)| report.median_ms);
        Ok(())
    }

    /// From the start of the process to the end of its first step.
    fn starts(&self, arguments: &str) -> anyhow::Result<()> {
        // The cold runs get the plugin from a cache of their own, and empty only its programs.
        let cache = tempfile::tempdir()?;
        let (programs, jax) = (cache.path().join("programs"), cache.path().join("jax"));
        for (label, cold) in [("warm", false), ("empty", true)] {
            let prepare = |folder: &Path| {
                if cold && folder.exists() { std::fs::remove_dir_all(folder) } else { Ok(()) }
            };
            let contenders: [Contender; 2] = [
                Box::new(|| {
                    prepare(&programs)?;
                    let mut command = ours()?;
                    command.env("GRADLO_CACHE_DIR", cache.path());
                    Ok(command)
                }),
                Box::new(|| {
                    prepare(&jax)?;
                    Ok(with(self.peer(Peer::Jax), &["--cache", &jax.to_string_lossy()]))
                }),
            ];
            contenders
                .iter()
                .try_for_each(|contender| run(contender, 1, arguments, 0.0).map(drop))?;
            let rounds = self.rounds(&contenders, arguments, 0.0)?;
            print(
                &format!("Start of `{arguments}`, {label} cache"),
                &rounds,
                |&(_, elapsed_ms)| elapsed_ms,
            );
        }
        Ok(())
    }

    /// The runs of each contender.
    fn rounds(
        &self,
        contenders: &[Contender],
        arguments: &str,
        seconds: f64,
    ) -> anyhow::Result<Vec<Vec<Run>>> {
        let mut runs: Vec<_> = contenders.iter().map(|_| Vec::new()).collect();
        for _ in 0..self.rounds.get() {
            for (contender, runs) in contenders.iter().zip(&mut runs) {
                runs.push(run(contender, self.sizes.processes.get(), arguments, seconds)?);
            }
        }
        Ok(runs)
    }
}

fn ours() -> anyhow::Result<Command> {
    Ok(with(Command::new(std::env::current_exe()?), &["time"]))
}

fn with(mut command: Command, arguments: &[&str]) -> Command {
    command.args(arguments);
    command
}

fn arguments(workload: Workload, sizes: &Sizes) -> String {
    let devices = NonZeroUsize::new(sizes.devices).filter(|count| count.get() > 1);
    let options = [
        ("batch", sizes.batch),
        ("width", sizes.width),
        ("seq", sizes.seq),
        ("devices", devices),
        ("processes", Some(sizes.processes).filter(|count| count.get() > 1)),
    ];
    let options =
        options.into_iter().filter_map(|(name, value)| Some(format!(" --{name} {}", value?)));
    workload
        .to_possible_value()
        .map(|name| name.get_name().to_string())
        .into_iter()
        .chain(sizes.op.iter().map(|op| format!(" --op {op}")))
        .chain(sizes.model.iter().map(|model| format!(" --model {model}")))
        .chain(options)
        .chain((sizes.platform != "cpu").then(|| format!(" --platform {}", sizes.platform)))
        .collect()
}

/// A report, and the milliseconds from the start of its process until it came.
type Run = (Report, f64);

/// Of several processes, the first one's report counts.
fn run(
    contender: &Contender,
    processes: usize,
    arguments: &str,
    seconds: f64,
) -> anyhow::Result<Run> {
    let coordinator = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let mut commands = (0..processes).map(|_| contender()).collect::<anyhow::Result<Vec<_>>>()?;
    let (start, mut line, mut children) = (Instant::now(), String::new(), Vec::new());
    for (index, command) in commands.iter_mut().enumerate() {
        command
            .args(arguments.split(' '))
            .args(["--seconds", &seconds.to_string()])
            .stdout(Stdio::piped());
        command
            .env("GRADLO_PROCESS_INDEX", index.to_string())
            .env("GRADLO_PROCESS_COUNT", processes.to_string());
        let child = command.env("GRADLO_COORDINATOR", &coordinator).spawn();
        children.push(child.with_context(|| format!("cannot run {command:?}"))?);
    }
    // Gloo prints lines of its own.
    let mut stdout = BufReader::new(children[0].stdout.take().expect("it is piped"));
    while !line.starts_with('{') && {
        line.clear();
        stdout.read_line(&mut line)? > 0
    } {}
    let elapsed_ms = start.elapsed().as_secs_f64() * 1e3;
    for (mut child, command) in children.into_iter().zip(&commands) {
        let status = child.wait()?;
        ensure!(status.success(), "{command:?} ended with {status}");
    }
    let report = serde_json::from_str(&line);
    Ok((report.with_context(|| format!("{:?} printed {line:?}", commands[0]))?, elapsed_ms))
}

/// A row for each contender. A ratio is the median, and then the range, of those of the rounds.
fn print(title: &str, contenders: &[Vec<Run>], time: fn(&Run) -> f64) {
    for (index, runs) in contenders.iter().enumerate() {
        let ratios =
            || runs.iter().zip(&contenders[0]).map(|(theirs, ours)| time(theirs) / time(ours));
        let (low, high) = (ratios().fold(f64::MAX, f64::min), ratios().fold(0.0, f64::max));
        let [ms, ratio] =
            [median(runs.iter().map(time)), median(ratios())].map(Option::unwrap_or_default);
        let peak = runs.iter().map(|(report, _)| report.peak_rss_mb).max().unwrap_or_default();
        let (title, ratio) = match index {
            0 => (title, String::new()),
            _ => ("", format!("{ratio:.2}× ({low:.2} to {high:.2})")),
        };
        let digits = (2.0 - ms.log10().floor()).max(0.0) as usize;
        println!("| {title} | {} | {ms:.digits$} | {peak} | {ratio} |", runs[0].0.peer);
    }
}
