//! The threads of process 0 that answer all processes, and end the job when one fails.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::watch::{self, Verdict, Watch};
use super::wire::{self, MAX_REQUEST, MAX_STORED, Patient, Place, Reply, Request, Roster, TICK};
use crate::{Result, Secret, Terms, lock, processes, spawn};

/// Connections that have not shown the secret yet. More are closed, and a process tries again.
const MAX_STRANGERS: usize = 64;
/// What the store counts for an entry, besides its bytes.
const OVERHEAD: usize = 128;

pub(crate) struct Server {
    terms: Terms,
    opened: Instant,
    members: Vec<Option<Member>>,
    has_started: bool,
    is_over: bool,
    failure: Option<String>,
    /// Who last came with another secret.
    refused: Option<IpAddr>,
    keys: HashMap<Vec<u8>, Vec<u8>>,
    /// For each place, the request and the value of each process that has come.
    meetings: HashMap<Place, BTreeMap<usize, (u64, Vec<u8>)>>,
    stored: usize,
    watches: Vec<Watch>,
    deadlocked: Duration,
}

struct Member {
    stream: TcpStream,
    host: String,
    pid: u32,
    /// Its latest call.
    at: String,
    is_at_end: bool,
}

/// Serves a job of `count` processes, until this process ends.
pub fn serve(listener: TcpListener, count: usize, secret: Secret, terms: Terms) -> Result<()> {
    let server = Arc::new(Mutex::new(Server::new(count, terms)));
    let secret = Arc::new(secret);
    spawn("store", move || {
        for stream in listener.incoming() {
            // Each stranger holds a clone of the secret until its handshake ends.
            let Some(stream) = stream.ok().filter(|_| Arc::strong_count(&secret) <= MAX_STRANGERS)
            else {
                std::thread::sleep(Duration::from_millis(1));
                continue;
            };
            let (server, secret) = (server.clone(), secret.clone());
            let _ = spawn("store", move || _ = attend(&server, stream, secret));
        }
    })
}

fn attend(server: &Mutex<Server>, stream: TcpStream, secret: Arc<Secret>) -> std::io::Result<()> {
    if !wire::admit(&stream, &secret)? {
        lock(server).refused = Some(stream.peer_addr()?.ip().to_canonical());
        return Ok(());
    }
    drop(secret);
    let deadline = lock(server).terms.deadline;
    let mut reader = Patient::new(&stream, deadline)?;
    let join = wire::receive(&mut reader, 1 << 10)?;
    let Some(index) = lock(server).seat(join, stream) else { return Ok(()) };
    loop {
        let request = wire::receive(&mut reader, MAX_REQUEST);
        let mut server = lock(server);
        let is_closed = request.is_err();
        let outcome = request
            .map_err(|error| server.blame(index, &wire::fate(&error, deadline)))
            .and_then(|request| server.answer(index, request));
        outcome.unwrap_or_else(|cause| server.fail(&cause));
        if is_closed {
            return Ok(());
        }
    }
}

impl Server {
    pub fn new(count: usize, terms: Terms) -> Self {
        Self {
            terms,
            opened: Instant::now(),
            members: (0..count).map(|_| None).collect(),
            has_started: false,
            is_over: false,
            failure: None,
            refused: None,
            keys: HashMap::new(),
            meetings: HashMap::new(),
            stored: 0,
            watches: (0..count).map(|_| Watch::new()).collect(),
            deadlocked: Duration::ZERO,
        }
    }

    /// Takes a process's first request. Returns its index, if it is now a member.
    pub fn seat(&mut self, join: Request, stream: TcpStream) -> Option<usize> {
        let Request::Join { index, count, host, pid } = join else { return None };
        let mut new = Member { stream, host, pid, at: "its start".into(), is_at_end: false };
        let (size, name) = (self.members.len(), format!("pid {} on {}", new.pid, new.host));
        let mistake = match self.members.get(index) {
            _ if self.is_over => {
                let cause = self.failure.as_ref().map(|cause| format!(": {cause}"));
                format!("the job has ended before {name} came{}", cause.unwrap_or_default())
            }
            Some(None) if count == size => {
                self.members[index] = Some(new);
                self.start().unwrap_or_else(|cause| self.fail(&cause));
                return Some(index);
            }
            _ if self.has_started => format!(
                "its process {index} is running, so {name} is refused. If a process of the job \
                 has started this program, give it GRADLO_PROCESS_COUNT=1"
            ),
            Some(Some(old)) if count == size => format!(
                "there are two of process {index}: pid {} on {}, and {name}. Give each process \
                 its own index",
                old.pid, old.host
            ),
            _ => format!(
                "process {index} ({name}) expects a job of {count} processes, and process 0 one \
                 of {size}"
            ),
        };
        let _ = new.stream.write_all(&wire::frame(&Reply::Failed(mistake.clone())));
        // A job that is under way goes on without the latecomer.
        if !self.has_started {
            self.fail(&mistake);
        }
        None
    }

    fn start(&mut self) -> Result<()> {
        let Some(all) = self.members.iter().map(Option::as_ref).collect::<Option<Vec<_>>>() else {
            return Ok(());
        };
        let reached = all.iter().filter_map(|member| member.stream.local_addr().ok());
        let address = reached.map(|at| at.ip().to_canonical()).find(|at| !at.is_loopback());
        let roster = Roster {
            hosts: all.iter().map(|member| member.host.clone()).collect(),
            id: Secret::generate()[..16].into(),
            address: address.unwrap_or(Ipv4Addr::LOCALHOST.into()),
        };
        self.has_started = true;
        let started = Reply::Started(roster);
        (0..self.members.len()).rev().try_for_each(|index| self.send(index, &started))
    }

