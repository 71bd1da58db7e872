//! Why a stream cannot go on.

use std::io::{self, ErrorKind};
use std::net::IpAddr;

use anyverbs::{Failure, Status};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StreamError {
    #[error("the stream has been shut down for writing")]
    ShutDown,
    #[error("the peer has closed the stream")]
    Closed,
    #[error("the peer has gone without closing the stream")]
    Gone,
    #[error("the peer's GID {0} cannot be reached: {1}")]
    Unreachable(IpAddr, Failure),
    #[error(
        "the peer's chunks are larger than this end's {0} bytes; give both the same chunk size"
    )]
    LargerChunks(usize),
    #[error(
        "the peer has refused a message, as it does if its chunks are smaller than this end's {0} bytes; give both the same chunk size"
    )]
    SmallerChunks(usize),
    #[error("the peer has sent more on its TCP socket after the handshake")]
    TrailingData,
    #[error("the queue pair has failed: {0}")]
    Completion(Failure),
    #[error("the queue pair has stopped")]
    Stopped,
    #[error("the device has failed, because its daemon has ended")]
    DeviceFailed,
    #[error("the device has refused a call: {0}")]
    Refused(String),
}

impl StreamError {
    /// The error for a failed completion. A flushed completion is only the effect of another error.
    pub fn of(failure: Failure, peer: IpAddr, chunk_size: usize) -> Self {
        match failure.status() {
            Status::Flushed => Self::Stopped,
            Status::RetryExceeded => Self::Unreachable(peer, failure),
            Status::LocalLength => Self::LargerChunks(chunk_size),
            Status::RemoteInvalidRequest => Self::SmallerChunks(chunk_size),
            _ => Self::Completion(failure),
        }
    }
}

impl From<anyverbs::Error> for StreamError {
    fn from(error: anyverbs::Error) -> Self {
        Self::Refused(error.to_string())
    }
}

impl From<StreamError> for io::Error {
    fn from(error: StreamError) -> Self {
        let kind = match error {
            StreamError::ShutDown | StreamError::Closed => ErrorKind::BrokenPipe,
            StreamError::Gone | StreamError::Unreachable(..) => ErrorKind::ConnectionReset,
            StreamError::LargerChunks(_)
            | StreamError::SmallerChunks(_)
            | StreamError::TrailingData => ErrorKind::InvalidData,
            _ => ErrorKind::ConnectionAborted,
        };
        Self::new(kind, error)
    }
}
