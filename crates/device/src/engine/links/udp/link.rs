//! Sending frames as UDP packets, and reading those of others.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyverbs_control::{Counters, NetAddress, Slot, Traffic};
use anyverbs_sys::fork::PrivateFd;
use anyverbs_sys::udp;
use anyverbs_transport::{Discard, Fill, Frame, Packet, PathLimits, SendError};
use anyverbs_wire::{Body, Flow, Gid, Grh, Header, Qpn, Service, UDP_PORT};

use crate::engine::links::udp::marker::Marker;
use crate::engine::links::udp::outbox::Outbox;
use crate::engine::platform::{NetworkPort, Platform};
use crate::engine::policy::idle::SocketActivity;
use crate::engine::policy::pacing::Pacer;
use crate::settings::policies::{Policies, Policy};

/// As many full packets as one run holds.
const FRAME: u32 = 15 * 4096;
/// More in flight than this only falls out of the cache.
const MAX_WINDOW: usize = 1 << 20;
const PASS_BATCHES: usize = 32;
/// A receiver's buffer is charged about this much for a packet, however small it is.
const MIN_CHARGE: u32 = 1024;
/// Past this many receivers of UC and UD, those that hold nobody up are forgotten.
const MAX_PACERS: usize = 4096;

/// Port 4791 on one of our addresses, or on a group's.
struct Listener {
    address: SocketAddr,
    activity: SocketActivity,
    /// No packet has passed since the socket was last read.
    is_silent: bool,
    /// If the program's event loop watches the socket: whether it has found that readable since.
    is_readable: Option<bool>,
}

/// One of our addresses, by its position, and a process that UC or UD packets go to from there.
type Paced = (u8, Gid, Slot);

pub(crate) struct Udp {
    port: NetworkPort,
    listeners: Vec<Listener>,
    outbox: Outbox,
    counters: Counters,
    /// The bytes that we may have in flight to one socket, on the guess that its buffer is like ours.
    window: u32,
    pacers: BTreeMap<Paced, Pacer>,
    /// The receivers whose pacers have held a sender up since the last timer sweep.
    held: Vec<Paced>,
    /// The markers that this pass has read, each with its listener and its sender.
    markers: Vec<(u8, Gid, Marker)>,
    policies: Policies,
}

impl Listener {
    fn new(ip: IpAddr, interface: u32) -> Self {
        let (address, activity) = (udp::endpoint(ip, UDP_PORT, interface), Default::default());
        Self { address, activity, is_silent: true, is_readable: None }
    }

    fn on_packet(&mut self) {
        self.activity.on_packet();
        self.is_silent = false;
    }
}

impl Udp {
    pub fn new(
        port: NetworkPort,
        platform: Arc<dyn Platform>,
        counters: Counters,
        policies: Policies,
    ) -> Self {
        Self {
            listeners: port.addresses.iter().map(|it| Listener::new(it.ip, it.interface)).collect(),
            outbox: Outbox::new(platform, counters.clone()),
            // The kernel charges a packet up to twice its size, and ACKs need room too.
            window: (port.network.receive_buffer() * 2 / 5).min(MAX_WINDOW) as u32,
            port,
            counters,
            pacers: BTreeMap::new(),
            held: Vec::new(),
            markers: Vec::new(),
            policies,
        }
    }

    /// The sockets that packets arrive on.
    pub fn descriptors(&self) -> &[Arc<PrivateFd>] {
        self.port.network.descriptors()
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        !self.listeners.is_empty()
    }

    pub fn on_clock(&mut self, now: Duration) {
        self.listeners.iter_mut().for_each(|listener| listener.activity.on_clock(now));
    }

    /// From now on, a pass that is not thorough reads one of the present sockets only after
    /// [`on_readable`](Self::on_readable).
    pub fn set_watched(&mut self) {
        self.listeners.iter_mut().for_each(|listener| listener.is_readable = Some(false));
    }

    /// Whether no socket has been added since [`set_watched`](Self::set_watched).
    pub fn is_watched(&self) -> bool {
        self.listeners.iter().all(|listener| listener.is_readable.is_some())
    }

