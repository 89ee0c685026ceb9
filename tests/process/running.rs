//! Dispatch, memory, and the end of the process.

use std::time::{Duration, Instant};

use gradlo::prelude::*;

use crate::child::{Outcome, child};

fn mesh_of_eight() -> gradlo::Result<Mesh> {
    Ok(Mesh::all(&gradlo::init(Options::default().host_device_count(8))?))
}

/// About 400 GFLOP, all of it in kernels.
fn long_work(x: Tensor) -> Tensor {
    (0..200).fold(x.clone(), |y, _| y.matmul(&x))
}

/// The processor time of this thread alone, which no load on the machine can stretch.
fn thread_time() -> Duration {
    let stats = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    Duration::from_nanos(stats.split(' ').next().unwrap().parse().unwrap())
}

#[test]
fn a_call_returns_before_its_work_is_done() {
    let dispatch = child(|| {
        let (work, x) = (jit(long_work), Tensor::zeros([1024, 1024]));
        work.compile(&x)?;
        let (start, before) = (Instant::now(), thread_time());
        let result = work.call(&x)?;
        let spent = thread_time() - before;
        result.wait()?;
        assert!(spent * 10 < start.elapsed(), "the caller did {spent:?} of {:?}", start.elapsed());
        Ok(())
    });
    dispatch().succeeds();
}

#[test]
fn the_process_may_end_while_work_is_running() {
    let leave = child(|| {
        let work = replicate(&mesh_of_eight()?, |x: Tensor| long_work(x.exp()).psum().tanh());
        work.call(Tensor::zeros([8 * 256, 256])).map(drop)
    });
    (0..10).for_each(|_| _ = leave().succeeds());
}

#[test]
fn running_out_of_memory_is_an_error_that_keeps_the_state() {
    let greedy = child(|| {
        let huge = |state: &mut Tensor| {
            *state += 1;
            state.broadcast_to([1 << 22, 1 << 22])
        };
        let mut state = Tensor::from(1) + 1;
        for step in [replicate(&mesh_of_eight()?, huge), jit(huge)] {
            let error = step.call(&mut state).unwrap_err();
            println!("{} {state}", error.to_string().to_lowercase().contains("out of memory"));
        }
        let in_between = jit(|state: &mut Tensor, x: Tensor| {
            *state += x.matmul(&x.transpose([1, 0])).argmax(0).max()
        });
        let failed = in_between.call(&mut state, Tensor::zeros([1 << 22, 1])).is_err();
        println!("{failed} {state}");
        println!("{}", Tensor::zeros([1 << 22, 1 << 22]).wait().is_err());
        Ok(())
    });
    assert_eq!(
        greedy().env("GRADLO_HOST_DEVICE_COUNT", "8").succeeds(),
        "true 2\ntrue 2\ntrue 2\ntrue"
    );
}

#[test]
#[ignore = "an endurance run of over a minute"]
fn a_replica_may_keep_the_others_waiting_for_a_minute() {
    let late = child(|| {
        let total = replicate(&mesh_of_eight()?, |x: Tensor| x.psum());
        let (work, x, ones) = (jit(long_work), Tensor::zeros([2048, 2048]), Tensor::ones([8]));
        total.compile(&ones)?;
        work.compile(&x)?;
        let start = Instant::now();
        work.call(&x)?.wait()?;
        // The first device is busy for that long, and the others wait for it in the collective.
        let runs = 60 / start.elapsed().as_secs().max(1) + 1;
        let start = Instant::now();
        let _busy = (0..runs).try_fold(x, |x, _| work.call(x))?;
        println!("{} {}", total.call(&ones)?, start.elapsed().as_secs() > 45);
        Ok(())
    });
    assert_eq!(late().succeeds(), "[8.0] true");
    let mut impatient = late();
    impatient.env("XLA_FLAGS", "--xla_cpu_collective_call_terminate_timeout_seconds=5");
    assert!(!impatient.output().unwrap().status.success(), "the replicas have not had to wait");
}

/// The first of XLA's own products generates its code, from tables that have destructors.
#[test]
fn the_process_may_end_while_xla_sets_up_a_product() {
    let leave = child(|| {
        let (weight, inputs) = (Tensor::ones([8, 8]), Tensor::ones([100, 32, 8]));
        grad(&weight, |weight| {
            let mut state = Tensor::ones([32, 8]);
            scan(&mut state, &inputs, |state, x| *state = (state.matmul(weight) + x).tanh());
            state.sum()
        });
        print!("flushed");
        Ok(())
    });
    (0..20).for_each(|_| assert_eq!(leave().succeeds(), "flushed"));
}
