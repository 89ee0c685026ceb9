//! The two protocols, fed from bytes and not by other processes. This is what the fuzzer drives.

use std::collections::HashMap;
use std::net::{TcpListener, TcpStream};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use gradlo_pjrt::KeyValues;

use crate::mpi::pmi::Pmi;
use crate::store::server::Server;
use crate::store::wire::{self, MAX_REQUEST, Reply, Request};
use crate::{Result, Terms, lock};

/// Whether the store of a job of two takes these messages, each after a byte for its sender.
pub fn store(mut messages: &[u8]) -> bool {
    static DRAIN: LazyLock<TcpStream> = LazyLock::new(|| {
        let listener = TcpListener::bind("127.0.0.1:0").expect("loopback is up");
        let stream = listener.local_addr().and_then(TcpStream::connect).expect("it listens");
        std::thread::spawn(move || std::io::copy(&mut listener.accept()?.0, &mut std::io::sink()));
        stream
    });
    let _ = wire::receive::<Reply>(&mut messages.get(1..).unwrap_or_default(), MAX_REQUEST);
    let deadline = Duration::from_secs(1);
    let mut server = Server::new(2, Terms { deadline, join_deadline: deadline, end: |_| {} });
    while let Some(sender) = messages.split_off_first() {
        let is_taken = match wire::receive(&mut messages, MAX_REQUEST) {
            Ok(join @ Request::Join { .. }) => {
                server.seat(join, DRAIN.try_clone().expect("it is open")).is_some()
            }
            Ok(request) => server.answer(usize::from(sender % 2), request).is_ok(),
            Err(_) => false,
        };
        if !is_taken {
            return false;
        }
    }
    true
}

#[derive(Default)]
struct Keys(Mutex<HashMap<Vec<u8>, Vec<u8>>>);

impl KeyValues for Keys {
    fn put(&self, key: &[u8], value: &[u8]) -> Result<()> {
        lock(&self.0).insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &[u8], _: Duration) -> Result<Option<Vec<u8>>> {
        Ok(lock(&self.0).get(key).cloned())
    }
}

/// Whether these lines of PMI are all answered, each by one line.
pub fn pmi(requests: &[u8]) -> bool {
    let (keys, mut replies) = (Keys::default(), Vec::new());
    let pmi = Pmi { count: 2, id: "id", store: &keys, barrier: &|| Ok(()) };
    let is_served = pmi.serve(requests, &mut replies).is_ok();
    let lines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count();
    assert!(!is_served || lines(requests) == lines(&replies));
    is_served
}
