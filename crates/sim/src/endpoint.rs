//! One of the product's queue pairs, between the simulated memory and the simulated wire.

use std::collections::VecDeque;
use std::time::Duration;

use anyverbs_transport::*;
use anyverbs_wire::{AtomicOp, Header, Mtu, Psn, Qpn, Rkey};

use crate::memory::Memory;
use crate::world::World;

pub const RETRIES: u8 = 7;
pub const MAX_SGES: u32 = 3;
pub const MAX_INLINE: u32 = 64;
const RECEIVES: u32 = 256;

/// What the two endpoints of a connection have in common.
#[derive(Clone, Copy)]
pub struct PairConfig {
    pub kind: QpType,
    pub hosts: [usize; 2],
    pub sends: u32,
    /// Receives come from an SRQ.
    pub shared: bool,
}

pub struct Endpoint {
    pub qp: Qp,
    /// This endpoint's host, and its peer's.
    pub path: [usize; 2],
    peer: Qpn,
    limits: PathLimits,
    shared: Option<ReceiveQueue>,
    completions: VecDeque<Completion>,
}

struct Device<'a> {
    memory: &'a mut Memory,
    shared: &'a mut Option<ReceiveQueue>,
    completions: &'a mut VecDeque<Completion>,
}

impl Host for Device<'_> {
    fn check(&self, place: MemoryRange) -> Result<(), Denial> {
        self.memory.range(place).map(drop)
    }
    fn read(&self, place: MemoryRange, into: &mut [u8]) -> Result<(), Denial> {
        self.memory.read(place).map(|bytes| into.copy_from_slice(bytes))
    }
    fn write(&mut self, place: MemoryRange, from: &[u8]) -> Result<(), Denial> {
        self.memory.write(place, from)
    }
    fn update(&mut self, place: MemoryRange, op: AtomicOp) -> Result<u64, Denial> {
        self.memory.update(place, op)
    }
    fn bind(&mut self, _: PdId, bind: &Bind) -> Result<(), Denial> {
        panic!("nobody asked for {bind:?}")
    }
    fn invalidate(&mut self, _: PdId, _: Rkey) -> Result<(), Denial> {
        Ok(())
    }
    fn xrc_srq_pd(&self, _: u32) -> Option<PdId> {
        self.shared.as_ref().map(ReceiveQueue::pd)
    }
    fn take_from_srq(&mut self, _: Option<u32>, into: &mut Receive) -> bool {
        self.shared.as_mut().is_some_and(|queue| queue.take(into))
    }
    fn complete(&mut self, completion: Completion) {
        self.completions.push_back(completion);
    }
    fn event(&mut self, _: Event) {}
}

/// A link with room for a few frames. Without a congestion window it does not segment them, like shared
/// memory.
struct SimLink {
    limits: PathLimits,
    free_frames: usize,
    packets: Vec<(Header, Vec<u8>, u32)>,
}

impl Link for SimLink {
    fn path(&self, _: &Route) -> PathLimits {
        self.limits
    }

    fn send(&mut self, frame: Frame<'_>, mut fill: impl Fill) -> Result<(), SendError> {
        self.free_frames = self.free_frames.checked_sub(1).ok_or(SendError::Blocked)?;
        let mut payload = vec![0; frame.length];
        fill(0, &mut payload).map_err(|denial| SendError::Denied(denial, 0))?;
        match self.limits.window {
            None => self.packets.push((frame.header, payload, frame.mtu.bytes())),
            Some(_) => self.packets.extend(
                (frame.header.segments(frame.length, frame.mtu))
                    .map(|part| (part.header, payload[part.payload].to_vec(), u32::MAX)),
            ),
        }
        Ok(())
    }
}

impl Endpoint {
    /// Two connected endpoints in RTS. The seed chooses their attributes, and often puts the PSNs just
    /// before the wrap.
    pub fn pair(world: &mut World, config: PairConfig) -> [Self; 2] {
        let numbers = [world.new_qp_number(), world.new_qp_number()];
        let rng = &mut world.rng;
        let psns = [(); 2].map(|()| if rng.bool() { !rng.u32(..100) } else { rng.u32(..) });
        let (mtu, reads) = (Mtu::from_code(rng.u8(1..=5)).unwrap(), rng.u8(1..6));
        let window = (rng.u8(..4) > 0).then(|| 1 << rng.u8(12..19));
        let limits = PathLimits { window, ..PathLimits::lossless(1 << rng.u8(12..17)) };
        [0, 1].map(|side| {
            let kind = if (config.kind, side) == (QpType::XrcSend, 1) {
                QpType::XrcReceive
            } else {
                config.kind
            };
            let path = [config.hosts[side], config.hosts[1 - side]];
            let domain = PdId(path[0] as u32);
            let capacity = QpCap {
                sends: config.sends,
                receives: RECEIVES,
                send_sges: MAX_SGES,
                receive_sges: MAX_SGES,
                inline: MAX_INLINE,
            };
            let mut end = Self {
                qp: Qp::new(numbers[side], kind, domain, &capacity, config.shared, false, mtu),
                path,
                peer: numbers[1 - side],
                limits,
                shared: config.shared.then(|| ReceiveQueue::new(domain, RECEIVES, MAX_SGES)),
                completions: VecDeque::new(),
            };
            end.bring_up(world, [psns[side], psns[1 - side]].map(Psn::new), reads);
            end
        })
    }

