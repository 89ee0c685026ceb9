//! The error of everything that loads, compiles, runs or reads back.

use std::fmt;
use std::sync::Arc;

/// A result whose error is gradlo's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names its cause and, where there is one, its fix.
///
/// `Debug` prints the message too, so a `main` that returns it ends with a readable line.
#[derive(Clone)]
pub struct Error(Arc<(ErrorKind, String)>);

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The plugin, the devices or a setting.
    Setup,
    /// The program asked for something that cannot be done.
    Usage,
    /// The plugin did not compile a program.
    Compile,
    /// A run or a transfer failed, for instance for lack of memory.
    Run,
    /// A file cannot be read, or does not hold what it should.
    Io,
    /// Stored tensors or their config do not fit the model.
    Mismatch,
}

impl Error {
    /// An error with the given message, such as one from a dataset of your own.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new((kind, message.to_string())))
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    pub(crate) fn setup(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Setup, message)
    }

    pub(crate) fn usage(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub(crate) fn run(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Run, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

/// Turns a failed check of shapes or dtypes into a panic at the user's line.
pub(crate) trait OrPanic<T> {
    #[track_caller]
    fn or_panic(self, operation: &str) -> T;
}

impl<T> OrPanic<T> for Result<T, String> {
    fn or_panic(self, operation: &str) -> T {
        match self {
            Ok(value) => value,
            Err(mistake) => panic!("{operation}: {mistake}"),
        }
    }
}

/// Returns the formatted message as an error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use ensure;
