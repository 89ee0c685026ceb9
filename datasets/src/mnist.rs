//! The MNIST digits.

use std::path::{Path, PathBuf};

use gradlo_core::{Error, ErrorKind, Result, Tensor, Tree};

use crate::{Dataset, Idx};

const SIDE: usize = 28;
const PIXELS: usize = SIDE * SIDE;
const CLASSES: u8 = 10;

/// Images with their classes.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Batch {
    /// f32 `[examples, height, width, channels]`, from 0 to 1.
    pub images: Tensor,
    /// i32 `[examples]`.
    pub labels: Tensor,
}

/// Handwritten digits of 28 by 28 pixels, from a folder with the four IDX files.
///
/// The files may be compressed or not, and named in any letter case, as `train-images-idx3-ubyte`
/// or `train-images.idx3-ubyte`.
#[derive(Clone)]
pub struct Mnist {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

impl Mnist {
    /// The training set, of 60,000 images.
    pub fn train(folder: impl AsRef<Path>) -> Result<Self> {
        Self::read(folder.as_ref(), "train")
    }

    /// The test set, of 10,000 images.
    pub fn test(folder: impl AsRef<Path>) -> Result<Self> {
        Self::read(folder.as_ref(), "t10k")
    }

    fn read(folder: &Path, set: &str) -> Result<Self> {
        let image_file = find(folder, &format!("{set}-images-idx3-ubyte"))?;
        let label_file = find(folder, &format!("{set}-labels-idx1-ubyte"))?;
        let (images, labels) = (Idx::read(&image_file)?, Idx::read(&label_file)?);
        let (image_file, label_file) = (image_file.display(), label_file.display());
        let [count, SIDE, SIDE] = images.shape[..] else {
            return invalid(format!(
                "{image_file} has the shape {:?}, not that of 28 by 28 images",
                images.shape
            ));
        };
        if labels.shape != [count] {
            return invalid(format!(
                "{image_file} has {count} images, but {label_file} has the shape {:?}",
                labels.shape
            ));
        }
        if let Some(at) = labels.values.iter().position(|&label| label >= CLASSES) {
            return invalid(format!(
                "{label_file} has the label {} at position {at}, which is no digit",
                labels.values[at]
            ));
        }
        Ok(Self { pixels: images.values, labels: labels.values })
    }
}

fn invalid<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::Io, message))
}

/// Of a file and its archive, this takes the file.
fn find(folder: &Path, name: &str) -> Result<PathBuf> {
    let entries = folder
        .read_dir()
        .or_else(|error| invalid(format!("cannot read {}: {error}", folder.display())))?;
    let is_it = |path: &PathBuf| {
        let found = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        found.trim_end_matches(".gz").replace('.', "-") == name && path.is_file()
    };
    let found = entries.flatten().map(|entry| entry.path()).filter(is_it);
    let found = found.min_by_key(|path| (path.as_os_str().len(), path.clone()));
    found.map_or_else(
        || invalid(format!("{} has no file {name} or {name}.gz", folder.display())),
        Ok,
    )
}

impl Dataset for Mnist {
    type Batch = Batch;

    fn len(&self) -> usize {
        self.labels.len()
    }

    fn batch(&self, indices: &[usize]) -> Result<Batch> {
        if let Some(index) = indices.iter().find(|&&index| index >= self.len()) {
            let message = format!("the index {index} is out of range for {} images", self.len());
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let images = Tensor::from_fill([indices.len(), SIDE, SIDE, 1], |values: &mut [f32]| {
            for (image, &index) in values.chunks_exact_mut(PIXELS).zip(indices) {
                let pixels = &self.pixels[index * PIXELS..][..PIXELS];
                image
                    .iter_mut()
                    .zip(pixels)
                    .for_each(|(value, &pixel)| *value = f32::from(pixel) / 255.0);
            }
        });
        let labels = indices.iter().map(|&index| i32::from(self.labels[index])).collect();
        Ok(Batch { images, labels: Tensor::from_vec(labels, [indices.len()]) })
    }
}
