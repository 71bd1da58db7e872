//! The RoCEv2 link, over ordinary UDP sockets.

mod outbox;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyverbs_control::{Counters, NetAddress, Traffic};
use anyverbs_sys::fork::PrivateFd;
use anyverbs_sys::udp::{self, RecvBuffer};
use anyverbs_transport::{Discard, Fill, Frame, Packet, PathLimits, SendError};
use anyverbs_wire::{Flow, Gid, Grh, Header, UDP_PORT};

use crate::Port;
use outbox::Outbox;

/// As many full packets as one batch holds.
const FRAME: u32 = 15 * 4096;
/// More in flight than this only falls out of the cache.
const MAX_WINDOW: usize = 1 << 20;
const PASS_BATCHES: usize = 32;
/// A socket is read in every pass for this many after it was last used, and then only now and then.
const ACTIVE_POLLS: u32 = 1 << 16;
const IDLE_POLL_PERIOD: u32 = 64;
/// Asking an empty socket slows a sender that is filling it. So in the middle of a long message it
/// is left alone for this many passes, a fraction of the time that a batch takes.
const POLLS_SKIPPED: u32 = 128;

/// Port 4791 on one of our addresses, or on a group's.
struct Listener {
    socket: Arc<PrivateFd>,
    address: SocketAddr,
    active_polls: u32,
    /// Passes for which it is left alone.
    skip_polls: u32,
}

pub(crate) struct Udp {
    addresses: Vec<NetAddress>,
    /// The entries of the GID table that repeat the first address, and come before it.
    repeats: u8,
    /// Those addresses in the order of the GID table, and then multicast groups.
    listeners: Vec<Listener>,
    outbox: Outbox,
    inbox: RecvBuffer,
    counters: Counters,
    /// The bytes that we may have in flight, on the guess that a peer's buffer is like ours.
    window: u32,
    /// The queue pairs that share the window.
    pub senders: u32,
    passes: u32,
}

impl Udp {
    pub fn new(port: &Port, sockets: Vec<OwnedFd>, counters: Counters) -> io::Result<Self> {
        let addresses = &port.network();
        if sockets.len() != addresses.len() {
            return Err(rustix::io::Errno::MFILE.into());
        }
        // The kernel charges a packet up to twice its size, and ACKs need room too.
        let buffer = sockets.first().map_or(Ok(0), |socket| udp::receive_buffer(socket.as_fd()))?;
        let listeners = addresses.iter().zip(sockets).map(|(address, socket)| Listener {
            socket: Arc::new(socket.into()),
            address: udp::endpoint(address.ip, UDP_PORT, address.interface),
            active_polls: 0,
            skip_polls: 0,
        });
        Ok(Self {
            addresses: addresses.to_vec(),
            repeats: port.repeats(),
            listeners: listeners.collect(),
            outbox: Outbox::new(addresses, counters.clone())?,
            inbox: RecvBuffer::default(),
            counters,
            window: (buffer * 2 / 5).min(MAX_WINDOW) as u32,
            senders: 0,
            passes: 0,
        })
    }

    /// The sockets that packets arrive on.
    pub fn sockets(&self) -> impl Iterator<Item = Arc<PrivateFd>> {
        self.listeners.iter().map(|listener| listener.socket.clone())
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        !self.listeners.is_empty()
    }

