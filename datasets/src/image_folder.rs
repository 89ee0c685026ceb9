//! A folder of images for each class.

use std::path::{Path, PathBuf};

use gradlo_core::bytes::unreadable;
use gradlo_core::{Result, Tensor};
use rayon::prelude::*;

use crate::dataset::check_indices;
use crate::{Batch, Dataset, ImageSize, usage};

const READABLE: [&str; 11] =
    ["jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "ppm", "pgm", "pbm"];
/// To pass these over would lose examples unnoticed.
const UNREADABLE: [&str; 6] = ["tif", "tiff", "heic", "heif", "avif", "jxl"];

/// Images in a folder for each class, as `cat/1.jpg` and `dog/more/2.PNG`. It needs the feature
/// `images`.
///
/// The classes are the folders that have images or are empty, in the order of their names. Hidden
/// entries and files that are no images are passed over. A batch is decoded on all cores.
#[derive(Clone, Debug)]
pub struct ImageFolder {
    size: ImageSize,
    classes: Vec<String>,
    files: Vec<(PathBuf, i32)>,
}

impl ImageFolder {
    /// Lists the images, and reads none yet.
    pub fn open(root: impl AsRef<Path>, size: ImageSize) -> Result<Self> {
        let (root, mut classes, mut files) = (root.as_ref(), Vec::new(), Vec::new());
        for folder in entries(root)?.into_iter().filter(|path| path.is_dir()) {
            let mut own = Vec::new();
            collect(&folder, &mut vec![root.canonicalize()?], &mut own)?;
            if !own.is_empty() || entries(&folder)?.is_empty() {
                files.extend(own.into_iter().map(|file| (file, classes.len() as i32)));
                classes.push(folder.file_name().unwrap_or_default().to_string_lossy().into());
            }
        }
        match files.is_empty() {
            true => {
                Err(unreadable(root, "it needs a folder of images for each class, as cat/1.jpg"))
            }
            false => Ok(Self { size, classes, files }),
        }
    }

    /// The names of the classes, by their labels.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// Takes the labels from these classes. Give a test set those of the training set, since it may
    /// lack some.
    pub fn with_classes(mut self, classes: &[String]) -> Result<Self> {
        let label = |name: &String| match classes.iter().position(|class| class == name) {
            Some(label) => Ok(label as i32),
            None => usage(format!("the folder {name:?} is none of the given classes")),
        };
        let labels = self.classes.iter().map(label).collect::<Result<Vec<_>>>()?;
        self.files.iter_mut().for_each(|(_, label)| *label = labels[*label as usize]);
        Ok(Self { classes: classes.into(), ..self })
    }
}

/// What is in a folder and not hidden, in the order of the names.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let all = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let is_shown = |entry: &std::fs::DirEntry| {
        let name = entry.file_name();
        !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX" && name != "@eaDir"
    };
    let all = all.map_err(|error| unreadable(folder, error))?.into_iter().filter(is_shown);
    let mut paths: Vec<_> = all.map(|entry| entry.path()).collect();
    paths.sort_unstable();
    Ok(paths)
}

fn collect(folder: &Path, ancestors: &mut Vec<PathBuf>, files: &mut Vec<PathBuf>) -> Result<()> {
    let real = folder.canonicalize().map_err(|error| unreadable(folder, error))?;
    if ancestors.contains(&real) {
        return Err(unreadable(folder, "it is a link to a folder that holds it"));
    }
    ancestors.push(real);
    for path in entries(folder)? {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if path.is_dir() {
            collect(&path, ancestors, files)?;
        } else if READABLE.contains(&&extension[..]) {
            files.push(path);
        } else if UNREADABLE.contains(&&extension[..]) {
            return Err(unreadable(&path, "gradlo lacks this format: convert it to PNG or JPEG"));
        }
    }
    ancestors.pop();
    Ok(())
}

impl Dataset for ImageFolder {
    type Batch = Batch;

    fn len(&self) -> usize {
        self.files.len()
    }

    fn batch(&self, indices: &[usize]) -> Result<Batch> {
        check_indices(indices, self.len())?;
        let (ImageSize { height, width, .. }, mut outcome) = (self.size, Ok(()));
        let images =
            Tensor::from_fill([indices.len(), height, width, 3], |values: &mut [f32]| {
                let images = values.par_chunks_exact_mut(height * width * 3).zip(indices);
                outcome = images
                    .try_for_each(|(image, &at)| self.size.read_into(&self.files[at].0, image));
            });
        let labels = indices.iter().map(|&index| self.files[index].1).collect();
        outcome.map(|()| Batch { images, labels: Tensor::from_vec(labels, [indices.len()]) })
    }
}
