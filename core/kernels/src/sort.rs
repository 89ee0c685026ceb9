//! The order of each row's keys, whole or only its start.

use crate::Threads;

/// Keys that are looked at together, to pass over those that come too late.
const BLOCK: usize = 32;
const KEYS_PER_TASK: usize = 1 << 14;

/// For each row of `keys`, which is `width` long, writes the indices of its smallest keys in rising
/// order, as many as `out` has room for. Equal keys keep their order.
///
/// Panics unless both hold the same number of whole rows, and those of `out` are no longer.
///
/// ```
/// let mut out = [0; 2];
/// gradlo_kernels::smallest(&mut out, &[5, 3, 9, 3], 4, gradlo_kernels::Threads::ONE);
/// assert_eq!(out, [1, 3]);
/// ```
pub fn smallest(out: &mut [i32], keys: &[i32], width: usize, threads: Threads) {
    let Some(len) = (out.len() * width).checked_div(keys.len()).filter(|&len| len > 0) else {
        return assert!(out.is_empty(), "there are no keys for the output");
    };
    assert!(len <= width && out.len() * width == keys.len() * len && out.len().is_multiple_of(len));
    let rows = KEYS_PER_TASK.div_ceil(width);
    threads.for_each_of(out.chunks_mut(rows * len), &|task, out| {
        let mut best = Vec::new();
        for (out, keys) in out.chunks_mut(len).zip(keys[task * rows * width..].chunks(width)) {
            select(&mut best, keys, len);
            best.sort_unstable();
            out.iter_mut().zip(&best).for_each(|(out, &pair)| *out = pair as i32);
        }
    });
}

/// Leaves in `best` the `len` smallest keys among some more, each above its index in one number.
fn select(best: &mut Vec<i64>, keys: &[i32], len: usize) {
    best.clear();
    let mut bound = i32::MAX;
    for (block, keys) in keys.chunks(BLOCK).enumerate() {
        if !keys.iter().fold(false, |any, &key| any | (key <= bound)) {
            continue;
        }
        let indexed = keys.iter().zip(block * BLOCK..).filter(|&(&key, _)| key <= bound);
        best.extend(indexed.map(|(&key, index)| i64::from(key) << 32 | index as i64));
        if best.len() >= 2 * len {
            bound = (*best.select_nth_unstable(len - 1).1 >> 32) as i32;
            best.truncate(len);
        }
    }
}
