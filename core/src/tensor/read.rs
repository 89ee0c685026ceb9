//! Reading values back to the host.

use super::{Data, Host, Tensor, Tracer, host};
use crate::dtype::{Number, Scalar};
use crate::{Element, Error, Result, Values, graph};

impl Tensor {
    /// Waits for the values and returns them in row-major order. `T` must be the dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype() {
            return Err(Error::usage(format!(
                "cannot read {} as {}: read it as {}, or cast it first",
                self.ty(),
                T::DTYPE,
                self.dtype()
            )));
        }
        self.wait_for_values().and(self.check_whole_here())?;
        let mut bits = bytemuck::try_zeroed_vec::<T::Bits>(self.size())
            .map_err(|()| host::no_room(self.ty()))?;
        self.copy_to(bytemuck::cast_slice_mut(&mut bits))?;
        Ok(bits.into_iter().map(T::from_bits).collect())
    }

    /// Waits for the value of a tensor with one element. `T` must be the dtype.
    pub fn item<T: Element>(&self) -> Result<T> {
        if self.size() != 1 {
            return Err(Error::usage(format!("item: {} is not one value: use to_vec", self.ty())));
        }
        Ok(self.to_vec()?[0])
    }

    /// Waits for the values and returns them as nested arrays of the tensor's shape and dtype.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let [_, row]: [[i32; 2]; 2] = Tensor::arange(4).reshape([2, 2]).to_array()?;
    /// assert_eq!(row, [2, 3]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    pub fn to_array<V: Values>(&self) -> Result<V> {
        if V::shape() != self.shape() {
            let (ty, shape) = (self.ty(), V::shape());
            return Err(Error::usage(format!("cannot read {ty} into arrays of shape {shape:?}")));
        }
        Ok(V::from_flat(&self.to_vec()?))
    }

    /// The values of an integer tensor, if they are on the host already.
    pub(crate) fn host_integers(&self) -> Option<impl Iterator<Item = i128>> {
        Some(
            self.host_numbers()?
                .filter_map(|x| if let Number::Int(x) = x { Some(x) } else { None }),
        )
    }

    /// The values of a float tensor, if they are on the host already.
    pub(crate) fn host_floats(&self) -> Option<impl Iterator<Item = f64>> {
        Some(
            self.host_numbers()?
                .filter_map(|x| if let Number::Float(x) = x { Some(x) } else { None }),
        )
    }

    fn host_numbers(&self) -> Option<impl Iterator<Item = Number>> {
        let (Data::Host(host), dtype) = (self.data(), self.dtype()) else { return None };
        Some(host.bytes().chunks(dtype.size()).map(move |x| Scalar::from_bytes(dtype, x).number()))
    }

    /// Whether [`Self::wait_for_values`] would return at once.
    pub(crate) fn has_ended(&self) -> bool {
        let Data::Device(shards) = self.data() else { return true };
        shards
            .buffers
            .iter()
            .all(|part| part.ready().and_then(|end| end.is_ready()).unwrap_or(true))
    }

    pub(crate) fn wait_for_values(&self) -> Result<()> {
        match self.data() {
            Data::Host(_) => Ok(()),
            Data::Device(shards) => shards.wait(),
            Data::Traced(tracer) => Err(tracer.unreadable()),
            Data::Failed(error) => Err(error.clone()),
        }
    }

    pub(crate) fn to_host(&self) -> Result<Host> {
        self.wait_for_values().and(self.check_whole_here())?;
        match self.data() {
            Data::Host(host) => Ok(host.clone()),
            _ => Host::written(self.ty(), |bytes| self.copy_to(bytes)),
        }
    }

    /// Call this after waiting for the values, which must all be here.
    pub(crate) fn copy_to(&self, bytes: &mut [u8]) -> Result<()> {
        match self.data() {
            Data::Host(host) => bytes.copy_from_slice(host.bytes()),
            Data::Device(shards) => shards.download(self.ty(), bytes)?,
            Data::Traced(_) | Data::Failed(_) => unreachable!("these have no values to wait for"),
        }
        Ok(())
    }
}

impl Tracer {
    fn unreadable(&self) -> Error {
        if !graph::is_open(self.trace) {
            return Error::usage(self.escaped());
        }
        Error::usage(format!(
            "the tensor from {} is being traced, and has no values yet. Return it from the \
             transformed function, and read it outside",
            self.site
        ))
    }
}
