//! Datasets, and the loader that turns them into batches on the devices.

mod augment;
mod cifar;
mod dataset;
#[cfg(feature = "download")]
#[doc(hidden)]
pub mod download;
mod examples;
mod idx;
#[cfg(feature = "images")]
mod image_file;
#[cfg(feature = "images")]
mod image_folder;
mod images;
mod loader;
mod mnist;
mod npy;
mod order;
mod prefetch;
mod rows;
mod table;
mod tokens;

pub use augment::Augment;
pub use cifar::Cifar10;
pub use dataset::Dataset;
pub use examples::{Examples, Sequence};
pub use idx::Idx;
#[cfg(feature = "images")]
pub use image_file::ImageSize;
#[cfg(feature = "images")]
pub use image_folder::ImageFolder;
pub use images::{Batch, Images};
pub use loader::{Loader, Padded, Place};
pub use mnist::{FashionMnist, Mnist};
pub use npy::{map_npy, read_npy};
pub use order::Draws;
pub use prefetch::Batches;
pub use rows::Rows;
pub use table::Table;
pub use tokens::{TokenBatch, Tokens};

fn usage<T>(mistake: impl std::fmt::Display) -> gradlo_core::Result<T> {
    Err(gradlo_core::Error::new(gradlo_core::ErrorKind::Usage, mistake))
}
