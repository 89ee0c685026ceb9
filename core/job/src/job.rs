//! A process's membership of a job.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::activity::{Gauges, Guard};
use crate::store::wire::{
    self, MAX_REQUEST, MAX_STORED, Patient, Place, Reply, Request, Roster, TICK,
};
use crate::{Result, Seat, Secret, lock, spawn, store};

/// The exit status of a process that ends because its job has failed: `EX_TEMPFAIL`.
pub const ENDED_BY_PEER: u8 = 75;
/// The statuses of a `main` that returns an error, and of one that panics.
const OF_ANY_ERROR: [i32; 2] = [1, 101];
/// How long a process has to end by itself, with an error of its own, once the job has failed.
const GRACE: Duration = Duration::from_secs(1);
const END: &str = "the end of the program";

/// How patient a job is.
#[derive(Clone, Copy)]
pub struct Terms {
    /// How long a process may be silent, or keep the others waiting.
    pub deadline: Duration,
    /// How long processes wait for each other at the start.
    pub join_deadline: Duration,
    /// Ends this process with the cause of the job's failure. A collective that waits for a dead
    /// peer never returns, so an error cannot do it.
    pub end: fn(&str),
}

/// This process's connection to its job. It lasts as long as the process.
pub struct Job {
    seat: Seat,
    terms: Terms,
    roster: OnceLock<Roster>,
    stream: Mutex<TcpStream>,
    inbox: Mutex<Inbox>,
    arrival: Condvar,
    requests: AtomicU64,
    /// How often each set of processes has met.
    meetings: Mutex<HashMap<Vec<usize>, u64>>,
    /// The status with which all have agreed to end.
    agreed_status: AtomicI32,
    gauges: Gauges,
    is_leaving: AtomicBool,
}

#[derive(Default)]
struct Inbox {
    values: HashMap<u64, Vec<Vec<u8>>>,
    failure: Option<String>,
}

