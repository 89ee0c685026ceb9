//! Passes a rank's output on, in whole lines with the rank in front.

use std::io::{BufRead, BufReader, Read, Write};
use std::thread::JoinHandle;

/// A longer line is broken.
const LONGEST: u64 = 1 << 20;

/// It reads on when nobody listens any more, so that the rank does not fail for that.
pub fn relay(
    rank: usize,
    from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
) -> JoinHandle<()> {
    std::thread::spawn(move || {
        let mut from = BufReader::new(from);
        loop {
            let mut line = format!("[{rank}] ").into_bytes();
            if !from.by_ref().take(LONGEST).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
                return;
            }
            line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
            let _ = to.write_all(&line);
        }
    })
}
