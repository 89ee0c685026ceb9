//! `gradlo tpu`, against the stand-in.

use serde_json::json;

use crate::cloud::{Cloud, Failure, Fault};
use crate::job::*;
use crate::*;

const NEW: &str = "--type v4-8 --runtime-version r";
const BUSY: Failure = (503, "UNAVAILABLE", "try again");
const QUOTA: Failure = (429, "RESOURCE_EXHAUSTED", "Quota limit 'TPUV4' has been exceeded.");

fn cloud(workers: usize) -> Cloud {
    Cloud::new("10.76.0", &[1, 2][..workers])
}

#[test]
fn a_pod_is_created_as_asked_described_and_deleted() {
    let (cloud, script) = (cloud(1), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&script, "#!/bin/sh\r\necho \"$HOME\"\r\n").unwrap();
    let options =
        "--type V4 --topology 2x2x2 --runtime-version r --spot --service-account a@b --network n";
    let created = succeed(
        cloud.tpu(&format!("create a {options}")).arg("--startup-script").arg(script.path()),
    );
    let node = cloud.state().nodes["a"].clone();
    // V4 is number 7 in the API's definition.
    assert_eq!(node["acceleratorConfig"], json!({ "type": 7, "topology": "2x2x2" }));
    assert_eq!(
        [&node["schedulingConfig"], &node["serviceAccount"]],
        [&json!({ "spot": true }), &json!({ "email": "a@b" })]
    );
    assert_eq!(node["networkConfig"], json!({ "network": "n", "enableExternalIps": true }));
    assert_eq!(node["metadata"]["startup-script"], "#!/bin/sh\necho \"$HOME\"\n");
    let described = "name: a\nstate: READY\ntype: V4, 2x2x2, spot\nruntime version: r\nservice \
                     account: a@b\nworker 0: 10.76.0.2 node1\n";
    assert_eq!([created, succeed(&mut cloud.tpu("describe a"))], [described; 2]);

    Job::fails_with(&mut cloud.tpu(&format!("create a {NEW}")), "there is a pod a already");
    succeed(&mut cloud.tpu("delete a"));
    assert!(cloud.state().nodes.is_empty());
    Job::fails_with(&mut cloud.tpu("describe a"), "there is no pod a in projects/p/locations/z");
    Job::fails_with(&mut cloud.tpu("delete ../b"), "a pod's name has");
}

