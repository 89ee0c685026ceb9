//! Output, signals, statuses and leftovers of `launch`.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::{gradlo, lines_of, parts, signal, succeed};

fn launch(processes: usize, script: &str) -> Command {
    let mut command = gradlo(&format!("launch --processes {processes} -- sh -c"));
    command.arg(script).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Each rank leaves a child and a daemon, and prints their pids and its own.
const FAMILY: &str = "sleep 600 & a=$!; setsid sleep 600 & echo $$ $a $!";

fn pids(launcher: &mut Child, ranks: usize) -> Vec<String> {
    let lines = BufReader::new(launcher.stdout.as_mut().unwrap()).lines().take(ranks);
    let lines: Vec<_> = lines.map(Result::unwrap).collect();
    lines.iter().flat_map(|line| line.split(' ').skip(1)).map(String::from).collect()
}

fn any_lives(pids: &[String]) -> bool {
    pids.iter().any(|pid| Path::new("/proc").join(pid).exists())
}

#[test]
fn output_has_the_rank_in_front_and_arguments_stay_text() {
    let odd = "a 'b' \"$HOME\"; --processes";
    let script = r#"echo "$GRADLO_PROCESS_INDEX of $GRADLO_PROCESS_COUNT: $0"; seq 5000; printf 'no end\377' >&2"#;
    let (code, stdout, stderr) = parts(launch(3, script).arg(odd).output().unwrap());
    assert_eq!(code, 0);
    for rank in 0..3 {
        let expected =
            [format!("{rank} of 3: {odd}")].into_iter().chain((1..=5000).map(|n| n.to_string()));
        assert!(lines_of(rank, &stdout).into_iter().eq(expected));
        assert_eq!(lines_of(rank, &stderr), ["no end\u{fffd}"]);
    }
}

#[test]
fn the_secret_is_new_for_each_job_and_on_no_command_line() {
    let show =
        || succeed(&mut launch(1, "echo $GRADLO_SECRET; cat /proc/[0-9]*/cmdline 2>&1; true"));
    let (first, second) = (show(), show());
    let secret = lines_of(0, &first)[0];
    assert!(secret.len() == 64 && first.matches(secret).count() == 1 && !second.contains(secret));
}

#[test]
fn one_failure_ends_all_with_its_status_and_leaves_no_process() {
    // Rank 0 ends first, for the sake of rank 2, and rank 1 does not heed SIGTERM.
    let script = format!(
        "trap '' TERM; {FAMILY}; case $GRADLO_PROCESS_INDEX in 0) exit 75;; 2) sleep 0.3; exit \
         42;; esac; wait"
    );
    let mut launcher = launch(3, &script).spawn().unwrap();
    let pids = pids(&mut launcher, 3);
    let (code, _, stderr) = parts(launcher.wait_with_output().unwrap());
    assert_eq!((code, &stderr[..]), (42, "gradlo: process 2 has ended with status 42\n"));
    assert!(pids.len() == 9 && !any_lives(&pids));

    let (code, _, stderr) = parts(launch(2, "kill -SEGV $$").output().unwrap());
    assert!(code == 139 && stderr.contains("SIGSEGV"), "{stderr}");
    let (code, _, stderr) = parts(gradlo("launch --processes 2 -- /absent").output().unwrap());
    assert!(code == 127 && stderr.contains("cannot run /absent"), "{stderr}");
}

#[test]
fn signals_reach_every_rank() {
    for (name, status) in [("TERM", 7), ("INT", 8), ("USR1", 0)] {
        let script = format!("trap 'echo {name} >&2; exit {status}' {name}; {FAMILY}; wait");
        let mut launcher = launch(2, &script).spawn().unwrap();
        let pids = pids(&mut launcher, 2);
        signal(name, launcher.id());
        let (code, _, stderr) = parts(launcher.wait_with_output().unwrap());
        assert_eq!(
            (code, [0, 1].map(|rank| lines_of(rank, &stderr))),
            (status, [vec![name], vec![name]])
        );
        assert!(!any_lives(&pids));
    }
}

#[test]
fn no_rank_outlives_a_launcher_that_is_killed() {
    let mut launcher = launch(2, &format!("{FAMILY}; wait")).spawn().unwrap();
    let (pids, start) = (pids(&mut launcher, 2), Instant::now());
    assert!(any_lives(&pids));
    launcher.kill().and_then(|()| launcher.wait()).unwrap();
    while any_lives(&pids) {
        assert!(start.elapsed() < Duration::from_secs(10));
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_failed_job_starts_again_with_its_variables_in_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let script =
        r#"echo "$GRADLO_RESTART_COUNT $A $B $PWD"; [ $GRADLO_RESTART_COUNT = 1 ] || exit 9"#;
    let run = |restarts: usize| {
        let mut command = gradlo(&format!(
            "launch -n 1 --max-restarts {restarts} --env A=$x=; --env B --workdir"
        ));
        parts(command.arg(folder.path()).args(["sh", "-c", script]).env("B", "b").output().unwrap())
    };
    let line = |count| format!("[0] {count} $x=; b {}\n", folder.path().display());
    assert_eq!(run(0), (9, line(0), "gradlo: process 0 has ended with status 9\n".into()));
    let (code, stdout, stderr) = run(3);
    assert!(
        code == 0 && stdout == line(0) + &line(1) && stderr.contains("again (1 of 3)"),
        "{stderr}"
    );
}

#[test]
fn a_job_that_is_told_to_stop_is_not_started_again() {
    let mut command = gradlo("launch -n 1 --max-restarts 5 -- sh -c");
    let mut launcher =
        command.arg("echo $$; exec sleep 600").stdout(Stdio::piped()).spawn().unwrap();
    pids(&mut launcher, 1);
    signal("TERM", launcher.id());
    assert_eq!(parts(launcher.wait_with_output().unwrap()), (143, String::new(), String::new()));
}
