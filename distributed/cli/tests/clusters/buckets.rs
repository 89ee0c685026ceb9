//! train-lm's checkpoints on a real S3 server, and on a stand-in for Google Cloud Storage.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::sync::Once;

use crate::job::*;
use crate::*;

/// Starts SeaweedFS with one bucket, for as long as the cluster lasts. Returns how to reach it.
pub fn s3() -> [(&'static str, &'static str); 3] {
    static STARTED: Once = Once::new();
    let settings = [
        ("AWS_ENDPOINT_URL", "http://10.76.0.1:8333"),
        ("AWS_ACCESS_KEY_ID", "id"),
        ("AWS_SECRET_ACCESS_KEY", "key"),
    ];
    STARTED.call_once(|| {
        let start = r#"cd "$CLUSTER_DIR"; mkdir s3; weed server -dir=s3 -ip=10.76.0.1 -s3 -master.volumeSizeLimitMB=256 -volume.max=32 >s3.log 2>&1 &"#;
        assert!(shell(start).envs(settings).status().unwrap().success());
        let mut put = shell(
            "for path in bucket bucket/ready; do curl -f -m 5 -X PUT --aws-sigv4 aws:amz:us-east-1:s3 -u id:key -H x-amz-content-sha256:UNSIGNED-PAYLOAD $AWS_ENDPOINT_URL/$path && done=$path; done; [ $done = bucket/ready ]",
        );
        put.envs(settings).stdout(Stdio::null()).stderr(Stdio::null());
        eventually(|| put.status().unwrap().success());
    });
    settings
}

fn train(address: &str, more: &str) -> Command {
    let mut command = Command::new(program("train-lm"));
    command
        .args(format!("--batch 1 --seq 8 --host-devices 1 {more} --checkpoints").split(' '))
        .arg(address)
        .envs(s3());
    command
}

/// Its state has 40 MB, which go in three parts.
#[test]
fn a_large_state_comes_back_whole_and_no_lock_is_left() {
    let (address, large) = ("s3://bucket/a run/%20#?é/", "--width 512 --layers 1");
    let mut first = Job::start(&mut train(address, &format!("{large} --steps 40")));
    first.until_it_says("completed step: 1,", 1);
    first.ctrl_c();
    let output =
        first.end(130) + &Job::start(&mut train(address, &format!("{large} --steps 40"))).end(0);
    let folder = tempfile::tempdir().unwrap();
    let unbroken =
        succeed(&mut train(folder.path().to_str().unwrap(), &format!("{large} --steps 40")));
    assert!(output.contains("resuming after"));
    assert_eq!(losses(&Vec::from_iter(output.lines())), losses(&Vec::from_iter(unbroken.lines())));
}

#[test]
fn one_run_writes_at_a_time_and_one_that_was_cut_off_writes_no_more() {
    let endless = || {
        train(
            "s3://bucket/lock",
            "--width 32 --layers 1 --steps 9000000 --checkpoint-every 9000000",
        )
    };
    let mut first = Job::start(&mut endless());
    first.until_it_says("completed step: 1,", 1);
    Job::fails_with(&mut endless(), "another run is writing checkpoints there");
    signal("STOP", first.launcher.id());
    let mut second = Job::start(&mut endless());
    second.until_it_says("completed step: 1,", 1);
    first.ctrl_c();
    signal("CONT", first.launcher.id());
    assert!(first.end(1).contains("another run is writing checkpoints there"));
    second.ctrl_c();
    second.end(130);
}

#[test]
fn a_wrong_bucket_or_key_is_an_error_before_the_first_step() {
    for (address, key, cause) in [
        ("s3://bucket/a", "hidden", "403"),
        ("s3://", "key", "write it as gs://BUCKET"),
        ("s3://bucket/../a", "key", "cannot open"),
    ] {
        let output =
            Job::fails_with(train(address, "--steps 1").env("AWS_SECRET_ACCESS_KEY", key), cause);
        assert!(!output.contains("completed") && !output.contains("hidden"), "{output}");
    }
}

/// The part of the XML API that is used: objects with generations, and lists. It is down for 5
/// seconds from the first write of a manifest.
fn google_storage() -> String {
    let (mut objects, mut generation) = (BTreeMap::<String, (u64, Vec<u8>)>::new(), 0);
    let mut outage = None;
    server::serve_with_bodies(move |path, lines, body| {
        outage = outage
            .or((lines[0].starts_with("PUT") && path.contains("manifest")).then(Instant::now));
        if outage.is_some_and(|start| start.elapsed() < Duration::from_secs(5)) {
            return ("503 Service Unavailable".into(), Vec::new());
        }
        let decoded = |text: &str| {
            ["%2F", "%2D", "%2E"]
                .into_iter()
                .zip(["/", "-", "."])
                .fold(text.to_string(), |text, (a, b)| text.replace(a, b))
        };
        let path = decoded(path);
        let (name, query) = path.split_once('?').unwrap_or((&path, ""));
        let (is_allowed, name) = (
            server::header(lines, "authorization") == Some("Bearer pass"),
            name.strip_prefix("/bucket"),
        );
        let Some(name) = name.filter(|_| is_allowed).map(|name| name.trim_start_matches('/'))
        else {
            return ("404 NoSuchBucket".into(), Vec::new());
        };
        let found = |generation| {
            format!(
                "200 OK\r\nETag: \"{generation}\"\r\nx-goog-generation: \
                 {generation}\r\nLast-Modified: Fri, 01 Jan 2027 00:00:00 GMT"
            )
        };
        let own = objects.get(name).map_or(0, |object| object.0);
        match &lines[0][..3] {
            "GET" if name.is_empty() => {
                let prefix =
                    query.split('&').find_map(|pair| pair.strip_prefix("prefix=")).unwrap_or("");
                let entry = |(name, (_, bytes)): (&String, &(u64, Vec<u8>))| {
                    format!(
                        "<Contents><Key>{name}</Key><Size>{}</Size><LastModified>2027-01-01T00:00:\
                         00Z</LastModified></Contents>",
                        bytes.len()
                    )
                };
                let entries = String::from_iter(
                    objects.iter().filter(|object| object.0.starts_with(prefix)).map(entry),
                );
                ("200 OK".into(), format!("<ListBucketResult>{entries}</ListBucketResult>").into())
            }
            "PUT"
                if server::header(lines, "x-goog-if-generation-match")
                    .is_some_and(|asked| asked != own.to_string()) =>
            {
                ("412 Precondition Failed".into(), Vec::new())
            }
            "PUT" => {
                generation += 1;
                objects.insert(name.into(), (generation, body));
                (found(generation), Vec::new())
            }
            "GET" if own > 0 => (found(own), objects[name].1.clone()),
            "DEL" if objects.remove(name).is_some() => ("204 No Content".into(), Vec::new()),
            _ => ("404 NoSuchKey".into(), Vec::new()),
        }
    })
}

#[test]
fn a_job_outlasts_an_outage_and_resumes_from_a_gs_address() {
    let storage = [("GOOGLE_BASE_URL", google_storage()), ("GOOGLE_BEARER_TOKEN", "pass".into())];
    let start = |address| {
        Job::start(train_lm(gradlo("launch -n 2 --max-restarts 1").envs(storage.clone()), address))
    };
    let mut job = start("gs://bucket/run");
    job.until_it_says("[0] completed step: 30,", 1);
    job.holding(|ranks| signal("TERM", &ranks[0]));
    promises::assert_saved_at_one_step(&job.end(0), 2);
    assert!(start("gs://absent/run").end(1).contains("cannot write gs://absent/run"));
}
