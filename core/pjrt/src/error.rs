//! What can go wrong around a plugin.

use std::path::PathBuf;

/// The result of a call into PJRT.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure to install, load or call a plugin.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file is missing, damaged or not a plugin that gradlo can use.
    #[error("cannot load the PJRT plugin {}: {reason}", path.display())]
    Load {
        /// The plugin's file.
        path: PathBuf,
        /// The cause.
        reason: String,
    },
    /// A package is absent or damaged, and could not be installed: its name, and the cause.
    #[error("cannot install {0}: {1}")]
    Install(&'static str, String),
    /// The plugin refused a call, or its work failed.
    #[error("{0}")]
    Call(String),
}
