//! XRC domains, which the daemon names for the whole fabric.

use serde::{Deserialize, Serialize};

/// Names an XRC domain in every process. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct XrcdId(pub u64);

/// What makes two openings of a domain the same: as in Linux, the RDMA device and the file's inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    /// The RDMA device's GUID.
    pub guid: u64,
    /// The file's `st_dev` and `st_ino`.
    pub inode: (u64, u64),
}

/// A call about a domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Takes a reference. With a name it carries the file, so that the inode is not used again.
    Open {
        /// Without a name, the domain is new and no other opening finds it.
        name: Option<Name>,
        /// `O_CREAT`.
        create: bool,
        /// `O_EXCL`.
        exclusive: bool,
    },
    /// Gives a reference back.
    Close(XrcdId),
}

/// Why a domain was not opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error("the file has an XRC domain already, and O_EXCL is set")]
    Exists,
    #[error("the file has no XRC domain, and O_CREAT is not set")]
    Missing,
    #[error("the fabric's daemon has no room for another XRC domain")]
    Full,
}
