//! The tap wraps the links when packets are to be captured, impaired, held back or cut off.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyverbs_control::admin::NetworkPartition;
use anyverbs_control::stats_page::ProcessFlag;
use anyverbs_control::{Counters, Slot};
use anyverbs_transport::{Discard, Fill, Frame, Packet, Route, SendError};
use anyverbs_wire::{Gid, Grh, Header, Mtu};

use crate::engine::chaos::pauses::Held;
use crate::engine::links::fault_queue::{DrainScope, FaultQueue, QueuedPacket};
use crate::engine::links::raw::RawLinks;
use crate::engine::links::tag;
use crate::engine::platform::{PacketCapture, Platform};
use crate::settings::faults::Impairment;

/// How soon a packet is offered again to a link that had no room for it.
const RETRY: Duration = Duration::from_micros(200);
/// Packets that wait for such links. Past this they are lost, as a switch would lose them.
const MAX_WAITING: usize = 4096;

/// What a tap is to do from the start.
#[derive(Clone, Default)]
pub struct TapOptions {
    pub capture: Option<Arc<dyn PacketCapture>>,
    pub impairment: Impairment,
    /// Whether the endpoint takes the freedoms of `--chaos`.
    pub chaos: bool,
    /// Chooses the packets that are impaired, and the delays of `chaos`.
    pub seed: u64,
}

pub struct Tap {
    counters: Counters,
    platform: Arc<dyn Platform>,
    /// Why the port is down, if it is.
    port_down: Option<&'static str>,
    partitions: Vec<NetworkPartition>,
    capture: Option<Arc<dyn PacketCapture>>,
    capture_error: Option<io::Error>,
    /// Frames that were recorded and then found no room, so that their next try is not recorded.
    recorded: VecDeque<Header>,
    payload: Vec<u8>,
    faults: Option<FaultQueue>,
    /// Packets that have left the fault queue and found no room.
    waiting: VecDeque<QueuedPacket>,
    /// With `--chaos`, what the QP whose turn it is may not send.
    held: Option<Held>,
}

impl Tap {
    pub(crate) fn new(
        options: TapOptions,
        platform: Arc<dyn Platform>,
        counters: Counters,
    ) -> Box<Self> {
        let TapOptions { capture, impairment, chaos, seed } = options;
        let faults =
            (impairment != Impairment::default()).then(|| FaultQueue::new(impairment, seed));
        let Counters { stats_page, slot, .. } = &counters;
        stats_page.capture_id(slot.0).store(capture.as_ref().map_or(0, |it| it.id()), Relaxed);
        stats_page.set_flag(ProcessFlag::Lossy, slot.0, faults.is_some());
        let (port_down, partitions, capture_error, recorded, payload, waiting) = Default::default();
        Box::new(Self {
            counters,
            platform,
            port_down,
            partitions,
            capture,
            capture_error,
            recorded,
            payload,
            faults,
            waiting,
            held: chaos.then(Held::default),
        })
    }

    #[inline(always)]
    pub(crate) fn is_lossy(&self) -> bool {
        self.faults.is_some()
    }

    /// Whether it lets every packet pass, and records none.
    pub(crate) fn is_idle(&self) -> bool {
        let cuts_nothing = self.port_down.is_none() && self.partitions.is_empty();
        cuts_nothing && self.capture.is_none() && self.faults.is_none() && self.held.is_none()
    }

    pub(crate) fn hold(&mut self, held: Held) {
        self.held = Some(held);
    }

    pub(crate) fn port_down(&self) -> Option<&'static str> {
        self.port_down
    }

    pub(crate) fn set_port_down(&mut self, cause: Option<&'static str>) {
        self.port_down = cause;
    }

    pub(crate) fn partitions(&self) -> &[NetworkPartition] {
        &self.partitions
    }

    pub(crate) fn set_partitions(&mut self, partitions: Vec<NetworkPartition>) {
        self.partitions = partitions;
    }

    pub(crate) fn take_error(&mut self) -> Option<io::Error> {
        self.capture_error.take()
    }

    fn record(&mut self, ip: Grh, frame: (Header, Mtu), payload: &[u8], corrupted: bool) {
        if let Some(Err(error)) =
            self.capture.as_ref().map(|it| it.record(ip, frame, payload, corrupted))
        {
            self.capture_error = Some(error);
        }
    }

    fn is_cut(&self, source: Gid, dest: Gid) -> bool {
        self.port_down.is_some()
            || self.partitions.contains(&NetworkPartition::between(source.ip(), dest.ip()))
    }

    /// Why the tap loses the packets along a route, if it does.
    pub fn injected_fault(&self, route: &Route) -> Option<&'static str> {
        match self.is_cut(route.source, route.dest) {
            true => self.port_down.or(Some("`anyverbs fault` has cut the path")),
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
        let now = self.platform.now();
        let is_response = frame.header.body.is_response();
        let is_held =
            self.held.is_some_and(|it| if is_response { it.responses } else { it.requests });
        if is_held || self.faults.as_ref().is_some_and(|faults| faults.is_full(now)) {
            return Err(SendError::Blocked);
        }
        let mut payload = std::mem::take(&mut self.payload);
        payload.resize(frame.length, 0);
        fill(0, &mut payload).map_err(|denial| SendError::Denied(denial, 0))?;
        let sent = match &mut self.faults {
            None => self.forward(raw, frame, &payload, false),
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
        sent
    }

    /// Records a frame before it is sent, so that its answer cannot come first in the file.
    fn forward(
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
        match earlier {
            Some(at) => drop(self.recorded.remove(at)),
            None => self.record(tag::grh(&frame), (header, mtu), payload, corrupted),
        }
        // Shared memory has no CRC that the receiver could find wrong.
        if corrupted && route.local {
            self.counters.dropped(Discard::BadIcrc);
            return Ok(());
        }
        let sent = raw.send(frame, anyverbs_transport::fill_from(payload));
        match sent {
            Ok(()) if corrupted => raw.udp_mut().corrupt_last(),
            Err(_) if self.capture.is_some() => {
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
        let (now, mut due) = (self.platform.now(), std::mem::take(&mut self.waiting));
        due.extend(std::iter::from_fn(|| faults.take(now)));
        due.extend(faults.drain(scope));
        let (before, mut full) = (due.len(), [false; 256]);
        due.retain(|QueuedPacket { header, route, mtu, payload, corrupted }| {
            let frame = Frame { header: *header, route, length: payload.len(), mtu: *mtu };
            let full = &mut full[Slot::of(header.dest).index()];
            *full = *full || self.forward(raw, frame, payload, *corrupted).is_err();
            *full
        });
        (MAX_WAITING..due.len()).for_each(|_| self.counters.dropped(Discard::Undeliverable));
        due.truncate(MAX_WAITING);
        self.waiting = due;
        self.waiting.len() < before
    }

    /// How long [`release`](Self::release) has nothing to do.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        let now = self.platform.now();
        let faults = self.faults.as_ref()?.deadline(now).map(|due| due.saturating_sub(now));
        faults.into_iter().chain((!self.waiting.is_empty()).then_some(RETRY)).min()
    }

    /// Drops or captures a packet that has come along `route` from `peer`, which is known if local. A
    /// sender that records in the same file has captured it already.
    pub(crate) fn admit(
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
        if !recorded {
            let mtu = (1..=5).filter_map(Mtu::from_code).find(|mtu| mtu.bytes() == packet.unit);
            self.record(ip, (packet.header, mtu.unwrap_or(Mtu::B4096)), packet.payload, false);
        }
        Ok(())
    }
}
