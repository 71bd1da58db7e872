//! The messages, and the descriptors that go with each.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use anyverbs_mad::subnet::PortEvent;
use anyverbs_transport::limits;
use anyverbs_wire::{Qpn, UDP_PORT};
use serde::{Deserialize, Serialize};

use crate::admin::{AdminCommand, NetworkPartition, PartitionChange};
use crate::devices::{DeviceCounters, DeviceFilter, DeviceInfo, InterfaceState, PortState};
use crate::injection::Injection;
use crate::{cm, management, xrcd};

/// Changes with any message or shared layout. [`ToDaemon::Hello`] and [`ToClient::Hello`] keep
/// their form for ever, so that two versions can tell each other apart.
pub const VERSION: u32 = 7;

/// The number in its fabric of a device that a process has open, and the top byte of its QP numbers. The
/// daemon's is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Slot(pub u8);

impl Slot {
    /// The daemon's slot.
    pub const DAEMON: Self = Self(0);

    /// The slot of the process that would own a QP.
    #[inline]
    pub fn of(qp: Qpn) -> Self {
        Self((qp.get() >> 16) as u8)
    }

    /// The number of this process's QP with that index.
    pub fn qp(self, index: u16) -> Qpn {
        Qpn::new(u32::from(self.0) << 16 | u32::from(index))
    }

    /// The slot as an index into a table of 256.
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// An endpoint of a process. Rings lead from one endpoint to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(Slot, u8)", into = "(Slot, u8)")]
pub struct EndpointId(u16);

impl From<EndpointId> for u16 {
    #[inline(always)]
    fn from(id: EndpointId) -> Self {
        id.0
    }
}

impl EndpointId {
    /// How many there can be in a fabric.
    pub const COUNT: usize = 256 * limits::ENDPOINTS;

    /// The endpoint with this index in its process. Every process has the one with index 0.
    #[inline(always)]
    pub fn new(slot: Slot, index: u8) -> Self {
        Self((u16::from(index) % limits::ENDPOINTS as u16) << 8 | u16::from(slot.0))
    }

    /// The endpoint's process.
    #[inline(always)]
    pub fn slot(self) -> Slot {
        Slot(self.0 as u8)
    }

    /// The endpoint's index in its process.
    #[inline(always)]
    pub fn index(self) -> u8 {
        (self.0 >> 8) as u8
    }

    /// The endpoint's place in the statistics page, or in any table of [`COUNT`](Self::COUNT).
    #[inline(always)]
    pub fn position(self) -> usize {
        usize::from(self.0) % Self::COUNT
    }
}

impl From<(Slot, u8)> for EndpointId {
    fn from((slot, index): (Slot, u8)) -> Self {
        Self::new(slot, index)
    }
}

impl From<EndpointId> for (Slot, u8) {
    fn from(endpoint: EndpointId) -> Self {
        (endpoint.slot(), endpoint.index())
    }
}

/// An address on which the network is to reach a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NetAddress {
    /// The address.
    pub ip: IpAddr,
    /// The index of its interface.
    pub interface: u32,
}

/// A process's id, with the pid namespace in which that id is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pid: u32,
    pid_namespace: Option<u64>,
}

impl Identity {
    /// This process.
    pub fn current() -> Self {
        let pid_namespace = std::fs::metadata("/proc/self/ns/pid").ok().map(|file| file.ino());
        Self { pid: std::process::id(), pid_namespace }
    }

    /// Its process id, if that means the same process to `viewer`.
    pub fn pid_for(&self, viewer: &Self) -> Option<u32> {
        (self.pid_namespace.is_some() && self.pid_namespace == viewer.pid_namespace)
            .then_some(self.pid)
    }
}

