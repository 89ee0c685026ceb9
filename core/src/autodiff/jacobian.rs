//! Whole matrices of derivatives, as `vmap` of a forward or reverse pass over a basis.

use super::forward::{Path, or_zeros};
use super::reverse::Linear;
use super::{Recorded, record};
use crate::graph::{Mapped, SiteGuard};
use crate::transform::{map_examples, transform};
use crate::{Borrowed, Tensor, tree};

/// The Jacobian of a function by forward mode, which suits inputs that are smaller than the result.
///
/// It is a tree like `at`. Each tensor has the axes of the result, and then its own.
///
/// ```
/// # use gradlo::prelude::*;
/// let jacobian = jacfwd(&Tensor::new([1.0f32, 2.0]), |x| x * x.sum());
/// assert_eq!(jacobian.to_vec::<f32>()?, [4.0, 1.0, 2.0, 5.0]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn jacfwd<B: Borrowed>(at: B, function: impl FnOnce(B::Lent<'_>) -> Tensor) -> B::Tree {
    transform("jacfwd", || by_columns(at, |at| Ok(function(at))))
}

/// As [`jacfwd`], by reverse mode, which suits results that are smaller than the input.
#[track_caller]
pub fn jacrev<B: Borrowed>(at: B, function: impl FnOnce(B::Lent<'_>) -> Tensor) -> B::Tree {
    transform("jacrev", || by_rows(at, function))
}

/// The second derivatives of a function: the axes of its result, and then twice those of `at`.
///
/// For a block of the Hessian of a tree, take [`jacfwd`] of one tensor of its gradient.
///
/// ```
/// # use gradlo::prelude::*;
/// let curvature = hessian(&Tensor::new([1.0f32, 2.0]), |x| x.powi(3).sum());
/// assert_eq!(curvature.to_vec::<f32>()?, [6.0, 0.0, 0.0, 12.0]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn hessian(at: &Tensor, function: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    let site = crate::graph::site();
    transform("hessian", || {
        at.ty().check_float()?;
        by_columns(at, |x| {
            let _site = SiteGuard::new(site);
            by_rows(x, function)
        })
    })
}

fn by_columns<B: Borrowed>(
    at: B,
    function: impl FnOnce(B::Lent<'_>) -> Result<Tensor, String>,
) -> Result<B::Tree, String> {
    let Recorded { tape, sources, like, result } = record(at, function)?;
    let result = result?;
    result.ty().check_float()?;
    let mut blocks = Vec::new();
    for source in &sources {
        let path = Path::new(&tape, std::slice::from_ref(source), &[&result])?;
        let columns = over_basis(source, |direction| {
            vec![or_zeros(&path.forward(vec![Some(direction)])[0], &result)]
        })?;
        let block = columns[0].moved(0, result.ndim()).cast(source.dtype());
        blocks.push(block.reshaped(&[result.shape(), source.shape()].concat()));
    }
    Ok(tree::refilled(&like, blocks))
}

fn by_rows<B: Borrowed>(
    at: B,
    function: impl FnOnce(B::Lent<'_>) -> Tensor,
) -> Result<B::Tree, String> {
    let Recorded { tape, sources, like, result } = record(at, function)?;
    result.ty().check_float()?;
    let linear = Linear::new(&tape, &sources, &[&result], result.ty().varying)?;
    let rows = over_basis(&result, |direction| linear.transpose(&[Some(direction)]))?;
    let block = |rows: Tensor| rows.reshaped(&[result.shape(), &rows.shape()[1..]].concat());
    Ok(tree::refilled(&like, rows.into_iter().map(block)))
}

/// The results of `function` for each unit tensor like `like`, along a first axis.
fn over_basis(
    like: &Tensor,
    function: impl FnOnce(Tensor) -> Vec<Tensor>,
) -> Result<Vec<Tensor>, String> {
    let size = like.size();
    like.ty().with_shape(&[size, size]).check_limits()?;
    let basis = Tensor::eye(size).cast(like.dtype()).reshaped(&[&[size], like.shape()].concat());
    let basis = Mapped::each(basis.widen(like.ty().varying));
    let results = map_examples(&[basis], size, |unit| Ok(function(unit[0].clone())))?;
    Ok(results.iter().map(|result| result.for_each(size)).collect())
}
