//! `launch --ray`. The tests run in the order of their names, and the last loses a node.

use std::process::Command;

use serde_json::Value;

use crate::cloud::Cloud;
use crate::job::*;
use crate::*;

fn launch(more: &str) -> Command {
    launcher(&format!("launch --ray {} {more}", variable("RAY_ADDRESS")))
}

fn token() -> String {
    std::fs::read_to_string(variable("RAY_AUTH_TOKEN_PATH")).unwrap()
}

fn jobs() -> Vec<Value> {
    let request = ureq::get(format!("{}/api/jobs/", variable("RAY_ADDRESS")));
    let answer = request.header("Authorization", format!("Bearer {}", token())).call().unwrap();
    serde_json::from_reader(answer.into_body().into_reader()).unwrap()
}

fn open_job() -> Option<Value> {
    jobs().into_iter().find(|job| job["status"] == "RUNNING" || job["status"] == "PENDING")
}

fn assert_no_job() {
    assert_eq!(open_job(), None);
}

#[test]
fn mnist() {
    promises::four_processes_of_mnist_are_a_pod_of_32_devices(launch("-n 4"));
}

#[test]
fn text_secrets_and_ctrl_c() {
    // Ray tells no status of a job that it has stopped.
    promises::text_stays_text_secrets_stay_secret_and_ctrl_c_ends_all(
        launch("-n 2"),
        &[token()],
        143,
    );
    assert_no_job();
}

#[test]
fn failures() {
    for (options, room) in [
        ("-n 5", "4 of 5 processes with 1 CPU"),
        ("-n 1 --gpus 3", "0 of 1"),
        ("-n 9 --tpus 2", "8 of 9"),
    ] {
        Job::fails_with(launch(options).arg("true"), &format!("have room for {room}"));
    }
    Job::fails_with(
        launch("-n 1").arg("true").env_remove("RAY_AUTH_TOKEN_PATH").env("HOME", "/absent"),
        "needs the cluster's token",
    );
    Job::fails_with(
        launch("-n 1").arg("true").env("RAY_AUTH_TOKEN", "wrong"),
        "not this cluster's",
    );
    let folder = tempfile::tempdir().unwrap();
    succeed(shell("head -c 101M /dev/urandom >large").current_dir(&folder));
    Job::fails_with(launch("-n 1").arg("--workdir").arg(folder.path()).arg("true"), "100 MiB");
    assert_eq!(jobs(), [Value::Null; 0]);

    promises::a_program_for_another_processor_is_refused(launch("-n 1"));
    promises::the_status_is_the_failing_ranks_after_the_last_restart(launch("-n 2 --tpus 2"));
    assert_no_job();
}

#[test]
fn lines_show_once_and_a_launch_sees_no_files_of_the_last() {
    let script = r"ls; touch file; printf 'a\r'; sleep 3; printf '\nb\n'; sleep 3; echo c; printf '%1500000s\n' d; echo e";
    for script in [script, "ls; echo none"] {
        let output =
            Job::start(launch("-n 1 --resource node:10.77.0.2=1").args(["sh", "-c", script]))
                .end(0);
        let shown = String::from_iter(lines_of(0, &output).into_iter().map(str::trim));
        assert_eq!(shown, if script.contains("none") { "none" } else { "abcde" });
    }
}

/// One rank's node answers late, which Ctrl-C does not wait for.
#[test]
fn no_rank_starts_before_all_can() {
    let folder = tempfile::tempdir().unwrap();
    let mut raylet = cluster("exec sh -c");
    raylet.arg(
        "for pid in $(ip netns pids $(ip netns identify)); do grep -qx raylet /proc/$pid/comm && \
         echo $pid; done 2>/dev/null; :",
    );
    let raylet = succeed(raylet.env("NODE", "2"));
    let mut job = Job::start(launch("-n 4").arg("touch").arg(folder.path().join("started")));
    signal("STOP", raylet.trim());
    job.until(|_| jobs().iter().any(|job| job["status"] == "RUNNING"));
    std::thread::sleep(std::time::Duration::from_secs(1));
    job.ctrl_c();
    signal("CONT", raylet.trim());
    job.end(130);
    // Ray stops a job only once it has started its supervisor.
    eventually(|| open_job().is_none());
    assert!(!folder.path().join("started").exists());
}

#[test]
fn gpus_are_found_by_each_rank() {
    let machine = promises::StandIn::new();
    let on = |ranks, gpus| {
        let all = machine.gpus(
            launch(&format!("-n {ranks} --gpus {gpus} --resource node:10.77.0.2=0.25")),
            ranks,
        );
        Vec::from_iter(all.iter().map(|rank| rank.replace("node1 ", "")))
    };
    assert_eq!(on(3, "0.5"), ["0 [0]", "0 [0]", "1 [0]"]);
    assert_eq!(on(2, "1"), ["0 [0]", "1 [0]"]);
    assert_eq!(on(1, "2"), ["0,1 [0][1]"]);
}

/// The workers are the two nodes on which Ray does not run yet.
#[test]
fn the_workers_of_a_pod_join_and_run() {
    let cloud = Cloud::new("10.77.0", &[4, 5]);
    cloud.state().variables = Box::new(|_| {
        let unreported = "RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/";
        vec![unreported.into(), "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=80000000".into()]
    });
    let mut run = cloud.run(&format!("--ray {}", variable("RAY_ADDRESS")));
    let output = Job::start(
        run.args(["sh", "-c", r#"hostname; "$0" devices --host-devices 2 --psum"#])
            .arg(program("gradlo")),
    )
    .end(0);
    for rank in 0..2 {
        let lines = lines_of(rank, &output);
        assert_eq!(
            [lines[0], lines[lines.len() - 1]],
            [&format!("node{}", 4 + rank), "the psum of 1 is 4"]
        );
    }
    assert!(cloud.state().nodes.is_empty());
    assert_no_job();
}

#[test]
fn train_lm_outlives_a_kill_and_a_lost_node() {
    let folder = tempfile::tempdir().unwrap();
    let mut job = Job::start(train_lm(
        &mut launch("-n 2 --gpus 2 --env CUDA_VISIBLE_DEVICES= --max-restarts 2"),
        &folder,
    ));
    job.once_saved(&folder, 20, |ranks| signal("KILL", ranks.last().unwrap()));
    job.once_saved(&folder, 100, |ranks| {
        let namespace = succeed(&mut shell(&format!(
            "for pid in {}; do ip netns identify $pid; done | sort | tail -n 1",
            ranks.join(" ")
        )));
        succeed(&mut cluster(&format!("lose {}", namespace.trim().rsplit('-').next().unwrap())));
    });
    let output = job.end(0);
    assert!(output.contains("status 137 (SIGKILL)") && output.contains("is lost"));
    assert_resumed(&output);
    assert_no_job();
}
