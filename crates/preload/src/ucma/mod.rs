//! `/dev/infiniband/rdma_cm`, on which the installed librdmacm runs unchanged.
//!
//! A program's descriptor is the one that the daemon keeps readable while the channel has events.
//! What is written to it never gets there: it is a command, and is carried out here.

pub(crate) mod address;
mod commands;
mod events;
mod librdmacm;
mod queries;

use std::ffi::c_int;
use std::sync::Arc;

use anyverbs_device::CmChannel;
use anyverbs_sys::checkers;

pub use self::librdmacm::{is_librdmacm, keep_devices_reachable};
use crate::boundary::attempt;
use crate::files::{Descriptor, Kind};
use crate::process;

pub const PATH: &std::ffi::CStr = c"/dev/infiniband/rdma_cm";

pub fn open(flags: c_int) -> c_int {
    let opened = attempt(|| {
        let (channel, fd) = CmChannel::open(process::device()?)?;
        Ok(Descriptor::open(Kind::CmChannel, Arc::new(channel), fd, flags)?.fd)
    });
    opened.unwrap_or(-1)
}

/// Carries out a command, as `write` would.
///
/// # Safety
/// The pointers in the command must be valid.
pub unsafe fn write(mut descriptor: Descriptor, command: &[u8]) -> isize {
    loop {
        // Another process's channel is refused at once.
        if commands::waits(command) && descriptor.is_own() && !descriptor.await_event() {
            return -1;
        }
        // SAFETY: the caller's promise.
        match attempt(|| unsafe { commands::execute(&*descriptor.file()?, command) }) {
            Ok(true) => {
                if commands::waits(command) {
                    checkers::acquire();
                }
                return command.len() as isize;
            }
            // Another thread took the event.
            Ok(false) => {}
            Err(_) => return -1,
        }
    }
}
