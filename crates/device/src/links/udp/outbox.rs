//! Cutting frames into packets, and collecting those into batches for one system call each.

use std::io;

use anyverbs_control::{Counters, NetAddress, Slot, Traffic};
use anyverbs_sys::udp::{self, IpFields, MAX_BATCH, MAX_SEGMENTS, Run, Sender};
use anyverbs_transport::{Discard, Fill, Frame, Route, SendError};
use anyverbs_wire::{Flow, Gid, Header, ICRC_LEN, UDP_PORT, padding};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

/// How long a batch waits for room in the socket, before it is lost like any packet.
const SEND_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// A receiving kernel steers a coalesced flow by its first packet, and the rest must then be passed
/// on. So processes at the far end are sent to from different ports, of which each address has this many.
const SOURCE_PORTS: usize = 8;

/// What all packets of a batch have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stream {
    source_index: u8,
    dest: Gid,
    slot: Slot,
    marks: IpFields,
}

impl Stream {
    fn sender(&self) -> usize {
        usize::from(self.source_index) * SOURCE_PORTS + self.slot.index() % SOURCE_PORTS
    }
}

/// What is in the buffer.
struct Batch {
    stream: Stream,
    flow: Flow,
    length: usize,
    packets: usize,
    payload: usize,
    /// The packets of its last run, unless that can take no more.
    open: Option<u16>,
}

impl Batch {
    fn takes(&self, stream: &Stream, size: usize) -> bool {
        self.stream == *stream && self.packets < MAX_SEGMENTS && self.length + size <= MAX_BATCH
    }
}

pub(super) struct Outbox {
    /// They are all opened at once: a later thread may be in another network namespace.
    senders: Vec<Sender>,
    buffer: Vec<u8>,
    batch: Option<Batch>,
    runs: Vec<Run>,
    /// The kernel or the interface cannot segment, so each packet is a run of its own.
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
            runs: Vec::with_capacity(MAX_SEGMENTS),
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
    ) -> Result<(), SendError> {
        let &Route { dest, traffic_class, hop_limit, .. } = frame.route;
        let stream = Stream {
            source_index,
            dest,
            slot: Slot::of(frame.header.dest),
            marks: IpFields { traffic_class, hop_limit },
        };
        for (sent, segment) in frame.header.segments(frame.length, frame.mtu).enumerate() {
            let (mut headers, pad) = ([0; Header::MAX_LEN], padding(segment.payload.len()));
            let start = segment.header.encode(pad, &mut headers);
            let (end, size) =
                (start + segment.payload.len(), start + segment.payload.len() + pad + ICRC_LEN);
            if !self.batch.as_ref().is_some_and(|batch| batch.takes(&stream, size)) {
                self.flush();
            }
            let batch = self.batch.get_or_insert_with(|| {
                let sender = &self.senders[stream.sender()];
                let flow = Flow {
                    source: sender.address,
                    dest: udp::endpoint(dest.ip(), UDP_PORT, sender.interface),
                };
                Batch { stream, flow, length: 0, packets: 0, payload: 0, open: None }
            });
            let packet = &mut self.buffer[batch.length..][..size];
            packet[..start].copy_from_slice(&headers[..start]);
            fill(segment.payload.start, &mut packet[start..end])
                .map_err(|denial| SendError::Denied(denial, sent as u32))?;
            packet[end..end + pad].fill(0);
            let (id, is_full) = match batch.open.zip(self.runs.last_mut()) {
                Some((id, run)) if size <= run.segment => {
                    run.length += size;
                    (id, size == run.segment)
                }
                _ => {
                    self.runs.push(Run { length: size, segment: size });
                    (0, !self.unsegmented)
                }
            };
            batch.flow.set_icrc(id, packet);
            batch.open = is_full.then_some(id + 1);
            batch.length += size;
            batch.packets += 1;
            batch.payload += segment.payload.len();
        }
        Ok(())
    }

    pub fn corrupt_last(&mut self) {
        anyverbs_wire::corrupt_icrc(
            &mut self.buffer[..self.batch.as_ref().map_or(0, |it| it.length)],
        );
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        if self.batch.is_some() {
            self.send_runs();
        }
    }

    fn send_runs(&mut self) {
        let Some(mut batch) = self.batch.take() else { return };
        let (mut done, mut offset, mut patient, mut split) = (0, 0, true, false);
        while let Some(&first) = self.runs.get(done) {
            let (sender, bytes) = (&self.senders[batch.stream.sender()], &self.buffer[offset..]);
            let Batch { flow, stream, .. } = &batch;
            let count = match sender.send_runs(flow.dest, stream.marks, bytes, &self.runs[done..]) {
                Ok(count) => {
                    self.unsegmented |= split;
                    count
                }
                Err(error) => match Errno::from_io_error(&error) {
                    Some(Errno::AGAIN) if patient => {
                        let mut room = [PollFd::new(sender, PollFlags::OUT)];
                        let _ = rustix::event::poll(&mut room, Some(&SEND_TIMEOUT));
                        patient = false;
                        0
                    }
                    Some(Errno::IO | Errno::INVAL) if first.length > first.segment => {
                        self.split_runs(flow, done, offset);
                        split = true;
                        0
                    }
                    _ => {
                        self.lose(&mut batch, offset, first, &error);
                        split = false;
                        1
                    }
                },
            };
            offset += self.runs[done..][..count].iter().map(|run| run.length).sum::<usize>();
            done += count;
        }
        self.runs.clear();
        self.counters.add(Traffic::UdpPacketsSent, batch.packets as u64);
        self.counters.add(Traffic::UdpBytesSent, batch.payload as u64);
    }

    /// Makes a run of each packet, from the run at `position` and `offset` on.
    #[cold]
    fn split_runs(&mut self, flow: &Flow, position: usize, mut offset: usize) {
        for run in self.runs.split_off(position) {
            for packet in self.buffer[offset..][..run.length].chunks_mut(run.segment) {
                flow.set_icrc(0, packet);
                self.runs.push(Run { length: packet.len(), segment: packet.len() });
            }
            offset += run.length;
        }
    }

    /// Takes the run at `offset` out of a batch's figures, and counts it as dropped.
    #[cold]
    fn lose(&mut self, batch: &mut Batch, offset: usize, run: Run, error: &io::Error) {
        for packet in self.buffer[offset..][..run.length].chunks(run.segment) {
            let decoded = Header::decode(&packet[..packet.len() - ICRC_LEN]);
            batch.packets -= 1;
            batch.payload -= decoded.map_or(0, |(_, payload)| payload.len());
            self.counters.dropped(Discard::Undeliverable);
        }
        let cure = match Errno::from_io_error(error) {
            // A full queue or a firewall's drop is plain loss.
            Some(Errno::AGAIN | Errno::NOBUFS | Errno::PERM) => return,
            Some(Errno::MSGSIZE) => "use a smaller path MTU",
            _ => "check that the --net interface is up and has a route there",
        };
        if !std::mem::replace(&mut self.reported, true) {
            crate::report(format_args!("cannot send to {}: {error}; {cure}", batch.stream.dest));
        }
    }
}