impl Job {
    /// Waits until all processes have come.
    pub fn join(seat: Seat, secret: &Secret, terms: Terms) -> Result<&'static Self> {
        let stream = store::connect(&seat, secret, terms)?;
        let reader = Patient::new(&stream, terms.deadline).map_err(|error| error.to_string())?;
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let join =
            Request::Join { index: seat.index, count: seat.count, host, pid: std::process::id() };
        let job: &'static Self = Box::leak(Box::new(Self {
            seat,
            terms,
            roster: OnceLock::new(),
            stream: Mutex::new(stream),
            inbox: Mutex::default(),
            arrival: Condvar::new(),
            requests: AtomicU64::new(0),
            meetings: Mutex::default(),
            agreed_status: AtomicI32::new(0),
            gauges: Gauges::default(),
            is_leaving: AtomicBool::new(false),
        }));
        job.send(&join)?;
        spawn("job", move || job.listen(reader))?;
        spawn("heartbeat", || job.beat())?;
        job.wait(|_| job.roster.get().map(|_| job))
    }

    /// The rank of this process.
    pub fn index(&self) -> usize {
        self.seat.index
    }

    /// The number of processes.
    pub fn count(&self) -> usize {
        self.seat.count
    }

    /// The ranks of all processes.
    pub fn all(&self) -> Vec<usize> {
        (0..self.count()).collect()
    }

    /// The host name of each process.
    pub fn hosts(&self) -> &[String] {
        &self.roster().hosts
    }

    /// A name that no other job has.
    pub fn id(&self) -> &str {
        &self.roster().id
    }

    fn roster(&self) -> &Roster {
        self.roster.get().expect("`join` waited for it")
    }

    /// An address of this host that the others reach.
    pub(crate) fn address(&self) -> IpAddr {
        let own = lock(&self.stream).local_addr().map(|at| at.ip().to_canonical());
        own.ok().filter(|own| !own.is_loopback()).unwrap_or(self.roster().address)
    }

    /// The process is at work that no deadline applies to.
    pub fn busy(&'static self) -> Guard {
        Guard::new(&self.gauges.busy, 1)
    }

    /// The process is at such work too, unless it waits for others.
    pub fn lifted(&'static self) -> Guard {
        Guard::new(&self.gauges.lifted, 1)
    }

    /// An accelerator has work that involves other processes.
    pub fn running(&'static self) -> Guard {
        Guard::new(&self.gauges.running, 1)
    }

    /// The process waits for others.
    pub(crate) fn blocked(&'static self) -> Guard {
        Guard::new(&self.gauges.blocked, 1)
    }

    /// Work that is counted as [busy](Self::busy) has paused.
    pub(crate) fn paused(&'static self) -> Guard {
        Guard::new(&self.gauges.busy, -1)
    }

    /// Starts the deadline anew, since this process has got further.
    pub fn note_progress(&self) {
        self.gauges.progress.fetch_add(1, Relaxed);
    }

    /// How often these processes have met.
    pub fn meetings(&self, members: &[usize]) -> u64 {
        lock(&self.meetings).get(members).copied().unwrap_or(0)
    }

    /// Waits until all `members`, in rising order, have come to this call, and returns the value of
    /// each. It is an error for all if their `label`s differ.
    pub fn meet<T: Serialize + DeserializeOwned>(
        &'static self,
        members: &[usize],
        label: &str,
        value: &T,
    ) -> Result<Vec<T>> {
        let number = *lock(&self.meetings)
            .entry(members.into())
            .and_modify(|count| *count += 1)
            .or_insert(1);
        // This hasher has fixed keys.
        let position = (BuildHasherDefault::<DefaultHasher>::new().hash_one(members), number);
        let place = if label == END { Place::End(position) } else { Place::InOrder(position) };
        let all =
            self.exchange(place, members.len(), label, &(label.to_string(), encode(value)))?;
        match all.iter().position(|theirs| theirs.0 != all[0].0) {
            Some(at) => Err(format!(
                "process {} has come to {}, where process {} is at {}. All processes must make \
                 the same calls, in the same order",
                members[at], all[at].0, members[0], all[0].0
            )),
            None => all.iter().map(|theirs| decode(&theirs.1)).collect(),
        }
    }

    /// As [`meet`](Self::meet) for all processes, but by a name and not in the order of the calls,
    /// as a background thread needs.
    pub fn meet_at<T: Serialize + DeserializeOwned>(
        &'static self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>> {
        self.exchange(Place::Named(name.into()), self.count(), "", value)
    }

    fn exchange<T: Serialize + DeserializeOwned>(
        &'static self,
        place: Place,
        size: usize,
        label: &str,
        value: &T,
    ) -> Result<Vec<T>> {
        self.note_progress();
        let _blocked = self.blocked();
        let all = self.ask(|id| Request::Meet {
            id,
            place,
            size,
            label: label.into(),
            value: encode(value),
        })?;
        self.note_progress();
        all.iter().cycle().take(size).map(|bytes| decode(bytes)).collect()
    }

    /// Ends the job for all, and waits until they have been told. `what` goes on from this
    /// process's name.
    pub fn fail(&self, what: &str) {
        let _ = self.send(&Request::Fail(what.chars().take(1 << 12).collect()));
        let is_unheard = |inbox: &mut Inbox| inbox.failure.is_none();
        drop(self.arrival.wait_timeout_while(lock(&self.inbox), GRACE, is_unheard));
    }

    /// Notes that all processes are going to end with this status, which then is no failure.
    pub fn agree_on_status(&self, status: i32) {
        self.agreed_status.store(status, Relaxed);
    }

    /// To be called as the process exits. Success waits until all have come to their end, so no
    /// process succeeds in a job that has failed. Returns the status to exit with.
    pub fn leave(&'static self, status: i32) -> i32 {
        if status != 0 && status != self.agreed_status.load(Relaxed) {
            self.is_leaving.store(true, Relaxed);
            // Whichever status reaches a launcher first, only the cause has one of its own.
            let is_consequence = OF_ANY_ERROR.contains(&status) && self.has_failed_elsewhere();
            self.fail(&format!("has exited with status {status}"));
            return if is_consequence { ENDED_BY_PEER.into() } else { status };
        }
        let outcome = self.meet(&self.all(), END, &());
        self.is_leaving.store(true, Relaxed);
        outcome.map_or_else(
            |cause| {
                self.fail(&format!("has ended too early: {cause}"));
                (self.terms.end)(cause.strip_prefix(FAILED).unwrap_or(&cause));
                ENDED_BY_PEER.into()
            },
            |_| status,
        )
    }

    /// Whether this process has heard of a failure that is not blamed on itself.
    fn has_failed_elsewhere(&self) -> bool {
        let own = format!("process {} ", self.index());
        lock(&self.inbox).failure.as_ref().is_some_and(|cause| !cause.starts_with(&own))
    }

    fn ask(&self, request: impl FnOnce(u64) -> Request) -> Result<Vec<Vec<u8>>> {
        let id = self.requests.fetch_add(1, Relaxed);
        self.send(&request(id))?;
        self.wait(|inbox| inbox.values.remove(&id))
    }

    /// A connection that has failed shows in what the listening thread reads.
    fn send(&self, request: &Request) -> Result<()> {
        let frame = wire::frame(request);
        if frame.len() > MAX_REQUEST {
            return Err(format!("the job's store takes {MAX_REQUEST} bytes, not {}", frame.len()));
        }
        let mut stream = lock(&self.stream);
        if stream.write_all(&frame).is_err() {
            // Nothing may follow half a message.
            let _ = stream.shutdown(std::net::Shutdown::Write);
        }
        Ok(())
    }

    fn wait<T>(&self, mut take: impl FnMut(&mut Inbox) -> Option<T>) -> Result<T> {
        let mut inbox = lock(&self.inbox);
        loop {
            match (take(&mut inbox), &inbox.failure) {
                (Some(found), _) => return Ok(found),
                (None, Some(cause)) => return Err(format!("{FAILED}{cause}")),
                _ => inbox = self.arrival.wait(inbox).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }

    fn listen(&self, mut reader: impl Read) {
        let cause = loop {
            let reply = wire::receive(&mut reader, 2 * MAX_STORED);
            let mut inbox = lock(&self.inbox);
            match reply {
                Ok(Reply::Beat) => continue,
                Ok(Reply::Started(roster)) => _ = self.roster.set(roster),
                Ok(Reply::Values { id, values }) => _ = inbox.values.insert(id, values),
                Ok(Reply::Failed(cause)) => break cause,
                Err(error) => {
                    let fate = wire::fate(&error, self.terms.deadline);
                    break format!("process 0 (at {}) {fate}", self.seat.coordinator);
                }
            }
            self.arrival.notify_all();
        };
        lock(&self.inbox).failure = Some(cause.clone());
        self.arrival.notify_all();
        if self.roster.get().is_some() {
            std::thread::sleep(GRACE);
            if !self.is_leaving.load(Relaxed) {
                (self.terms.end)(&cause);
            }
        }
    }

    fn beat(&self) {
        while lock(&self.inbox).failure.is_none() {
            let (progress, activity) = (self.gauges.progress.load(Relaxed), self.gauges.activity());
            let _ = self.send(&Request::Beat { activity, progress });
            std::thread::sleep(TICK);
        }
    }
}

const FAILED: &str = "the job has failed: ";

impl gradlo_pjrt::KeyValues for Job {
    fn put(&self, key: &[u8], value: &[u8]) -> Result<()> {
        self.note_progress();
        self.ask(|id| Request::Put { id, key: key.into(), value: value.into() }).map(drop)
    }

    /// It asks again and again, so that the store keeps nothing for a wait that has been given up.
    fn get(&self, key: &[u8], patience: Duration) -> Result<Option<Vec<u8>>> {
        let start = Instant::now();
        loop {
            let found = self.ask(|id| Request::Get { id, key: key.into() })?.pop();
            if found.is_some() || start.elapsed() >= patience {
                return Ok(found);
            }
            std::thread::sleep((start.elapsed() / 4).min(TICK));
        }
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("it is plain data")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| "the processes run different versions of gradlo".into())
}
