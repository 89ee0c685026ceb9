//! Scaled dot-product attention.

use gradlo_core::functional::{Attend, type_of, widened};
use gradlo_core::{Tensor, one_program};

use super::Mask;
use crate::{Dropout, Mode};

/// `softmax(queries · keysᵀ / √size) · values`, from `[batch, heads, queries, size]` and two of
/// `[batch, kv_heads, keys, size]` to the shape of the queries. Neighbouring heads share their keys
/// and values if there are fewer of those. The softmax is in at least f32.
///
/// ```
/// # use gradlo::{nn::{Mask, attention}, prelude::*};
/// let (zeros, values) = (Tensor::zeros([1, 1, 2, 1]), Tensor::new([[[[2.0f32], [4.0]]]]));
/// assert_eq!(attention(&zeros, &zeros, &values, &Mask::causal()).to_vec::<f32>()?, [2.0, 3.0]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn attention(queries: &Tensor, keys: &Tensor, values: &Tensor, mask: &Mask) -> Tensor {
    one_program!(attend([queries, keys, values], mask, None, Dropout::default(), &mut Mode::eval()))
}

/// With a `start`, the keys are a cache, in which the queries stand from there on.
#[track_caller]
pub(super) fn attend(
    [q, k, v]: [&Tensor; 3],
    mask: &Mask,
    start: Option<&Tensor>,
    dropout: Dropout,
    mode: &mut Mode,
) -> Tensor {
    let shape @ [_, _, queries, keys] = check([q, k, v], mask);
    assert!(
        !mask.is_causal || start.is_some() || queries == keys,
        "attention: a causal mask needs as many queries as keys, not {queries} and {keys}. Say \
         how they line up with Mask::pairs"
    );
    let attend = Attend {
        is_causal: mask.is_causal,
        start: start.cloned(),
        bias: mask.biases.iter().map(|bias| bias.cast(widened(q).dtype())).reduce(|a, b| a + b),
        allowed: mask.allowed.iter().cloned().reduce(|a, b| a & b),
        kept: dropout.draw(
            &shape,
            &Vec::from_iter([q, k].into_iter().chain(&mask.biases).chain(&mask.allowed)),
            mode,
        ),
    };
    attend.apply([q, k, v])
}

/// The shape of the scores.
#[track_caller]
fn check([q, k, v]: [&Tensor; 3], mask: &Mask) -> [usize; 4] {
    let shape = match (q.shape(), k.shape(), v.shape()) {
        (
            &[batch, heads, queries, size],
            &[key_batch, groups @ (1..), keys, key_size],
            [leading @ .., _],
        ) if (batch, size) == (key_batch, key_size)
            && leading == [batch, groups, keys]
            && heads.is_multiple_of(groups)
            && q.dtype().is_float()
            && [k.dtype(), v.dtype()] == [q.dtype(); 2] =>
        {
            [batch, heads, queries, keys]
        }
        _ => panic!(
            "attention: the queries {}, keys {} and values {} must be floats of one dtype: \
             [batch, heads, queries, size] and twice [batch, kv_heads, keys, size], where \
             kv_heads divides heads",
            type_of(q),
            type_of(k),
            type_of(v)
        ),
    };
    for part in mask.allowed.iter().chain(&mask.biases) {
        let fits = |(&own, whole): (&usize, &usize)| own == 1 || own == *whole;
        assert!(
            part.ndim() <= 4 && part.shape().iter().rev().zip(shape.iter().rev()).all(fits),
            "attention: the mask {} does not broadcast to [batch, heads, queries, keys], which is \
             {shape:?}",
            type_of(part)
        );
    }
    shape
}
