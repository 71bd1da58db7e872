//! A process's UDP sockets: a receive buffer that drops when it is full, and a send buffer that refuses.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyverbs_control::Slot;
use anyverbs_device::engine::platform::Network;
use anyverbs_sys::udp::{Batch, IpFields, MAX_RUN, Run};
use anyverbs_wire::{Header, Service};
use rustix::io::Errno;

use super::platform::Clock;
use crate::world::{Datagram, World, flow, host_of};

/// The default of `net.core.rmem_max` and `wmem_max`.
const USUAL_BUFFER: usize = 212_992;
const LARGE_BUFFER: usize = 4 << 20;

pub struct Socket {
    host: usize,
    /// The size of each buffer.
    capacity: usize,
    /// Whether packets of one flow are read together, as with GRO.
    coalesces: bool,
    received: VecDeque<Datagram>,
    /// What `received` is charged.
    used: usize,
    /// Since when packets have waited, and none has been read.
    unread_since: Option<Duration>,
    bytes_per_microsecond: usize,
    /// When the last packet in the send buffer leaves.
    busy_until: Duration,
    /// What the current call has sent: the destination, the UDP payload and the time of departure.
    sent: Vec<(usize, Vec<u8>, Duration)>,
    has_refused: bool,
}

/// Linux charges a buffer for a packet's bookkeeping too.
fn charge(datagram: &Datagram) -> usize {
    datagram.bytes.len() + 700
}

fn service(packet: &[u8]) -> Option<Service> {
    Header::decode(packet).ok().map(|(header, _)| header.service)
}

impl Socket {
    pub fn new(world: &mut World, host: usize, capacity: usize) -> Self {
        Self {
            host,
            capacity,
            coalesces: world.rng.bool(),
            received: VecDeque::new(),
            used: 0,
            unread_since: None,
            // From 100 Mbit/s to 100 Gbit/s.
            bytes_per_microsecond: world.rng.choice([12, 125, 1250, 12_500]).unwrap(),
            busy_until: Duration::ZERO,
            sent: Vec::new(),
            has_refused: false,
        }
    }

    /// A socket of the usual size or a large one, at 100 Gbit/s.
    #[cfg(test)]
    pub fn fast(world: &mut World, host: usize, is_large: bool) -> Self {
        let socket = Self::new(world, host, if is_large { LARGE_BUFFER } else { USUAL_BUFFER });
        Self { coalesces: true, bytes_per_microsecond: 12_500, ..socket }
    }

    /// The size of all buffers in a run, since a sender guesses its receiver's from its own.
    pub fn choose_capacity(world: &mut World) -> usize {
        world.rng.choice([USUAL_BUFFER / 4, USUAL_BUFFER, USUAL_BUFFER, LARGE_BUFFER]).unwrap()
    }

    /// Queues a packet from the wire. Returns false if the receive buffer has no room for it.
    pub fn deliver(&mut self, now: Duration, datagram: Datagram) -> bool {
        let fits = self.used + charge(&datagram) <= self.capacity;
        if fits {
            self.used += charge(&datagram);
            self.received.push_back(datagram);
            self.unread_since.get_or_insert(now);
        }
        fits
    }

    /// Whether the receive buffer holds nothing but UC and UD packets of one sender.
    pub fn has_only_paced_packets_of(&self, sender: usize) -> bool {
        let is_paced = |bytes| matches!(service(bytes), Some(Service::Uc | Service::Ud { .. }));
        self.received.iter().all(|it| it.path[0] == sender && is_paced(&it.bytes))
    }

    pub fn unread_since(&self) -> Option<Duration> {
        self.unread_since
    }

    pub fn busy_until(&self) -> Duration {
        self.busy_until
    }

    /// Puts what has been sent on the wire.
    pub fn transmit(&mut self, world: &mut World) {
        for (to, bytes, departure) in self.sent.drain(..) {
            // Only a pacing marker has a privileged Q_Key.
            if let Some(Service::Ud { qkey: 0x8000_0000.., .. }) = service(&bytes) {
                world.count("pacing markers");
            }
            world.send_bytes([self.host, to], bytes, departure);
        }
        if std::mem::take(&mut self.has_refused) {
            world.count("sends refused by full sockets");
        }
    }

    fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_nanos((1000 * bytes / self.bytes_per_microsecond) as u64)
    }

    fn pop_if(&mut self, wanted: impl FnOnce(&Datagram) -> bool) -> Option<Datagram> {
        self.used -= charge(self.received.front().filter(|&it| wanted(it))?);
        self.received.pop_front()
    }
}

/// The engine's side of a [`Socket`].
pub struct SocketHandle {
    socket: Arc<Mutex<Socket>>,
    clock: Clock,
    batch: Vec<u8>,
}

impl SocketHandle {
    pub fn new(socket: Arc<Mutex<Socket>>, clock: Clock) -> Self {
        Self { socket, clock, batch: Vec::new() }
    }
}

impl Network for SocketHandle {
    fn receive_buffer(&self) -> usize {
        self.socket.lock().unwrap().capacity
    }

    fn sender(&self, _: usize, _: Slot) -> (usize, SocketAddr) {
        (0, flow([self.socket.lock().unwrap().host; 2]).source)
    }

    fn send(
        &mut self,
        _: usize,
        dest: SocketAddr,
        _: IpFields,
        mut bytes: &[u8],
        runs: &[Run],
    ) -> io::Result<usize> {
        let (socket, now, to) =
            (&mut *self.socket.lock().unwrap(), self.clock.now(), host_of(dest.ip()));
        for (sent, run) in runs.iter().enumerate() {
            if socket.busy_until >= now + socket.time_for(socket.capacity) {
                socket.has_refused = true;
                return if sent == 0 { Err(Errno::AGAIN.into()) } else { Ok(sent) };
            }
            for packet in bytes.split_off(..run.length).unwrap().chunks(run.segment) {
                socket.busy_until = socket.busy_until.max(now) + socket.time_for(packet.len());
                socket.sent.push((to, packet.into(), socket.busy_until));
            }
        }
        Ok(runs.len())
    }

    fn receive(&mut self, _: usize) -> Option<Batch<'_>> {
        let (socket, batch) = (&mut *self.socket.lock().unwrap(), &mut self.batch);
        let Datagram { path, bytes, .. } = socket.pop_if(|_| true)?;
        let segment = bytes.len();
        *batch = bytes;
        while socket.coalesces
            && batch.len().is_multiple_of(segment)
            && batch.len() + segment <= MAX_RUN
            && let Some(next) =
                socket.pop_if(|it| it.path == path && (1..=segment).contains(&it.bytes.len()))
        {
            batch.extend(next.bytes);
        }
        socket.unread_since = socket.received.front().map(|_| self.clock.now());
        Some(Batch::new(flow(path).source, IpFields::default(), batch, segment))
    }

    fn join(&mut self, group: SocketAddr, _: u32) -> io::Result<()> {
        panic!("no program has asked to join {group}")
    }

    fn close(&mut self, _: usize) {
        panic!("the device has failed")
    }
}
