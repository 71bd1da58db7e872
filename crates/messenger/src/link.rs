//! A connected queue pair, with the channel that set it up and shows that the peer is still there.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

use anyverbs::{
    CompletionQueue, Connection, Device, ProtectionDomain, QpOptions, QueuePair, SharedReceiveQueue,
};

use crate::Options;
use crate::protocol::{Pacer, ReceiveQuota, StreamError};

/// Each of a device's queue pairs may complete a fin and a beacon at once.
const EMPTY_SENDS: usize = 2 << 16;

/// The RNR timer code for 80 µs, in which a reader empties a few chunks.
const RNR_TIMER: u8 = 6;

/// The objects that all connections share.
#[derive(Clone, Debug)]
pub(crate) struct Queues {
    pub pd: ProtectionDomain,
    pub sends: CompletionQueue,
    pub receives: CompletionQueue,
    pub srq: SharedReceiveQueue,
    pub srq_depth: usize,
    ack_timeout: u8,
}

impl Queues {
    pub fn new(device: &Device, options: &Options) -> anyverbs::Result<Self> {
        let srq_depth = ReceiveQuota::queue_depth(options.receive_chunks);
        let (pd, receives) = (device.create_pd()?, device.create_cq(srq_depth as u32)?);
        Ok(Self {
            sends: device.create_cq((options.send_chunks + EMPTY_SENDS) as u32)?,
            srq: pd.create_srq(&receives, srq_depth as u32)?,
            pd,
            receives,
            srq_depth,
            ack_timeout: options.ack_timeout(),
        })
    }

    /// Creates a queue pair with the GID of `address`, if the device has that GID. The queue pair takes
    /// no receive from the SRQ until the dispatcher has it, so a handshake that fails may simply drop
    /// it.
    pub fn create_qp(&self, address: Option<IpAddr>) -> io::Result<QueuePair> {
        let addresses = self.pd.device().addresses();
        let index = addresses.iter().position(|&own| Some(own) == address);
        let mut options = QpOptions::default();
        options.address_index = index.unwrap_or(0) as u8;
        options.sends = Pacer::QUEUE_DEPTH;
        (options.timeout, options.rnr_timer, options.reads) = (self.ack_timeout, RNR_TIMER, 1);
        let qp = self.srq.create_qp(&self.sends, &options)?;
        qp.limit_shared_receives(0)?;
        Ok(qp)
    }
}

#[derive(Debug)]
pub(crate) struct Link {
    pub channel: Channel,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub peer_gid: IpAddr,
}

#[derive(Debug)]
pub(crate) enum Channel {
    /// The handshake's TCP socket, which is nonblocking.
    Tcp(QueuePair, TcpStream),
    Cm(Connection),
}

impl Channel {
    #[inline]
    pub fn qp(&self) -> &QueuePair {
        match self {
            Self::Tcp(qp, _) => qp,
            Self::Cm(connection) => connection,
        }
    }

    /// Tells the peer that this end has finished. Returns false if that cannot be done while keeping
    /// the queue pair.
    pub fn hang_up(&self) -> bool {
        matches!(self, Self::Tcp(_, socket) if socket.shutdown(Shutdown::Write).is_ok())
    }

    /// Consumes whatever made the descriptor readable, and says whether the peer has hung up.
    pub fn has_hung_up(&self) -> Result<bool, StreamError> {
        match self {
            Self::Tcp(_, socket) => match { socket }.read(&mut [0]) {
                Ok(1..) => Err(StreamError::TrailingData),
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
                _ => Ok(true),
            },
            Self::Cm(connection) => Ok(connection.is_closed()?),
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(_, socket) => socket.as_fd(),
            Self::Cm(connection) => connection.as_fd(),
        }
    }
}
