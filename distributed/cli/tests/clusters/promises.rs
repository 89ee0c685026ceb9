//! What every back end must do. Each takes a launcher's command without its program.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use base64::Engine;
use tempfile::TempDir;

use crate::job::*;
use crate::*;

const ODD: &str = "odd 'a' \"b\" $HOME ${X} `id`; #\nEND\n";

pub fn four_processes_of_mnist_are_a_pod_of_32_devices(mut launch: Command) {
    let arguments = "--host-devices 8 --epochs 1";
    let output = Job::start(launch.arg(program("mnist")).args(arguments.split(' '))).end(0);
    // The lines of its progress come from stderr.
    let own = |rank| {
        Vec::from_iter(lines_of(rank, &output).into_iter().filter(|line| !line.starts_with("step")))
    };
    assert_pod_of_32([0, 1, 2, 3].map(own), arguments);
}

fn script(folder: &Path, name: &str, text: &str) -> std::path::PathBuf {
    let path = folder.join(name);
    fs::write(&path, format!("#!/bin/sh\n{text}")).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

/// A secret, and how it looks at each place of a text in Base64.
fn disguises(secret: &str) -> Vec<String> {
    let encoded = |at| base64::engine::general_purpose::STANDARD.encode(&secret[at..at + 30]);
    (0..3).map(encoded).chain([secret.into()]).collect()
}

/// Two ranks show what they were given, and wait for Ctrl-C. `secrets` are the cluster's own.
pub fn text_stays_text_secrets_stay_secret_and_ctrl_c_ends_all(
    mut launch: Command,
    secrets: &[String],
    status: i32,
) {
    let (folder, key) = (tempfile::tempdir().unwrap(), gradlo_job::Secret::generate());
    let workdir = folder.path().join(format!("{ODD}folder"));
    fs::create_dir_all(workdir.join("empty")).unwrap();
    fs::write(workdir.join(ODD), "content").unwrap();
    // Without control groups, Slurm loses track of a process with a space in its own name.
    let is_slurm = launch.get_args().any(|word| word == "--slurm");
    let (place, name) = if is_slurm { (&*workdir, "odd'$;") } else { (folder.path(), ODD) };
    let program = script(
        place,
        name,
        r#"(umask 077; printf %s "$GRADLO_SECRET" >"$TEST_MARK/secret")
        printf '%s\0' "$@" "$VALUE" "${#KEY}" "$(cat "$1")" empty/. | od -An -v -tx1 | tr -d ' \n'; echo
        [ -d empty ] && echo "settings: $GRADLO_HOST_DEVICE_COUNT$XLA_FLAGS$GRADLO_DEADLINE." >&2
        trap 'printf "no end\377"; exit 7' INT TERM
        # Slurm signals the child first.
        sleep 600 & echo waiting; wait; while :; do :; done"#,
    );
    let bytes = Vec::from_iter((1..=255).chain(*b"\r\n\\"));
    let (value, arguments) =
        ([ODD.as_bytes(), &bytes].concat(), [ODD.as_bytes(), b"", b"--env", b"*", &bytes]);
    launch.env("KEY", &key).args(["--max-restarts", "2", "--env", "KEY", "--env"]);
    launch.arg(OsStr::from_bytes(&[b"VALUE=", &value[..]].concat())).arg("--workdir").arg(&workdir);
    let mut job = Job::start(launch.arg("--").arg(program).args(arguments.map(OsStr::from_bytes)));

    let mut seen = HashSet::new();
    // The two streams arrive in any order, and a rank's child may start late.
    let is_ready = |job: &Job| {
        let (output, lines) = (job.output(), ["] waiting\n", "] settings: "]);
        lines.iter().all(|line| output.matches(line).count() == 2)
            && job.processes("sleep").len() == 2
    };
    eventually(|| {
        let is_last = is_ready(&job) || job.launcher.try_wait().unwrap().is_some();
        let lists = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|at| fs::read(at.unwrap().path().join("cmdline")).ok());
        seen.extend(lists.map(|list| String::from_utf8_lossy(&list).into_owned()));
        is_last
    });
    let given = [&arguments[..], &[&value, b"64", b"content", b"empty/.", b""]].concat().join(&0);
    for rank in 0..2 {
        let output = job.output();
        let (settings, others): (Vec<_>, Vec<_>) =
            lines_of(rank, &output).into_iter().partition(|line| line.starts_with("settings: "));
        // Slurm breaks long lines.
        assert_eq!(others.concat(), hex::encode(&given) + "waiting");
        assert_eq!(settings, ["settings: ."]);
    }
    let own = fs::read_to_string(job.folder.path().join("secret")).unwrap();
    let secrets: Vec<_> =
        secrets.iter().chain([&key, &own]).flat_map(|secret| disguises(secret)).collect();
    assert!(seen.iter().any(|list| list.starts_with("sleep\x00600")));
    assert_eq!(seen.iter().find(|list| secrets.iter().any(|secret| list.contains(secret))), None);
    let patterns = folder.path().join("patterns");
    fs::write(&patterns, secrets.join("\n")).unwrap();
    let mut search = shell(
        r#"find "$@" -type f \( -perm /044 -o -name '*.log' \) -exec grep -alFf "$0" {} + || :"#,
    );
    assert_eq!(
        succeed(search.arg(patterns).arg(variable("CLUSTER_DIR")).arg(job.folder.path())),
        ""
    );

    job.ctrl_c();
    let output = job.end(status);
    assert_eq!(output.matches("] no end\u{fffd}\n").count(), 2);
    assert_eq!(output.matches("] waiting").count(), 2);
}