    /// Makes the next pass read one of the [`descriptors`](Self::descriptors).
    pub fn on_readable(&mut self, position: usize) {
        if let Some(listener) = self.listeners.get_mut(position) {
            listener.on_packet();
            listener.is_readable = listener.is_readable.and(Some(true));
        }
    }

    /// Replaces the address at a position, or adds one after the last.
    pub fn set_address(
        &mut self,
        position: u8,
        address: NetAddress,
        socket: OwnedFd,
    ) -> io::Result<()> {
        let (position, count) = (usize::from(position), self.port.addresses.len());
        if position > count {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.port.network.set_address(position, address, socket)?;
        let replaced = position..(position + 1).min(count);
        self.listeners.splice(replaced.clone(), [Listener::new(address.ip, address.interface)]);
        self.port.addresses.splice(replaced, [address]);
        Ok(())
    }

    /// Starts to take a group's packets from the network, if we are on one of its IP version.
    pub fn join(&mut self, group: Gid) -> io::Result<()> {
        let mut addresses = self.port.addresses.iter();
        if let Some(own) = addresses.find(|own| own.ip.is_ipv4() == group.ip().is_ipv4()) {
            let listener = Listener::new(group.ip(), own.interface);
            self.port.network.join(listener.address, own.interface)?;
            self.listeners.push(listener);
        }
        Ok(())
    }

    pub fn leave(&mut self, group: Gid) {
        if let Some(position) = self.listeners.iter().position(|it| it.address.ip() == group.ip()) {
            self.listeners.remove(position);
            self.port.network.close(position);
        }
    }

    /// Lets go of the port.
    pub fn close(&mut self) {
        while self.listeners.pop().is_some() {
            self.port.network.close(self.listeners.len());
        }
    }

    pub fn window(&self) -> u32 {
        self.window
    }

    #[inline(always)]
    pub fn path(&self) -> PathLimits {
        PathLimits { window: Some(self.window), ..PathLimits::lossless(FRAME) }
    }

    /// Whether packets wait for room in a socket's send buffer. No frame is taken meanwhile.
    pub fn is_congested(&self) -> bool {
        self.outbox.is_congested()
    }

    /// Whether packets wait for that, or for a receiver to catch up.
    pub fn is_holding_back(&self) -> bool {
        self.is_congested() || !self.held.is_empty()
    }

    /// How soon [`send_batch`](Self::send_batch) is to be called again.
    pub fn timeout(&self) -> Option<Duration> {
        self.outbox.timeout()
    }

    pub fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        // A route keeps its source address when another takes that one's place in the GID table.
        let source = frame.route.source.ip();
        let mut listeners = (0..).zip(&mut self.listeners);
        let Some((source, listener)) = listeners.find(|(_, it)| it.address.ip() == source) else {
            self.counters.dropped(Discard::Undeliverable);
            return Ok(());
        };
        listener.on_packet();
        if self.outbox.is_congested() {
            return Err(SendError::Blocked);
        }
        let Header { service, dest, .. } = frame.header;
        // A QP number without a slot is the daemon's, or that of a stack with no socket buffer to overrun.
        let is_process = Slot::of(dest) != Slot::DAEMON && dest != Qpn::MULTICAST;
        if is_process && matches!(service, Service::Uc | Service::Ud { .. }) {
            return self.send_paced((source, frame.route.dest, Slot::of(dest)), frame, fill);
        }
        self.outbox.add(&mut self.port, source, frame, fill)
    }

    /// A frame may pass the limit, and its packets may be charged more than twice their size.
    fn pacing_window(&self) -> u32 {
        self.window / 2
    }

