//! Printing tensors.

use std::fmt::{self, Debug, Display, Formatter};

use super::{Data, Tensor};
use crate::Element;
use crate::dtype::with_element;

/// Larger tensors show only the ends of their long axes.
const SUMMARIZE_ABOVE: usize = 1000;
const EDGE: usize = 3;

/// Waits for the values and prints them as nested lists. Width and precision apply to each value.
/// A tensor without values prints the reason.
impl Display for Tensor {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        with_element!(self.dtype(), T => match self.to_vec::<T>() {
            Ok(values) => write_nested(f, &values, self.shape(), 1, values.len() > SUMMARIZE_ABOVE),
            Err(_) if matches!(self.data(), Data::Traced(_)) => write!(f, "<traced {}>", self.ty()),
            Err(error) => write!(f, "<error: {error}>"),
        })
    }
}

/// As `Display`, after the dtype and shape.
impl Debug for Tensor {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{} ", self.ty())?;
        Display::fmt(self, f)
    }
}

fn write_nested<T: Element>(
    f: &mut Formatter,
    values: &[T],
    shape: &[usize],
    depth: usize,
    summarize: bool,
) -> fmt::Result {
    let Some((&len, inner)) = shape.split_first() else { return Debug::fmt(&values[0], f) };
    if values.is_empty() {
        return f.write_str("[]");
    }
    let separator = match inner.len() {
        0 => ", ".into(),
        gaps => format!(",{}{:depth$}", "\n".repeat(gaps), ""),
    };
    let hidden = if summarize { EDGE..len.saturating_sub(EDGE) } else { 0..0 };
    f.write_str("[")?;
    for (index, part) in values.chunks(values.len() / len).enumerate() {
        if !hidden.contains(&index) {
            f.write_str(if index == 0 { "" } else { &separator })?;
            write_nested(f, part, inner, depth + 1, summarize)?;
        } else if index == hidden.start {
            write!(f, "{separator}...")?;
        }
    }
    f.write_str("]")
}
