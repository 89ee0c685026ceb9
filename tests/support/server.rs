//! A small HTTP server on loopback, which stands in for mirrors, the hub and cloud APIs.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

/// Serves until the process ends, and returns its address. `answer` takes a request's path and all
/// of its lines. It gives the status, which more lines of headers may follow, and the body.
#[allow(dead_code, reason = "some tests need the bodies")]
pub fn serve(answer: impl Fn(&str, &[String]) -> (String, Vec<u8>) + Send + 'static) -> String {
    serve_with_bodies(move |path, lines, _| answer(path, lines))
}

/// The value of a header among a request's lines.
pub fn header<'a>(lines: &'a [String], name: &str) -> Option<&'a str> {
    let mut pairs = lines.iter().filter_map(|line| line.split_once(": "));
    pairs.find(|pair| pair.0.eq_ignore_ascii_case(name)).map(|pair| pair.1)
}

/// As [`serve`], and `answer` also takes the request's body.
pub fn serve_with_bodies(
    mut answer: impl FnMut(&str, &[String], Vec<u8>) -> (String, Vec<u8>) + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut request = BufReader::new(&stream);
            let lines = request.by_ref().lines().map_while(Result::ok);
            let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let mut body =
                vec![0; header(&lines, "content-length").map_or(0, |len| len.parse().unwrap())];
            if lines.is_empty() || request.read_exact(&mut body).is_err() {
                continue;
            }
            let (status, body) = answer(lines[0].split(' ').nth(1).unwrap(), &lines, body);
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
