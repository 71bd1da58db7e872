//! One of the product's queue pairs, between the simulated memory and the simulated wire.

use std::collections::VecDeque;
use std::time::Duration;

use anyverbs_transport::*;
use anyverbs_wire::{AtomicOp, Header, Mtu, Psn, Qpn, Rkey};

use crate::memory::Memory;
use crate::world::World;

pub const RETRIES: u8 = 7;
pub const MOST_SGES: u32 = 3;
pub const MOST_INLINE: u32 = 64;
const RECEIVES: u32 = 256;

/// What the two ends of a connection have in common.
#[derive(Clone, Copy)]
pub struct Plan {
    pub kind: Kind,
    pub hosts: [usize; 2],
    pub sends: u32,
    /// Receives come from a shared queue.
    pub shared: bool,
}

pub struct End {
    pub qp: Qp,
    /// Its host, and its peer's.
    pub way: [usize; 2],
    peer: Qpn,
    carriage: Carriage,
    shared: Option<ReceiveQueue>,
    completions: VecDeque<Completion>,
}

struct Device<'a> {
    memory: &'a mut Memory,
    shared: &'a mut Option<ReceiveQueue>,
    completions: &'a mut VecDeque<Completion>,
}

impl Host for Device<'_> {
    fn check(&self, place: Place) -> Result<(), Denial> {
        self.memory.range(place).map(drop)
    }
    fn read(&self, place: Place, into: &mut [u8]) -> Result<(), Denial> {
        self.memory.read(place).map(|bytes| into.copy_from_slice(bytes))
    }
    fn write(&mut self, place: Place, from: &[u8]) -> Result<(), Denial> {
        self.memory.write(place, from)
    }
    fn update(&mut self, place: Place, op: AtomicOp) -> Result<u64, Denial> {
        self.memory.update(place, op)
    }
    fn bind(&mut self, _: Domain, bind: &Bind) -> Result<(), Denial> {
        panic!("nobody asked for {bind:?}")
    }
    fn invalidate(&mut self, _: Domain, _: Rkey) -> Result<(), Denial> {
        Ok(())
    }
    fn shared_domain(&self, _: u32) -> Option<Domain> {
        self.shared.as_ref().map(ReceiveQueue::domain)
    }
    fn take_shared(&mut self, _: Option<u32>, into: &mut Receive) -> bool {
        self.shared.as_mut().is_some_and(|queue| queue.take(into))
    }
    fn complete(&mut self, completion: Completion) {
        self.completions.push_back(completion);
    }
    fn event(&mut self, _: Event) {}
}

/// A link with room for a few frames. Without a window it keeps them whole, as shared memory does.
struct Outbox {
    carriage: Carriage,
    room: usize,
    packets: Vec<(Header, Vec<u8>, u32)>,
}

impl Link for Outbox {
    fn carriage(&self, _: &Route) -> Carriage {
        self.carriage
    }

    fn send(&mut self, frame: Frame<'_>, mut fill: impl Fill) -> Result<(), Unsent> {
        self.room = self.room.checked_sub(1).ok_or(Unsent::Blocked)?;
        let mut payload = vec![0; frame.length];
        fill(0, &mut payload).map_err(|denial| Unsent::Denied(denial, 0))?;
        match self.carriage.window {
            None => self.packets.push((frame.header, payload, frame.mtu.bytes())),
            Some(_) => self.packets.extend(
                (frame.header.segments(frame.length, frame.mtu))
                    .map(|part| (part.header, payload[part.payload].to_vec(), u32::MAX)),
            ),
        }
        Ok(())
    }
}

impl End {
    /// Two ends in RTS. The seed chooses the rest, and often puts the PSNs just before the wrap.
    pub fn pair(world: &mut World, plan: Plan) -> [Self; 2] {
        let numbers = [world.new_qp_number(), world.new_qp_number()];
        let rng = &mut world.rng;
        let psns = [(); 2].map(|()| if rng.bool() { !rng.u32(..100) } else { rng.u32(..) });
        let (mtu, reads) = (Mtu::from_code(rng.u8(1..=5)).unwrap(), rng.u8(1..6));
        let window = (rng.u8(..4) > 0).then(|| 1 << rng.u8(12..19));
        let carriage = Carriage { frame: 1 << rng.u8(12..17), window };
        [0, 1].map(|side| {
            let kind =
                if (plan.kind, side) == (Kind::XrcSend, 1) { Kind::XrcReceive } else { plan.kind };
            let way = [plan.hosts[side], plan.hosts[1 - side]];
            let domain = Domain(way[0] as u32);
            let capacity = Capacity {
                sends: plan.sends,
                receives: RECEIVES,
                send_sges: MOST_SGES,
                receive_sges: MOST_SGES,
                inline: MOST_INLINE,
            };
            let mut end = Self {
                qp: Qp::new(numbers[side], kind, domain, &capacity, plan.shared, false, mtu),
                way,
                peer: numbers[1 - side],
                carriage,
                shared: plan.shared.then(|| ReceiveQueue::new(domain, RECEIVES, MOST_SGES)),
                completions: VecDeque::new(),
            };
            end.bring_up(world, [psns[side], psns[1 - side]].map(Psn::new), reads);
            end
        })
    }

