//! GPUs and TPUs, on stand-in device folders and a stand-in plugin, with real locks.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use gradlo::prelude::*;
use tempfile::TempDir;

use crate::child::{Outcome, child, installed_plugin};
use crate::job::{assert_failed, coordinator, job, run, succeed};

fn describe() -> gradlo::Result<()> {
    let runtime = gradlo::init(Options::default())?;
    println!("{runtime}, GPUs {:?}", runtime.gpus());
    Ok(())
}

struct Machine(TempDir, &'static str);

impl Machine {
    /// It has four GPUs or TPU chips, and an empty cache.
    fn new(platform: &'static str) -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        for folder in ["dev", "tmp"] {
            fs::create_dir(root.path().join(folder)).unwrap();
        }
        let name = if platform == "cuda" { "nvidia" } else { "accel" };
        (0..4).for_each(|at| fs::write(root.path().join(format!("dev/{name}{at}")), "").unwrap());
        Self(root, platform)
    }

    /// Puts the stand-in plugin into a Python environment, where pip would put the real one.
    fn with_plugin(self) -> Self {
        let file = if self.1 == "cuda" {
            "jax_plugins/xla_cuda13/xla_cuda_plugin.so"
        } else {
            "libtpu/libtpu.so"
        };
        let file = self.0.path().join("lib/python3.12/site-packages").join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "tests/process/stand_in.c", "-ldl", "-o"]).arg(file);
        assert!(
            cc.arg("-I")
                .arg(installed_plugin().with_file_name("include"))
                .status()
                .unwrap()
                .success()
        );
        self
    }

    fn hosts(&self, mut command: Command) -> Command {
        for name in ["GRADLO_SYSTEM_ROOT", "GRADLO_CACHE_DIR", "VIRTUAL_ENV"] {
            command.env(name, self.0.path());
        }
        for name in ["CUDA_VISIBLE_DEVICES", "GRADLO_HOST_DEVICE_COUNT", "GRADLO_PLUGIN"] {
            command.env_remove(name);
        }
        // Nothing here may ask a real metadata server.
        command
            .envs([("POSES_AS", self.1), ("TPU_SKIP_MDS_QUERY", "1")])
            .env("REAL_PLUGIN", installed_plugin());
        command
    }
}

#[test]
fn an_accelerator_without_its_plugin_is_an_error_unless_the_cpu_is_asked_for() {
    let rank = child(describe);
    for (platform, name) in [("cuda", "an NVIDIA GPU"), ("tpu", "a TPU")] {
        let machine = Machine::new(platform);
        machine
            .hosts(rank())
            .says(1, &[name, &format!("gradlo install {platform}"), "GRADLO_PLATFORM=cpu"]);
        let on_cpu = |name, value| {
            machine
                .hosts(rank())
                .env("GRADLO_PLUGIN", installed_plugin())
                .env(name, value)
                .succeeds()
        };
        assert!(on_cpu("GRADLO_PLATFORM", "CPU").contains("1 of 1 devices: [cpu:0]"));
        assert!(on_cpu("GRADLO_HOST_DEVICE_COUNT", "2").contains("[cpu:0, cpu:1]"));
    }
    rank().env("GRADLO_PLATFORM", "tpu").says(1, &["this machine has no TPU"]);
    rank().env("GRADLO_PLATFORM", "cuda").says(1, &["hides all GPUs"]);
    rank().env("GRADLO_PLATFORM", "gpu").says(1, &["GRADLO_PLATFORM", "cpu, cuda or tpu"]);
    rank()
        .envs([("GRADLO_PLATFORM", "cuda"), ("GRADLO_HOST_DEVICE_COUNT", "8")])
        .says(1, &["one of the two"]);
}

#[test]
fn processes_take_their_gpus_and_find_each_other_through_the_store() {
    let (rank, machine) = (child(describe), Machine::new("cuda").with_plugin());
    let alone = machine.hosts(rank()).env("CUDA_VISIBLE_DEVICES", "2,3").succeeds();
    assert!(
        alone.starts_with("preallocate=0 memory_fraction=0.9 visible_devices=[0][1] own"),
        "{alone}"
    );
    machine
        .hosts(rank())
        .envs([("CUDA_VISIBLE_DEVICES", "2,3"), ("GRADLO_GPUS", "3")])
        .says(1, &["not the machine's ids"]);
    machine
        .hosts(rank())
        .env("CUDA_VISIBLE_DEVICES", "7")
        .says(1, &["names none of this machine's 4 GPUs"]);
    for (lists, second) in [
        (
            ["0,1,2,3"; 2],
            "[2][3] node_id=1 num_nodes=2 own NCCL host: 0, \nprocess 1 of 2, with 2 of 4 \
             devices: [cuda:2, cuda:3], GPUs [2, 3]",
        ),
        (
            ["2", "3"],
            "[0] node_id=1 num_nodes=2 own NCCL host: 0, \nprocess 1 of 2, with 1 of 2 devices: \
             [cuda:1], GPUs [0]",
        ),
        (
            ["3"; 2],
            "[0] node_id=1 num_nodes=2 own NCCL host: 1, \nprocess 1 of 2, with 1 of 2 devices: \
             [cuda:1], GPUs [0]",
        ),
    ] {
        let mut ranks: Vec<_> =
            job(&rank, 2, 1).into_iter().map(|rank| machine.hosts(rank)).collect();
        ranks
            .iter_mut()
            .zip(lists)
            .for_each(|(rank, list)| _ = rank.env("CUDA_VISIBLE_DEVICES", list));
        assert_eq!(succeed(ranks)[1].split_once("visible_devices=").unwrap().1, second);
    }
}

