//! Checks an installed library against its pinned hash, without reading it at every start.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha2::{Digest, Sha256};

/// Whether the file has that SHA-256. A stamp beside it vouches for it until it is next written.
pub(super) fn is_intact(path: &Path, sha256: &str) -> bool {
    let Ok((len, Ok(modified))) = path.metadata().map(|file| (file.len(), file.modified())) else {
        return false;
    };
    let modified = modified.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_nanos();
    let (stamp, state) = (path.with_extension("verified"), format!("{sha256} {len} {modified}\n"));
    if std::fs::read_to_string(&stamp).is_ok_and(|stamped| stamped == state) {
        return true;
    }
    let intact = hash(path).is_ok_and(|found| found == sha256);
    if intact {
        // On a read-only disk the file is simply hashed at each start.
        let _ = std::fs::write(stamp, state);
    }
    intact
}

fn hash(path: &Path) -> io::Result<String> {
    let (mut reader, mut hasher) =
        (BufReader::with_capacity(1 << 20, File::open(path)?), Sha256::new());
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(hex::encode(hasher.finalize()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_change_after_the_check_is_noticed() {
        // The hash of "abc", from FIPS 180.
        let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("library.so");
        assert!(!super::is_intact(&path, abc));
        std::fs::write(&path, "abc").unwrap();
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert!(super::is_intact(&path, abc) && super::is_intact(&path, abc));
        std::fs::write(&path, "abd").unwrap();
        assert!(!super::is_intact(&path, abc));
    }
}
