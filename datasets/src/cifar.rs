//! CIFAR-10 in its binary version. A record is a label, and then the red, green and blue planes.

use std::path::{Path, PathBuf};

use gradlo_core::Result;
use gradlo_core::bytes::{Bytes, unreadable};

use crate::Images;
use crate::images::check_labels;

const PLANE: usize = 32 * 32;
const RECORD: usize = 1 + 3 * PLANE;
const RECORDS: usize = 10_000;
const UNPACKED: &str = "cifar-10-batches-bin";
const FILES: [&str; 6] = [
    "data_batch_1.bin",
    "data_batch_2.bin",
    "data_batch_3.bin",
    "data_batch_4.bin",
    "data_batch_5.bin",
    "test_batch.bin",
];

/// Photographs of ten kinds of things, in colour and 32 by 32 pixels.
///
/// It is read from the folder that `cifar-10-binary.tar.gz` was unpacked in, or that it made.
#[derive(Clone, Copy, Debug)]
pub struct Cifar10;

impl Cifar10 {
    /// The names of the classes.
    pub const CLASSES: [&str; 10] =
        ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"];

    /// The training set, of 50,000 images.
    pub fn train(folder: impl AsRef<Path>) -> Result<Images> {
        read(folder.as_ref(), &FILES[..5])
    }

    /// The test set, of 10,000 images.
    pub fn test(folder: impl AsRef<Path>) -> Result<Images> {
        read(folder.as_ref(), &FILES[5..])
    }

    /// Unless the folder has the files, gets the archive from where it is published, checks its
    /// SHA-256 and unpacks it. It needs the feature `download`.
    #[cfg(feature = "download")]
    pub fn download(folder: impl AsRef<Path>) -> Result<()> {
        Self::download_from("https://www.cs.toronto.edu/~kriz", folder)
    }

    /// As [`download`](Self::download), from a mirror.
    #[cfg(feature = "download")]
    pub fn download_from(address: &str, folder: impl AsRef<Path>) -> Result<()> {
        const CHECKSUM: &str = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd";
        let folder = folder.as_ref();
        if FILES.iter().all(|name| find(folder, name).is_ok()) {
            return Ok(());
        }
        let (address, mut archive) =
            (format!("{}/cifar-10-binary.tar.gz", address.trim_end_matches('/')), Vec::new());
        crate::download::Client::new(None).read(&address, |body| {
            crate::download::copy_checked(
                &mut std::io::Read::take(body, 1 << 28),
                &mut archive,
                Some(CHECKSUM),
            )
        })?;
        unpack(&archive, folder)
    }
}

#[cfg(feature = "download")]
fn unpack(archive: &[u8], folder: &Path) -> Result<()> {
    for entry in tar::Archive::new(flate2::bufread::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?;
        if let Some(name) = FILES.iter().find(|name| path.ends_with(name)) {
            let path = folder.join(UNPACKED).join(name);
            gradlo_core::bytes::replace_file(&path, |file| {
                std::io::copy(&mut entry, file).map(drop)
            })?;
        }
    }
    Ok(())
}

fn find(folder: &Path, name: &str) -> Result<PathBuf> {
    let places = [folder.join(name), folder.join(UNPACKED).join(name)];
    let absent =
        format!("it has no {name}. Unpack the binary version, cifar-10-binary.tar.gz, in it");
    places.into_iter().find(|path| path.is_file()).ok_or_else(|| unreadable(folder, absent))
}

fn read(folder: &Path, names: &[&str]) -> Result<Images> {
    let mut images = Images { shape: [32, 32, 3], pixels: Vec::new(), labels: Vec::new() };
    for name in names {
        let path = find(folder, name)?;
        let (file, whole) = (Bytes::map(&path)?, RECORDS * RECORD);
        if file.len() != whole {
            return Err(unreadable(
                &path,
                format!("it has {} bytes instead of {whole}: get it anew", file.len()),
            ));
        }
        let labels: Vec<_> = file.iter().copied().step_by(RECORD).collect();
        check_labels(&labels).map_err(|cause| unreadable(&path, cause))?;
        images.labels.extend(labels);
        for record in file.chunks_exact(RECORD) {
            let pixels: [_; PLANE] = std::array::from_fn(|at| {
                [1, 1 + PLANE, 1 + 2 * PLANE].map(|plane| record[plane + at])
            });
            images.pixels.extend(pixels.as_flattened());
        }
    }
    Ok(images)
}

#[cfg(all(test, feature = "download"))]
mod tests {
    #[test]
    fn only_the_known_files_of_the_archive_are_unpacked() {
        let mut archive =
            tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
        for name in ["cifar-10-batches-bin/test_batch.bin", "cifar-10-batches-bin/readme.html"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(3);
            archive.append_data(&mut header, name, &b"abc"[..]).unwrap();
        }
        let folder = tempfile::tempdir().unwrap();
        super::unpack(&archive.into_inner().unwrap().finish().unwrap(), folder.path()).unwrap();
        assert_eq!(
            std::fs::read(super::find(folder.path(), "test_batch.bin").unwrap()).unwrap(),
            b"abc"
        );
        assert_eq!(folder.path().join(super::UNPACKED).read_dir().unwrap().count(), 1);
    }
}
