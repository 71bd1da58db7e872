//! What stands between queue pairs and the links when packets are to be recorded, harmed or cut off.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyverbs_control::admin::NetworkPartition;
use anyverbs_control::capture::Capture;
use anyverbs_control::{Counters, Slot};
use anyverbs_sys::stats_page::ProcessFlag;
use anyverbs_transport::{Discard, Fill, Frame, Packet, Route, SendError};
use anyverbs_wire::{Gid, Grh, Header, Mtu};

use super::RawLinks;
use super::history::{Direction, PacketHistory};
use super::impairment::{DrainScope, FaultQueue, QueuedPacket};
use crate::DebugOptions;
use crate::settings::Impairment;

/// How soon a packet is offered again to a link that had no room for it.
const RETRY: Duration = Duration::from_micros(200);
/// Packets that wait for such links. Past this they are lost, as a switch would lose them.
const MAX_WAITING: usize = 4096;

/// A capture, and its name for the one message that says it has failed.
pub(crate) struct Recorder(pub Capture, PathBuf);

impl Recorder {
    /// A file that cannot be opened is reported, and the program goes on without.
    pub fn open(debug: &DebugOptions) -> Option<Self> {
        let path = debug.pcap.clone()?;
        Capture::open(&path)
            .inspect_err(|error| Self::complain(&path, error))
            .ok()
            .map(|it| Self(it, path))
    }

    fn complain(path: &std::path::Path, error: &std::io::Error) {
        crate::logging::warn(format_args!(
            "the capture stops here, since {path:?} cannot be written: {error}"
        ));
    }

    pub fn write(&mut self, write: impl FnOnce(&mut Capture) -> std::io::Result<()>) {
        write(&mut self.0).unwrap_or_else(|error| Self::complain(&self.1, &error));
    }
}

pub(crate) struct Tap {
    counters: Counters,
    epoch: Instant,
    pub down: bool,
    pub partitions: Vec<NetworkPartition>,
    pub history: Option<PacketHistory>,
    pub recorder: Option<Recorder>,
    /// Frames that were recorded and then found no room, so that their next try is not.
    recorded: VecDeque<Header>,
    payload: Vec<u8>,
    faults: Option<FaultQueue>,
    /// Packets that have left the line and found no room.
    waiting: VecDeque<QueuedPacket>,
}

impl Tap {
    pub fn new(counters: Counters, debug: &DebugOptions) -> Box<Self> {
        let (recorder, impairment) = (Recorder::open(debug), debug.faults.packets);
        let faults = (impairment != Impairment::default())
            .then(|| FaultQueue::new(impairment, debug.seed.unwrap_or(0)));
        let name = recorder.as_ref().map_or(0, |recorder| recorder.0.id());
        counters.stats_page.capture_id(counters.slot.0).store(name, Relaxed);
        counters.stats_page.set_flag(ProcessFlag::Lossy, counters.slot.0, faults.is_some());
        let (down, partitions, recorded, payload, waiting) = Default::default();
        let (epoch, history) = (Instant::now(), debug.explain.then(PacketHistory::default));
        Box::new(Self {
            counters,
            epoch,
            down,
            partitions,
            history,
            recorder,
            recorded,
            payload,
            faults,
            waiting,
        })
    }

    pub fn is_lossy(&self) -> bool {
        self.faults.is_some()
    }

    fn is_cut(&self, source: Gid, dest: Gid) -> bool {
        self.down || self.partitions.contains(&NetworkPartition::between(source.ip(), dest.ip()))
    }

