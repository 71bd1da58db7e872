//! Why a verb was refused. Its message and its errno both come from here.

use std::ffi::OsString;
use std::io;
use std::net::IpAddr;

use anyverbs_control::{ConnectError, NameError, Refusal, ShareError, cm};
use anyverbs_transport::{Denial, ModifyError, PostError};
use anyverbs_wire::{Gid, Qpn};
use rustix::io::Errno;

use crate::settings::faults::Verb;
use crate::settings::spec::SpecError;

/// The option of `anyverbs run` that sets a variable.
fn option_of(variable: &str) -> String {
    variable.replacen("ANYVERBS_", "--", 1).replace('_', "-").to_lowercase()
}

/// A refusal. Nothing has changed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
// The compiler would put the tag into a 64-bit niche, whose constants each post and poll then has to load.
#[repr(u8)]
pub enum Error {
    #[error(transparent)]
    Name(#[from] NameError),
    #[error(transparent)]
    Share(#[from] ShareError),
    #[error("{} (or {name}) takes {takes}, not {value:?}", option_of(name))]
    Setting { name: &'static str, takes: &'static str, value: OsString },
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error(
        "{} (or {name}) does not go with --address, which makes a host within this one", option_of(.0), name = .0
    )]
    NotWithAddress(&'static str),
    #[error("--devices {0} does not go with {1} values of {option}, which give one device each", option = option_of(.2))]
    DeviceCount(u8, usize, &'static str),
    #[error("there is no device {0:?}; the devices are: {1}")]
    UnknownDevice(String, String),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("there is no network interface {0:?}; give --net one of: {1}")]
    UnknownInterface(String, String),
    #[error("network interface {0:?} has no IP address; give it one, or give --net one of: {1}")]
    NoAddress(String, String),
    #[error(
        "the MTU of network interface {0:?}, {1}, is too small for RoCEv2; raise it to at least 352"
    )]
    TinyMtu(String, u32),
    #[error(
        "a working directory among the device's files in /sys or /dev needs a temporary folder; set TMPDIR to one that is writable"
    )]
    NoFolder,
    #[error(transparent)]
    Io(#[from] io::Error),

    #[error(
        "the device has failed, because its daemon has ended, by `anyverbs fault fatal` or after a panic"
    )]
    Fatal,
    #[error("{0}")]
    PortDown(&'static str),
    #[error("the {0} belongs to {1}, and cannot be used with objects of {2}")]
    OtherDevice(&'static str, String, String),
    #[error("--fault has chosen call {1} of {verb} to fail", verb = <&str>::from(.0))]
    Injected(Verb, u64, i32),
    #[error("it would lock {0} bytes of memory in all, and --limit memlock allows {1}")]
    Memlock(u64, u64),
    #[error(
        "the object was made before this process was forked, and a child can go on only with contexts and PDs; make a new one in this process"
    )]
    Inherited,
    #[error("a signal handler has called a verb while its thread was inside another")]
    Reentered,
    #[error("there is no such {0}")]
    Unknown(&'static str),
    #[error("the {0} is still in use")]
    Busy(&'static str),
    #[error("the {0} is still in use by {1}")]
    Held(&'static str, String),
    /// A refusal that its caller has reckoned with, and that `--explain` leaves out.
    #[error(transparent)]
    Expected(Box<Error>),
    #[error("the process has its limit of {1} objects of the kind: {0}")]
    Exhausted(&'static str, u32),
    #[error("{0} must be from {1} to {2}, and is {3}")]
    Size(&'static str, u64, u64, u64),
    #[error("the queue holds {0} entries, more than its new size")]
    Shrink(u32),
    #[error("{0}")]
    Invalid(&'static str),
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("the memory is not mapped, or is not writable and the access rights need it to be")]
    Unmapped,
    #[error(transparent)]
    Denied(Denial),
    #[error("the completion queue has overflowed")]
    Overrun,
    #[error("{1}")]
    Xrc(i32, String),
    #[error(
        "XRC receive QP {0} has ended with the process that made it; that process must keep the device open while others use the QP"
    )]
    XrcOwnerGone(Qpn),

    #[error(transparent)]
    Modify(#[from] ModifyError),
    #[error(transparent)]
    Post(#[from] PostError),
    #[error(transparent)]
    Cm(#[from] cm::Refusal),
    #[error(transparent)]
    Mad(#[from] anyverbs_mad::Refused),
    #[error(transparent)]
    Management(cm::Refusal),
    #[error(
        "{} (or {name}) does not go with --node: an InfiniBand node is one adapter, within this host", option_of(.0), name = .0
    )]
    NotOnNode(&'static str),
    #[error(
        "a RoCE port has no subnet management; for an InfiniBand one, use `anyverbs run --node NAME`"
    )]
    NoSubnet,
    #[error(
        "a virtual InfiniBand node has no IP over InfiniBand, and so no connection manager (librdmacm); connect by LID, or leave out --node to get a RoCE port"
    )]
    NoIp,
    #[error(
        "the address has no LID, and InfiniBand needs one; set dlid to the peer's, which a port has once a subnet manager has run"
    )]
    NoLid,
    #[error("{0} is not an address of this host")]
    NotLocal(IpAddr),
    #[error("no device has the address {0}; give --net its interface too")]
    NoDevice(IpAddr),
    #[error(
        "the route to {0} leads through an interface that has no device; give --net that interface too"
    )]
    NoDeviceTo(IpAddr),
    #[error("there is no route to {0}; add one through the --net interface")]
    NoRoute(IpAddr, i32),
    #[error(
        "{0} does not answer ARP or neighbour discovery; check that it is up, and on this link"
    )]
    NoNeighbour(IpAddr),
    #[error("port {0} is below 1024, and needs root or CAP_NET_BIND_SERVICE")]
    PrivilegedPort(u16),

    #[error(
        "the address has no GID, and RoCE has no LIDs; set is_global and grh.dgid (many programs take a GID index, such as `-g 0` or `-x 0`)"
    )]
    NoGid,
    #[error("the port has no GID at index {0}; {1}")]
    GidIndex(u8, String),
    #[error(
        "peer GID {0} is on another host, and this program is not on the network; run it with `anyverbs run --net IFACE`"
    )]
    NoNetwork(Gid),
    #[error(
        "peer GID {0} is on another host, and GID {1} cannot reach it; use the index of an address of the --net interface, of the same IP version"
    )]
    WrongSource(Gid, Gid),
    #[error(
        "--wire cannot reach {0}, since nothing listens there; use an address of loopback or of the --net interface, of the same IP version at both ends"
    )]
    OffWire(Gid),
    #[error(
        "a path MTU of {0} does not fit the --net interface; use at most {1}, or raise the interface's MTU"
    )]
    PathMtu(u32, u32),
}

