//! Access to the program's memory as a system call has it: a bad pointer gives `EFAULT`.

use std::net::{IpAddr, SocketAddr};

use anyverbs_rds::{Error, Result};
use anyverbs_sys::memory::Region;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::refuse;
use crate::ucma::address::encode;

/// An address that the program has passed to a call.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Pointer(pub u64);

impl Pointer {
    pub fn to<T>(value: *mut T) -> Self {
        Self(value.expose_provenance() as u64)
    }

    pub fn raw<T>(self) -> *const T {
        std::ptr::with_exposed_provenance(self.0 as usize)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }

    pub fn region(self, length: usize) -> Result<Region> {
        // SAFETY: the program lends the bytes for the call, and no Rust reference points to them.
        unsafe { Region::lent(std::ptr::with_exposed_provenance_mut(self.0 as usize), length) }
            .ok_or(Error::FAULT)
    }

    pub fn read_into(self, into: &mut [u8]) -> Result<()> {
        self.region(into.len())?.read(0, into).map_err(|_| Error::FAULT)
    }

    pub fn read<T: FromBytes + IntoBytes>(self) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_into(value.as_mut_bytes()).map(|()| value)
    }

    /// Reads an argument that is `length` bytes long, and must hold a `T`.
    pub fn read_sized<T: FromBytes + IntoBytes>(self, length: usize) -> Result<T> {
        if length < size_of::<T>() { refuse(Errno::INVAL) } else { self.read() }
    }

    pub fn write(self, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result<()> {
        self.region(size_of_val(value))?.write(0, value.as_bytes()).map_err(|_| Error::FAULT)
    }

    /// Reads a `socklen_t`, which the kernel takes as signed.
    pub fn read_length(self) -> Result<usize> {
        self.read::<i32>()?.try_into().or_else(|_| refuse(Errno::INVAL))
    }

    /// Reads a socket address. `foreign` is the error for one that is not IP.
    pub fn read_address(self, length: u32, foreign: Errno) -> Result<SocketAddr> {
        let length = Some(length as usize)
            .filter(|&it| it <= size_of::<libc::sockaddr_storage>())
            .unwrap_or(0);
        let [family, port] = match self.read_sized::<u16>(length)?.into() {
            libc::AF_INET | libc::AF_INET6 => self.read_sized::<[u16; 2]>(length)?,
            _ => return refuse(foreign),
        };
        let ip = if i32::from(family) == libc::AF_INET {
            IpAddr::from(self.read_sized::<[[u8; 4]; 4]>(length)?[1])
        } else {
            IpAddr::from(
                self.add(8)
                    .read_sized::<[u8; 20]>(length.saturating_sub(8))?
                    .first_chunk::<16>()
                    .copied()
                    .unwrap_or_default(),
            )
        };
        Ok(SocketAddr::new(ip, u16::from_be(port)))
    }

    /// Writes at most `capacity` bytes of an address, and returns its whole length. `None` is written as
    /// zeros.
    pub fn write_address(self, capacity: usize, address: Option<SocketAddr>) -> Result<u32> {
        let mut bytes = [0u8; size_of::<libc::sockaddr_in6>()];
        let size = usize::from(encode(address, 0, &mut bytes)).max(size_of::<libc::sockaddr_in>());
        self.write(&bytes[..size.min(capacity)]).map(|()| size as u32)
    }
}
