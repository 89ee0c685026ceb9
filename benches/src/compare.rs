//! Runs gradlo and its peers in turn, so that a busy machine slows all of them alike.

use std::io::{BufRead, BufReader};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, ensure};
use clap::{Parser, ValueEnum};

use crate::peers::Peer;
use crate::report::{Report, median};
use crate::workloads::{Sizes, Workload};

const STANDARD: &[&str] = &[
    "mlp --batch 20000 --devices 8",
    "mlp --devices 8",
    "cnn --devices 8",
    "gpt --devices 8",
    "psum --devices 8",
    "mlp --batch 20000",
    "mlp",
    "cnn",
    "resnet18",
    "gpt",
    "gpt --batch 1 --seq 2048",
    "eager",
];

/// Sizes that nothing was tuned for.
const SWEEP: &[&str] = &[
    "mlp --batch 1",
    "mlp --batch 7 --width 64",
    "mlp --batch 333 --width 1001",
    "mlp --batch 3001 --width 130",
    "mlp --batch 999 --width 300 --devices 3",
    "mlp --batch 8 --width 64 --devices 8",
    "cnn --batch 1",
    "cnn --batch 37 --width 7",
    "cnn --batch 250 --width 50",
    "cnn --batch 35 --width 19 --devices 5",
    "resnet18 --batch 3 --width 24",
    "resnet18 --batch 50 --width 37",
    "resnet18 --batch 16 --width 32 --devices 2",
    "gpt --batch 1 --width 64 --seq 17",
    "gpt --batch 3 --width 192 --seq 333",
    "gpt --batch 2 --width 704 --seq 100",
    "gpt --batch 1 --width 64 --seq 4099",
    "gpt --batch 6 --width 128 --seq 77 --devices 3",
];

/// The start is timed with an empty cache for all, and with a warm one for the first.
const STARTS: &[&str] = &["mlp --devices 8", "resnet18 --batch 2", "gpt --batch 1"];

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Row {
    workload: Workload,
    #[command(flatten)]
    sizes: Sizes,
}

/// A row's title, its fastest peer, and how many times as fast gradlo is.
type Outcome = Option<(String, String, f64)>;

