//! A socket's state, in memory that its holders, its local senders and the service all map.
//!
//! That is why a socket survives `fork`, and why a datagram goes from one process to another
//! without the service. Each of those processes may be stopped or killed at any instruction: every
//! change counts from one store, and the service opens the locks of the dead.

mod lamps;
mod lock;
pub mod queue;
pub mod records;

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, UNIX_EPOCH};

use anyverbs_sys::area::Area;
use anyverbs_sys::fork::Private;
use anyverbs_wire::{Gid, limits};

use crate::Transport;
use crate::protocol::MAX_MESSAGE;
use crate::protocol::congestion;
pub use lock::Locker;
use queue::{Full, INBOX, NOTICES, OUTBOX, Window};
use records::Datagram;

/// The words of a block. Those that are written often have a pair of cache lines to themselves.
#[derive(Clone, Copy, Debug)]
pub enum Word {
    Closed = 0,
    /// In bytes, half of what `getsockopt` reports.
    SendLimit,
    ReceiveLimit,
    ReportErrors,
    MonitorCongestion,
    Zerocopy,
    /// The stages of `SO_RDS_MSG_RXPATH_LATENCY`.
    Traces,
    /// One more than the number of the transport, once it is chosen.
    Transport,
    Tos,
    HasSent,
    OnNetwork,
    /// The bits of [`Timestamps`].
    Timestamps,
    /// An epoll instance watches it with `EPOLLET`.
    EdgeTriggered,
    /// An address takes three words.
    Bound = 16,
    Peer = 20,

    Inbox = 32,
    Lamps,
    LampLock,
    /// A receiver is spinning on the inbox, and the next datagram need not wake it.
    Watched,
    InboxWriter,
    Delivered,
    DeliveredBytes,
    /// Something has been queued for which an edge-triggered watcher has not been woken.
    EdgeDue,
    InboxReader = 48,
    /// The datagrams that receives have returned, and the bytes that they have copied.
    Received,
    ReceivedBytes,

    Outbox = 64,
    OutboxWriter,
    /// The service has been told to look at the socket, and has not yet.
    Kicked,
    /// What the service holds for the socket: payload bytes, entries, and messages for this host.
    HeldBytes,
    HeldEntries,
    HeldLocal,

    Notices = 80,
    NoticesWriter,
    NoticesReader,
    /// The groups of ports at which it has met congestion, and those that have cleared since.
    Refused,
    Cleared,
    /// A sender wants to know when this socket is no longer congested.
    Awaited,

    SentDirectly = 96,
    SentDirectlyBytes,
    /// Datagrams that went into a socket as it was being closed.
    SentToClosed,
    QueueFull,
    CongestionErrors,
    CongestionWaits,
}

bitflags::bitflags! {
    /// What `SO_TIMESTAMP` and its variants have asked for.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Timestamps: u64 {
        /// Each datagram comes with the time of its arrival.
        const ON = 1;
        /// They were asked for with an option whose name ends in `_NEW`.
        const NEW = 2;
        /// They were asked for in nanoseconds. Linux's RDS gives microseconds all the same.
        const NANOSECONDS = 4;
    }
}

/// One process's view of a socket.
pub struct Block {
    area: Area<{ queue::BYTES }>,
    pub id: u64,
    /// The other end of the descriptor that the program holds.
    far: Private,
}

impl Block {
    pub fn create() -> io::Result<OwnedFd> {
        Area::<{ queue::BYTES }>::create("anyverbs-rds-socket")
    }

    pub fn open(id: u64, memory: BorrowedFd<'_>, far: OwnedFd) -> io::Result<Self> {
        Ok(Self { area: Area::open(memory)?, id, far: far.into() })
    }

    pub fn far(&self) -> &Private {
        &self.far
    }

    /// What blocked senders of this socket sleep on.
    pub fn area(&self) -> &Area<{ queue::BYTES }> {
        &self.area
    }

    pub fn word(&self, word: Word) -> &AtomicU64 {
        &self.area.words()[word as usize]
    }

    pub fn get(&self, word: Word) -> u64 {
        self.word(word).load(SeqCst)
    }

    pub fn set(&self, word: Word, value: impl Into<u64>) {
        self.word(word).store(value.into(), SeqCst);
    }

    pub fn is(&self, word: Word) -> bool {
        self.get(word) != 0
    }

    /// Takes a word's value, and leaves 0. One that is 0 already is not written to.
    pub fn take(&self, word: Word) -> u64 {
        if self.is(word) { self.word(word).swap(0, SeqCst) } else { 0 }
    }

