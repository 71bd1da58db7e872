//! The IB transport: one reliable QP to each peer, made through the connection manager.

mod queues;
mod receive;
mod send;
mod wire;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyverbs_control::cm::Action;
use anyverbs_device::{CmChannel, Config, Device, Error, Notifier, SessionId};
use anyverbs_mad::{Id, PortSpace, QpType, RejectReason};
use anyverbs_sys::events::EventQueue;
use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, Domain};
pub use wire::Wire;

use crate::protocol::fragments::FRAGMENT;
use crate::protocol::handshake;
use crate::protocol::header::Header;

/// The entries of a connection's send ring, and of its receive ring.
pub const RINGS: [u32; 2] = [send::ENTRIES, receive::ENTRIES];

/// The room of one entry of a ring. Its payload starts on a cache line, and its header ends there.
const SLOT: u64 = (FRAGMENT + 64) as u64;

/// Where an entry's header is in its ring.
fn slot(entry: u64) -> u64 {
    entry * SLOT + 64 - Header::LEN as u64
}

/// The device on one network interface, with what all of its connections share.
pub struct Adapter {
    pub channel: CmChannel,
    /// Readable while the channel has events.
    pub ready: OwnedFd,
    /// The completion queues that have fired, as twice their link's index, plus 1 for receives.
    pub notifier: Arc<Notifier>,
    pub device: Arc<Device>,
    session: SessionId,
    domain: Domain,
}

impl Adapter {
    pub fn open(config: &Config) -> Result<Self, Error> {
        let device = Arc::new(Device::open(config)?);
        // What these events say, failed completions say too.
        let session = device.open_session(0, Arc::new(EventQueue::new()?))?;
        let (channel, ready) = CmChannel::open(device.clone())?;
        let (domain, notifier) = (device.create_domain(session)?, Arc::new(Notifier::new()?));
        Ok(Self { channel, ready, notifier, device, session, domain })
    }

    pub fn listen(&self, ip: IpAddr) -> Result<(), Error> {
        let id = self.channel.create(u64::MAX, PortSpace::Tcp, QpType::Rc)?;
        self.channel.bind(id, SocketAddr::new(ip, handshake::port(ip)))?;
        self.channel.act(id, Action::Listen(0)).map(drop)
    }

    pub fn reject(&self, id: Id, private_data: &[u8]) {
        // If these fail, the peer has given up.
        let _ =
            self.channel.act(id, Action::Reject(RejectReason::APPLICATION, private_data.into()));
        let _ = self.channel.act(id, Action::Destroy);
    }

    /// Serves a program's memory to peers, who address it from 0.
    pub fn register(&self, memory: Region) -> Result<u32, Error> {
        let remote = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        self.device.register(self.domain, memory, 0, Access::LOCAL_WRITE | remote)
    }

    pub fn deregister(&self, key: u32) {
        // It fails only for a key that is gone.
        let _ = self.device.remove_key(key);
    }
}