    fn bring_up(&mut self, world: &mut World, [own, peers]: [Psn; 2], reads: u8) {
        let (kind, none) = (self.qp.qp_type(), QpAttr::default());
        let (connected, reliable) = (kind != QpType::Ud, kind.is_reliable());
        let init = QpAttr {
            port: Some(1),
            pkey_index: Some(0),
            access: connected.then_some(Access::REMOTE),
            qkey: (!connected).then_some(1),
            ..none
        };
        let rtr = QpAttr {
            route: connected.then(Route::default),
            mtu: connected.then_some(self.qp.attributes().mtu),
            dest: connected.then_some(self.peer),
            rq_psn: connected.then_some(peers),
            max_dest_rd_atomic: reliable.then_some(reads),
            min_rnr_timer: reliable.then_some(world.rng.u8(10..20)),
            ..none
        };
        let rts = QpAttr {
            sq_psn: Some(own),
            timeout: reliable.then_some(world.rng.u8(12..15)),
            retry_cnt: reliable.then_some(RETRIES),
            rnr_retry: reliable.then_some(7),
            max_rd_atomic: reliable.then_some(reads),
            ..none
        };
        for (state, changes) in [(State::Init, init), (State::Rtr, rtr), (State::Rts, rts)] {
            self.modify(world, QpAttr { state: Some(state), ..changes });
        }
    }

    fn parts<'a>(&'a mut self, memory: &'a mut Memory) -> (&'a mut Qp, Device<'a>) {
        (
            &mut self.qp,
            Device { memory, shared: &mut self.shared, completions: &mut self.completions },
        )
    }

    fn modify(&mut self, world: &mut World, changes: QpAttr) {
        let (qp, mut device) = self.parts(&mut world.memory);
        qp.modify(&changes, &mut device).unwrap();
    }

    pub fn move_to(&mut self, world: &mut World, state: State) {
        self.modify(world, QpAttr { state: Some(state), ..QpAttr::default() });
    }

    pub fn has_failed(&self) -> bool {
        self.qp.state() == State::Error
    }

    pub fn post(
        &mut self,
        world: &mut World,
        id: u64,
        operation: Operation,
        data: Data<'_>,
        flags: SendFlags,
    ) {
        world.trace(format_args!("QP {} posts {id}: {operation:?} {flags:?}", self.qp.number()));
        let route = Route::default();
        let destination = match self.qp.qp_type() {
            QpType::Ud => Destination::Datagram { route: &route, qp: self.peer, qkey: 1 },
            QpType::XrcSend => Destination::Shared(1),
            _ => Destination::Peer,
        };
        let (qp, mut device) = self.parts(&mut world.memory);
        qp.post_send(&Request { id, operation, data, destination, flags }, &mut device).unwrap();
    }

    pub fn post_receive(&mut self, world: &mut World, id: u64, list: &[Sge]) {
        let (qp, mut device) = self.parts(&mut world.memory);
        match device.shared {
            Some(shared) => shared.post(id, list).unwrap(),
            None => qp.post_receive(id, list, &mut device).unwrap(),
        }
    }

    /// The receives that are still in the endpoint's SRQ.
    pub fn shared_receives(&self) -> usize {
        self.shared.as_ref().map_or(0, |queue| queue.posted() as usize)
    }

    /// Passes a packet to the QP and returns the result, or `None` if the packet is for another QP.
    pub fn take(&mut self, world: &mut World, packet: &Packet<'_>) -> Option<Result<(), Discard>> {
        let (qp, mut device) = self.parts(&mut world.memory);
        (packet.header.dest == qp.number()).then(|| qp.receive(packet, &mut device))
    }

    pub fn poll(&mut self, world: &World) -> Option<Completion> {
        let completion @ Completion { id, opcode: work, failure, .. } =
            self.completions.pop_front()?;
        world.trace(format_args!("QP {} completes {id}: {work:?} {failure:?}", self.qp.number()));
        self.qp.free_sends(completion.frees);
        Some(completion)
    }

    /// Runs the QP's timer, transmits what it can, and schedules the next wake-up.
    pub fn drive(&mut self, world: &mut World) {
        let (now, path, limits) = (world.now, self.path, self.limits);
        let mut link = SimLink { limits, free_frames: world.rng.usize(..20), packets: Vec::new() };
        let (qp, mut device) = self.parts(&mut world.memory);
        qp.tick(now, |_| false, &mut device);
        let blocked = qp.transmit(&mut device, &mut link).is_err();
        let deadline = qp.deadline(now, limits.window.is_some());
        for (header, payload, unit) in link.packets {
            world.send(path, header, &payload, unit);
        }
        let busy = blocked || !self.completions.is_empty();
        world.wake(path[0], if busy { Some(now + Duration::from_micros(2)) } else { deadline });
    }
}