#[test]
fn the_list_has_all_pages_and_what_waits_in_line() {
    let cloud = cloud(0);
    for options in
        ["a --preemptible", "b --reserved", "c --queued --spot", "d --queued --reserved", "e"]
    {
        succeed(&mut cloud.tpu(&format!("create {options} {NEW}")));
    }
    let requests = cloud.state().requests.clone();
    assert_eq!([&requests["c"]["spot"], &requests["d"]["guaranteed"]], [&json!({}); 2]);
    cloud.state().is_held = true;
    let mut waiting = Job::start(&mut cloud.tpu(&format!("create f --queued {NEW}")));
    waiting.until_it_says("is WAITING_FOR_RESOURCES", 1);
    waiting.ctrl_c();
    assert!(waiting.end(130).contains("gradlo tpu delete f --project p --zone z"));

    cloud.state().faults =
        vec![("GET nodes", Fault::Refuse(BUSY)), ("GET queued", Fault::Refuse(QUOTA))];
    let list = succeed(&mut cloud.tpu("list"));
    let rows =
        Vec::from_iter(list.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")));
    let ready = [
        "a READY v4-8, preemptible",
        "b READY v4-8, reserved",
        "c READY v4-8, spot",
        "d READY v4-8, reserved",
        "e READY v4-8, on demand",
    ];
    assert_eq!(rows, [&ready[..], &["f WAITING_FOR_RESOURCES v4-8, on demand"]].concat());
    cloud.state().is_held = false;
    // gcloud lets a queued resource and its node have different names.
    for name in ["c", "f"] {
        let mut state = cloud.state();
        let mut request = state.requests.remove(name).unwrap();
        request["name"] = format!("projects/p/locations/z/queuedResources/{name}-line").into();
        request["state"]["state"] = "ACCEPTED".into();
        state
            .nodes
            .get_mut(name)
            .into_iter()
            .for_each(|node| node["queuedResource"] = request["name"].clone());
        state.requests.insert(format!("{name}-line"), request);
    }
    for name in ["c", "f-line"] {
        succeed(&mut cloud.tpu(&format!("delete {name}")));
    }
    assert!(
        cloud.state().requests.keys().eq(["d"])
            && cloud.state().nodes.keys().eq(["a", "b", "d", "e"])
    );
}

#[test]
fn a_lack_of_quota_or_capacity_is_named_and_passing_failures_pass() {
    let cloud = cloud(1);
    for (fault, cause) in [
        (Fault::Refuse(QUOTA), "'TPUV4' has been exceeded. Ask for more quota"),
        (Fault::NoCapacity, "no more capacity"),
    ] {
        cloud.state().faults = vec![("POST nodes", fault)];
        assert!(!Job::fails_with(cloud.run("").arg("true"), cause).contains("billed"));
    }
    assert_eq!(cloud.state().count("POST nodes"), 2);
    cloud.state().faults = vec![
        ("POST nodes", Fault::Refuse((500, "INTERNAL", "oops"))),
        ("POST nodes", Fault::LoseAnswer),
        ("DELETE", Fault::LoseAnswer),
        ("GET operations", Fault::Refuse(BUSY)),
    ];
    assert!(Job::start(cloud.run("").arg("hostname")).end(0).contains("[0] node1\n"));
    assert!(cloud.state().faults.is_empty() && cloud.state().nodes.is_empty());
}

#[test]
fn nothing_is_ordered_for_a_program_that_cannot_run() {
    let cloud = cloud(0);
    promises::a_program_for_another_processor_is_refused(cloud.run(""));
    Job::fails_with(cloud.run("").arg("./absent"), "cannot run");
    Job::fails_with(cloud.run("--topology 2x2").arg("true"), "with --topology, --type is V2");
    Job::fails_with(cloud.run("--ray 127.0.0.1:9").arg("true"), "Ray at http://127.0.0.1:9");
    Job::fails_with(cloud.run("--ssh-option Prot=22").arg("true"), "Bad configuration option");
    succeed(shell(r#"ssh-keygen -qp -N phrase -f "$0""#).arg(cloud.key()));
    Job::fails_with(cloud.run("").arg("true").env_remove("SSH_AUTH_SOCK"), "Run `ssh-add");
    assert_eq!(cloud.state().calls, [""; 0]);
}

#[test]
fn text_secrets_and_ctrl_c() {
    let cloud = cloud(2);
    promises::text_stays_text_secrets_stay_secret_and_ctrl_c_ends_all(cloud.run(""), &[], 7);
    assert!(cloud.state().nodes.is_empty());
}

#[test]
fn the_pod_is_deleted_after_a_failure_and_after_ctrl_c_while_it_is_created() {
    let cloud = cloud(2);
    promises::the_status_is_the_failing_ranks_after_the_last_restart(cloud.run(""));
    assert!(cloud.state().nodes.is_empty() && cloud.state().count("DELETE") == 1);

    cloud.state().is_held = true;
    let mut job = Job::start(cloud.run("").arg("true"));
    job.until_it_says("is CREATING", 1);
    job.ctrl_c();
    job.until(|_| cloud.state().count("DELETE") > 2);
    cloud.state().is_held = false;
    assert!(job.end(130).contains("the pod pod is deleted") && cloud.state().nodes.is_empty());
}

#[test]
fn a_pod_that_stays_is_named_and_no_other_run_deletes_it() {
    let (cloud, bill) = (
        cloud(1),
        "(v4-16, on demand) is billed until it is deleted: `gradlo tpu delete pod --project p \
         --zone z`",
    );
    cloud.state().faults =
        vec![("DELETE", Fault::Refuse((403, "PERMISSION_DENIED", "not allowed")))];
    let output = Job::start(cloud.run("").arg("true")).end(1);
    assert!(
        output.contains("the deletion has failed: PERMISSION_DENIED") && output.contains(bill),
        "{output}"
    );
    succeed(&mut cloud.tpu("delete pod"));
    assert!(Job::start(cloud.run("--keep").arg("true")).end(0).contains(bill));

    Job::start(cloud.run("").arg("false")).end(1);
    let mut job = Job::start(cloud.run("").args(["sh", "-c", "echo up; sleep 600"]));
    job.until_it_says("[0] up", 1);
    cloud.state().preempt("pod");
    assert!(job.end(1).contains("is PREEMPTED, and this run has not created it"));
    assert!(cloud.state().nodes.contains_key("pod") && cloud.state().count("DELETE") == 2);
}

#[test]
fn a_pod_that_someone_deletes_is_not_created_again() {
    let cloud = cloud(1);
    let mut job =
        Job::start(cloud.run("--max-restarts 3").args(["sh", "-c", "echo up; sleep 600"]));
    job.until_it_says("[0] up", 1);
    succeed(&mut cloud.tpu("delete pod"));
    assert!(
        job.end(255).matches("creating the pod").count() == 1 && cloud.state().nodes.is_empty()
    );
}

#[test]
fn training_resumes_from_the_bucket_after_a_preemption_wipes_the_workers() {
    for (options, kind) in [("--spot", "POST nodes"), ("--spot --queued", "POST queuedResources")] {
        let (cloud, mpi) = (cloud(2), succeed(&mut gradlo("install mpi")));
        let mut run = cloud.run(&format!("{options} --env GRADLO_MPI={}", mpi.trim()));
        run.args(buckets::s3().map(|(name, _)| format!("--env={name}"))).envs(buckets::s3());
        let mut job = Job::start(train_lm(&mut run, format!("s3://bucket/{options}")));
        job.until_it_says("[0] completed step: 45,", 1);
        cloud.state().faults =
            Vec::from_iter((kind == "POST nodes").then_some((kind, Fault::NoCapacity)));
        job.holding(|_| cloud.state().preempt("pod"));
        assert_resumed(&job.end(0));
        let state = cloud.state();
        assert!(state.faults.is_empty() && state.nodes.is_empty() && state.requests.is_empty());
    }
}

/// The index is a folder with one wheel, which holds the stand-in plugin.
#[test]
fn each_worker_installs_libtpu_and_has_its_chips() {
    let (cloud, machine) = (cloud(2), promises::StandIn::new());
    let make = r#"rm dev/*; touch dev/accel0 dev/accel1; info=libtpu-0.0.55.1.dist-info; mkdir libtpu $info
        mv plugin.so libtpu/libtpu.so; touch $info/RECORD
        printf 'Metadata-Version: 2.1\nName: libtpu\nVersion: 0.0.55.1\n' >$info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >$info/WHEEL
        python3 -m zipfile -c libtpu-0.0.55.1-py3-none-any.whl libtpu $info"#;
    succeed(shell(make).current_dir(&machine.0));
    let (root, real) = (machine.0.path().display().to_string(), promises::StandIn::real_plugin());
    cloud.state().variables = Box::new(move |worker| {
        let own = [
            format!("GRADLO_SYSTEM_ROOT={root}"),
            format!("PIP_FIND_LINKS={root}"),
            format!("REAL_PLUGIN={real}"),
        ];
        [
            &own[..],
            &[
                "PIP_NO_INDEX=1".into(),
                "POSES_AS=tpu".into(),
                format!("POD={} of 2 with 2", 1 - worker),
            ],
        ]
        .concat()
    });
    let mut run = cloud.tpu("run pod --type v4-16 --runtime-version r --keep");
    let output = Job::start(run.arg(program("gradlo")).arg("devices")).end(0);
    for (rank, worker) in cloud.state().workers.iter().enumerate() {
        assert!(
            output.contains(&format!("[{rank}] process {rank} of 2, with 2 of 4 devices")),
            "{output}"
        );
        assert!(
            worker
                .home
                .path()
                .join(".cache/gradlo/plugins/libtpu-0.0.55-x86_64/libtpu/libtpu.so")
                .exists()
        );
    }
}
