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
    /// The CPU plugin is absent and could not be installed.
    #[error("cannot install the XLA CPU plugin: {0}")]
    Install(String),
    /// The plugin refused a call, or its work failed.
    #[error("{0}")]
    Call(String),
}
