//! The tensor: its representations, and what can be asked of it without running anything.

mod create;
mod host;
mod local;
#[cfg(feature = "ndarray")]
mod ndarray;
mod pages;
mod place;
mod print;
mod read;
mod ready;

use std::sync::{Arc, Mutex, OnceLock, Weak};

pub use create::Values;
pub(crate) use host::Host;
pub use local::LocalShard;
pub(crate) use ready::ready;

use crate::error::OrPanic;
use crate::graph::{Site, TraceId, Value};
use crate::runtime::Shards;
use crate::shape::Type;
use crate::{DType, Error};

/// An immutable array of numbers, cheap to clone and to send between threads.
///
/// Outside a transformation, an operation starts at once and returns without waiting. Inside one,
/// it is recorded, and the tensor has a shape but no values yet.
///
/// A wrong shape or dtype is a bug, and panics at the caller's line. Any other failure travels
/// with the result, and is returned by whatever reads it, such as [`Tensor::item`].
///
/// ```
/// # use gradlo::prelude::*;
/// let x = Tensor::new([[1.0f32, -2.0], [3.0, 4.0]]);
/// let y = (x.matmul(&x) + 1.0).relu().sum();
/// assert_eq!(y.item::<f32>()?, 27.0);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

struct Inner {
    ty: Type,
    data: Data,
    /// The same values, placed in the other ways that programs have asked for.
    copies: Mutex<Vec<Shards>>,
}

pub(crate) enum Data {
    /// Values that no device has needed yet.
    Host(Host),
    Device(Shards),
    Traced(Tracer),
    Failed(Error),
}

/// Stands for a value of a graph that is being recorded.
pub(crate) struct Tracer {
    pub trace: TraceId,
    pub value: Value,
    pub site: Site,
    /// The values, once an eager transformation has ended and computed them.
    pub computed: OnceLock<Tensor>,
}

impl Tensor {
    /// The size of each axis. Inside `replicate` or `pmap`, that of this device's part.
    pub fn shape(&self) -> &[usize] {
        &self.0.ty.shape
    }

    /// The size of one axis, which counts from the end if it is negative.
    #[track_caller]
    pub fn dim(&self, axis: isize) -> usize {
        self.shape()[self.ty().axis(axis).or_panic("dim")]
    }

    /// The shape of a tensor that must have `N` axes.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let x = Tensor::zeros([2, 5, 8]);
    /// let [batch, length, width] = x.dims();
    /// assert_eq!((batch, length, width), (2, x.dim(-2), 8));
    /// ```
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        let sizes = self.shape().try_into();
        sizes.map_err(|_| format!("{} does not have {N} axes", self.ty())).or_panic("dims")
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.ty.dtype
    }

    /// The number of axes.
    pub fn ndim(&self) -> usize {
        self.0.ty.rank()
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        self.0.ty.len()
    }

    pub(crate) fn from_parts(ty: Type, data: Data) -> Self {
        Self(Arc::new(Inner { ty, data, copies: Mutex::default() }))
    }

    pub(crate) fn failed(ty: Type, error: Error) -> Self {
        Self::from_parts(ty, Data::Failed(error))
    }

    pub(crate) fn ty(&self) -> &Type {
        &self.0.ty
    }

    /// The tensor itself, or the one that was computed for it.
    pub(crate) fn resolved(&self) -> &Self {
        match &self.0.data {
            Data::Traced(tracer) => tracer.computed.get().unwrap_or(self),
            _ => self,
        }
    }

    pub(crate) fn data(&self) -> &Data {
        &self.resolved().0.data
    }

    /// Equal for a tensor and its clones, and for no other while it lives.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn check_not_escaped(&self) -> Result<(), String> {
        match self.data() {
            Data::Traced(tracer) if !crate::graph::is_open(tracer.trace) => Err(tracer.escaped()),
            _ => Ok(()),
        }
    }

    pub(crate) fn has_clones(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(crate) fn downgrade(&self) -> WeakTensor {
        WeakTensor(Arc::downgrade(&self.0))
    }
}

/// Refers to a tensor without keeping it alive.
pub(crate) struct WeakTensor(Weak<Inner>);

impl WeakTensor {
    pub fn upgrade(&self) -> Option<Tensor> {
        self.0.upgrade().map(Tensor)
    }
}

impl Tracer {
    /// The complaint about using this outside its trace.
    pub fn escaped(&self) -> String {
        format!(
            "the tensor from {} has left the transformation or the thread that traced it, and has \
             no values. Return it, or store it in state that is passed as a `&mut` argument",
            self.site
        )
    }
}