    fn bring_up(&mut self, world: &mut World, [own, peers]: [Psn; 2], reads: u8) {
        let (kind, none) = (self.qp.kind(), Changes::default());
        let (connected, reliable) = (kind != Kind::Ud, kind.is_reliable());
        let init = Changes {
            port: Some(1),
            pkey_index: Some(0),
            access: connected.then_some(Access::REMOTE),
            qkey: (!connected).then_some(1),
            ..none
        };
        let rtr = Changes {
            route: connected.then(Route::default),
            mtu: connected.then_some(self.qp.attributes().mtu),
            dest: connected.then_some(self.peer),
            receive_psn: connected.then_some(peers),
            reads_in: reliable.then_some(reads),
            rnr_timer: reliable.then_some(world.rng.u8(10..20)),
            ..none
        };
        let rts = Changes {
            send_psn: Some(own),
            timeout: reliable.then_some(world.rng.u8(12..15)),
            retries: reliable.then_some(RETRIES),
            rnr_retries: reliable.then_some(7),
            reads_out: reliable.then_some(reads),
            ..none
        };
        for (state, changes) in [(State::Init, init), (State::Rtr, rtr), (State::Rts, rts)] {
            self.modify(world, Changes { state: Some(state), ..changes });
        }
    }

    fn parts<'a>(&'a mut self, memory: &'a mut Memory) -> (&'a mut Qp, Device<'a>) {
        (
            &mut self.qp,
            Device { memory, shared: &mut self.shared, completions: &mut self.completions },
        )
    }

    fn modify(&mut self, world: &mut World, changes: Changes) {
        let (qp, mut device) = self.parts(&mut world.memory);
        qp.modify(&changes, &mut device).unwrap();
    }

    pub fn move_to(&mut self, world: &mut World, state: State) {
        self.modify(world, Changes { state: Some(state), ..Changes::default() });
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
        world.note(format_args!("QP {} posts {id}: {operation:?} {flags:?}", self.qp.number()));
        let route = Route::default();
        let destination = match self.qp.kind() {
            Kind::Ud => Destination::Datagram { route: &route, qp: self.peer, qkey: 1 },
            Kind::XrcSend => Destination::Shared(1),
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

    /// The receives that are still in its shared queue.
    pub fn shared_receives(&self) -> usize {
        self.shared.as_ref().map_or(0, |queue| queue.held() as usize)
    }

    /// Takes a packet if it is for this end, and then says what became of it.
    pub fn take(&mut self, world: &mut World, packet: &Packet<'_>) -> Option<Result<(), Discard>> {
        let (qp, mut device) = self.parts(&mut world.memory);
        (packet.header.dest == qp.number()).then(|| qp.receive(packet, &mut device))
    }

    pub fn poll(&mut self, world: &World) -> Option<Completion> {
        let completion @ Completion { id, work, failure, .. } = self.completions.pop_front()?;
        world.note(format_args!("QP {} completes {id}: {work:?} {failure:?}", self.qp.number()));
        self.qp.free_sends(completion.frees);
        Some(completion)
    }

    /// Keeps the timer and sends what can go.
    pub fn drive(&mut self, world: &mut World) {
        let (now, carriage, way) = (world.now, self.carriage, self.way);
        let mut outbox = Outbox { carriage, room: world.rng.usize(..20), packets: Vec::new() };
        let (qp, mut device) = self.parts(&mut world.memory);
        qp.tick(now, |_| false, &mut device);
        let blocked = qp.transmit(&mut device, &mut outbox).is_err();
        let deadline = qp.deadline(now, carriage.window.is_some());
        for (header, payload, unit) in outbox.packets {
            world.send(way, header, &payload, unit);
        }
        let busy = blocked || !self.completions.is_empty();
        world.wake(way[0], if busy { Some(now + Duration::from_micros(2)) } else { deadline });
    }
}
