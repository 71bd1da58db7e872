//! Errors.

use std::io;

use anyverbs_device::logging;

use crate::Buffer;

/// The result of a call that can be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. Nothing has changed.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<anyverbs_device::Error>);

impl Error {
    /// The errno that the C interface gives for the same refusal.
    pub fn errno(&self) -> i32 {
        self.0.errno()
    }

    pub(crate) fn new(cause: impl Into<anyverbs_device::Error>) -> Self {
        let cause = cause.into();
        if logging::explains() {
            logging::refused(|| Some("a call was".into()), &cause);
        }
        Self(Box::new(cause))
    }

    pub(crate) fn invalid(why: &'static str) -> Self {
        Self::new(anyverbs_device::Error::Invalid(why))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}

/// A request that was not posted, with the buffer that it held.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct PostError {
    /// Why the post was refused.
    pub error: Error,
    /// The buffer, unchanged.
    pub buffer: Buffer,
}

impl From<PostError> for Error {
    fn from(refused: PostError) -> Self {
        refused.error
    }
}
