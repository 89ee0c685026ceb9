//! One safetensors file: the length of a JSON header, that header, and the values.

use std::cmp::Reverse;
use std::io::{self, Write};

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::Weights;
use crate::DType;
use crate::bytes::Bytes;

/// The header's one entry that is no tensor.
pub(super) const METADATA: &str = "__metadata__";

const DTYPES: [(DType, Dtype); 13] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

pub(super) fn read(file: &Bytes) -> Result<Weights, String> {
    let (header, metadata) = SafeTensors::read_metadata(file).map_err(|why| explain(file, why))?;
    let values = file.slice(8 + header..file.len());
    let tensor = |(name, info): (String, &TensorInfo)| {
        let known = DTYPES.iter().find(|pair| pair.1 == info.dtype);
        let dtype =
            known.ok_or(format!("`{name}` has the dtype {}, which gradlo lacks", info.dtype))?.0;
        let tensor = values.slice(info.data_offsets.0..info.data_offsets.1);
        Ok((name, tensor.into_tensor(dtype, &info.shape)?))
    };
    metadata.tensors().into_iter().map(tensor).collect()
}

fn explain(file: &[u8], why: SafeTensorError) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match why {
        _ if file.starts_with(b"version https://git-lfs") => {
            "it is a pointer of Git LFS: get the file itself with `git lfs pull`".into()
        }
        _ if file.starts_with(b"PK\x03\x04") => {
            "it is a zip archive, as `torch.save` writes: convert it to safetensors".into()
        }
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => format!(
            "its header does not describe its {} bytes, so it is cut short or damaged: get it anew",
            file.len()
        ),
        why => format!("it is not a safetensors file, or it is damaged ({why})"),
    }
}

/// Holds one tensor at a time on the host.
pub(super) fn write(weights: &Weights, file: &mut dyn Write) -> io::Result<()> {
    // With the widest elements first, all are aligned.
    let mut tensors: Vec<_> = weights.iter().collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let mut end = 0;
    let infos = tensors.iter().map(|(name, tensor)| {
        let dtype = DTYPES.iter().find(|pair| pair.0 == tensor.dtype()).expect("all are listed").1;
        let data_offsets = (end, end + tensor.ty().bytes());
        end = data_offsets.1;
        (name.to_string(), TensorInfo { dtype, shape: tensor.shape().into(), data_offsets })
    });
    // `transformers` asks for this entry.
    let format = [("format".into(), "pt".into())].into();
    let metadata = Metadata::new(Some(format), infos.collect()).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&metadata)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    tensors.iter().try_for_each(|(_, x)| file.write_all(&Bytes::of(x).map_err(io::Error::other)?))
}
