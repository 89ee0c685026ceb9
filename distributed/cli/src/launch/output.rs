//! Passes a rank's output on, in whole lines with the rank in front.

use std::io::{BufRead, BufReader, Read, Write};

/// A longer line is broken.
const LONGEST: u64 = 1 << 20;
/// What a host's shell prints after a rank, followed by its status.
pub const ENDED: &str = "gradlo: the program has ended with status ";

/// The launcher's own messages. Unlike `eprintln!`, it goes on when the terminal is gone.
pub fn say(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("gradlo: {message}\n").as_bytes());
}

/// Nothing fails when nobody listens any more, so that no rank does.
pub fn show(rank: usize, line: &[u8], mut to: impl Write) {
    let _ = to.write_all(&[format!("[{rank}] ").as_bytes(), line, b"\n"].concat());
}

/// The lines without their ends, until the input ends or fails.
pub fn lines(from: impl Read) -> impl Iterator<Item = Vec<u8>> {
    let mut from = BufReader::new(from);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        from.by_ref().take(LONGEST).read_until(b'\n', &mut line).ok().filter(|&len| len > 0)?;
        line.pop_if(|last| *last == b'\n');
        Some(line)
    })
}

/// Shows a line from a host's shell, but for the status that it ends with, which is returned.
pub fn show_or_status(rank: usize, line: &[u8], to: impl Write) -> Option<u8> {
    let (text, digits) =
        line.split_at(line.iter().rposition(|at| *at == b' ').map_or(0, |at| at + 1));
    let status = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
    match text.strip_suffix(ENDED.as_bytes()).zip(status) {
        Some(([], status)) => Some(status),
        // The rank's last line may lack its end.
        ended => {
            show(rank, ended.map_or(line, |(last, _)| last), to);
            ended.map(|(_, status)| status)
        }
    }
}
