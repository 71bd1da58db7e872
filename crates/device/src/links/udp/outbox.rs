//! Cutting frames into packets, and collecting those into batches for one system call each.

use std::io;

use anyverbs_control::{Counters, NetAddress, Slot, Traffic};
use anyverbs_sys::udp::{self, MAX_BATCH, MAX_SEGMENTS, Marks, Sender};
use anyverbs_transport::{Discard, Fill, Frame, Route, Unsent};
use anyverbs_wire::{Flow, Gid, Header, ICRC_LEN, UDP_PORT, padding};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

/// How long a batch waits for room in the socket, before it is lost like any packet.
const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// A receiving kernel steers a coalesced flow by its first packet, and the rest must then be passed
/// on. So processes at the far end are sent to from different ports, of which each address has this many.
const SOURCE_PORTS: usize = 8;

/// What all packets of a batch have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stream {
    source_index: u8,
    dest: Gid,
    slot: Slot,
    marks: Marks,
}

impl Stream {
    fn sender(&self) -> usize {
        usize::from(self.source_index) * SOURCE_PORTS + self.slot.index() % SOURCE_PORTS
    }
}

/// Packets of one size, of which the last may be shorter.
struct Batch {
    stream: Stream,
    flow: Flow,
    segment: usize,
    length: usize,
    packets: usize,
    payload: usize,
}

impl Batch {
    fn takes(&self, stream: &Stream, size: usize) -> bool {
        let open = self.length == self.packets * self.segment && self.packets < MAX_SEGMENTS;
        open && self.stream == *stream && size <= self.segment && self.length + size <= MAX_BATCH
    }
}

pub(super) struct Outbox {
    /// They are all opened at once: a later thread may be in another network namespace.
    senders: Vec<Sender>,
    buffer: Vec<u8>,
    batch: Option<Batch>,
    /// The kernel or the interface cannot segment, so each packet takes a call.
    unsegmented: bool,
    reported: bool,
    counters: Counters,
}

impl Outbox {
    pub fn new(addresses: &[NetAddress], counters: Counters) -> io::Result<Self> {
        let senders = addresses
            .iter()
            .flat_map(|address| [address; SOURCE_PORTS])
            .map(|address| Sender::open(address.ip, address.interface));
        Ok(Self {
            senders: senders.collect::<io::Result<_>>()?,
            buffer: vec![0; MAX_BATCH],
            batch: None,
            unsegmented: false,
            reported: false,
            counters,
        })
    }

    /// `source_index` is a position among the addresses that this was made with.
    pub fn add(
        &mut self,
        source_index: u8,
        frame: Frame<'_>,
        mut fill: impl Fill,
    ) -> Result<(), Unsent> {
        let &Route { dest, traffic_class, hop_limit, .. } = frame.route;
        let stream = Stream {
            source_index,
            dest,
            slot: Slot::of(frame.header.dest),
            marks: Marks { traffic_class, hop_limit },
        };
        for (sent, segment) in frame.header.segments(frame.length, frame.mtu).enumerate() {
            let (mut headers, pad) = ([0; Header::MAX_LEN], padding(segment.payload.len()));
            let start = segment.header.encode(pad, &mut headers);
            let (end, size) =
                (start + segment.payload.len(), start + segment.payload.len() + pad + ICRC_LEN);
            if self.unsegmented
                || !self.batch.as_ref().is_some_and(|batch| batch.takes(&stream, size))
            {
                self.flush();
            }
            let batch = self.batch.get_or_insert_with(|| {
                let sender = &self.senders[stream.sender()];
                let flow = Flow {
                    source: sender.address,
                    dest: udp::endpoint(dest.ip(), UDP_PORT, sender.interface),
                };
                Batch { stream, flow, segment: size, length: 0, packets: 0, payload: 0 }
            });
            let packet = &mut self.buffer[batch.length..][..size];
            packet[..start].copy_from_slice(&headers[..start]);
            fill(segment.payload.start, &mut packet[start..end])
                .map_err(|denial| Unsent::Denied(denial, sent as u32))?;
            packet[end..end + pad].fill(0);
            batch.flow.seal(batch.packets as u16, packet);
            batch.length += size;
            batch.packets += 1;
            batch.payload += segment.payload.len();
        }
        Ok(())
    }

    pub fn spoil_last(&mut self) {
        anyverbs_wire::spoil(&mut self.buffer[..self.batch.as_ref().map_or(0, |it| it.length)]);
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        if self.batch.is_some() {
            self.send_batch();
        }
    }

    fn send_batch(&mut self) {
        let Some(batch) = self.batch.take().filter(|batch| batch.packets > 0) else { return };
        let sender = &self.senders[batch.stream.sender()];
        let send = |bytes: &[u8]| {
            let attempt = || sender.send(batch.flow.dest, batch.stream.marks, bytes, batch.segment);
            attempt().or_else(|error| match error.kind() {
                io::ErrorKind::WouldBlock => {
                    let _ = rustix::event::poll(
                        &mut [PollFd::new(sender, PollFlags::OUT)],
                        Some(&PATIENCE),
                    );
                    attempt()
                }
                _ => Err(error),
            })
        };
        let bytes = &mut self.buffer[..batch.length];
        let mut result = send(bytes);
        if batch.packets > 1
            && matches!(
                result.as_ref().err().and_then(Errno::from_io_error),
                Some(Errno::IO | Errno::INVAL)
            )
        {
            result = bytes.chunks_mut(batch.segment).try_for_each(|packet| {
                batch.flow.seal(0, packet);
                send(packet)
            });
            self.unsegmented = result.is_ok();
        }
        match result {
            Ok(()) => {
                self.counters.add(Traffic::UdpPacketsSent, batch.packets as u64);
                self.counters.add(Traffic::UdpBytesSent, batch.payload as u64);
            }
            Err(error) => self.lose(&batch.stream, batch.packets, &error),
        }
    }

    #[cold]
    fn lose(&mut self, stream: &Stream, packets: usize, error: &io::Error) {
        (0..packets).for_each(|_| self.counters.dropped(Discard::Undeliverable));
        let cure = match Errno::from_io_error(error) {
            // A full queue or a firewall's drop is plain loss.
            Some(Errno::AGAIN | Errno::NOBUFS | Errno::PERM) => return,
            Some(Errno::MSGSIZE) => "use a smaller path MTU",
            _ => "check that the --net interface is up and has a route there",
        };
        if !std::mem::replace(&mut self.reported, true) {
            crate::report(format_args!("cannot send to {}: {error}; {cure}", stream.dest));
        }
    }
}