#[test]
fn the_devices_of_a_pod_go_by_process_and_place() {
    let (rank, machine) = (child(describe), Machine::new("tpu").with_plugin());
    let pod = |places: [&str; 2]| {
        let at = coordinator();
        let worker = |worker: usize| {
            let mut command = machine.hosts(rank());
            command.envs([("TPU_WORKER_HOSTNAMES", "a,b"), ("TPU_WORKER_ID", &worker.to_string())]);
            command.envs([
                ("GRADLO_COORDINATOR", &at[..]),
                ("GRADLO_SECRET", crate::job::SECRET),
                ("POD", places[worker]),
            ]);
            command
        };
        vec![worker(0), worker(1)]
    };
    let first = succeed(pod(["1 of 2 with 4", "0 of 2 with 4"])).remove(0);
    let expected = "--xla_tpu_use_enhanced_launch_barrier=true\nprocess 0 of 2, with 4 of 8 \
                    devices: [tpu:6 (coords [0, 0, 1], core_on_chip 0), tpu:7 (coords [0, 0, 1], \
                    core_on_chip 1), tpu:4 (coords [1, 0, 1], core_on_chip 0), tpu:5";
    assert!(first.contains(expected), "{first}");
    assert_failed(&run(pod(["0 of 1 with 4"; 2])), &["each would train alone"]);
    machine
        .hosts(rank())
        .env("POD", "0 of 2 with 4")
        .says(1, &["shows 8 devices", "every host of the pod"]);
}

#[test]
fn the_tpus_lock_names_its_holder_or_its_remedy_and_is_never_removed() {
    let rank = child(|| {
        if let Ok(path) = std::env::var("HOLDS") {
            let file = fs::File::create(path)?;
            rustix::fs::fcntl_lock(&file, rustix::fs::FlockOperation::LockExclusive).unwrap();
            println!("locked");
            return std::io::read_to_string(std::io::stdin()).map(drop).map_err(Into::into);
        }
        // Root could open any file.
        if std::env::var_os("IS_STRANGER").is_some() && rustix::process::geteuid().is_root() {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
        }
        describe()
    });
    let machine = Machine::new("tpu");
    let (path, stranger) = (machine.0.path().join("tmp/libtpu_lockfile"), || {
        let mut command = machine.hosts(rank());
        command.env("IS_STRANGER", "1");
        command
    });
    let mut holder =
        rank().env("HOLDS", &path).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(holder.stdout.take().unwrap())
        .lines()
        .find(|line| line.as_ref().unwrap() == "locked");
    let held = [
        &format!("in use by pid {} (", holder.id()),
        "--exact accelerators::the_tpus_lock",
        "Do not remove",
    ];
    machine.hosts(rank()).says(1, &held);
    machine
        .hosts(rank())
        .env("TPU_CHIPS_PER_PROCESS_BOUNDS", "1,1,1")
        .says(1, &["its plugin is missing"]);
    fs::set_permissions(&path, fs::Permissions::from_mode(0o000)).unwrap();
    stranger().says(1, &held);
    holder.wait().unwrap();
    stranger().says(1, &["left it behind", &format!("sudo rm {}", path.display())]);
    // One's own leftover is in nobody's way.
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    machine.hosts(rank()).says(1, &["its plugin is missing"]);
    assert!(path.exists());
}

#[test]
#[ignore = "it installs the real CUDA plugin, for a machine without a GPU, and CI runs it"]
fn the_real_cuda_plugin_loads_and_says_that_there_is_no_gpu() {
    let rank = child(describe);
    let cache = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda");
    gradlo_pjrt::install::CUDA_PLUGIN.install(Some(&cache)).unwrap();
    // The plugin refuses an option that it does not know before it looks for a GPU.
    let (machine, cause) = (Machine::new("cuda"), "it cannot start");
    let real = |command| {
        let mut command = machine.hosts(command);
        command.env("GRADLO_CACHE_DIR", &cache);
        command
    };
    // The plugin logs a line or two as it is loaded.
    let fail = |ranks, advice: &str| {
        let mut ended = run(ranks);
        ended.iter_mut().for_each(|rank| rank.stderr = rank.stderr.lines().last().unwrap().into());
        assert_failed(&ended, &[cause, "No visible GPU devices", advice, "GRADLO_PLATFORM=cpu"]);
    };
    fail(job(&rank, 2, 1).into_iter().map(real).collect(), "nvidia-smi");
    let mut bare = real(rank());
    bare.env_remove("GRADLO_SYSTEM_ROOT").env("GRADLO_PLATFORM", "cuda");
    fail(vec![bare], "shows no NVIDIA GPU");
}
