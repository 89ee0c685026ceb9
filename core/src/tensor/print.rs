//! Printing tensors in aligned columns, as NumPy does.

use std::fmt::{self, Debug, Display, Formatter};

use super::{Data, Tensor};
use crate::dtype::{Number, Sealed, with_element};
use crate::{DType, Result};

/// Larger tensors show only the ends of their long axes.
const SUMMARIZE_ABOVE: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;
/// The most digits after the point, unless a precision is given.
const DIGITS: usize = 8;

/// Waits for the values and prints them as nested lists. Width and precision apply to each value.
/// A tensor without values prints the reason.
///
/// ```
/// # use gradlo::prelude::*;
/// let x = Tensor::new([[1.5f32, -20.0], [0.25, 3.0]]);
/// assert_eq!(x.to_string(), "[[  1.50, -20.00],\n [  0.25,   3.00]]");
/// ```
impl Display for Tensor {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.shown() {
            Ok(values) if values.is_empty() => f.write_str("[]"),
            Ok(values) => {
                let texts = spelled(&values, self.dtype(), self.ndim(), f.precision());
                let width = texts.iter().map(String::len).chain(f.width()).max().unwrap_or(0);
                self.write_nested(f, &mut texts.iter().map(|text| format!("{text:>width$}")), 0)
            }
            Err(_) if matches!(self.data(), Data::Traced(_)) => write!(f, "<traced {}>", self.ty()),
            Err(error) => write!(f, "<error: {error}>"),
        }
    }
}

/// As `Display`, after the dtype and shape.
impl Debug for Tensor {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}{}", self.ty(), if self.ndim() > 1 { "\n" } else { " " })?;
        Display::fmt(self, f)
    }
}

impl Tensor {
    /// The indices along `axis` that are printed, with `None` for a gap.
    fn shown_along(&self, axis: usize) -> Vec<Option<usize>> {
        let len = self.shape()[axis];
        match self.size() > SUMMARIZE_ABOVE && len > 2 * EDGE {
            true => (0..EDGE).map(Some).chain([None]).chain((len - EDGE..len).map(Some)).collect(),
            false => (0..len).map(Some).collect(),
        }
    }

    /// The values that are printed, in order.
    fn shown(&self) -> Result<Vec<Number>> {
        let mut places = vec![0; self.size().min(1)];
        for axis in (0..self.ndim()).filter(|_| self.size() > 0) {
            let (len, shown) = (self.shape()[axis], self.shown_along(axis));
            let within = |outer: usize| shown.iter().flatten().map(move |at| outer * len + at);
            places = places.into_iter().flat_map(within).collect();
        }
        with_element!(self.dtype(), T => {
            let values = self.to_vec::<T>()?;
            Ok(places.into_iter().map(|at| values[at].to_number()).collect())
        })
    }

    fn write_nested(
        &self,
        f: &mut Formatter,
        texts: &mut dyn Iterator<Item = String>,
        axis: usize,
    ) -> fmt::Result {
        let Some(inner) = self.ndim().checked_sub(axis + 1) else {
            return f.write_str(&texts.next().unwrap_or_default());
        };
        let (indent, mut column) = (axis + 1, axis + 1);
        f.write_str("[")?;
        for (at, index) in self.shown_along(axis).into_iter().enumerate() {
            let text = if index.is_none() {
                Some("...".into())
            } else {
                (inner == 0).then(|| texts.next()).flatten()
            };
            let len = text.as_ref().map_or(0, String::len) + 2;
            if at > 0 && (inner > 0 || column + len > LINE_WIDTH) {
                write!(f, ",{}{:indent$}", "\n".repeat(inner.max(1)), "")?;
                column = indent;
            } else if at > 0 {
                f.write_str(", ")?;
            }
            column += len;
            match text {
                Some(text) => f.write_str(&text)?,
                None => self.write_nested(f, texts, axis + 1)?,
            }
        }
        f.write_str("]")
    }
}

/// Floats get one number of digits, and all or none of them an exponent.
fn spelled(values: &[Number], dtype: DType, rank: usize, precision: Option<usize>) -> Vec<String> {
    let float = |value: &Number| if let Number::Float(x) = *value { Some(x) } else { None };
    let sizes = values.iter().filter_map(float).map(f64::abs).filter(|x| x.is_finite() && *x > 0.0);
    let (least, most) = (sizes.clone().fold(1.0, f64::min), sizes.clone().fold(0.0, f64::max));
    let has_exponent = precision.is_none() && (most >= 1e8 || least < 1e-4);
    let spell = |x: f64, digits: usize| match has_exponent {
        true => format!("{x:.digits$e}"),
        false => format!("{x:.digits$}"),
    };
    let rounded =
        |x: f64| crate::dtype::Scalar::new(Number::Float(x), dtype).ok().map(|x| x.number());
    let reads_back = |x: f64, digits| {
        spell(x, digits).parse().ok().and_then(rounded).as_ref().and_then(float) == Some(x)
    };
    // A single value is printed in full.
    let most_digits = if rank == 0 { 21 } else { DIGITS };
    let needed =
        |x: f64| (1..most_digits).find(|&digits| reads_back(x, digits)).unwrap_or(most_digits);
    let digits = precision.or_else(|| sizes.map(needed).max()).unwrap_or(1);
    values
        .iter()
        .map(|value| float(value).map_or(value.to_string(), |x| spell(x, digits)))
        .collect()
}
