//! Processes that die, stop, hang, never come or differ from the others.

use std::io::Read;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use gradlo::prelude::*;

use crate::child::child;
use crate::common::assert_error;
use crate::job::{Ended, SECRET, assert_failed, coordinator, end, job, run, spawn, succeed};

const DEADLINE: u64 = 3;

fn impatient(mut ranks: Vec<Command>) -> Vec<Command> {
    ranks.iter_mut().for_each(|rank| _ = rank.env("GRADLO_DEADLINE", DEADLINE.to_string()));
    ranks
}

/// Takes steps for ever. After the third it prints a `!`, and does what `FAULT` says.
fn train() -> gradlo::Result<()> {
    let sum = pmap(|x: Tensor| x.psum());
    for step in 0.. {
        sum.call(Tensor::ones([1]))?.wait()?;
        if step == 3 {
            println!("!");
            match std::env::var("FAULT").as_deref() {
                Ok("sleeps") => std::thread::sleep(Duration::MAX),
                Ok("spins") => loop {
                    (Tensor::ones([8]) * 2).wait()?;
                },
                Ok("returns") => break,
                Ok("fails") => std::process::exit(3),
                _ => {}
            }
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

fn wait_for_steps(rank: &mut Child) {
    let (stdout, mut byte) = (rank.stdout.as_mut().unwrap(), [0]);
    while byte != *b"!" {
        stdout.read_exact(&mut byte).unwrap();
    }
}

/// Sends a fault that is a signal, such as `-KILL`.
fn signal(fault: &str, victim: &Child) {
    if fault.starts_with('-') {
        let kill =
            Command::new("sh").args(["-c", &format!("kill {fault} {}", victim.id())]).status();
        assert!(kill.unwrap().success());
    }
}

/// Returns how the others ended, and how long after the fault.
fn afflict(mut ranks: Vec<Command>, victim: usize, fault: &str) -> (Vec<Ended>, Duration) {
    ranks[victim].env("FAULT", fault);
    let mut ranks = spawn(&mut ranks);
    let mut victim = ranks.remove(victim);
    wait_for_steps(&mut victim);
    let start = Instant::now();
    signal(fault, &victim);
    let (others, elapsed) = (ranks.into_iter().map(end).collect(), start.elapsed());
    victim.kill().and_then(|()| victim.wait()).unwrap();
    (others, elapsed)
}

#[test]
fn a_death_ends_the_others_at_once_and_leaves_no_shared_memory() {
    let rank = child(train);
    let segments = || std::fs::read_dir("/dev/shm").unwrap().flatten().map(|file| file.path());
    for (victim, fault, says) in [
        (0, "-KILL", "has died"),
        (2, "-KILL", "has died"),
        (0, "fails", "status 3"),
        (1, "returns", "the end of the program"),
    ] {
        let before: Vec<_> = segments().collect();
        let (others, elapsed) = afflict(job(&rank, 3, 1), victim, fault);
        assert_failed(&others, &[&format!("process {victim} "), says]);
        assert!(elapsed < Duration::from_secs(10), "{elapsed:?}");
        // Another test's job may be starting.
        let new: Vec<_> = segments().filter(|file| !before.contains(file)).collect();
        let is_gone = |_| {
            new.iter().all(|file| !file.exists()) || {
                std::thread::sleep(Duration::from_millis(100));
                false
            }
        };
        assert!((0..100).any(is_gone), "{new:?}");
    }
}

#[test]
fn a_process_that_returns_the_error_of_anothers_end_has_no_status_of_its_own() {
    let rank = child(|| {
        gradlo::barrier()?;
        println!("!");
        match std::env::var("FAULT").as_deref() {
            Ok("fails") => std::process::exit(1),
            Ok(_) => std::thread::sleep(Duration::MAX),
            Err(_) => {}
        }
        gradlo::barrier()
    });
    for (victim, fault) in [(0, "-KILL"), (1, "-TERM"), (1, "fails")] {
        let mut ranks = job(&rank, 2, 1);
        ranks[victim].env("FAULT", fault);
        let mut ranks = spawn(&mut ranks);
        ranks.iter_mut().for_each(wait_for_steps);
        signal(fault, &ranks[victim]);
        let ended: Vec<_> = ranks.into_iter().map(end).collect();
        let codes = [victim, 1 - victim].map(|index| ended[index].code);
        assert_eq!(codes, [(fault == "fails").then_some(1), Some(75)], "{ended:?}");
        assert_failed([&ended[1 - victim]], &[&format!("failed: process {victim} ")]);
    }
}

#[test]
fn a_stopped_or_stuck_process_is_named_after_the_deadline() {
    let rank = child(train);
    for (victim, fault, says) in [
        (0, "-STOP", "silent"),
        (1, "-STOP", "silent"),
        (0, "sleeps", "own code"),
        (2, "spins", "own code"),
    ] {
        let start = Instant::now();
        let (others, elapsed) = afflict(impatient(job(&rank, 3, 1)), victim, fault);
        assert_failed(&others, &[&format!("failed: process {victim} "), says, "3 s"]);
        assert!(start.elapsed().as_secs() >= DEADLINE - 1, "{:?}", start.elapsed());
        assert!(elapsed.as_secs() < DEADLINE + 7, "{elapsed:?}");
    }
}

#[test]
#[ignore = "it keeps a core busy for 20 seconds, and CI runs it"]
fn a_slow_step_a_long_compile_and_lifted_work_are_no_failures() {
    let rank = child(|| {
        let (is_slow, long) = (gradlo::process_index()? == 1, Duration::from_secs(DEADLINE + 1));
        let work = pmap(|rounds: Tensor| {
            let mut state = (rounds, Tensor::ones([64, 64]));
            while_loop(
                &mut state,
                |state| state.0.greater(0),
                |state| *state = (&state.0 - 1, state.1.matmul(&state.1).sin()),
            );
            state.1.sum().psum()
        });
        // Only one process has work, and it doubles until a step outlasts the deadline.
        for power in 12.. {
            let start = Instant::now();
            work.call(Tensor::full([1], i32::from(is_slow) << power))?.wait()?;
            if gradlo::process_broadcast(&Tensor::from(start.elapsed() > long), 0)?.item()? {
                break;
            }
        }
        if is_slow {
            gradlo::without_deadline(|| std::thread::sleep(long));
            tracing::subscriber::with_default(SlowCompile(long), || {
                jit(|x: Tensor| x.cos()).call(1.0)
            })?;
        }
        gradlo::barrier()
    });
    succeed(impatient(job(&rank, 2, 1)));
}

/// Makes the compiler take this much longer.
struct SlowCompile(Duration);

impl tracing::Subscriber for SlowCompile {
    fn enabled(&self, span: &tracing::Metadata) -> bool {
        span.name() == "compile"
    }
    fn new_span(&self, _: &tracing::span::Attributes) -> tracing::Id {
        tracing::Id::from_u64(1)
    }
    fn enter(&self, _: &tracing::Id) {
        std::thread::sleep(self.0);
    }
    fn record(&self, _: &tracing::Id, _: &tracing::span::Record) {}
    fn record_follows_from(&self, _: &tracing::Id, _: &tracing::Id) {}
    fn event(&self, _: &tracing::Event) {}
    fn exit(&self, _: &tracing::Id) {}
}

#[test]
fn a_job_that_cannot_form_says_why() {
    let rank = child(|| gradlo::init(Options::default()).map(drop));
    let three = |change: &dyn Fn(&mut Vec<Command>)| {
        let mut ranks = job(&rank, 3, 2);
        change(&mut ranks);
        run(ranks)
    };
    let in_vain = |change: &dyn Fn(&mut Vec<Command>)| {
        three(&|ranks| {
            ranks.iter_mut().for_each(|rank| _ = rank.env("GRADLO_JOIN_DEADLINE", "4"));
            change(ranks);
        })
    };
    assert_failed(&in_vain(&|ranks| _ = ranks.remove(1)), &["process 1 did not arrive within 4 s"]);
    assert_failed(
        &in_vain(&|ranks| _ = ranks.remove(0)),
        &["has not reached process 0 at 127.0.0.1"],
    );
    let ended = in_vain(&|ranks| _ = ranks[2].env("GRADLO_SECRET", "another long secret"));
    assert_failed(&ended[..2], &["process 2 did not arrive", "another secret"]);
    assert_failed(&ended[2..], &["process 2 has another secret"]);
    for twice in ["0", "1"] {
        let ended = three(&|ranks| {
            ranks[2].env("GRADLO_PROCESS_INDEX", twice);
            ranks.drain(1..2).for_each(drop);
            ranks.extend((twice == "1").then(|| {
                let mut again = rank();
                again.envs(ranks[1].get_envs().filter_map(|(name, value)| Some((name, value?))));
                again
            }));
        });
        assert_failed(&ended, &[&format!("there are two of process {twice}")]);
    }
    let ended = three(&|ranks| _ = ranks[1].env("GRADLO_HOST_DEVICE_COUNT", "4"));
    assert_failed(&ended, &["process 1", "has 4 cpu devices", "has 2 cpu devices"]);
    let ended = three(&|ranks| {
        _ = ranks[2].env_remove("GRADLO_HOST_DEVICE_COUNT").env("GRADLO_PLATFORM", "cuda")
    });
    assert_failed(&ended, &["process 2", "the cuda platform", "the cpu platform"]);
    assert_failed(
        &three(&|ranks| _ = ranks[1].env("GRADLO_MPI", "/absent")),
        &["cannot load MPICH from /absent"],
    );
}

#[test]
fn another_program_shape_or_state_is_an_error_before_the_step() {
    let rank = child(|| {
        // The options win over the variables, whose index is wrong and whose secret differs.
        let own: usize = std::env::var("OWN").unwrap().parse().unwrap();
        let options = Options::default().process(own, 2).secret(SECRET);
        assert!(!format!("{options:?}").contains(SECRET));
        let mesh = Mesh::all(&gradlo::init(options.coordinator(std::env::var("AT").unwrap()))?);
        let step = |scale: usize| {
            replicate(&mesh, move |layer: &Linear, x: Tensor| {
                layer.forward(&x).sum().psum() * scale
            })
        };
        let (layer, x) = (|seed| Linear::new(&mut Rng::new(seed), 3, 2), Tensor::ones([2, 3]));
        assert_error(step(2 + own).call(&layer(0), &x), &["process 1 has traced another program"]);
        assert_error(
            step(1).call(&layer(0), Tensor::ones([2 + 2 * own, 3])),
            &["process 1 passes", "f32[4, 3]", "f32[2, 3]"],
        );
        assert_error(
            step(1).call(&layer(own as u64), &x),
            &["weight", "other values on process 1"],
        );
        let same = step(1);
        same.call(&layer(0), &x)?.wait()?;
        assert_error(
            same.call(&layer(0), &x * (2 + own)),
            &["other values on process 1", "shard_local"],
        );
        let outcome =
            if own == 0 { gradlo::barrier() } else { gradlo::process_allgather(&x).map(drop) };
        assert_error(
            outcome,
            &["process 1 has come to process_allgather at failures.rs:", "process 0 is at barrier"],
        );

        // Both have been agreed on, and now each process calls another.
        let other =
            replicate(&mesh, |layer: &Linear, x: Tensor| layer.forward(&x).sum().psum() + 1);
        other.call(&layer(0), &x)?.wait()?;
        assert_error(
            [&same, &other][own].call(&layer(0), &x),
            &["process 1 has come to replicate"],
        );
        let [old, new] = [1, 2].map(|factor| same.call(&layer(0), &x * factor));
        let (either, add) = ([old?, new?][own].clone(), replicate(&mesh, |x: &Tensor| x + 1));
        assert_error(add.call(&either), &["other values on process 1"]);
        let rows = gradlo::datasets::Rows::new(Tensor::ones([64, 3]))?;
        let batch = Loader::new(rows, 8).shuffle(own as u64).on(&mesh).epoch(0).next().unwrap();
        assert_error(same.call(&layer(0), batch?), &["f32[8, 3]", "same seeds"]);
        Ok(())
    });
    let (mut ranks, at) = (job(&rank, 2, 1), coordinator());
    for (own, rank) in ranks.iter_mut().rev().enumerate() {
        rank.env("OWN", own.to_string()).env("AT", &at).env("GRADLO_SECRET", own.to_string());
    }
    succeed(ranks);
}

#[test]
fn processes_that_stop_together_wait_for_each_others_last_work() {
    let rank = child(|| {
        let (own, stop) = (gradlo::process_index()?, gradlo::train::Stop::on_signals()?);
        if own == 1 {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::TERM)
                .unwrap();
        }
        while !stop.is_requested() {}
        std::thread::sleep(Duration::from_secs(if own == 0 { 2 } else { 0 }));
        println!("exported");
        std::process::exit(143)
    });
    for ended in run(job(&rank, 2, 1)) {
        assert_eq!((ended.code, &ended.stdout[..], &ended.stderr[..]), (Some(143), "exported", ""));
    }
}

#[test]
#[ignore = "it makes network namespaces, and CI runs it"]
fn a_host_that_is_cut_off_is_named_after_the_deadline() {
    let rank = child(train);
    for victim in [0, 2] {
        let hosts = crate::hosts_on_one_machine::Hosts::new(3);
        let on_host = |(index, rank): (usize, Command)| {
            let mut command = hosts.run(index, &rank);
            command.env("GRADLO_COORDINATOR", "host0:61440");
            command
        };
        let mut ranks = spawn(&mut Vec::from_iter(
            impatient(job(&rank, 3, 1)).into_iter().enumerate().map(on_host),
        ));
        wait_for_steps(&mut ranks[victim]);
        hosts.cut_off(victim);
        let (start, mut ended) = (Instant::now(), Vec::from_iter(ranks.into_iter().map(end)));
        assert!(start.elapsed().as_secs() < DEADLINE + 7);
        assert_failed([&ended.remove(victim)], &["the network to it is cut"]);
        assert_failed(&ended, &[&format!("failed: process {victim} "), "the network to it is cut"]);
    }
}
