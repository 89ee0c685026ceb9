//! A small HTTP server on loopback, which stands in for mirrors and for the hub.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

/// Serves until the process ends, and returns its address. `answer` takes a request's path and all
/// of its lines. It gives the status, which more lines of headers may follow, and the body.
pub fn serve(answer: impl Fn(&str, &[String]) -> (String, Vec<u8>) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let (status, body) = answer(lines[0].split(' ').nth(1).unwrap(), &lines);
            let head = format!(
                "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            );
            let body = if lines[0].starts_with("HEAD") { &[][..] } else { &body };
            let _ = stream.write_all(&[head.as_bytes(), body].concat());
        }
    });
    address
}
