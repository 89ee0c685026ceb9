//! Shares a state's tensors out among the processes that write them, and puts them together again.

use std::collections::BTreeMap;

use gradlo_core::bytes::{Bytes, filled};
use gradlo_core::functional::{own_checksum, type_of};
use gradlo_core::{Error, ErrorKind, Result, Tensor, Weights};
use serde::{Deserialize, Serialize};

use super::crew::Crew;

/// A block of a tensor that no one process had whole.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Piece {
    of: String,
    /// That of the whole tensor.
    shape: Vec<usize>,
    start: Vec<usize>,
}

/// By the names that they are stored under.
pub(super) type Pieces = BTreeMap<String, Piece>;

/// What this process writes. A tensor that some processes have whole goes to the one of them that
/// has least so far, and each piece of another to the first that has it.
pub(super) fn share(crew: &Crew, all: Weights) -> Result<(Weights, Pieces)> {
    if crew.count() == 1 {
        return Ok((all, Pieces::new()));
    }
    let outline: String = all.iter().map(|(name, x)| format!("{name} {}\n", type_of(x))).collect();
    let hold = |(_, x): (_, &Tensor)| Ok((x.is_whole_here(), own_checksum(x)?));
    let held = all.iter().map(hold).collect::<Result<Vec<_>>>();
    let held = crew.meet(held.map(|held| (crc32c::crc32c(outline.as_bytes()), held)))?;
    let mistake = |mistake: String| Err(Error::new(ErrorKind::Usage, mistake));
    if let Some(other) = held.iter().position(|theirs| theirs.0 != held[0].0) {
        return mistake(format!("process {other} saves other tensors than process 0"));
    }
    let (mut own, mut pieces, mut loads) = (Weights::default(), Pieces::new(), vec![0; held.len()]);
    for (at, (name, x)) in all.into_iter().enumerate() {
        let holders = (0..held.len()).filter(|&process| held[process].1[at].0);
        let mut sums =
            (0..held.len()).filter_map(|process| Some((process, held[process].1[at].1?)));
        if let Some((first, sum)) = sums.next()
            && let Some((other, _)) = sums.find(|theirs| theirs.1 != sum)
        {
            return mistake(format!(
                "`{name}` has other values on process {other} than on process {first}, and a \
                 checkpoint holds one. Join each process's own with Mesh::shard_local"
            ));
        }
        if let Some(writer) = holders.min_by_key(|&process| loads[process]) {
            loads[writer] += x.size() * x.dtype().size();
            own.extend((writer == crew.index()).then_some((name, x)));
            continue;
        }
        for shard in x.local_shards()?.iter().filter(|shard| shard.is_first()) {
            let stored = format!("{name}@{:?}", shard.start());
            own.extend([(stored.clone(), shard.values()?)]);
            let piece =
                Piece { of: name.clone(), shape: x.shape().into(), start: shard.start().into() };
            pieces.insert(stored, piece);
        }
    }
    Ok((own, pieces))
}

/// Whole tensors in the place of their pieces. The error names one whose pieces do not make it up.
pub(super) fn join(stored: Weights, pieces: &Pieces) -> Result<Weights, String> {
    let mut blocks = BTreeMap::<_, Vec<_>>::new();
    pieces.values().for_each(|piece| _ = blocks.entry(&piece.of).or_default());
    let mut weights = stored.flat_map(|name, x| match pieces.get(&name) {
        Some(piece) => {
            blocks.entry(&piece.of).or_default().push((piece, x));
            None
        }
        None => Some((name, x)),
    });
    for (name, blocks) in blocks {
        weights.extend([(name, joined(&blocks).ok_or(name)?)]);
    }
    Ok(weights)
}

/// The blocks must be the cells of a grid, each once.
fn joined(blocks: &[(&Piece, Tensor)]) -> Option<Tensor> {
    let ((Piece { shape, .. }, first), mut starts) =
        (blocks.first()?, std::collections::BTreeSet::new());
    let (dtype, cell) = (first.dtype(), first.shape());
    let is_cell = |(piece, x): &(&Piece, Tensor)| {
        let fits = |axis: usize| {
            let (start, len) = (piece.start[axis], cell[axis]);
            start.is_multiple_of(len)
                && start.checked_add(len).is_some_and(|end| end <= shape[axis])
        };
        (&piece.shape, x.dtype(), x.shape()) == (shape, dtype, cell)
            && [piece.start.len(), cell.len()] == [shape.len(); 2]
            && (0..cell.len()).all(fits)
            && starts.insert(piece.start.clone())
    };
    let size = shape.iter().try_fold(1usize, |size, &len| size.checked_mul(len))?;
    if !blocks.iter().all(is_cell) || size != blocks.len() * first.size() {
        return None;
    }
    let bytes: Vec<_> = blocks.iter().map(|(_, x)| Bytes::of(x).ok()).collect::<Option<_>>()?;
    // A block lies in runs that reach from its last cut axis to the end.
    let last = (0..shape.len()).rfind(|&axis| cell[axis] != shape[axis]).unwrap_or(0);
    let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>() * dtype.size();
    let run = cell[last..].iter().product::<usize>() * dtype.size();
    let fill = |whole: &mut [u8]| {
        for ((piece, _), bytes) in blocks.iter().zip(&bytes) {
            let origin: usize =
                piece.start.iter().enumerate().map(|(axis, at)| at * stride(axis)).sum();
            for (number, values) in bytes.chunks(run.max(1)).enumerate() {
                let place = |(rest, at), axis: usize| {
                    (rest / cell[axis], at + rest % cell[axis] * stride(axis))
                };
                let (_, at) = (0..last).rev().fold((number, origin), place);
                whole[at..][..run].copy_from_slice(values);
            }
        }
    };
    filled(dtype, shape, fill).ok()
}
