//! NumPy's `.npy` format: a mark, a version, the length of a header, that header as a Python
//! dictionary, and the elements.

use std::path::Path;

use gradlo_core::bytes::{self, Bytes, unreadable};
use gradlo_core::{DType, Result, Tensor};

/// Reads an array of numbers or booleans, in either order of axes and of bytes.
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    bytes::owned(&map_npy(path)?)
}

/// As [`read_npy`], but a little-endian array in C's order stays in its file, and so may be larger
/// than memory. Nobody may change the file while the tensor lives.
pub fn map_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    let tensor = parse(&Bytes::map(path)?).map_err(|cause| unreadable(path, cause))?;
    gradlo_core::Tree::wait(&tensor).map(|()| tensor)
}

pub(crate) const MARK: &[u8] = b"\x93NUMPY";
const CUT_SHORT: &str = "it is cut short: get it anew";

fn parse(file: &Bytes) -> Result<Tensor, String> {
    let (start, len): (usize, _) = match file.strip_prefix(MARK) {
        Some(&[1, _, a, b, ..]) => (10, u32::from_le_bytes([a, b, 0, 0])),
        Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d])),
        Some(&[version @ (0 | 4..), ..]) => {
            return Err(format!("its version {version} is not known"));
        }
        Some(_) => return Err(CUT_SHORT.into()),
        None if MARK.starts_with(file) => return Err(CUT_SHORT.into()),
        None if file.starts_with(b"PK") => return Err("it is an .npz archive: unzip it".into()),
        None => return Err("it is not an .npy file".into()),
    };
    let end = start + len as usize;
    let header = std::str::from_utf8(file.get(start..end).ok_or(CUT_SHORT)?).unwrap_or_default();
    let (dtype, is_big_endian, is_fortran, mut shape) = describe(header)?;
    let mut values = file.slice(end..file.len());
    let needed = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size));
    if needed != Some(values.len()) {
        let found = values.len();
        return Err(format!(
            "its {found} bytes are not the {dtype}{shape:?} of its header, so it is cut short or \
             damaged"
        ));
    }
    if is_big_endian {
        let mut swapped = values.to_vec();
        swapped.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        values = swapped.into();
    }
    if !is_fortran || shape.len() < 2 {
        return values.into_tensor(dtype, &shape);
    }
    shape.reverse();
    let reversed: Vec<_> = (0..shape.len() as isize).rev().collect();
    Ok(values.into_tensor(dtype, &shape)?.transpose(reversed))
}

fn describe(header: &str) -> Result<(DType, bool, bool, Vec<usize>), String> {
    let damaged =
        || format!("its header is damaged: {:.200}", header.trim().escape_debug().to_string());
    let value = |key: &str| {
        let rest = header.split_once(key).and_then(|(_, rest)| rest.split_once(':'));
        rest.map(|(_, rest)| rest.trim_start()).ok_or_else(damaged)
    };
    let descr =
        value("descr")?.strip_prefix(['\'', '"']).and_then(|rest| rest.split(['\'', '"']).next());
    let descr = descr.ok_or("it holds records: save each field as an array of its own")?;
    let dtype = match descr.trim_start_matches(['<', '>', '|', '=']) {
        "b1" => DType::Bool,
        "i1" => DType::I8,
        "i2" => DType::I16,
        "i4" => DType::I32,
        "i8" => DType::I64,
        "u1" => DType::U8,
        "u2" => DType::U16,
        "u4" => DType::U32,
        "u8" => DType::U64,
        "f2" => DType::F16,
        "f4" => DType::F32,
        "f8" => DType::F64,
        _ => {
            return Err(format!(
                "its dtype {descr:.20} is no real number or bool: convert it with astype"
            ));
        }
    };
    let is_fortran = match value("fortran_order")? {
        order if order.starts_with("True") => true,
        order if order.starts_with("False") => false,
        _ => return Err(damaged()),
    };
    let sizes = value("shape")?.strip_prefix('(').and_then(|rest| rest.split_once(')'));
    // Python 2 wrote an L after each size.
    let sizes =
        sizes.ok_or_else(damaged)?.0.split(',').map(|size| size.trim().trim_end_matches('L'));
    let shape =
        sizes.filter(|size| !size.is_empty()).map(|size| size.parse().map_err(|_| damaged()));
    Ok((dtype, descr.starts_with('>'), is_fortran, shape.take(65).collect::<Result<_, _>>()?))
}
