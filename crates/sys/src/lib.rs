//! The operating system and raw memory, behind interfaces that are safe to call.
//!
//! Apart from the C ABI, the Rust API's buffers and the command's start, all `unsafe` code is here.
//! Nothing here knows RDMA.

#![allow(unsafe_code)]

pub mod address_space;
mod arch;
pub mod area;
pub mod channel;
pub mod checkers;
mod checksum;
pub mod doorbell;
pub mod event_socket;
pub mod events;
pub mod fault_handler;
pub mod fd_set;
mod flags;
pub mod fork;
pub mod grant;
pub mod interfaces;
pub mod label;
pub mod liveness;
pub mod loan;
pub mod lock;
pub mod log_file;
pub mod mapping;
mod maps;
pub mod memory;
pub mod once;
pub mod pagemap;
pub mod per_process;
pub mod pin;
mod primitives;
pub mod private;
pub mod readiness;
mod report;
pub mod restartable;
pub mod ring;
pub mod seqpacket;
pub mod signals;
pub mod spawn;
pub mod symbols;
pub mod trace;
pub mod udp;
pub mod unwind;
mod unwritable;
pub mod user_folder;
pub mod users;

use std::io;

pub use arch::{thread as thread_id, usual_address_end};
pub use report::{printable, process_name, report};

/// Turns a C call's -1 into the error that it stands for.
fn checked<T: PartialOrd + Default>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// How much a socket has sent that its peer has not taken: for TCP, the bytes not acknowledged.
pub fn output_queue_len(socket: std::os::fd::BorrowedFd<'_>) -> io::Result<u64> {
    const SIOCOUTQ: rustix::ioctl::Opcode = libc::TIOCOUTQ as _;
    // SAFETY: this request stores an `int`.
    Ok(unsafe { rustix::ioctl::ioctl(socket, rustix::ioctl::Getter::<SIOCOUTQ, u32>::new()) }?
        .into())
}

/// Unpredictable bits, from the kernel.
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    // So short a request is never truncated. If it is refused, the zeros are predictable but still work.
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    u64::from_ne_bytes(bytes)
}