#[derive(clap::Args)]
pub struct Comparison {
    /// One workload, with the sizes below. Without it: the standard rows, and the time to start
    workload: Option<Workload>,
    #[command(flatten)]
    sizes: Sizes,
    /// In place of the standard rows, other batches, widths and lengths
    #[arg(long, conflicts_with = "workload")]
    sweep: bool,
    /// Draw the ratios to the fastest peers into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// How often each is run
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Only JAX has virtual devices, and burn and candle take only mlp and cnn. Each is installed
    /// for the first row that needs it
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
        println!(
            "| Workload | Peer | ms | Peak MB | Share of peak | gradlo is faster by \
             |\n|---|---|---|---|---|---|"
        );
        let outcomes = match (self.workload, &self.sizes.op) {
            (Some(workload @ Workload::Op), None) => {
                self.each(workload, crate::operations::ROWS.iter().map(|row| row.0), [5, 600])?
            }
            (Some(workload @ Workload::Piece), None) => {
                self.each(workload, crate::pieces::ROWS.iter().map(|row| row.0), [2, 64])?
            }
            (Some(workload), _) => vec![self.steps(workload, &self.sizes)?],
            (None, _) => self.table()?,
        };
        let chart = crate::chart::draw(&Vec::from_iter(outcomes.into_iter().flatten()));
        Ok(self.chart.iter().try_for_each(|path| std::fs::write(path, &chart))?)
    }

    fn table(&self) -> anyhow::Result<Vec<Outcome>> {
        let (is_cpu, mut outcomes) = (self.sizes.platform == "cpu", Vec::new());
        let parse = |line: &str| {
            let Row { workload, sizes } = Row::parse_from(line.split(' '));
            (
                workload,
                Sizes {
                    platform: self.sizes.platform.clone(),
                    seconds: self.sizes.seconds,
                    ..sizes
                },
            )
        };
        for (workload, sizes) in
            if self.sweep { SWEEP } else { STANDARD }.iter().copied().map(parse)
        {
            if is_cpu || [1, self.sizes.devices].contains(&sizes.devices) {
                outcomes.push(self.steps(workload, &sizes)?);
            }
        }
        if self.peers.contains(&Peer::Jax) && !self.sweep {
            for (at, (workload, sizes)) in STARTS.iter().copied().map(parse).enumerate() {
                let devices =
                    if is_cpu { sizes.devices } else { sizes.devices.min(self.sizes.devices) };
                outcomes.extend(
                    self.starts(&arguments(workload, &Sizes { devices, ..sizes }), at == 0)?,
                );
            }
        }
        Ok(outcomes)
    }

    /// Each of some names, on a small and a large batch.
    fn each<'a>(
        &self,
        workload: Workload,
        names: impl Iterator<Item = &'a str>,
        batches: [usize; 2],
    ) -> anyhow::Result<Vec<Outcome>> {
        let batches = self.sizes.batch.map_or(batches.into(), |batch| vec![batch.get()]);
        let rows = names.flat_map(|name| {
            batches.iter().map(move |&batch| (Some(name.into()), NonZeroUsize::new(batch)))
        });
        rows.map(|(op, batch)| self.steps(workload, &Sizes { op, batch, ..self.sizes.clone() }))
            .collect()
    }

    fn peer(&self, peer: Peer) -> Command {
        peer.command(self.python.as_deref().filter(|_| self.installed))
    }

    fn steps(&self, workload: Workload, sizes: &Sizes) -> anyhow::Result<Outcome> {
        let mut contenders: Vec<Contender> = vec![Box::new(ours)];
        for &peer in &self.peers {
            let variants: &[&[&str]] = match (peer, workload, sizes.devices) {
                (_, Workload::Piece, _)
                    if crate::pieces::ROWS
                        .iter()
                        .any(|row| (Some(row.0), row.1) == (sizes.op.as_deref(), peer)) =>
                {
                    &[&[]]
                }
                (Peer::Jax, Workload::Decode | Workload::Piece, _) => continue,
                (Peer::Burn | Peer::Candle, Workload::Mlp | Workload::Cnn, 1)
                    if sizes.platform == "cpu" =>
                {
                    &[&[]]
                }
                (Peer::Jax, ..) | (Peer::Torch, Workload::Eager | Workload::Decode, 1) => &[&[]],
                (
                    Peer::Torch,
                    Workload::Mlp | Workload::Cnn | Workload::Resnet18 | Workload::Gpt,
                    1,
                ) => &[&[], &["--compile"]],
                _ => continue,
            };
            peer.build()?;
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
        Ok(print(&format!("`{arguments}`"), &rounds, |(report, _)| report.median_ms))
    }

    /// From the start of the process to the end of its first step.
    fn starts(&self, arguments: &str, also_warm: bool) -> anyhow::Result<Vec<Outcome>> {
        // The cold runs get the plugin from a cache of their own, and empty only its programs.
        let cache = tempfile::tempdir()?;
        let (programs, jax) = (cache.path().join("programs"), cache.path().join("jax"));
        let mut outcomes = Vec::new();
        for (label, cold) in
            [("warm", false), ("empty", true)].into_iter().filter(|case| case.1 || also_warm)
        {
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
            outcomes.push(print(
                &format!("Start of `{arguments}`, {label} cache"),
                &rounds,
                |&(_, elapsed_ms)| elapsed_ms,
            ));
        }
        Ok(outcomes)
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
fn print(title: &str, contenders: &[Vec<Run>], time: fn(&Run) -> f64) -> Outcome {
    let mut fastest: Outcome = None;
    for (index, runs) in contenders.iter().enumerate() {
        let ratios =
            || runs.iter().zip(&contenders[0]).map(|(theirs, ours)| time(theirs) / time(ours));
        let (low, high) = (ratios().fold(f64::MAX, f64::min), ratios().fold(0.0, f64::max));
        let [ms, ratio] =
            [median(runs.iter().map(time)), median(ratios())].map(Option::unwrap_or_default);
        let peak = runs.iter().map(|(report, _)| report.peak_rss_mb).max().unwrap_or_default();
        let share = median(runs.iter().filter_map(|(report, _)| report.share_of_peak));
        let share = share.map_or(String::new(), |share| format!("{:.0}%", 100.0 * share));
        if index > 0 && fastest.as_ref().is_none_or(|other| ratio < other.2) {
            let name = runs[0].0.peer.split(' ').filter(|word| !word.contains('.'));
            fastest = Some((title.into(), Vec::from_iter(name).join(" "), ratio));
        }
        let (title, ratio) = match index {
            0 => (title, String::new()),
            _ => ("", format!("{ratio:.2}× ({low:.2} to {high:.2})")),
        };
        let digits = (2.0 - ms.log10().floor()).max(0.0) as usize;
        println!("| {title} | {} | {ms:.digits$} | {peak} | {share} | {ratio} |", runs[0].0.peer);
    }
    fastest
}