/// From a process to the daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToDaemon {
    /// The first message, with the sender's [`VERSION`].
    Hello(u32),
    /// Carries a socket, which becomes a client too. It needs no `Hello` first, and has no answer.
    /// See [`Credential`](crate::Credential).
    Adopt,
    /// Asks for a slot. It carries the process's doorbell.
    Join {
        /// The joining process.
        identity: Identity,
        /// The device that it opens.
        device: DeviceInfo,
        /// Where the network is to reach it, unless the device has an interface to say that.
        addresses: Vec<NetAddress>,
    },
    /// Asks for a channel from the client's endpoint with this index to another process's. The answer is
    /// `Linked` or `Gone`.
    Link(u8, EndpointId),
    /// Gives up all channels to a process. Both ends get `Gone`.
    Unlink(Slot),
    /// A call to the connection manager. The answer is `Cm`.
    Cm(cm::Request),
    /// A call about MADs or the InfiniBand subnet. The answer is `Managed`.
    Manage(management::Request),
    /// Asks for the fabric's processes. The answer is `Members` and then `Partitions`.
    ListMembers,
    /// An admin command to forward, with its reply file and doorbell. There is no answer.
    Admin(Slot, AdminCommand),
    /// Adds or removes network partitions. There is no answer.
    ChangePartitions(PartitionChange),
    /// Says whether these devices' ports are to be down in processes that open them from now on. There is no
    /// answer.
    DisablePorts(DeviceFilter, bool),
    /// Asks about a device, which need not be open. The answer is `Device`.
    DescribeDevice(DeviceInfo),
    /// Asks for the devices that have been open. The answer is `Devices`.
    ListDevices,
    /// Carries a capture file, for the CM messages of this client's connections. There is no answer.
    Capture,
    /// A call about an XRC domain, with a number that its answer, `Xrcd`, repeats.
    Xrcd(u32, xrcd::Request),
    /// This client is delaying ACKs, and the daemon is to send any that stay pending for long.
    WatchAcks,
    /// Gives the faults and the chaos for the CM messages and events of this client's ids. There is no
    /// answer.
    Inject(Injection),
    /// Asks for `Cuts`, now and after each change.
    WatchCuts,
    /// This client has put one `Cuts` in force. `ListMembers` waits for that, and so `anyverbs fault` does.
    CutsApplied,
}

/// From the daemon to a process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToClient {
    /// The daemon's [`VERSION`]. It carries the statistics page.
    Hello(u32),
    /// The process's slot. It carries a UDP socket for each address of the interface, or each one asked for.
    Joined {
        /// The slot.
        slot: Slot,
        /// Whether the process is within the daemon's pid namespace, and so cannot outlive it.
        is_visible: bool,
        /// The device's port.
        port: Box<PortState>,
    },
    /// The process gets no slot.
    Refused(Refusal),
    /// A channel from the endpoint with this index to another process's, whichever of the two asked. It
    /// carries the channel and the peer's doorbell. The lower slot is the channel's first end.
    Linked(u8, EndpointId, Identity),
    /// No process has this slot now, or the channels to it have been given up.
    Gone(Slot),
    /// The answer to a call to the connection manager.
    Cm(Box<cm::Reply>),
    /// The answer to a call about MADs or the InfiniBand subnet.
    Managed(Box<Result<management::Answer, management::Refusal>>),
    /// The port with this number has changed, on the device's InfiniBand adapter.
    Port(u8, PortEvent),
    /// The device's interface has changed, or another's addresses have. It carries a UDP socket for each of
    /// these positions among the addresses.
    Interface(Box<InterfaceState>, Vec<u8>),
    /// A device's port and counters.
    Device(Box<(PortState, DeviceCounters)>),
    /// Carries a [payload file](crate::payload) with the list of devices.
    Devices,
    /// The processes that have a slot.
    Members(Vec<(Slot, Identity)>),
    /// All current network partitions. A process that joins gets this before its slot.
    Partitions(Vec<NetworkPartition>),
    /// An admin command, with its reply file and doorbell.
    Admin(AdminCommand),
    /// The answer to the call about an XRC domain that had this number.
    Xrcd(u32, Result<xrcd::XrcdId, xrcd::Refusal>),
    /// Carries a payload file with the [`Cuts`](crate::cuts::Cuts).
    Cuts,
}

/// Why a process cannot join a fabric.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error(
        "the fabric has its limit of {} processes, where one counts for each device that it has open; end one, or use another --fabric",
        limits::PROCESSES
    )]
    Full,
    #[error(
        "UDP port {UDP_PORT} on {0} is held by another program or by a kernel RoCE device; \
         stop it (`ss -ulpn` and `rdma link` show it), or give --net another interface"
    )]
    PortTaken(IpAddr),
    #[error(
        "UDP port {UDP_PORT} on {0} is held by another anyverbs fabric or user; \
         use the same --fabric, with --share if the users differ, or give --net another interface"
    )]
    OtherFabric(IpAddr),
    #[error("cannot open UDP port {UDP_PORT} on {0}: {1}")]
    Port(IpAddr, String),
    #[error("cannot read the state of the network interface: {0}")]
    Interface(String),
}
