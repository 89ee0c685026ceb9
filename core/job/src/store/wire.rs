//! The store's protocol: a handshake of fixed size, and then messages after their lengths.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::time::{Duration, Instant};

use hmac::Mac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Secret;
use crate::activity::Activity;
use crate::secret::random;

/// The time between heartbeats.
pub const TICK: Duration = Duration::from_millis(200);
/// The longest message of a process, and the most that the store holds or sends at once.
pub const MAX_REQUEST: usize = 1 << 24;
pub const MAX_STORED: usize = 1 << 28;
const HANDSHAKE: Duration = Duration::from_secs(5);
/// It changes with the messages.
const GREETING: &[u8; 8] = b"gradlo/1";

#[derive(Serialize, Deserialize)]
pub enum Request {
    Join {
        index: usize,
        count: usize,
        host: String,
        pid: u32,
    },
    Beat {
        activity: Activity,
        progress: u64,
    },
    Put {
        id: u64,
        key: Vec<u8>,
        value: Vec<u8>,
    },
    Get {
        id: u64,
        key: Vec<u8>,
    },
    /// Answered when `size` processes have come to the same place.
    Meet {
        id: u64,
        place: Place,
        size: usize,
        label: String,
        value: Vec<u8>,
    },
    /// Ends the job. The text goes on from the process's name.
    Fail(String),
}

/// Which processes meet, as a hash, and how often they have met before.
pub type Position = (u64, u64);

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Place {
    InOrder(Position),
    Named(String),
    /// The end of the program, after which a closed connection is no failure.
    End(Position),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Started(Roster),
    Beat,
    /// The value of a key, if it has one, or those of a meeting in the order of the processes.
    /// If those are all the same, there is one.
    Values {
        id: u64,
        values: Vec<Vec<u8>>,
    },
    Failed(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Roster {
    pub hosts: Vec<String>,
    /// Random, and no secret.
    pub id: String,
    /// Where other hosts reach process 0, or a loopback address if there are none.
    pub address: IpAddr,
}

pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).expect("it is plain data");
    let len = u32::try_from(bytes.len() - 4).unwrap_or(u32::MAX);
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    bytes
}

pub fn receive<T: DeserializeOwned>(reader: &mut impl Read, limit: usize) -> io::Result<T> {
    let invalid = |cause: String| io::Error::new(ErrorKind::InvalidData, cause);
    let mut len = [0; 4];
    reader.read_exact(&mut len)?;
    let (len, mut bytes) = (u32::from_le_bytes(len), Vec::new());
    if len as usize > limit {
        return Err(invalid(format!("a message of {len} bytes, over the limit of {limit}")));
    }
    if reader.take(len.into()).read_to_end(&mut bytes)? < len as usize {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes(&bytes).map_err(|_| invalid("a message that cannot be read".into()))
}

/// A stream whose reads time out after a silence of `deadline`. It counts ticks and not the time
/// of day, so that a job which is suspended as a whole goes on afterwards.
pub struct Patient(TcpStream, Duration);

impl Patient {
    pub fn new(stream: &TcpStream, deadline: Duration) -> io::Result<io::BufReader<Self>> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TICK))?;
        stream.set_write_timeout(Some(deadline / 2))?;
        Ok(io::BufReader::new(Self(stream.try_clone()?, deadline)))
    }
}

impl Read for Patient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        for _ in 0..self.1.div_duration_f64(TICK).ceil() as u64 {
            match self.0.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

/// What became of the process at the other end of a connection that has failed.
pub fn fate(error: &io::Error, deadline: Duration) -> String {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock | ErrorKind::HostUnreachable => format!(
            "has been silent for {} s: it is stopped, or the network to it is cut",
            deadline.as_secs_f64()
        ),
        ErrorKind::InvalidData => format!("has sent {error}"),
        _ => "has died".into(),
    }
}

fn read_by<const N: usize>(mut stream: &TcpStream, end: Instant) -> io::Result<[u8; N]> {
    let (mut bytes, mut filled) = ([0; N], 0);
    while filled < N {
        let left = end.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        stream.set_read_timeout(Some(left))?;
        match stream.read(&mut bytes[filled..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(len) => filled += len,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}

/// The server's side of the handshake: whether the other has the secret. One that lacks it learns
/// nothing that depends on it.
pub fn admit(mut stream: &TcpStream, secret: &Secret) -> io::Result<bool> {
    let (ours, end) = (random(), Instant::now() + HANDSHAKE);
    stream.write_all(&[&GREETING[..], &ours].concat())?;
    let answer = read_by::<64>(stream, end)?;
    let (theirs, proof) = answer.split_at(32);
    let knows = secret.proof([b"join", &ours, theirs]).verify_slice(proof).is_ok();
    let proof = secret.proof([b"host", &ours, theirs]).finalize().into_bytes();
    stream.write_all(if knows { &proof } else { &[0; 32] })?;
    Ok(knows)
}

/// The client's side: whether the server has the same secret.
pub fn introduce(mut stream: &TcpStream, secret: &Secret) -> io::Result<bool> {
    let (ours, end) = (random(), Instant::now() + HANDSHAKE);
    let greeting = read_by::<40>(stream, end)?;
    let Some(theirs) = greeting.strip_prefix(GREETING) else {
        let cause = "what listens there is no job of this version of gradlo";
        return Err(io::Error::new(ErrorKind::InvalidData, cause));
    };
    let proof = secret.proof([b"join", theirs, &ours]).finalize().into_bytes();
    stream.write_all(&[&ours[..], &proof].concat())?;
    let answer = read_by::<32>(stream, end)?;
    Ok(secret.proof([b"host", theirs, &ours]).verify_slice(&answer).is_ok())
}
