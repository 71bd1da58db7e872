//! Descriptors of our files, and what `stat` says of the files.
//!
//! A descriptor is of a sealed memfd with the file's contents. Which file that is stands in the
//! memfd's modification time, its [`Stamp`]. So no table must follow the descriptor through `dup`,
//! `fork`, `exec` or a Unix socket.

use std::ffi::c_int;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags, Stat, Timespec, Timestamps};

use super::Outcome;
use super::attributes::Sysfs;
use super::mounts::Mount;
use super::tree::{Kind, Node};

/// The nanoseconds of a stamp are this plus its [`Class`]. The seconds are the node's number.
const MAGIC: i64 = 479_147_910;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Attribute,
    SysfsDirectory,
    Device,
    DevDirectory,
}

/// All that `stat` needs to know of a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    class: Class,
    number: u32,
}

impl Stamp {
    pub fn of(node: &Node) -> Self {
        let class = match node.kind {
            Kind::Attribute => Class::Attribute,
            Kind::Device(_) => Class::Device,
            Kind::Directory if node.path.starts_with(Mount::Dev.path()) => Class::DevDirectory,
            Kind::Directory => Class::SysfsDirectory,
        };
        Self { class, number: node.number() }
    }

    /// The stamp of a file with this link count and modification time. Ours have no name.
    #[inline]
    pub fn read(links: u64, seconds: i64, nanoseconds: i64) -> Option<Self> {
        use Class::*;
        let index = usize::try_from(nanoseconds - MAGIC).ok().filter(|_| links == 0)?;
        let class = *[Attribute, SysfsDirectory, Device, DevDirectory].get(index)?;
        Some(Self { class, number: seconds.try_into().ok()? })
    }

    pub fn in_status(status: &Stat) -> Option<Self> {
        Self::read(status.st_nlink, status.st_mtime, status.st_mtime_nsec as i64)
    }

    pub fn write(self, file: impl AsFd) -> rustix::io::Result<()> {
        let time = Timespec { tv_sec: self.number.into(), tv_nsec: MAGIC + self.class as i64 };
        rustix::fs::futimens(file, &Timestamps { last_access: time, last_modification: time })
    }

    pub fn is_directory(self) -> bool {
        matches!(self.class, Class::SysfsDirectory | Class::DevDirectory)
    }

    /// The real directory on whose file system the node seems to be.
    pub fn mount(self) -> Mount {
        match self.class {
            Class::Attribute | Class::SysfsDirectory => Mount::Class,
            Class::Device | Class::DevDirectory => Mount::Dev,
        }
    }

    /// A descriptor may have come from a process that has other devices.
    pub fn node(self) -> Outcome<Node> {
        Sysfs::get()?.tree.nodes().find(|node| Self::of(node) == self).ok_or(libc::ENOENT)
    }

    /// Above the numbers that sysfs and devtmpfs give out.
    pub fn inode(self) -> u64 {
        (0x100 | self.class as u64) << 32 | u64::from(self.number)
    }

    pub fn status(self) -> libc::stat {
        // SAFETY: the structure is plain numbers.
        let mut status = self.mount().status().map_or(unsafe { std::mem::zeroed() }, to_libc);
        (status.st_mode, status.st_size, status.st_rdev) = match self.class {
            Class::Attribute => (libc::S_IFREG | 0o444, 4096, 0),
            Class::Device => (libc::S_IFCHR | 0o666, 0, self.number.into()),
            Class::SysfsDirectory | Class::DevDirectory => (libc::S_IFDIR | 0o755, 0, 0),
        };
        // Linux gives no blocks. `cp` would then look for holes, find the memfd's end, and pad.
        (status.st_blocks, status.st_blksize) = (status.st_size / 512, 4096);
        (status.st_ino, status.st_nlink, status.st_uid, status.st_gid) = (self.inode(), 1, 0, 0);
        status
    }
}

pub fn to_libc(status: Stat) -> libc::stat {
    // SAFETY: both are the kernel's structure.
    unsafe { std::mem::transmute(status) }
}

/// Turns what the kernel says of one of our descriptors into the status of the file it stands for.
#[inline]
pub fn correct_status(status: &mut libc::stat) {
    if let Some(stamp) = Stamp::read(status.st_nlink, status.st_mtime, status.st_mtime_nsec) {
        *status = stamp.status();
    }
}

/// A descriptor from which `contents` can be read. `flags` are those of `open`.
pub fn create(node: &Node, contents: &[u8], flags: c_int) -> Outcome<OwnedFd> {
    let create = || {
        let mut options = MemfdFlags::ALLOW_SEALING;
        options.set(MemfdFlags::CLOEXEC, flags & libc::O_CLOEXEC != 0);
        let file = rustix::fs::memfd_create(node.name(), options)?;
        rustix::io::pwrite(&file, contents, 0)?;
        let seals = SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE;
        rustix::fs::fcntl_add_seals(&file, seals)?;
        Stamp::of(node).write(&file).map(|()| file)
    };
    create().map_err(|errno| errno.raw_os_error())
}
