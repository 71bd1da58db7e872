//! RDMA for any Linux machine: a safe API to the anyverbs software device.
//!
//! A [`Buffer`] moves into the request that uses it and comes back in its [`Completion`], so it
//! cannot be freed, read or reused in between. Memory that peers may change at any time is a
//! [`SharedRegion`], which is reached only by copying.
//!
//! ```
//! use anyverbs::{Fabric, QpOptions, QpType, Request};
//!
//! let device = Fabric::private()?.open()?;
//! let (pd, cq) = (device.create_pd()?, device.create_cq(16)?);
//! let a = pd.create_qp(QpType::Rc, &cq, &cq, &QpOptions::default())?;
//! let b = pd.create_qp(QpType::Rc, &cq, &cq, &QpOptions::default())?;
//! a.connect(&b.endpoint())?;
//! b.connect(&a.endpoint())?;
//!
//! b.post_receive(1, pd.buffer(64)?)?;
//! a.post(2, Request::send(pd.buffer_from(b"hello")?))?;
//!
//! let received = cq.wait()?.ok()?;
//! assert_eq!(&received.buffer[..], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A buffer that has been posted is gone from the caller:
//!
//! ```compile_fail,E0382
//! # fn demo(qp: anyverbs::QueuePair, mut buffer: anyverbs::Buffer) {
//! qp.post(1, anyverbs::Request::send(buffer));
//! buffer[0] = 1;
//! # }
//! ```

mod buffer;
mod cm;
mod completion;
mod cq;
mod device;
mod domain;
mod error;
mod fabric;
mod loan;
mod qp;
mod request;
mod shared;
mod srq;
mod wait;

pub use anyverbs_device::EventKind;
pub use anyverbs_transport::Status;
pub use buffer::Buffer;
pub use cm::{ConnectError, ConnectRequest, Connection, Listener};
pub use completion::{Completion, Failure};
pub use cq::CompletionQueue;
pub use device::{Device, DeviceOptions, Event};
pub use domain::ProtectionDomain;
pub use error::{Error, PostError, Result};
pub use fabric::Fabric;
pub use loan::Loan;
pub use qp::{Endpoint, QpOptions, QpType, QueuePair};
pub use request::Request;
pub use shared::{Access, RemoteAddress, SharedRegion};
pub use srq::SharedReceiveQueue;

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
