//! The batch script of a job.

use anyhow::ensure;

use crate::launch::Resources;
use crate::launch::output::ENDED;
use crate::launch::script::Script;
use crate::launch::supervisor::GRACE;
use crate::launch::task::{Task, Variable};

/// The first line of each run's output. A job that is requeued has several runs.
pub const STARTED: &str = "gradlo: the job starts";

#[derive(clap::Args)]
#[command(next_help_heading = "Slurm")]
#[group(requires = "slurm", conflicts_with_all = ["ray", "ssh"], multiple = true)]
pub struct SlurmArgs {
    /// The partition
    #[arg(long, value_name = "NAME")]
    pub partition: Option<String>,
    /// The time limit, such as 90 (minutes), 12:00:00 or 2-00
    #[arg(long)]
    time: Option<String>,
    /// Spread the processes over this many nodes
    #[arg(long, value_name = "N")]
    nodes: Option<String>,
    /// Generic resources of each node, such as gpu:4, which its processes divide
    #[arg(long, conflicts_with = "gpus")]
    gres: Option<String>,
    /// Any other option of sbatch, as in --sbatch=--account=lab
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    sbatch: Vec<String>,
    /// Print the batch script, and submit nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl SlurmArgs {
    /// The options of sbatch. Of two for the same thing, the later wins.
    pub fn options(
        &self,
        task: &Task,
        processes: usize,
        resources: &Resources,
    ) -> anyhow::Result<Vec<String>> {
        let Resources { cpus, gpus, .. } = resources;
        ensure!(
            [cpus, gpus].into_iter().flatten().all(|count| count.fract() == 0.0 && *count > 0.0),
            "Slurm gives whole CPUs and GPUs, and at least one. With --gres, processes share the \
             GPUs of their node"
        );
        let valued = [
            ("job-name", Some(task.program.title())),
            ("ntasks", Some(processes.to_string())),
            ("nodes", self.nodes.clone()),
            ("partition", self.partition.clone()),
            ("time", self.time.clone()),
            ("cpus-per-task", cpus.map(|count| count.to_string())),
            ("gpus-per-task", gpus.map(|count| count.to_string())),
            ("gres", self.gres.clone()),
            // Otherwise a requeued job empties its output.
            ("open-mode", Some("append".into())),
        ];
        let valued =
            valued.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
        for option in &self.sbatch {
            ensure!(
                option.starts_with("--") && option.len() > 2,
                "{option:?} is no option of sbatch: write one as --NAME or --NAME=VALUE"
            );
            let name = option.split('=').next().unwrap_or_default();
            ensure!(
                !["--wrap", "--array", "--wait", "--export", "--clusters", "--error", "--ntasks"]
                    .contains(&name),
                "the launcher cannot follow a job with {name}. Change the script of --dry-run, \
                 and submit that"
            );
            let mut patterns = option.split('%').skip(1).filter(|_| name == "--output");
            ensure!(
                patterns.all(|rest| rest.starts_with(['j', 'u', 'x'])),
                "the launcher finds an output whose name has %j, %u or %x, and no other pattern"
            );
        }
        let options: Vec<_> =
            valued.chain(["--requeue".into()]).chain(self.sbatch.clone()).collect();
        ensure!(
            !options.concat().contains(char::is_control),
            "an option of sbatch must be on one line"
        );
        Ok(options)
    }
}

/// It holds no secret: those come in sbatch's environment.
pub fn script(task: &Task, options: &[String]) -> Script {
    let mut script = Script::default().code("#!/bin/sh\n");
    for option in options {
        // sbatch splits at spaces, and takes the character after a backslash as it is.
        let escape = |c: char| " \"'#\\".contains(c).then_some('\\').into_iter().chain([c]);
        let (name, value) = option.split_at(option.find('=').map_or(option.len(), |at| at + 1));
        script = match value.contains([' ', '"', '\'', '#', '\\']) {
            true => script.code(format!(
                "#SBATCH {name}\"{}\"\n",
                String::from_iter(value.chars().flat_map(escape))
            )),
            false => script.code(format!("#SBATCH {option}\n")),
        };
    }
    let (secret, plain): (Vec<_>, Vec<_>) = task.variables.iter().partition(|it| it.is_secret);
    for Variable { name, .. } in secret {
        script = script.code(format!(
            "[ \"${{{name}+set}}\" ] || {{ echo 'Set {name} for sbatch' >&2; exit 1; }}\n"
        ));
    }

    let mut rank = Script::default().code("trap : HUP INT TERM USR1 USR2\n(\n");
    if let Some(folder) = &task.workdir {
        rank = rank.code("cd ").word(folder).code(" || exit\n");
    }
    let rank =
        rank.export(plain).code("exec ").word(task.program.here()).arguments(task).code(format!(
            ") </dev/null\nstatus=$?\necho\necho \"{ENDED}$status\"\n# The others get a moment to \
             end by themselves.\n[ $status = 0 ] || sleep {}\nexit $status\n",
            GRACE.as_secs()
        ));
    let is_unused =
        |end: &String| !rank.0.split(|byte| *byte == b'\n').any(|line| line == end.as_bytes());
    let end =
        (1..).map(|len| "END".repeat(len)).find(is_unused).expect("one is longer than any line");
    script
        .code(format!(
            "\n# SIGTERM is for the ranks, which need their time to save.\ntrap : TERM\necho \
             '{STARTED}'\nsrun --label --kill-on-bad-exit --export=ALL \
             ${{SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}} sh <<'{end}'\n{{\n"
        ))
        .then(&rank)
        .code(format!("}}\n{end}\n"))
}
