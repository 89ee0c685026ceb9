//! Conversions to and from the `ndarray` crate.

use ndarray::{ArrayBase, ArrayD, Data, Dimension};

use crate::{Element, Result, Tensor};

impl Tensor {
    /// A copy of an array in any memory order. It needs the feature `ndarray`.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let columns = ndarray::array![[1, 2], [3, 4]].reversed_axes();
    /// let doubled = Tensor::from_ndarray(&columns) * 2;
    /// assert_eq!(doubled.to_ndarray::<i32>()?, ndarray::array![[2, 6], [4, 8]].into_dyn());
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[track_caller]
    pub fn from_ndarray<T: Element>(
        array: &ArrayBase<impl Data<Elem = T>, impl Dimension>,
    ) -> Self {
        let standard = array.as_standard_layout();
        Self::from_slice(standard.as_slice().expect("the layout is standard"), array.shape())
    }

    /// Waits for the values and returns them as an array. It needs the feature `ndarray`.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        Ok(ArrayD::from_shape_vec(self.shape(), self.to_vec()?).expect("the values fill the shape"))
    }
}
