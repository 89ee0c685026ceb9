//! One long sequence of tokens, cut into the examples of a language model.

use std::path::Path;

use gradlo_core::bytes::{Bytes, unreadable};
use gradlo_core::functional::type_of;
use gradlo_core::{DType, Result, Tensor, Tree};
use rayon::prelude::*;

use crate::dataset::check_indices;
use crate::{Dataset, usage};

/// Tokens with the ones that follow them.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct TokenBatch {
    /// i32 `[examples, length]`.
    pub inputs: Tensor,
    /// The same, one token later.
    pub targets: Tensor,
}

/// A sequence of tokens as examples of `length` that lie side by side. A file is mapped into
/// memory, so it may be of any size. Nobody may change it while it is in use.
///
/// ```
/// # use gradlo::{datasets::Tokens, prelude::*};
/// let batch = Tokens::new(&Tensor::arange(10), 3)?.batch(&[1])?;
/// assert_eq!(batch.targets.to_vec::<i32>()?, [4, 5, 6]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokens {
    bytes: Bytes,
    dtype: DType,
    length: usize,
    vocabulary: usize,
}

impl Tokens {
    /// The integers of a vector, such as one from [`map_npy`](crate::map_npy).
    pub fn new(tokens: &Tensor, length: usize) -> Result<Self> {
        if tokens.ndim() != 1 {
            return usage(format!("the tokens {} are not a vector", type_of(tokens)));
        }
        Self::of(Bytes::of(tokens)?, tokens.dtype(), length)
            .or_else(|cause| usage(format!("cannot use the tensor as tokens: {cause}")))
    }

    /// A text, each of whose bytes is a token. A byte order mark of UTF-8 is left out.
    pub fn text(path: impl AsRef<Path>, length: usize) -> Result<Self> {
        let file = Bytes::map(path.as_ref())?;
        if file.starts_with(b"\xff\xfe") || file.starts_with(b"\xfe\xff") {
            return Err(unreadable(path.as_ref(), "it is UTF-16: save it as UTF-8"));
        }
        let start = if file.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
        Self::of(file.slice(start..file.len()), DType::U8, length)
            .map_err(|cause| unreadable(path.as_ref(), cause))
    }

    /// A file of nothing but little-endian integers of `dtype`, as NumPy's `tofile` writes it.
    pub fn binary(path: impl AsRef<Path>, dtype: DType, length: usize) -> Result<Self> {
        let (path, file) = (path.as_ref(), Bytes::map(path.as_ref())?);
        if file.starts_with(crate::npy::MARK) {
            return Err(unreadable(path, "it is an .npy file: open it with map_npy"));
        }
        Self::of(file, dtype, length).map_err(|cause| unreadable(path, cause))
    }

    fn of(bytes: Bytes, dtype: DType, length: usize) -> Result<Self, String> {
        let count = bytes.len() / dtype.size();
        if !dtype.is_integer() || !bytes.len().is_multiple_of(dtype.size()) {
            return Err(format!(
                "its {} bytes are no whole number of integers of {dtype}",
                bytes.len()
            ));
        }
        if !(1..count).contains(&length) {
            return Err(format!(
                "its {count} tokens make no example of length {length}, which needs one more than \
                 that"
            ));
        }
        Ok(Self { bytes, dtype, length, vocabulary: 1 << 31 })
    }

    /// Makes a token that is not below `size` an error of the batch that has it.
    #[must_use]
    pub fn vocab_size(self, size: usize) -> Self {
        Self { vocabulary: size.min(1 << 31), ..self }
    }

    /// The tokens of an example, and the one after them.
    fn window(&self, index: usize) -> Result<Vec<i32>> {
        let (size, start) = (self.dtype.size(), index * self.length);
        let is_signed = matches!(self.dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        let token = |(at, bytes): (usize, &[u8])| {
            let mut wide = [if is_signed && bytes[size - 1] >= 128 { 255 } else { 0 }; 16];
            wide[..size].copy_from_slice(bytes);
            match i128::from_le_bytes(wide) {
                token if (0..self.vocabulary as i128).contains(&token) => Ok(token as i32),
                token => usage(format!(
                    "the token {token} at position {} is out of range for a vocabulary of {}",
                    start + at,
                    self.vocabulary
                )),
            }
        };
        self.bytes[start * size..]
            .chunks_exact(size)
            .take(self.length + 1)
            .enumerate()
            .map(token)
            .collect()
    }
}

impl Dataset for Tokens {
    type Batch = TokenBatch;

    fn len(&self) -> usize {
        (self.bytes.len() / self.dtype.size() - 1) / self.length
    }

    fn batch(&self, indices: &[usize]) -> Result<TokenBatch> {
        check_indices(indices, self.len())?;
        // Threads also overlap the waits for the disk.
        let windows =
            indices.par_iter().map(|&index| self.window(index)).collect::<Result<Vec<_>>>()?;
        let [inputs, targets] = [0, 1].map(|start| {
            let tokens = windows.iter().flat_map(|window| &window[start..][..self.length]);
            Tensor::from_vec(tokens.copied().collect(), [indices.len(), self.length])
        });
        Ok(TokenBatch { inputs, targets })
    }
}

impl std::fmt::Debug for Tokens {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Tokens({} of length {})", self.len(), self.length)
    }
}
