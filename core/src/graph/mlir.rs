//! The spelling of MLIR's types, lists and strings.

use std::fmt::{self, Display, Write};

use crate::shape::Type;

pub(super) fn mlir(ty: &Type) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_str("tensor<")?;
        ty.shape.iter().try_for_each(|size| write!(f, "{size}x"))?;
        write!(f, "{}>", ty.dtype.mlir())
    })
}

pub(crate) fn list(items: impl Iterator<Item: Display> + Clone) -> impl Display {
    fmt::from_fn(move |f| {
        let mut items = items.clone().enumerate();
        items
            .try_for_each(|(index, item)| write!(f, "{}{item}", if index == 0 { "" } else { ", " }))
    })
}

/// An attribute that is a list of integers.
pub(crate) fn array<T: Display>(values: &[T]) -> impl Display {
    let colon = if values.is_empty() { "" } else { ": " };
    fmt::from_fn(move |f| write!(f, "array<i64{colon}{}>", list(values.iter())))
}

/// An attribute that is a table of integers, with at least one row.
pub(crate) fn table<T: fmt::Debug>(rows: &[impl AsRef<[T]>]) -> String {
    let rows: Vec<_> = rows.iter().map(AsRef::as_ref).collect();
    format!("dense<{rows:?}> : tensor<{}x{}xi64>", rows.len(), rows[0].len())
}

/// An MLIR string literal that holds any text.
pub(crate) fn quoted(text: &str) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_char('"')?;
        text.bytes().try_for_each(|byte| match byte {
            b' '..=b'~' if byte != b'"' && byte != b'\\' => f.write_char(byte.into()),
            _ => write!(f, "\\{byte:02X}"),
        })?;
        f.write_char('"')
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_name_stays_text() {
        assert_eq!(super::quoted("a\"b\\\né.rs").to_string(), r#""a\22b\5C\0A\C3\A9.rs""#);
    }
}
