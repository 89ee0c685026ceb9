//! MNIST and Fashion-MNIST, which share their format and the names of their files.

use std::path::{Path, PathBuf};

use gradlo_core::Result;
use gradlo_core::bytes::unreadable;

use crate::Images;
use crate::idx::Idx;
use crate::images::check_labels;

const FILES: [&str; 4] = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
];

macro_rules! dataset {
    ($(#[$doc:meta])* $name:ident: $classes:expr, $address:literal, $checksums:expr) => {
        $(#[$doc])*
        ///
        /// It is read from a folder with the four IDX files. They may be compressed or not, and named
        /// in any letter case, as `train-images-idx3-ubyte` or `train-images.idx3-ubyte`.
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl $name {
            /// The names of the classes.
            pub const CLASSES: [&str; 10] = $classes;

            /// The training set, of 60,000 images.
            pub fn train(folder: impl AsRef<Path>) -> Result<Images> {
                read(folder.as_ref(), FILES[0], FILES[1])
            }

            /// The test set, of 10,000 images.
            pub fn test(folder: impl AsRef<Path>) -> Result<Images> {
                read(folder.as_ref(), FILES[2], FILES[3])
            }

            /// Gets the files that the folder lacks from where they are published, and checks the
            /// SHA-256 of all four. It needs the feature `download`.
            #[cfg(feature = "download")]
            pub fn download(folder: impl AsRef<Path>) -> Result<()> {
                Self::download_from($address, folder)
            }

            /// As [`download`](Self::download), from a mirror.
            #[cfg(feature = "download")]
            pub fn download_from(address: &str, folder: impl AsRef<Path>) -> Result<()> {
                download(address, folder.as_ref(), $checksums)
            }
        }
    };
}

dataset! {
    /// Handwritten digits, as grey images of 28 by 28 pixels.
    Mnist: ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"],
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    [
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ]
}

dataset! {
    /// Clothes, as grey images of 28 by 28 pixels.
    FashionMnist: [
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag",
        "Ankle boot",
    ],
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    [
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ]
}

fn read(folder: &Path, images: &str, labels: &str) -> Result<Images> {
    let (image_file, label_file) = (find(folder, images)?, find(folder, labels)?);
    let (images, labels) = (Idx::read(&image_file)?, Idx::read(&label_file)?);
    let [count, 28, 28] = images.shape[..] else {
        let cause = format!("it has the shape {:?}, not that of 28 by 28 images", images.shape);
        return Err(unreadable(&image_file, cause));
    };
    if labels.shape != [count] {
        let (shape, other) = (labels.shape, image_file.display());
        return Err(unreadable(
            &label_file,
            format!("it has the shape {shape:?}, but {other} has {count} images"),
        ));
    }
    check_labels(&labels.values).map_err(|cause| unreadable(&label_file, cause))?;
    Ok(Images { shape: [28, 28, 1], pixels: images.values, labels: labels.values })
}

/// Of a file and its archive, this takes the file.
fn find(folder: &Path, name: &str) -> Result<PathBuf> {
    let entries = folder.read_dir().map_err(|error| unreadable(folder, error))?;
    let is_it = |path: &PathBuf| {
        let found = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        found.trim_end_matches(".gz").replace('.', "-") == name && path.is_file()
    };
    let found = entries.flatten().map(|entry| entry.path()).filter(is_it);
    let found = found.min_by_key(|path| (path.as_os_str().len(), path.clone()));
    found.ok_or_else(|| unreadable(folder, format!("it has no file {name} or {name}.gz")))
}

/// The checksums are those of the content, since mirrors compress it in their own ways.
#[cfg(feature = "download")]
fn download(address: &str, folder: &Path, checksums: [&str; 4]) -> Result<()> {
    use std::io::Read;

    use crate::download::{Client, copy_checked};
    const LONGEST: u64 = 1 << 26;

    for (name, checksum) in FILES.into_iter().zip(checksums) {
        let Ok(path) = find(folder, name) else {
            let address = format!("{}/{name}.gz", address.trim_end_matches('/'));
            Client::new(None).save(&address, &folder.join(name), |body, file| {
                copy_checked(
                    &mut flate2::read::MultiGzDecoder::new(body).take(LONGEST),
                    file,
                    Some(checksum),
                )
            })?;
            continue;
        };
        let checked = crate::idx::open(&path).and_then(|file| {
            copy_checked(&mut file.take(LONGEST), &mut std::io::sink(), Some(checksum))
        });
        let advice = "It is damaged or of another dataset: remove it, or use another folder";
        checked.map_err(|error| unreadable(&path, format!("{error}. {advice}")))?;
    }
    Ok(())
}
