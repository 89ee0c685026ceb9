//! What is known of a tensor without its values, and the ways to name its axes.

use std::fmt;

use smallvec::SmallVec;

use crate::DType;
use crate::error::ensure;
use crate::mesh::AxisSet;

pub(crate) type Dims = SmallVec<[usize; 4]>;

/// The most axes that a tensor may have.
const MAX_RANK: usize = 32;
/// The most bytes that a tensor may have, empty axes aside. It keeps XLA's sizes from overflowing.
const MAX_BYTES: usize = 1 << 48;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Dims,
    /// The mesh axes along which devices may hold different values.
    pub varying: AxisSet,
}

impl Type {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), varying: AxisSet::NONE }
    }

    pub fn with_shape(&self, shape: &[usize]) -> Self {
        Self { shape: shape.into(), ..*self }
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    pub fn with_varying(&self, varying: AxisSet) -> Self {
        Self { varying, ..self.clone() }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// Whether dtype and shape are equal.
    pub fn fits(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape
    }

    pub fn check_limits(&self) -> Result<(), String> {
        ensure!(
            self.rank() <= MAX_RANK,
            "{} axes are more than the limit of {MAX_RANK}",
            self.rank()
        );
        let bytes =
            self.shape.iter().fold(self.dtype.size(), |n, &dim| n.saturating_mul(dim.max(1)));
        ensure!(bytes <= MAX_BYTES, "{self} is larger than the limit of 2^48 bytes");
        Ok(())
    }

    pub fn check_float(&self) -> Result<(), String> {
        ensure!(self.dtype.is_float(), "needs floats, not {self}: cast it first");
        Ok(())
    }

    pub fn check_number(&self) -> Result<(), String> {
        ensure!(self.dtype != DType::Bool, "needs numbers, not {self}: cast it first");
        Ok(())
    }

    pub fn check_integer(&self) -> Result<(), String> {
        ensure!(self.dtype.is_integer(), "needs integers, not {self}: cast it first");
        Ok(())
    }

    /// Checks that the last two axes can be those of matrices.
    pub fn check_matrix(&self) -> Result<(), String> {
        ensure!(self.rank() >= 2, "needs at least 2 axes, not {self}");
        Ok(())
    }

    /// Whether it can be repeated to fill `shape`.
    pub fn broadcasts_to(&self, shape: &[usize]) -> bool {
        broadcast(&self.shape, shape).is_some_and(|both| both[..] == *shape)
    }

    /// The same with another size along `axis`.
    pub fn resized(&self, axis: usize, size: usize) -> Self {
        let mut resized = self.clone();
        resized.shape[axis] = size;
        resized
    }

    pub fn check_same_dtype(&self, other: &Self) -> Result<(), String> {
        let hint = match self.dtype.is_float()
            && other.dtype.is_float()
            && [self.dtype, other.dtype].contains(&DType::F64)
        {
            true => " (a Rust literal such as 0.5 is f64; write 0.5f32)",
            false => "",
        };
        ensure!(
            self.dtype == other.dtype,
            "{self} and {other} differ in dtype: cast one of them{hint}"
        );
        Ok(())
    }

    /// Resolves an axis, which counts from the end if it is negative.
    pub fn axis(&self, axis: isize) -> Result<usize, String> {
        let resolved =
            if axis < 0 { self.rank().checked_add_signed(axis) } else { Some(axis as usize) };
        resolved
            .filter(|&axis| axis < self.rank())
            .ok_or_else(|| format!("{self} has no axis {axis}"))
    }

    /// The axes that are not among `axes`.
    pub fn other_axes(&self, axes: &[usize]) -> Dims {
        (0..self.rank()).filter(|axis| !axes.contains(axis)).collect()
    }

    /// Resolves distinct axes, in the given order.
    pub fn axes(&self, axes: &[isize]) -> Result<Dims, String> {
        let mut resolved = Dims::new();
        for &axis in axes {
            let axis = self.axis(axis)?;
            ensure!(!resolved.contains(&axis), "{axes:?} names axis {axis} of {self} twice");
            resolved.push(axis);
        }
        Ok(resolved)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// The shape that both broadcast to, by NumPy's rule.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Option<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Dims::from(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        match *size {
            1 => *size = other,
            size if other == size || other == 1 => {}
            _ => return None,
        }
    }
    Some(shape)
}

/// The shape that all broadcast to.
pub(crate) fn broadcast_all(types: &[&Type]) -> Result<Dims, String> {
    types.iter().try_fold(Dims::new(), |so_far, ty| broadcast(&so_far, &ty.shape)).ok_or_else(
        || {
            let types: Vec<_> = types.iter().map(ToString::to_string).collect();
            let rule = "counted from the last axis, sizes must be equal or 1";
            format!("cannot broadcast {}: {rule}", types.join(" with "))
        },
    )
}

/// The axes to reduce: one, such as `-1`, or several, such as `[0, 2]`. Negative ones count from
/// the end. Wrap them in [`KeepDims`] to leave them in the result with size 1.
pub trait Axes: ToAxes {}

impl<T: ToAxes> Axes for T {}

pub trait ToAxes {
    /// The axes.
    fn axes(&self) -> &[isize];

    /// Whether they stay in the result.
    fn keep_dims(&self) -> bool {
        false
    }
}

/// Keeps reduced axes with size 1, so that the result broadcasts against the input.
///
/// ```
/// # use gradlo::prelude::*;
/// assert_eq!(Tensor::ones([2, 3]).sum_along(KeepDims(-1)).shape(), [2, 1]);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct KeepDims<A>(pub A);

impl ToAxes for isize {
    fn axes(&self) -> &[isize] {
        std::slice::from_ref(self)
    }
}

impl<const N: usize> ToAxes for [isize; N] {
    fn axes(&self) -> &[isize] {
        self
    }
}

impl ToAxes for &[isize] {
    fn axes(&self) -> &[isize] {
        self
    }
}

impl ToAxes for Vec<isize> {
    fn axes(&self) -> &[isize] {
        self
    }
}

impl<A: Axes> ToAxes for KeepDims<A> {
    fn axes(&self) -> &[isize] {
        self.0.axes()
    }

    fn keep_dims(&self) -> bool {
        true
    }
}
