//! Cutting frames into packets, and collecting those into batches for one system call each.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyverbs_control::{Counters, Slot, Traffic};
use anyverbs_sys::udp;
use anyverbs_sys::udp::{IpFields, MAX_RUN, MAX_SEGMENTS, Run};
use anyverbs_transport::{Denial, Discard, Fill, Frame, Route, SendError};
use anyverbs_wire::{Flow, Gid, Header, ICRC_LEN, UDP_PORT, padding};
use rustix::io::Errno;

use crate::engine::links::udp::marker::Marker;
use crate::engine::platform::{Network, NetworkPort, Platform};

/// How soon a socket whose send buffer was full is tried again.
const RETRY: Duration = Duration::from_micros(200);
/// How long a batch waits for room in that buffer, before it is lost like any packet.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);
/// The batches that may wait. Frames are refused while any does, so only markers could pile up.
const MAX_WAITING: usize = 16;

/// What all packets of a batch have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stream {
    source_index: u8,
    dest: Gid,
    slot: Slot,
    ip_fields: IpFields,
}

/// Packets for one system call.
#[derive(Clone)]
struct Batch {
    stream: Stream,
    sender: usize,
    flow: Flow,
    length: usize,
    /// The packets and the bytes of payload that count as traffic.
    counted: (u64, u64),
    /// The packets of the last run, unless that can take no more.
    open: Option<u16>,
}

/// The part of a batch that has found no room in its socket.
struct Waiting {
    batch: Batch,
    bytes: Vec<u8>,
    runs: Vec<Run>,
    since: Option<Duration>,
}

pub(super) struct Outbox {
    buffer: Vec<u8>,
    batch: Option<Batch>,
    runs: Vec<Run>,
    /// Where the last data packet ends in `buffer`.
    data_end: usize,
    waiting: VecDeque<Waiting>,
    sending: Sending,
}

/// What is learnt from the kernel's answers.
struct Sending {
    platform: Arc<dyn Platform>,
    counters: Counters,
    /// The kernel or the interface cannot segment, so each packet is a run of its own.
    unsegmented: bool,
    /// Only the first error is reported.
    error: Option<(Gid, io::Error)>,
    has_failed: bool,
}

/// Where in the outbox a packet goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Placement {
    /// At the end of the last run, where it gets this IPv4 ID.
    OpenRun(u16),
    NewRun,
    NewBatch,
}

impl Outbox {
    pub fn new(platform: Arc<dyn Platform>, counters: Counters) -> Self {
        Self {
            buffer: vec![0; 2 * MAX_RUN],
            batch: None,
            runs: Vec::with_capacity(MAX_SEGMENTS),
            data_end: 0,
            waiting: VecDeque::new(),
            sending: Sending {
                platform,
                counters,
                unsegmented: false,
                error: None,
                has_failed: false,
            },
        }
    }

    #[inline(always)]
    pub fn is_congested(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.is_congested().then_some(RETRY)
    }

    pub fn take_error(&mut self) -> Option<(Gid, io::Error)> {
        self.sending.error.take()
    }

    /// `source_index` is a position among the port's addresses.
    pub fn add(
        &mut self,
        port: &mut NetworkPort,
        source_index: u8,
        frame: Frame<'_>,
        mut fill: impl Fill,
    ) -> Result<(), SendError> {
        let &Route { dest, traffic_class, hop_limit, .. } = frame.route;
        let (slot, ip_fields) =
            (Slot::of(frame.header.dest), IpFields { traffic_class, hop_limit });
        let stream = Stream { source_index, dest, slot, ip_fields };
        for (sent, segment) in frame.header.segments(frame.length, frame.mtu).enumerate() {
            let fill = |into: &mut [u8]| fill(segment.payload.start, into);
            let batch = self
                .add_packet(port, stream, &segment.header, segment.payload.len(), fill)
                .map_err(|denial| SendError::Denied(denial, sent as u32))?;
            batch.counted = (batch.counted.0 + 1, batch.counted.1 + segment.payload.len() as u64);
            self.data_end = batch.length;
        }
        Ok(())
    }

