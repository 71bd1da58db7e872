//! An RDMA device, as one process has it open.
//!
//! | Module | Its job | May use |
//! |---|---|---|
//! | `engine` | Endpoints with their objects, links, progress and policies. No I/O, clock or thread | `settings`, `error` |
//! | `diag` | Explanations, stall reports and `--check`, from the engine's events | Those above |
//! | `shell` | [`Device`]: the progress thread, sockets, the clock and the daemon | Those above |
//!
//! Objects are named by small ids, as a kernel's are; the C ABI and the Rust API wrap those. Progress
//! is made inside `post` and `poll` calls, and otherwise by one thread that sleeps.

#![forbid(unsafe_code)]

mod diag;
/// For the simulator. No part of the API.
#[doc(hidden)]
pub mod engine;
mod error;
pub mod logging;
mod settings;
mod shell;

pub use anyverbs_sys::report;
pub use engine::datapath::work::Poster;
pub use engine::endpoint::verbs::qps::QpSpec;
pub use engine::endpoint::verbs::srqs::{SrqReport, SrqSpec};
pub use engine::objects::async_events::{AsyncEvent, EventKind, Owner};
pub use engine::objects::cq::{CqSpec, Cqe};
pub use engine::objects::keys::MwType;
pub use engine::objects::qps::QpReport;
pub use engine::objects::table::{ContextId, CqId, QpId, SrqId};
pub use engine::xrc::handles::XrcQp;
pub use error::Error;
pub use settings::capabilities::{Capabilities, Capability};
pub use settings::config::{Config, DebugOptions};
pub use settings::faults::{Faults, Impairment, Verb};
pub use settings::like::Like;
pub use settings::limits::{LimitList, Limits};
pub use settings::policies::Policies;
pub use settings::profile::Profile;
pub use settings::spec::SpecError;
pub use shell::cm::CmChannel;
pub use shell::device::Device;
pub use shell::device_memory::DeviceMemory;
pub use shell::exit::before_exit;
pub use shell::injection::count_losses;
pub use shell::mad_file::{Destination, MadFile, MadRead};
pub use shell::platform::CompChannel;
pub use shell::port::{GidEntry, Port};
pub use shell::recorder::Recorder;
pub use shell::resolution::{Ports, Source};
pub use shell::routing::Path;
pub use shell::spinner::Spinner;
pub use shell::unmatched::report_unmatched;
pub use shell::xrc::XrcdFile;