    pub fn count(&self, word: Word) {
        self.add(word, 1);
    }

    pub fn add(&self, word: Word, amount: u64) {
        self.word(word).fetch_add(amount, SeqCst);
    }

    pub fn address(&self, word: Word) -> Option<SocketAddr> {
        let [port, high, low] =
            [0, 1, 2].map(|at| self.area.words()[word as usize + at].load(SeqCst));
        let ip = Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).to_canonical();
        (port != 0).then_some(SocketAddr::new(ip, port as u16))
    }

    pub fn set_address(&self, word: Word, address: SocketAddr) {
        let bits = u128::from_be_bytes(Gid::from(address.ip()).0);
        let values = [1 << 16 | u64::from(address.port()), (bits >> 64) as u64, bits as u64];
        // The first word says that there is an address, so it comes last.
        for (at, value) in values.into_iter().enumerate().rev() {
            self.area.words()[word as usize + at].store(value, SeqCst);
        }
    }

    pub fn transport(&self) -> Option<Transport> {
        [Transport::Ib, Transport::Tcp]
            .into_iter()
            .find(|&it| self.get(Word::Transport) == it as u64 + 1)
    }

    /// Sets the transport, unless there is one.
    pub fn choose_transport(&self, transport: Transport) -> bool {
        self.word(Word::Transport).compare_exchange(0, transport as u64 + 1, SeqCst, SeqCst).is_ok()
    }

    /// The payload bytes that have been sent and are not acknowledged.
    pub fn queued(&self) -> u64 {
        // A message enters the second before it leaves the first.
        OUTBOX.level(self).bytes.saturating_add(self.get(Word::HeldBytes))
    }

    /// Whether a message of any size would be admitted.
    pub fn has_room(&self) -> bool {
        self.queued() < self.get(Word::SendLimit)
            && self.get(Word::HeldEntries) < limits::RDS_HELD
            && OUTBOX.free(self) > 2 * MAX_MESSAGE
    }

    pub fn is_congested(&self) -> bool {
        INBOX.level(self).congested && !self.is(Word::Closed)
    }

    /// The bytes beyond which it is congested. Linux never congests a socket on a loopback address,
    /// and programs that talk to themselves rely on that, so these get the most that there is.
    pub fn congestion_limit(&self) -> u64 {
        let loopback = self.address(Word::Bound).is_some_and(|bound| bound.ip().is_loopback());
        if loopback { limits::RDS_BUFFER } else { self.get(Word::ReceiveLimit) }
    }

    /// Adds a datagram to the inbox.
    pub fn deliver<E>(
        &self,
        locker: Locker,
        datagram: &Datagram,
        length: usize,
        fill: impl FnOnce(&Window<'_>) -> Result<(), E>,
    ) -> Result<Result<(), Full>, E> {
        let pushed = INBOX.push(self, locker, datagram, length, length, fill)?;
        Ok(pushed.inspect(|()| {
            self.count(Word::Delivered);
            self.add(Word::DeliveredBytes, length as u64);
            self.note_edge();
        }))
    }

    pub fn timestamps(&self) -> Timestamps {
        Timestamps::from_bits_truncate(self.get(Word::Timestamps))
    }

    /// The timestamp for a datagram that arrives now, if the socket wants one.
    pub fn timestamp(&self) -> Option<Duration> {
        self.timestamps().contains(Timestamps::ON).then(|| UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    /// Notes that a send has met congestion, so that its end is reported.
    pub fn note_refusal(&self, port: u16) {
        self.word(Word::Refused).fetch_or(congestion::group(port), SeqCst);
    }

    fn is_readable(&self) -> bool {
        !INBOX.is_empty(self) || !NOTICES.is_empty(self) || self.is(Word::Cleared)
    }
}

/// The congestion map of another host's address, as the service last heard it.
pub struct PeerMap(pub Area<0>);

impl PeerMap {
    pub fn is_congested(&self, port: u16) -> bool {
        self.0.words()[usize::from(port / 64)].load(SeqCst) & congestion::group(port) != 0
    }

    pub fn is_clear(&self) -> bool {
        self.0.words().iter().all(|word| word.load(SeqCst) == 0)
    }

    /// Takes a new map, and returns the groups of ports that have cleared.
    pub fn update(&self, map: &congestion::Map) -> u64 {
        let changed = self.0.words().iter().zip(congestion::words(map));
        let changed = changed.filter(|(word, new)| word.load(SeqCst) != *new);
        changed.fold(0, |cleared, (word, new)| cleared | word.swap(new, SeqCst) & !new)
    }
}
