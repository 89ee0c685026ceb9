//! Datasets, and the loader that turns them into batches on the devices.

#![warn(missing_debug_implementations, clippy::return_self_not_must_use)]

mod augment;
mod cifar;
mod dataset;
#[cfg(feature = "download")]
#[doc(hidden)]
#[allow(missing_debug_implementations, reason = "it holds a token")]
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
mod subset;
mod table;
mod tokens;

pub use augment::Augment;
pub use cifar::Cifar10;
pub use dataset::Dataset;
pub use examples::{Examples, Sequence};
pub use idx::read_idx;
#[cfg(feature = "images")]
pub use image_file::{ImageSize, write_image};
#[cfg(feature = "images")]
pub use image_folder::ImageFolder;
pub use images::{Batch, Images};
pub use loader::{Loader, Padded, Place};
pub use mnist::{FashionMnist, Mnist};
pub use npy::{map_npy, read_npy};
pub use order::Draws;
pub use prefetch::Batches;
pub use rows::Rows;
pub use subset::Subset;
pub use table::Table;
pub use tokens::{TokenBatch, Tokens};

fn usage<T>(mistake: impl std::fmt::Display) -> gradlo_core::Result<T> {
    Err(gradlo_core::Error::new(gradlo_core::ErrorKind::Usage, mistake))
}
