//! The kernel's side of RDMA netlink (`NETLINK_RDMA`), as `<rdma/rdma_netlink.h>` defines it.
//!
//! [`answer`] turns the bytes that a program has sent into the datagrams that it is to receive.
//! What the devices are and hold comes from a [`Core`], so this crate has no I/O.

#![forbid(unsafe_code)]

mod message;
mod model;
mod nldev;
mod numbers;
mod resources;
#[cfg(test)]
mod tests;

use message::{Reply, Request};
pub use model::{
    CharDevice, Context, Core, Cq, Device, Interface, Mr, Pd, Port, Qp, Srq, SubnetPort,
};

/// Why a request is refused. The text reaches the program as an extended acknowledgement.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error("anyverbs does not know this request of RDMA netlink")]
    UnknownCommand,
    #[error("the request has a malformed attribute")]
    Malformed,
    #[error("the request lacks {0}")]
    Missing(&'static str),
    #[error("there is no device with index {0}")]
    NoDevice(u32),
    #[error("the device has no port {0}")]
    NoPort(u32),
    #[error("there is no such {0}")]
    NotFound(&'static str),
    #[error("anyverbs' devices are set by the options of `anyverbs run`, not through netlink")]
    ReadOnly,
    #[error("anyverbs does not report {0}")]
    Unsupported(&'static str),
    /// The [`Core`] has failed, with this errno.
    #[error("{1}")]
    Failed(i32, String),
}

impl Refusal {
    /// Linux's errno for the same case.
    pub fn errno(&self) -> i32 {
        const EPERM: i32 = 1;
        const ENOENT: i32 = 2;
        const EINVAL: i32 = 22;
        const EOPNOTSUPP: i32 = 95;
        match self {
            Self::UnknownCommand | Self::Malformed | Self::Missing(_) => EINVAL,
            Self::NoDevice(_) | Self::NoPort(_) => EINVAL,
            Self::NotFound(_) => ENOENT,
            Self::ReadOnly => EPERM,
            Self::Unsupported(_) => EOPNOTSUPP,
            Self::Failed(errno, _) => *errno,
        }
    }
}

/// The datagrams that answer the messages in `sent`, which came from the socket with this port id.
pub fn answer(sent: &[u8], port_id: u32, core: &impl Core) -> Vec<Vec<u8>> {
    let mut datagrams = Vec::new();
    for request in Request::parse_all(sent) {
        let reply = Reply { request: &request, port_id };
        let outcome = request.is_for_a_client().then(|| nldev::execute(&request, core));
        match outcome {
            Some(Err(refusal)) => datagrams.push(reply.acknowledgement(Some(&refusal))),
            // The end of a dump stands for its acknowledgement.
            Some(Ok(bodies)) if request.is_dump() => {
                datagrams.extend(bodies.iter().map(|body| reply.message(body)));
                datagrams.push(reply.done());
            }
            Some(Ok(bodies)) => {
                datagrams.extend(bodies.iter().map(|body| reply.message(body)));
                datagrams.extend(request.wants_ack().then(|| reply.acknowledgement(None)));
            }
            None => datagrams.extend(request.wants_ack().then(|| reply.acknowledgement(None))),
        }
    }
    datagrams
}
