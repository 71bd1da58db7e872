//! libibverbs' functions. Those that touch no device, such as `ibv_wc_status_str`, are left to it.

mod address;
mod annotated;
mod context;
mod cq;
mod cq_ex;
mod device_memory;
mod domains;
mod events;
mod junk;
mod memory;
mod post;
mod qp;
mod qp_attributes;
mod qp_ex;
mod query;
mod quotas;
mod recent;
mod srq;
mod unsupported;
mod xrc;

pub use address::Ah;
pub use context::{MaybeContext, is_listed_device, release_librdmacm_contexts};
pub use cq::Cq;
pub use domains::{Pd, Td};
pub use events::{Channel, read_event};
pub use memory::{Mr, Mw};
pub use query::{PART, VENDOR};
pub use srq::Srq;
pub use xrc::Xrcd;