    /// Adds a packet of the link's own, which has no payload. It follows the stream of the packets before
    /// it, so that it shares their system call and their queue in the network.
    pub fn add_uncounted(
        &mut self,
        port: &mut NetworkPort,
        source_index: u8,
        dest: Gid,
        header: Header,
    ) {
        let ip_fields = self.batch.as_ref().map_or(IpFields::default(), |it| it.stream.ip_fields);
        let stream = Stream { source_index, dest, slot: Slot::of(header.dest), ip_fields };
        let _ = self.add_packet(port, stream, &header, 0, |_| Ok(()));
    }

    /// Where a packet of `size` bytes goes. The kernel's cost is for each run, so a batch does not end within
    /// one that could be longer.
    #[inline(always)]
    fn place(&self, stream: Stream, size: usize) -> Placement {
        let Some(batch) = self.batch.as_ref().filter(|it| it.stream == stream) else {
            return Placement::NewBatch;
        };
        let (placement, fits) = match batch.open.zip(self.runs.last()) {
            Some((id, run)) if size <= run.segment => {
                let fits = usize::from(id) < MAX_SEGMENTS && run.length + size <= MAX_RUN;
                (Placement::OpenRun(id), fits)
            }
            _ => (Placement::NewRun, self.runs.len() < MAX_SEGMENTS && batch.length <= MAX_RUN),
        };
        if fits { placement } else { Placement::NewBatch }
    }

    #[inline(always)]
    fn add_packet(
        &mut self,
        port: &mut NetworkPort,
        stream: Stream,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), Denial>,
    ) -> Result<&mut Batch, Denial> {
        let (mut headers, pad) = ([0; Header::MAX_LEN], padding(length));
        let start = header.encode(pad, &mut headers);
        let (end, size) = (start + length, start + length + pad + ICRC_LEN);
        let placement = self.place(stream, size);
        if placement == Placement::NewBatch {
            self.send(port);
        }
        let batch = self.batch.get_or_insert_with(|| {
            let address = usize::from(stream.source_index);
            let (sender, source) = port.network.sender(address, stream.slot);
            let dest = udp::endpoint(stream.dest.ip(), UDP_PORT, port.addresses[address].interface);
            Batch {
                stream,
                sender,
                flow: Flow { source, dest },
                length: 0,
                counted: (0, 0),
                open: None,
            }
        });
        let packet = &mut self.buffer[batch.length..][..size];
        packet[..start].copy_from_slice(&headers[..start]);
        fill(&mut packet[start..end])?;
        packet[end..end + pad].fill(0);
        let (id, is_full) = match (placement, self.runs.last_mut()) {
            (Placement::OpenRun(id), Some(run)) => {
                run.length += size;
                (id, size == run.segment)
            }
            _ => {
                self.runs.push(Run { length: size, segment: size });
                (0, !self.sending.unsegmented)
            }
        };
        batch.flow.set_icrc(id, packet);
        batch.open = is_full.then_some(id + 1);
        batch.length += size;
        Ok(batch)
    }

    pub fn corrupt_last(&mut self) {
        anyverbs_wire::corrupt_icrc(&mut self.buffer[..self.data_end]);
    }

    /// Sends what waits and then the batch, and says whether all has left.
    #[inline(always)]
    pub fn send(&mut self, port: &mut NetworkPort) -> bool {
        if self.is_congested() {
            self.send_waiting(port);
        }
        if self.batch.is_some() {
            self.send_new(port);
        }
        !self.is_congested()
    }

    fn send_new(&mut self, port: &mut NetworkPort) {
        let Some(mut batch) = self.batch.take() else { return };
        let bytes = &mut self.buffer[..batch.length];
        let sent = if self.waiting.is_empty() {
            self.sending.send(&mut *port.network, &mut batch, bytes, &mut self.runs)
        } else {
            0
        };
        if !self.runs.is_empty() && self.waiting.len() < MAX_WAITING {
            let (bytes, runs) = (bytes[sent..].to_vec(), self.runs.clone());
            self.waiting.push_back(Waiting { batch, bytes, runs, since: None });
        }
        self.runs.clear();
        self.data_end = 0;
    }

    #[cold]
    fn send_waiting(&mut self, port: &mut NetworkPort) {
        let now = self.sending.platform.now();
        while let Some(Waiting { batch, bytes, runs, since }) = self.waiting.front_mut() {
            let sent = self.sending.send(&mut *port.network, batch, bytes, runs);
            bytes.drain(..sent);
            if !runs.is_empty() {
                if now < *since.get_or_insert(now) + SEND_TIMEOUT {
                    return;
                }
                self.sending.lose(batch, bytes, runs);
                self.sending.count(batch);
            }
            self.waiting.pop_front();
        }
    }
}

