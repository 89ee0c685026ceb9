//! What a steady step asks of the system, and the profile that shows where its time goes.

use std::time::{Duration, Instant};

use gradlo::prelude::*;

use crate::child::{Outcome, child};

/// The page faults so far, and the resident megabytes.
fn usage() -> [usize; 2] {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let fields: Vec<_> = stat.rsplit_once(") ").unwrap().1.split(' ').collect();
    [
        fields[7].parse().unwrap(),
        (fields[21].parse::<usize>().unwrap() * rustix::param::page_size()) >> 20,
    ]
}

#[test]
fn a_steady_step_has_no_page_faults_and_idle_memory_goes_back() {
    let run = child(|| {
        // Large pages would hide most faults.
        rustix::thread::disable_transparent_huge_pages(true).unwrap();
        let step = jit(|x: &Tensor| (x.expand_dims(0) + x.expand_dims(1)).softmax(-1).softmax(-1));
        let x = Tensor::ones([4000]);
        let steps = |count| (0..count).try_for_each(|_| step.call(&x)?.wait());
        steps(3)?;
        let [before, busy] = usage();
        steps(10)?;
        // Each step has three buffers of 15,625 pages. A result may be freed an instant late.
        assert!(usage()[0] - before < 50_000, "{} faults", usage()[0] - before);
        let start = Instant::now();
        while usage()[1] > busy - 100 {
            assert!(start.elapsed() < Duration::from_secs(60), "{busy} MB stay in use");
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    });
    run().succeeds();
}

#[test]
fn a_profile_accounts_for_the_time_and_saves_a_trace() {
    let run = child(|| {
        let (x, step) =
            (Tensor::ones([500, 300]), jit(|x: &Tensor| x.matmul(&x.matrix_transpose()).tanh()));
        // Nothing waits for the runs but the profile.
        let (start, (_, profile)) =
            (Instant::now(), gradlo::profile(|| [(); 3].map(|()| step.call(&x))));
        let (rows, elapsed) = (profile.rows(), start.elapsed());
        let calls =
            |name: &str| rows.iter().find(|row| row.name.starts_with(name)).map(|row| row.calls);
        let counts = [
            "dense, right transposed: [500, 300], [500, 300]",
            "XLA's own code",
            "compiling",
            "tracing",
        ]
        .map(calls);
        assert_eq!(counts, [3, 3, 1, 1].map(Some), "{profile}");
        let total: Duration = rows.iter().map(|row| row.time).sum();
        assert!(total <= elapsed && rows.is_sorted_by(|a, b| a.time >= b.time), "{profile}");

        let folder = tempfile::tempdir().unwrap();
        profile.save_trace(folder.path().join("trace.json"))?;
        let trace: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.path().join("trace.json")).unwrap())
                .unwrap();
        let events = trace["traceEvents"].as_array().unwrap();
        let count = |category: &str, phase: &str| {
            events.iter().filter(|e| e["cat"] == category && e["ph"] == phase).count()
        };
        assert_eq!([count("kernel", "X"), count("run", "b"), count("run", "e")], [3; 3]);
        profile.save_trace(folder.path().join("no/trace.json"))
    });
    run().says(1, &["cannot write", "no/trace.json"]);
}