impl Error {
    /// The errno that the C interface reports.
    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Io(error) => return error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()),
            Self::Connect(_)
            | Self::UnknownInterface(..)
            | Self::NoAddress(..)
            | Self::TinyMtu(..) => Errno::NODEV,
            Self::Refused(Refusal::Full)
            | Self::Exhausted(..)
            | Self::Memlock(..)
            | Self::Post(PostError::Full | PostError::FullOfUnsignaled(_)) => Errno::NOMEM,
            Self::Injected(.., errno) | Self::NoRoute(_, errno) | Self::Xrc(errno, _) => {
                return *errno;
            }
            Self::Expected(error) => return error.errno(),
            Self::PortDown(_) => Errno::NETDOWN,
            Self::Refused(_) => Errno::ADDRINUSE,
            Self::Fatal | Self::Inherited | Self::XrcOwnerGone(_) => Errno::IO,
            Self::Reentered => Errno::DEADLK,
            Self::Busy(_) | Self::Held(..) => Errno::BUSY,
            Self::Unsupported(_) => Errno::OPNOTSUPP,
            Self::Unmapped | Self::Denied(Denial::Range) => Errno::FAULT,
            Self::Overrun => Errno::OVERFLOW,
            Self::NoNetwork(_) | Self::WrongSource(..) | Self::OffWire(_) => Errno::NETUNREACH,
            Self::NoNeighbour(_) => Errno::TIMEDOUT,
            Self::PrivilegedPort(_) => Errno::ACCESS,
            Self::NotLocal(_) => Errno::ADDRNOTAVAIL,
            Self::Cm(refusal) | Self::Management(refusal) => return refusal.errno,
            Self::Mad(refused) => return refused.errno(),
            Self::NoSubnet => Errno::PROTONOSUPPORT,
            Self::NoIp | Self::NoDevice(_) | Self::NoDeviceTo(_) | Self::UnknownDevice(..) => {
                Errno::NODEV
            }
            _ => Errno::INVAL,
        };
        errno.raw_os_error()
    }

    /// Whether the cure lies in how the program is started, or the program would wait for ever, so that its
    /// user should be told.
    pub fn should_report(&self) -> bool {
        if let Self::Management(refusal) = self {
            return refusal.errno == Errno::NODEV.raw_os_error();
        }
        matches!(
            self,
            Self::NotOnNode(_)
                | Self::NotWithAddress(_)
                | Self::DeviceCount(..)
                | Self::Spec(_)
                | Self::Post(PostError::FullOfUnsignaled(_))
                | Self::Inherited
                | Self::Share(_)
                | Self::NoSubnet
                | Self::NoIp
                | Self::NoLid
                | Self::Name(_)
                | Self::Setting { .. }
                | Self::OffWire(_)
                | Self::Connect(_)
                | Self::Refused(_)
                | Self::UnknownInterface(..)
                | Self::NoAddress(..)
                | Self::TinyMtu(..)
                | Self::NoFolder
                | Self::NoGid
                | Self::GidIndex(..)
                | Self::NoNetwork(_)
                | Self::WrongSource(..)
                | Self::NoRoute(..)
                | Self::NoDeviceTo(_)
                | Self::PathMtu(..)
        )
    }

    /// Refuses a size outside `min..=max`.
    pub(crate) fn check_size<T: Into<u64>>(
        what: &'static str,
        size: T,
        min: T,
        max: T,
    ) -> Result<(), Self> {
        let [size, min, max] = [size, min, max].map(T::into);
        if (min..=max).contains(&size) { Ok(()) } else { Err(Self::Size(what, min, max, size)) }
    }

    /// Refuses an object of this size if the process is near a cap on its memory, since an
    /// allocation that fails would end it. The margin is for the small ones that go with an object.
    pub(crate) fn check_memory(bytes: usize) -> Result<(), Self> {
        const MARGIN: usize = 2 << 20;
        /// The usual limit of `mlockall(MCL_FUTURE)` is only 8 MiB.
        const LOCKED_MARGIN: usize = 256 << 10;
        let fits = |margin| anyverbs_sys::memory::Region::allocate(bytes + margin).map(drop);
        match fits(MARGIN) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                fits(LOCKED_MARGIN).map_err(|_| io::Error::from(Errno::NOMEM).into())
            }
            outcome => Ok(outcome?),
        }
    }

    /// [`check_memory`](Self::check_memory), for one more `T` in a vector that doubles when full, and
    /// for the `bytes` that it owns.
    pub(crate) fn check_growth<T>(
        length: usize,
        capacity: usize,
        bytes: usize,
    ) -> Result<(), Self> {
        Self::check_memory(bytes + if length < capacity { 0 } else { 2 * length * size_of::<T>() })
    }

    /// Refuses one more of something, of which the process `has` the `max` that it may.
    pub(crate) fn check_room(noun: &'static str, has: usize, max: u32) -> Result<(), Self> {
        if has < max as usize { Ok(()) } else { Err(Self::Exhausted(noun, max)) }
    }
}
