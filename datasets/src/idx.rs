//! The IDX format of MNIST and its relatives.
//!
//! A file is two zero bytes, a code for the element type, the number of axes, a big-endian u32 for
//! each axis, and then the elements in row-major order.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use gradlo_core::bytes::{Bytes, unreadable};
use gradlo_core::{DType, Result, Tensor};

const GZIP: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTES: u8 = 0x08;
/// A header that claims more is refused, so that a small archive cannot fill the memory.
const MAX_BYTES: u64 = 1 << 33;

pub(crate) struct Idx {
    pub shape: Vec<usize>,
    pub values: Vec<u8>,
}

/// Reads an IDX file of up to 8 GiB of unsigned bytes, which may be compressed by gzip whatever its
/// name.
pub fn read_idx(path: impl AsRef<Path>) -> Result<Tensor> {
    let Idx { shape, values } = Idx::read(&path)?;
    Bytes::from(values).into_tensor(DType::U8, &shape).map_err(|why| unreadable(path.as_ref(), why))
}

impl Idx {
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = open(path).and_then(|mut file| parse(&mut file));
        read.map_err(|error| match error.kind() {
            std::io::ErrorKind::UnexpectedEof => {
                unreadable(path, "the file is cut short: get it anew")
            }
            _ => unreadable(path, error),
        })
    }
}

/// The content of a file, which may be compressed.
pub(crate) fn open(path: &Path) -> std::io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
    Ok(if file.fill_buf()?.starts_with(&GZIP) {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    })
}

fn parse(file: &mut dyn Read) -> std::io::Result<Idx> {
    let invalid = |cause: String| Err(std::io::Error::other(cause));
    let mut word = || {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).map(|()| bytes)
    };
    let rank = match word()? {
        [0, 0, UNSIGNED_BYTES, rank] => rank,
        [0, 0, code @ (0x09 | 0x0B..=0x0E), _] => {
            return invalid(format!(
                "its elements have the type {code:#04x}, and only unsigned bytes (0x08) are read"
            ));
        }
        start => {
            return invalid(format!(
                "it is not an IDX file: it starts with \"{}\"",
                start.escape_ascii()
            ));
        }
    };
    let shape = (0..rank)
        .map(|_| Ok(u32::from_be_bytes(word()?) as usize))
        .collect::<std::io::Result<Vec<_>>>()?;
    let len = shape.iter().fold(1u64, |len, &size| len.saturating_mul(size as u64));
    if len > MAX_BYTES {
        return invalid(format!(
            "its header claims the shape {shape:?}, which is past the limit of 8 GiB"
        ));
    }
    // Memory grows with what is really there. Asking for one byte more also checks gzip's checksum.
    let mut values = Vec::new();
    match file.take(len + 1).read_to_end(&mut values)? as u64 {
        found if found < len => invalid(format!(
            "the file is cut short, after {found} of the {len} bytes of {shape:?}: get it anew"
        )),
        found if found > len => {
            invalid(format!("it holds more than the {len} bytes of its shape {shape:?}"))
        }
        _ => Ok(Idx { shape, values }),
    }
}
