//! Tells a process that is stuck from one that is slow.

use std::time::Duration;

use crate::activity::Activity;

/// What process 0 knows of one process's work.
pub struct Watch {
    activity: Activity,
    progress: u64,
    /// The ticks since its latest heartbeat.
    unheard: u32,
    /// How long it has been waiting for others, without progress.
    waited: Duration,
    /// How long it has spent in its own code, without progress, while another was waiting.
    idled: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// These keep the others waiting.
    Stuck(Vec<usize>),
    /// All wait for each other.
    Deadlock,
}

impl Watch {
    pub fn new() -> Self {
        Self {
            activity: Activity::Busy,
            progress: 0,
            unheard: 0,
            waited: Duration::ZERO,
            idled: Duration::ZERO,
        }
    }

    pub fn hear(&mut self, activity: Activity, progress: u64) {
        if progress != self.progress {
            *self = Self { progress, ..Self::new() };
        }
        (self.activity, self.unheard) = (activity, 0);
    }
}

/// Lets `time` pass. `deadlocked` is how long all have been blocked.
pub fn judge(
    all: &mut [Watch],
    deadlocked: &mut Duration,
    time: Duration,
    deadline: Duration,
) -> Option<Verdict> {
    for watch in all.iter_mut() {
        // What a silent process was doing says nothing. Its silence has a deadline of its own.
        watch.unheard = watch.unheard.saturating_add(1);
        if watch.unheard > 3 {
            watch.activity = Activity::Busy;
        }
    }
    let waits = |watch: &Watch| matches!(watch.activity, Activity::Blocked | Activity::Running);
    let still_blocked = |at: &Watch| at.activity == Activity::Blocked && !at.waited.is_zero();
    *deadlocked = if all.iter().all(still_blocked) { *deadlocked + time } else { Duration::ZERO };
    let is_awaited = all.iter().any(|watch| waits(watch) && !watch.waited.is_zero());
    for watch in all.iter_mut() {
        watch.waited = if waits(watch) { watch.waited + time } else { Duration::ZERO };
        match watch.activity {
            _ if !is_awaited => watch.idled = Duration::ZERO,
            Activity::Own => watch.idled += time,
            _ => {}
        }
    }
    let stuck: Vec<_> = (0..all.len()).filter(|&at| all[at].idled >= deadline).collect();
    match stuck[..] {
        [] => (*deadlocked >= deadline).then_some(Verdict::Deadlock),
        _ => Some(Verdict::Stuck(stuck)),
    }
}

#[test]
fn only_a_process_that_keeps_others_waiting_is_stuck() {
    use Activity::*;
    // A script gives each process's activity and progress at each second.
    let run = |script: &dyn Fn(u64) -> [(Activity, u64); 3]| {
        let (mut all, mut deadlocked) = ([(); 3].map(|()| Watch::new()), Duration::ZERO);
        (0..100).find_map(|second| {
            all.iter_mut().zip(script(second)).for_each(|(watch, now)| watch.hear(now.0, now.1));
            let [time, deadline] = [1, 10].map(Duration::from_secs);
            judge(&mut all, &mut deadlocked, time, deadline).map(|verdict| (second, verdict))
        })
    };
    let stuck = |second| Some((second, Verdict::Stuck(vec![1])));
    assert_eq!(run(&|_| [(Blocked, 2), (Own, 1), (Running, 2)]), stuck(10));
    assert_eq!(
        run(&|at| [(Blocked, 2), (if at % 2 == 0 { Own } else { Busy }, 1), (Busy, 2)]),
        stuck(20)
    );
    assert_eq!(run(&|_| [(Blocked, 2); 3]), Some((10, Verdict::Deadlock)));
    for slow in [[(Own, 1); 3], [(Running, 1); 3], [(Blocked, 2), (Busy, 1), (Blocked, 2)]] {
        assert_eq!(run(&|_| slow), None);
    }
    assert_eq!(run(&|at| [(Blocked, at), (Own, 1), (Blocked, at)]), None);
    assert_eq!(run(&|at| [(Blocked, 2), (Own, at / 5), (Blocked, 2)]), None);
}