/// Of two ranks, the second fails, and the first does not notice. Each leaves a child in a group of
/// its own.
pub fn the_status_is_the_failing_ranks_after_the_last_restart(mut launch: Command) {
    // Without control groups, Slurm loses track of an orphan.
    let fail = r#"echo run $GRADLO_RESTART_COUNT; [ "$SLURM_JOB_ID" ] || exec timeout 600 sleep 600 &
        [ ${GRADLO_PROCESS_INDEX:-$SLURM_PROCID} = 0 ] || exit 42; sleep 600"#;
    let output = Job::start(launch.args(["--max-restarts", "1", "sh", "-c", fail])).end(42);
    assert_eq!(lines_of(1, &output), ["run 0", "run 1"]);
    assert_eq!(output.matches("process 1 has ended with status 42").count(), 2);
}

/// A program that says that it is for 64-bit RISC-V.
pub fn a_program_for_another_processor_is_refused(mut launch: Command) {
    let (mut bytes, file) =
        (fs::read("/bin/true").unwrap(), tempfile::NamedTempFile::new().unwrap());
    bytes[18] = 243;
    fs::write(&file, bytes).unwrap();
    Job::fails_with(launch.arg(file.path()), "it is built for Linux on riscv64, and");
}

/// First a rank is killed, and then one gets the signal of a preemption.
pub fn train_lm_outlives_a_kill_and_a_preemption(mut launch: Command, ranks: usize) {
    let folder = tempfile::tempdir().unwrap();
    let mut job = Job::start(train_lm(launch.args(["--max-restarts", "2"]), &folder));
    for (step, name) in [(20, "KILL"), (100, "TERM")] {
        job.once_saved(&folder, step, |ranks| signal(name, ranks.last().unwrap()));
    }
    let output = job.end(0);
    assert!(output.contains("status 137 (SIGKILL)") && output.contains("status 143 (SIGTERM)"));
    assert_saved_at_one_step(&output, ranks);
}

#[track_caller]
pub fn assert_saved_at_one_step(output: &str, ranks: usize) {
    let resumed = numbers(output, "resuming after ").pop().unwrap_or_else(|| panic!("{output}"));
    assert_eq!(numbers(output, "stopping after "), vec![resumed; ranks]);
    assert_resumed(output);
}

/// Device files of 2 GPUs, and a plugin that poses as an accelerator's.
pub struct StandIn(pub TempDir);

impl StandIn {
    pub fn new() -> Self {
        let (root, mut build) = (
            tempfile::tempdir().unwrap(),
            shell(
                r#"mkdir dev; touch dev/nvidia0 dev/nvidia1; cc -shared -fPIC "$0" -ldl -I "${1%/*}/include" -o plugin.so"#,
            ),
        );
        build.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/process/stand_in.c"));
        succeed(build.arg(Self::real_plugin()).current_dir(&root));
        Self(root)
    }

    pub fn real_plugin() -> String {
        succeed(&mut gradlo("install cpu")).trim().into()
    }

    /// For each rank, in sorted order: its host, its `CUDA_VISIBLE_DEVICES`, and the ordinals that
    /// gradlo has given to the plugin.
    pub fn gpus(&self, mut launch: Command, ranks: usize) -> Vec<String> {
        let root = self.0.path().display();
        let settings = [
            format!("GRADLO_SYSTEM_ROOT={root}"),
            format!("GRADLO_PLUGIN={root}/plugin.so"),
            format!("REAL_PLUGIN={}", Self::real_plugin()),
            "GRADLO_PLATFORM=cuda".into(),
            "POSES_AS=cuda".into(),
        ];
        launch.args(settings.map(|setting| format!("--env={setting}")));
        launch.args(["sh", "-c", r#"echo "$(hostname) $CUDA_VISIBLE_DEVICES"; exec "$0" devices"#]);
        let output = Job::start(launch.arg(program("gradlo"))).end(0);
        let of_rank = |rank| {
            let lines = lines_of(rank, &output);
            format!(
                "{} {}",
                lines[0],
                lines[1].split(' ').find_map(|word| word.strip_prefix("visible_devices=")).unwrap()
            )
        };
        let mut all: Vec<_> = (0..ranks).map(of_rank).collect();
        all.sort();
        all
    }
}