    fn send_paced(
        &mut self,
        paced: Paced,
        frame: Frame<'_>,
        fill: impl Fill,
    ) -> Result<(), SendError> {
        let window = self.pacing_window();
        if self.pacers.len() >= MAX_PACERS {
            self.pacers.retain(|_, pacer| !pacer.may_send(window));
        }
        let pacer = self.pacers.entry(paced).or_default();
        if !pacer.may_send(window) {
            if !self.held.contains(&paced) {
                self.held.push(paced);
            }
            return Err(SendError::Blocked);
        }
        self.outbox.add(&mut self.port, paced.0, frame, fill)?;
        let length = frame.length as u32;
        if let Some(count) =
            pacer.on_sent(length.max(frame.mtu.packets(length) * MIN_CHARGE), window)
        {
            self.send_count(paced, count);
        }
        Ok(())
    }

    fn send_count(&mut self, (source, dest, to): Paced, count: u32) {
        self.send_marker(
            source,
            dest,
            Marker { from: self.counters.slot, to, count, is_echo: false },
        );
    }

    fn send_marker(&mut self, source: u8, dest: Gid, marker: Marker) {
        self.outbox.add_uncounted(&mut self.port, source, dest, marker.encode());
    }

    /// Repeats the markers of senders that are held up. Returns when to call this again.
    pub fn on_timer(&mut self, now: Duration) -> Option<Duration> {
        if self.held.is_empty() {
            return None;
        }
        let (window, mut deadline) = (self.pacing_window(), None::<Duration>);
        for paced in std::mem::take(&mut self.held) {
            let Some(pacer) = self.pacers.get_mut(&paced) else { continue };
            let (count, due) = pacer.on_timer(now, window);
            if let Some(count) = count {
                self.send_count(paced, count);
            }
            self.held.extend(due.map(|_| paced));
            deadline = deadline.into_iter().chain(due).min();
        }
        deadline
    }

    /// Gives the data packet that has just been added a wrong CRC.
    pub fn corrupt_last(&mut self) {
        self.outbox.corrupt_last();
    }

    /// Sends the batch that is being built, and says whether every packet has left.
    #[inline(always)]
    pub fn send_batch(&mut self) -> bool {
        self.outbox.send(&mut self.port)
    }

    pub fn take_error(&mut self) -> Option<(Gid, io::Error)> {
        self.outbox.take_error()
    }

    /// Passes waiting packets to `deliver`, and says whether there were any. Unless `thorough`,
    /// quiet sockets are mostly left out, and watched ones unless they are readable: each costs a system call.
    pub fn receive(
        &mut self,
        thorough: bool,
        mut deliver: impl FnMut(&Packet<'_>) -> Result<(), Discard>,
    ) -> bool {
        let mut any = false;
        for (position, listener) in self.listeners.iter_mut().enumerate() {
            let has_turn = match &mut listener.is_readable {
                Some(is_readable) => std::mem::take(is_readable),
                None => listener.activity.take_turn() || !self.policies.has(Policy::IdleSocket),
            };
            if !(thorough || has_turn) {
                continue;
            }
            let was_silent = std::mem::replace(&mut listener.is_silent, true);
            let (mut packets, mut bytes, mut unfinished) = (0, 0, false);
            for _ in 0..PASS_BATCHES {
                let Some(batch) = self.port.network.receive(position) else { break };
                any = true;
                listener.on_packet();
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
                        if let Some(marker) = Marker::decode(&header) {
                            let is_unicast = position < self.port.addresses.len();
                            self.markers.extend(is_unicast.then_some((
                                position as u8,
                                grh.source,
                                marker,
                            )));
                            return Ok(());
                        }
                        if matches!(header.body, Body::Cnp) {
                            self.counters.add(Traffic::CnpsReceived, 1);
                        }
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
                if bytes >= u64::from(self.window / 4) || (was_silent && !unfinished && !thorough) {
                    break;
                }
            }
            self.counters.add(Traffic::UdpPacketsReceived, packets);
            self.counters.add(Traffic::UdpBytesReceived, bytes);
        }
        while let Some((source, sender, marker)) = self.markers.pop() {
            if !marker.is_echo {
                self.send_marker(source, sender, marker.echo());
            } else if let Some(pacer) = self.pacers.get_mut(&(source, sender, marker.from)) {
                pacer.on_echo(marker.count);
            }
        }
        any
    }
}
