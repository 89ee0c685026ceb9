//! The way to the store: process 0 opens it, and every process connects.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::{server, wire};
use crate::{Result, Seat, Secret, Terms};

/// Returns a connection on which both sides have shown the secret.
pub fn connect(seat: &Seat, secret: &Secret, terms: Terms) -> Result<TcpStream> {
    let (Seat { index, coordinator, .. }, secret) = (seat, secret.of_job(&seat.job));
    let (host, port) = seat.host_and_port().ok_or("the coordinator is not host:port")?;
    if *index == 0 {
        match listen(host, port) {
            Ok(listener) => server::serve(listener, seat.count, secret.clone(), terms)?,
            // If the port is this job's, its server says that there are two of process 0.
            Err(error) => {
                return attempt((host, port), &secret).ok().flatten().ok_or(format!(
                    "process 0 cannot listen at {coordinator}: {error}. Set GRADLO_COORDINATOR to \
                     its host and a free port"
                ));
            }
        }
    }
    let (start, mut pause) = (Instant::now(), Duration::from_millis(5));
    loop {
        match attempt((host, port), &secret) {
            Ok(Some(stream)) => return Ok(stream),
            Ok(None) => {
                return Err(format!(
                    "process {index} has another secret than the job at {coordinator}. Give all \
                     processes the same GRADLO_SECRET or GRADLO_SECRET_FILE, or another job \
                     another port"
                ));
            }
            Err(error)
                if error.kind() == ErrorKind::InvalidData
                    || start.elapsed() >= terms.join_deadline =>
            {
                return Err(format!(
                    "process {index} has not reached process 0 at {coordinator} in {:.0} s: \
                     {error}. Check that it runs on that host, or raise GRADLO_JOIN_DEADLINE",
                    start.elapsed().as_secs_f64()
                ));
            }
            Err(_) => std::thread::sleep(pause),
        }
        pause = pause.mul_f64(1.5).min(Duration::from_millis(250));
    }
}

/// An address is listened at alone. A name may mean loopback on its own host and another address
/// elsewhere, so it takes all.
fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let any = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let addresses = match host.parse::<IpAddr>() {
        _ if host == "localhost" => vec![Ipv4Addr::LOCALHOST.into()],
        Ok(address) => vec![address],
        Err(_) => any.into(),
    };
    TcpListener::bind(
        &Vec::from_iter(addresses.into_iter().map(|at| SocketAddr::new(at, port)))[..],
    )
}

/// `None` means that the secrets differ.
fn attempt(coordinator: (&str, u16), secret: &Secret) -> io::Result<Option<TcpStream>> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for address in coordinator.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, Duration::from_secs(3)));
    }
    let stream = outcome?;
    // A socket that happens to get the port that it calls is connected to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(wire::introduce(&stream, secret)?.then_some(stream))
}
