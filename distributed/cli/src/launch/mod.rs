//! `gradlo launch`: one [supervisor], and a back end for each kind of cluster.

pub mod interrupt;
mod keeper;
mod local;
pub mod meeting;
pub mod output;
pub mod program;
pub mod ray;
pub mod script;
mod slurm;
pub mod ssh;
pub mod supervisor;
pub mod task;
mod tool;

use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ArgGroup;
pub use keeper::Keep;
use task::TaskArgs;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("cluster"), group = ArgGroup::new("scheduler").args(["ray", "slurm"]))]
pub struct Launch {
    /// The number of processes [default with --ssh: one for each host]
    #[arg(long, short = 'n', value_name = "N", required_unless_present = "ssh", value_parser = clap::value_parser!(u16).range(1..=4096))]
    processes: Option<u16>,
    /// Run on the Ray cluster whose dashboard is at this address
    #[arg(long, value_name = "URL", group = "cluster")]
    ray: Option<String>,
    /// Submit the job to Slurm, from a login node
    #[arg(long, group = "cluster")]
    slurm: bool,
    /// Run on these hosts, through your own ssh
    #[arg(long, value_name = "HOST,…", value_delimiter = ',', group = "cluster")]
    ssh: Vec<String>,
    /// An option for `ssh -o`, such as Port=2222
    #[arg(long, value_name = "OPTION", requires = "ssh", conflicts_with = "scheduler")]
    ssh_option: Vec<OsString>,
    /// How long a restart waits for lost hosts or nodes to be replaced
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    wait: u32,
    #[command(flatten)]
    task: TaskArgs,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    batch: slurm::SlurmArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "What each process gets, on Ray or Slurm")]
#[group(requires = "scheduler", conflicts_with = "ssh", multiple = true)]
pub struct Resources {
    /// CPUs [default on Ray: 1, unless anything else is asked for]
    #[arg(long, value_name = "N", visible_alias = "cpus-per-task", value_parser = amount)]
    cpus: Option<f64>,
    /// GPUs. On Ray it may be a fraction of one
    #[arg(long, value_name = "N", visible_alias = "gpus-per-task", value_parser = amount)]
    gpus: Option<f64>,
    /// TPU chips, on Ray
    #[arg(long, value_name = "N", conflicts_with = "slurm")]
    tpus: Option<u8>,
    /// Any other resource of Ray's, such as a TPU slice by its name
    #[arg(long, value_name = "NAME=N", conflicts_with = "slurm", value_parser = named_amount)]
    resource: Vec<(String, f64)>,
}

fn amount(text: &str) -> anyhow::Result<f64> {
    let is_amount =
        |&number: &f64| number.fract() == 0.0 && number >= 0.0 || (1e-4..1.0).contains(&number);
    text.parse().ok().filter(is_amount).context("it must be a whole number, or a fraction of one")
}

fn named_amount(text: &str) -> anyhow::Result<(String, f64)> {
    let (name, number) = text.rsplit_once('=').context("write it as NAME=N")?;
    Ok((name.into(), amount(number)?))
}

impl Resources {
    fn on_ray(&self) -> ray::Request {
        let own = [("CPU", self.cpus), ("GPU", self.gpus), ("TPU", self.tpus.map(f64::from))];
        let own = own.into_iter().filter_map(|(name, amount)| Some((name.to_string(), amount?)));
        let mut request = ray::Request::from_iter(own.chain(self.resource.clone()));
        request.extend(request.is_empty().then(|| ("CPU".into(), 1.0)));
        request.retain(|_, amount| *amount > 0.0);
        request
    }
}

impl Launch {
    /// Returns the exit status.
    pub fn run(self) -> anyhow::Result<u8> {
        let (task, given) = (self.task.task()?, self.processes.map(usize::from));
        let (processes, patience) =
            (given.unwrap_or(1), [0, self.wait.into()].map(Duration::from_secs));
        let run = |backend: &mut dyn supervisor::Backend| {
            supervisor::run(backend, self.task.max_restarts)
        };
        if let Some(address) = &self.ray {
            run(&mut ray::Ray::new(&task, address, processes, self.resources.on_ray(), patience)?)
        } else if self.slurm {
            let mut slurm = slurm::Slurm::new(&task, processes, &self.batch, &self.resources)?;
            if self.batch.dry_run {
                Ok(std::io::stdout().write_all(&slurm.script.0).map(|()| 0)?)
            } else {
                run(&mut slurm)
            }
        } else if self.ssh.is_empty() {
            run(&mut local::Local::new(&task, processes)?)
        } else {
            let names = self.ssh.iter().map(|name| name.trim()).filter(|name| !name.is_empty());
            let host = |name: &str| ssh::Host {
                name: name.into(),
                options: self.ssh_option.clone(),
                address: None,
            };
            let hosts: Vec<_> = names.map(host).collect();
            ensure!((1..=4096).contains(&hosts.len()), "--ssh takes 1 to 4096 hosts");
            run(&mut ssh::Ssh::new(&task, hosts, given, patience)?)
        }
    }
}