    /// Whether a socket is read in every pass.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.listeners.iter().any(|listener| listener.active_polls > 0)
    }

    /// Makes the next pass read one of the [`sockets`](Self::sockets).
    pub fn on_readable(&mut self, position: usize) {
        if let Some(listener) = self.listeners.get_mut(position) {
            (listener.active_polls, listener.skip_polls) = (ACTIVE_POLLS, 0);
        }
    }

    /// Starts to take a group's packets from the network, if we are on one of its IP version.
    pub fn join(&mut self, group: Gid) -> io::Result<()> {
        let Some(own) = self.addresses.iter().find(|own| own.ip.is_ipv4() == group.ip().is_ipv4())
        else {
            return Ok(());
        };
        let address = udp::endpoint(group.ip(), UDP_PORT, own.interface);
        let socket = udp::multicast_receiver(address, own.interface)?;
        self.listeners.push(Listener {
            socket: Arc::new(socket.into()),
            address,
            active_polls: 0,
            skip_polls: 0,
        });
        Ok(())
    }

    pub fn leave(&mut self, group: Gid) {
        self.listeners.retain(|listener| listener.address.ip() != group.ip());
    }

    /// Lets go of the port.
    pub fn close(&mut self) {
        self.listeners.clear();
    }

    pub fn path(&self) -> PathLimits {
        PathLimits { frame: FRAME, window: Some(self.window / self.senders.max(1)) }
    }

    pub fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        let source = frame.route.source_index.saturating_sub(self.repeats);
        let Some(listener) = self.listeners.get_mut(usize::from(source)) else {
            self.counters.dropped(Discard::Undeliverable);
            return Ok(());
        };
        listener.active_polls = ACTIVE_POLLS;
        self.outbox.add(source, frame, fill)
    }

    /// Gives the packet that has just been added a wrong CRC.
    pub fn corrupt_last(&mut self) {
        self.outbox.corrupt_last();
    }

    /// Sends the batch that is being built.
    #[inline(always)]
    pub fn send_batch(&mut self) {
        self.outbox.flush();
    }

    /// Passes waiting packets to `deliver`, and says whether there were any. Unless `thorough`,
    /// quiet sockets are mostly left out, since each costs a system call.
    pub fn receive(
        &mut self,
        thorough: bool,
        mut deliver: impl FnMut(&Packet<'_>) -> Result<(), Discard>,
    ) -> bool {
        self.passes = self.passes.wrapping_add(1);
        let mut any = false;
        for listener in &mut self.listeners {
            if listener.active_polls == 0
                && !thorough
                && !self.passes.is_multiple_of(IDLE_POLL_PERIOD)
            {
                continue;
            }
            if listener.skip_polls > 0 && !thorough {
                listener.skip_polls -= 1;
                continue;
            }
            let was_idle = listener.active_polls < ACTIVE_POLLS;
            listener.active_polls = listener.active_polls.saturating_sub(1);
            let (mut packets, mut bytes, mut unfinished) = (0, 0, false);
            for _ in 0..PASS_BATCHES {
                let Some(batch) = self.inbox.receive(listener.socket.as_fd()) else {
                    listener.skip_polls =
                        if unfinished && bytes >= u64::from(FRAME / 2) { POLLS_SKIPPED } else { 0 };
                    break;
                };
                (any, listener.active_polls) = (true, ACTIVE_POLLS);
                let flow = Flow { source: batch.source, dest: listener.address };
                let mut grh = Grh {
                    lid: None,
                    source: flow.source.ip().into(),
                    dest: flow.dest.ip().into(),
                    traffic_class: batch.ip_fields.traffic_class,
                    hop_limit: batch.ip_fields.hop_limit,
                    ..Grh::default()
                };
                for (index, packet) in batch.packets().enumerate() {
                    grh.length = (8 + packet.len()) as u16;
                    let parsed = flow.verify(index as u16, packet).and_then(Header::decode);
                    let delivered = parsed.map_err(Discard::from).and_then(|(header, payload)| {
                        (packets, bytes) = (packets + 1, bytes + payload.len() as u64);
                        unfinished = !header.body.position().last;
                        deliver(&Packet { header, payload, unit: u32::MAX, grh: Some(&grh) })
                    });
                    if let Err(reason) = delivered {
                        self.counters.dropped(reason);
                    }
                }
                // The sender must hear from us well before its window is used up. And a message that
                // ends a silence is likely to be alone, with someone waiting for it.
                if bytes >= u64::from(self.window / 4) || (was_idle && !unfinished && !thorough) {
                    break;
                }
            }
            self.counters.add(Traffic::UdpPacketsReceived, packets);
            self.counters.add(Traffic::UdpBytesReceived, bytes);
        }
        any
    }
}