impl Sending {
    /// Sends runs until the socket has no room, and takes them out of `runs`. Returns their bytes.
    fn send(
        &mut self,
        network: &mut dyn Network,
        batch: &mut Batch,
        bytes: &mut [u8],
        runs: &mut Vec<Run>,
    ) -> usize {
        let (mut offset, mut split) = (0, false);
        while let Some(&first) = runs.first() {
            let Batch { sender, flow, stream, .. } = *batch;
            let count =
                match network.send(sender, flow.dest, stream.ip_fields, &bytes[offset..], runs) {
                    Ok(count) => {
                        self.unsegmented |= split;
                        count
                    }
                    Err(error) => match Errno::from_io_error(&error) {
                        Some(Errno::AGAIN) => return offset,
                        Some(Errno::IO | Errno::INVAL) if first.length > first.segment => {
                            split_runs(&flow, &mut bytes[offset..], runs);
                            split = true;
                            0
                        }
                        errno => {
                            self.lose(batch, &bytes[offset..], &[first]);
                            // A full queue or a firewall's drop is plain loss.
                            let is_loss = matches!(errno, Some(Errno::NOBUFS | Errno::PERM));
                            if !is_loss && !std::mem::replace(&mut self.has_failed, true) {
                                self.error = Some((stream.dest, error));
                            }
                            split = false;
                            1
                        }
                    },
                };
            offset += runs.drain(..count).map(|run| run.length).sum::<usize>();
        }
        self.count(batch);
        offset
    }

    fn count(&self, batch: &Batch) {
        self.counters.add(Traffic::UdpPacketsSent, batch.counted.0);
        self.counters.add(Traffic::UdpBytesSent, batch.counted.1);
    }

    /// Takes the `runs` at the start of `bytes` out of a batch's figures, and counts them as dropped.
    #[cold]
    fn lose(&self, batch: &mut Batch, mut bytes: &[u8], runs: &[Run]) {
        for run in runs {
            let own;
            (own, bytes) = bytes.split_at(run.length);
            let packets =
                own.chunks(run.segment).map(|it| Header::decode(&it[..it.len() - ICRC_LEN]));
            for (_, payload) in
                packets.flatten().filter(|(header, _)| Marker::decode(header).is_none())
            {
                batch.counted = (batch.counted.0 - 1, batch.counted.1 - payload.len() as u64);
                self.counters.dropped(Discard::Undeliverable);
            }
        }
    }
}

/// Makes a run of each packet.
#[cold]
fn split_runs(flow: &Flow, mut bytes: &mut [u8], runs: &mut Vec<Run>) {
    for run in runs.split_off(0) {
        let own;
        (own, bytes) = bytes.split_at_mut(run.length);
        for packet in own.chunks_mut(run.segment) {
            flow.set_icrc(0, packet);
            runs.push(Run { length: packet.len(), segment: packet.len() });
        }
    }
}
