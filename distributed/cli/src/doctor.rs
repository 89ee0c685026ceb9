//! `gradlo doctor`. It changes nothing, and loads plugins only in other processes, which may crash.

use std::fmt::Display;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use gradlo_core::Platform;
use gradlo_core::machine::{self, cuda, tpu, variable};
use gradlo_pjrt::install::{self, CPU, CUDA, MPI, Package, TPU};

/// CUDA 13 needs this driver.
const OLDEST_DRIVER: u32 = 580;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Report {
    failures: usize,
}

impl Report {
    fn check(&mut self, what: &str, outcome: Result<impl Display, String>) {
        match outcome {
            Ok(found) => println!("ok      {what}: {found}"),
            Err(cause) => {
                println!("FAILED  {what}: {cause}");
                self.failures += 1;
            }
        }
    }
}

/// Returns the exit status.
pub fn run() -> anyhow::Result<u8> {
    let (mut report, root, cache) = (Report::default(), machine::root(), install::cache_dir());
    let set = |name| variable(name).filter(|value| !value.is_empty());
    let library = |package: &Package, own: &'static str, name: &str| {
        let found = set(own).map(Into::into).or_else(|| package.find(cache.as_deref()));
        let advice = || format!("it is missing or damaged. Run `gradlo install {name}`");
        found.map(|path| path.display().to_string()).ok_or_else(advice)
    };
    report.check("cache", writable(cache.as_deref()));

    let (gpus, list) = (cuda::present(&root), variable("CUDA_VISIBLE_DEVICES"));
    let (platform, chips) = (machine::chosen_platform()?, tpu::chips(&root));
    let is_on_cpu = matches!(platform, None | Some(Platform::Cpu));
    if is_on_cpu {
        report.check(
            "accelerators",
            Ok(format!("{} GPUs and {chips} TPU chips, none in use", gpus.len())),
        );
        report.check("CPU plugin", library(&CPU, "GRADLO_PLUGIN", "cpu"));
    } else if platform == Some(Platform::Tpu) {
        report.check("TPU chips", Ok(chips));
        report.check("TPU lock", tpu::check_lock(&root, &variable).map(|()| "free"));
        let own = if set("GRADLO_PLUGIN").is_some() { "GRADLO_PLUGIN" } else { "TPU_LIBRARY_PATH" };
        report.check("TPU plugin", library(&TPU, own, "tpu"));
    } else {
        report
            .check("visible GPUs", cuda::visible(&gpus, list.as_deref()).map(|all| all.join(", ")));
        report.check("NVIDIA driver", driver(&root));
        report.check("CUDA plugin", library(&CUDA, "GRADLO_PLUGIN", "cuda"));
    }

    let own = std::env::current_exe()?;
    let psum = ["devices", "--psum"];
    if report.failures == 0 {
        report.check("devices", last_line(Command::new(&own).args(psum)));
    }
    match library(&MPI, "GRADLO_MPI", "mpi") {
        Ok(path) if is_on_cpu && report.failures == 0 => {
            report.check("MPICH", Ok(path));
            let mut launch = Command::new(&own);
            launch.args(["launch", "--processes", "2", "--"]).arg(&own).args(psum);
            report.check("two processes", last_line(&mut launch));
        }
        Err(advice) if is_on_cpu => println!("note    MPICH, which only jobs need: {advice}"),
        _ => {}
    }
    Ok(u8::from(report.failures > 0))
}

/// The cache, or the nearest folder above it that exists.
fn writable(cache: Option<&Path>) -> Result<String, String> {
    let advice = "Set GRADLO_CACHE_DIR to a folder that only you can write to";
    let cache = std::path::absolute(cache.ok_or(format!("there is no home folder. {advice}"))?);
    let cache = cache.map_err(|error| error.to_string())?;
    for part in ["plugins", "programs"].map(|name| cache.join(name)) {
        if part.metadata().is_ok_and(|found| !install::is_safe(&found)) {
            return Err(format!(
                "another user can change {}, so it is not trusted until you delete it",
                part.display()
            ));
        }
    }
    let nearest = cache.ancestors().find(|folder| folder.exists()).unwrap_or(&cache);
    match nearest.is_dir() && rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK).is_ok() {
        true => Ok(cache.display().to_string()),
        false => Err(format!("{} cannot be written. {advice}", nearest.display())),
    }
}

/// From a line such as `NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27`.
fn driver(root: &Path) -> Result<String, String> {
    let text = std::fs::read_to_string(root.join("proc/driver/nvidia/version")).unwrap_or_default();
    let version =
        |word: &str| Some((word.split_once('.')?.0.parse::<u32>().ok()?, word.to_string()));
    let advice = format!(
        "Install NVIDIA's driver {OLDEST_DRIVER} or later, and check that nvidia-smi works"
    );
    match text.split_whitespace().find_map(version) {
        Some((OLDEST_DRIVER.., version)) => Ok(version),
        Some((_, version)) => Err(format!("{version} is too old for CUDA 13. {advice}")),
        None => Err(format!("none is loaded. {advice}")),
    }
}

/// What a command prints last, or why it has failed.
fn last_line(command: &mut Command) -> Result<String, String> {
    command.env("GRADLO_AUTO_INSTALL", "0").stdin(Stdio::null());
    let child =
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(|e| e.to_string())?;
    let (pid, (sender, ended)) = (rustix::process::Pid::from_child(&child), mpsc::channel());
    std::thread::spawn(move || sender.send(child.wait_with_output()));
    let Ok(output) = ended.recv_timeout(PATIENCE) else {
        let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
        return Err(format!(
            "there was no answer in {} s. On a pod, run this on all hosts at once",
            PATIENCE.as_secs()
        ));
    };
    let output = output.map_err(|error| error.to_string())?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    match output.status.code() {
        Some(0) => Ok(stdout.lines().last().unwrap_or_default().into()),
        Some(_) => Err(stderr.trim().trim_start_matches("gradlo: ").into()),
        None => Err(format!(
            "it has crashed ({}). Install the plugin anew. {}",
            output.status,
            stderr.trim()
        )),
    }
}