    pub fn answer(&mut self, index: usize, request: Request) -> Result<()> {
        match request {
            Request::Join { .. } => Err(self.blame(index, "has joined twice")),
            Request::Fail(cause) => Err(self.blame(index, &cause)),
            Request::Beat { activity, progress } => {
                self.watches[index].hear(activity, progress);
                self.send(index, &Reply::Beat)?;
                // Its own heartbeat is the server's clock.
                if index == 0 { self.tick() } else { Ok(()) }
            }
            Request::Put { id, key, value } => {
                self.hold(index, key.len() + value.len())?;
                let len = key.len();
                self.stored -=
                    self.keys.insert(key, value).map_or(0, |old| len + old.len() + OVERHEAD);
                self.send(index, &Reply::Values { id, values: Vec::new() })
            }
            Request::Get { id, key } => {
                let values = self.keys.get(&key).cloned().into_iter().collect();
                self.send(index, &Reply::Values { id, values })
            }
            Request::Meet { id, place, size, label, value } => {
                if let Some(member) = self.members[index].as_mut().filter(|_| !label.is_empty()) {
                    member.at = label.chars().take(200).collect();
                }
                self.meet(index, id, place, size, value)
            }
        }
    }

    fn hold(&mut self, index: usize, bytes: usize) -> Result<()> {
        self.stored += bytes + OVERHEAD;
        match self.stored {
            ..=MAX_STORED => Ok(()),
            _ => Err(self.blame(index, &format!("has filled the store's {MAX_STORED} bytes"))),
        }
    }

    fn meet(
        &mut self,
        index: usize,
        id: u64,
        place: Place,
        size: usize,
        value: Vec<u8>,
    ) -> Result<()> {
        let name_len = if let Place::Named(name) = &place { name.len() } else { 0 };
        self.hold(index, name_len + value.len())?;
        if let Some(member) = &mut self.members[index] {
            member.is_at_end = matches!(place, Place::End(_));
        }
        let place = if let Place::End(position) = place { Place::InOrder(position) } else { place };
        let present = self.meetings.entry(place.clone()).or_default();
        if present.insert(index, (id, value)).is_some() {
            return Err(self.blame(index, "has come to one meeting twice"));
        }
        if present.len() < size {
            return Ok(());
        }
        let present = self.meetings.remove(&place).unwrap_or_default();
        let mut values: Vec<_> = present.values().map(|(_, value)| value.clone()).collect();
        self.stored -= values.iter().map(|value| name_len + value.len() + OVERHEAD).sum::<usize>();
        if values.iter().all(|value| *value == values[0]) {
            values.truncate(1);
        }
        self.is_over |= self.members.iter().flatten().all(|member| member.is_at_end);
        present.into_iter().rev().try_for_each(|(index, (id, _))| {
            self.send(index, &Reply::Values { id, values: values.clone() })
        })
    }

    fn tick(&mut self) -> Result<()> {
        let Terms { deadline, join_deadline, .. } = self.terms;
        if !self.has_started {
            return if self.opened.elapsed() < join_deadline { Ok(()) } else { Err(self.absent()) };
        }
        let seconds = deadline.as_secs_f64();
        match watch::judge(&mut self.watches, &mut self.deadlocked, TICK, deadline) {
            None => Ok(()),
            Some(Verdict::Stuck(stuck)) => Err(format!(
                "{} kept the others waiting for {seconds} s, stuck in the program's own code. If \
                 that is long work, wrap it in gradlo::without_deadline, or raise GRADLO_DEADLINE",
                processes(stuck.into_iter().map(|index| self.name(index)))
            )),
            Some(Verdict::Deadlock) => Err(format!(
                "all processes have waited for each other for {seconds} s: {}. Either they make \
                 different calls, or the network between them is cut",
                processes(self.members.iter().flatten().enumerate().map(|(index, member)| {
                    format!("{} after {}", self.name(index), member.at)
                }))
            )),
        }
    }

    fn absent(&self) -> String {
        let absent = (0..self.members.len()).filter(|&index| self.members[index].is_none());
        let advice = match self.refused {
            Some(address) => format!("One from {address} was refused, since it has another secret"),
            None => "Check that all were started, or raise GRADLO_JOIN_DEADLINE".into(),
        };
        let seconds = self.terms.join_deadline.as_secs_f64();
        format!("{} did not arrive within {seconds} s. {advice}", processes(absent))
    }

    fn name(&self, index: usize) -> String {
        match &self.members[index] {
            Some(Member { pid, host, .. }) => format!("{index} (pid {pid} on {host})"),
            None => index.to_string(),
        }
    }

    fn blame(&self, index: usize, what: &str) -> String {
        format!("process {} {what}", self.name(index))
    }

    fn send(&self, index: usize, reply: &Reply) -> Result<()> {
        let Some(mut stream) = self.members[index].as_ref().map(|member| &member.stream) else {
            return Ok(());
        };
        match stream.write_all(&wire::frame(reply)) {
            // The thread that reads from it may yet find out why.
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                Err(self.blame(index, &wire::fate(&error, self.terms.deadline / 2)))
            }
            _ => Ok(()),
        }
    }

    /// Process 0 hears of everything last, since the server ends with it.
    fn fail(&mut self, cause: &str) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.failure = Some(cause.into());
            let failed = Reply::Failed(cause.into());
            (0..self.members.len()).rev().for_each(|index| _ = self.send(index, &failed));
        }
    }
}