    /// What has been done on purpose to the packets along a route.
    pub fn injected_fault(&self, route: &Route) -> Option<&'static str> {
        match self.is_cut(route.source, route.dest) {
            true if self.down => Some("`anyverbs fault` has taken the port down"),
            true => Some("`anyverbs fault` has cut the path"),
            false => self.is_lossy().then_some("--fault loses or delays its packets"),
        }
    }

    #[inline(never)]
    pub(super) fn send(
        &mut self,
        raw: &mut RawLinks,
        frame: Frame<'_>,
        mut fill: impl Fill,
    ) -> Result<(), SendError> {
        let now = self.epoch.elapsed();
        if self.faults.as_ref().is_some_and(|faults| faults.is_full(now)) {
            return Err(SendError::Blocked);
        }
        let mut payload = std::mem::take(&mut self.payload);
        payload.resize(frame.length, 0);
        fill(0, &mut payload).map_err(|denial| SendError::Denied(denial, 0))?;
        let sent = match &mut self.faults {
            None => self.pass_on(raw, frame, &payload, false),
            Some(faults) => {
                for segment in frame.header.segments(frame.length, frame.mtu) {
                    let (header, payload) = (segment.header, payload[segment.payload].to_vec());
                    if faults.add(
                        now,
                        QueuedPacket {
                            header,
                            route: *frame.route,
                            mtu: frame.mtu,
                            payload,
                            corrupted: false,
                        },
                    ) {
                        self.counters.dropped(Discard::ByFault);
                    }
                }
                self.release(raw, DrainScope::None);
                Ok(())
            }
        };
        self.payload = payload;
        if let Some(history) = self.history.as_mut().filter(|_| sent.is_ok()) {
            history.add(Direction::Sent, &frame.header, frame.length);
        }
        sent
    }

    /// Records a frame before it is sent, so that its answer cannot come first in the file.
    fn pass_on(
        &mut self,
        raw: &mut RawLinks,
        frame: Frame<'_>,
        payload: &[u8],
        corrupted: bool,
    ) -> Result<(), SendError> {
        let Frame { header, route, mtu, .. } = frame;
        if self.is_cut(route.source, route.dest) {
            self.counters.dropped(Discard::PathDown);
            return Ok(());
        }
        let earlier = self.recorded.iter().position(|recorded| *recorded == header);
        match (earlier, &mut self.recorder) {
            (Some(at), _) => drop(self.recorded.remove(at)),
            (None, Some(recorder)) => {
                recorder.write(|it| {
                    it.frame(super::tag::grh(&frame), (header, mtu), payload, corrupted)
                });
            }
            (None, None) => {}
        }
        // Shared memory has no CRC that the receiver could find wrong.
        if corrupted && route.local {
            self.counters.dropped(Discard::BadIcrc);
            return Ok(());
        }
        let sent = raw.send(frame, |at, into: &mut [u8]| {
            into.copy_from_slice(&payload[at..][..into.len()]);
            Ok(())
        });
        match sent {
            Ok(()) if corrupted => raw.udp.corrupt_last(),
            Err(_) if self.recorder.is_some() => {
                self.recorded.push_front(header);
                self.recorded.truncate(MAX_WAITING);
            }
            _ => {}
        }
        sent
    }

    /// Sends the packets whose time has come, and those that are in `scope`, and says whether any left.
    pub(super) fn release(&mut self, raw: &mut RawLinks, scope: DrainScope) -> bool {
        let Some(faults) = &mut self.faults else { return false };
        let (now, mut due) = (self.epoch.elapsed(), std::mem::take(&mut self.waiting));
        due.extend(std::iter::from_fn(|| faults.take(now)));
        due.extend(faults.drain(scope));
        let (before, mut full) = (due.len(), [false; 256]);
        due.retain(|QueuedPacket { header, route, mtu, payload, corrupted }| {
            let frame = Frame { header: *header, route, length: payload.len(), mtu: *mtu };
            let full = &mut full[Slot::of(header.dest).index()];
            *full = *full || self.pass_on(raw, frame, payload, *corrupted).is_err();
            *full
        });
        (MAX_WAITING..due.len()).for_each(|_| self.counters.dropped(Discard::Undeliverable));
        due.truncate(MAX_WAITING);
        self.waiting = due;
        self.waiting.len() < before
    }

    /// How long [`release`](Self::release) has nothing to do.
    pub fn timeout(&self) -> Option<Duration> {
        let now = self.epoch.elapsed();
        let faults = self.faults.as_ref()?.deadline(now).map(|due| due.saturating_sub(now));
        faults.into_iter().chain((!self.waiting.is_empty()).then_some(RETRY)).min()
    }

    /// Takes note of a packet that has come along `route` from `peer`, which is known if local.
    pub fn admit(
        &mut self,
        packet: &Packet<'_>,
        route: &Route,
        peer: Option<Slot>,
    ) -> Result<(), Discard> {
        let ip = packet.grh.copied().unwrap_or(Grh {
            source: route.dest,
            dest: route.source,
            ..Grh::default()
        });
        if self.is_cut(ip.source, ip.dest) {
            return Err(Discard::PathDown);
        }
        let file = |slot: Slot| self.counters.stats_page.capture_id(slot.0).load(Relaxed);
        let recorded = peer.is_some_and(|peer| file(peer) == file(self.counters.slot));
        if let Some(recorder) = self.recorder.as_mut().filter(|_| !recorded) {
            let mtu = (1..=5).filter_map(Mtu::from_code).find(|mtu| mtu.bytes() == packet.unit);
            recorder.write(|it| {
                it.frame(ip, (packet.header, mtu.unwrap_or(Mtu::B4096)), packet.payload, false)
            });
        }
        self.history
            .iter_mut()
            .for_each(|it| it.add(Direction::Received, &packet.header, packet.payload.len()));
        Ok(())
    }
}
