//! Two queue pairs on a virtual clock, joined by a link that can misbehave.

use std::sync::LazyLock;
use std::time::Duration;

use anyverbs_transport::*;
use anyverbs_wire::{AtomicOp, Grh, Header, Lkey, Mtu, Psn, Qpn, Reth, Rkey, Trailer};

pub const KEY: u32 = 0x1234;
pub const BASE: u64 = 0x10_0000;
pub const SIZE: usize = 1 << 20;
pub const QKEY: u32 = 0x1111;
/// The number of the one shared receive queue.
pub const SRQ: u32 = 7;
pub const CAPACITY: QpCap =
    QpCap { sends: 256, receives: 256, send_sges: 4, receive_sges: 4, inline: 64 };
pub const DOMAIN: PdId = PdId(3);
pub const LATENCY: Duration = Duration::from_micros(5);

pub fn sge(offset: usize, length: usize) -> Sge {
    Sge { address: BASE + offset as u64, length: length as u32, key: Lkey(KEY) }
}

pub fn remote(offset: usize) -> Remote {
    Remote { address: BASE + offset as u64, key: Rkey(KEY) }
}

pub const SEND: Operation = Operation::Send(Trailer::None);

/// One region of memory, and a record of all that the QP reports.
pub struct Model {
    pub memory: Vec<u8>,
    pub rights: Access,
    pub completions: Vec<Completion>,
    pub events: Vec<Event>,
    pub invalidated: Vec<Rkey>,
    pub shared: ReceiveQueue,
    /// Addresses that look aligned are not, as in a zero-based region.
    pub is_misaligned: bool,
}

impl Model {
    fn range(&self, place: MemoryRange) -> Result<std::ops::Range<usize>, Denial> {
        if place.key != KEY {
            return Err(Denial::Key);
        }
        if place.pd != DOMAIN {
            return Err(Denial::Domain);
        }
        if !self.rights.contains(place.access) {
            return Err(Denial::Rights);
        }
        let start = place.address.checked_sub(BASE).ok_or(Denial::Range)? as usize;
        let end = start.checked_add(place.length as usize).filter(|&end| end <= SIZE);
        Ok(start..end.ok_or(Denial::Range)?)
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.memory[offset..offset + 8].try_into().unwrap())
    }

    pub fn outcomes(&self) -> Vec<(u64, Option<Status>)> {
        self.completions.iter().map(|c| (c.id, c.failure.map(Failure::status))).collect()
    }
}

impl Host for Model {
    fn check(&self, place: MemoryRange) -> Result<(), Denial> {
        self.range(place).map(drop)
    }

    fn read(&self, place: MemoryRange, into: &mut [u8]) -> Result<(), Denial> {
        into.copy_from_slice(&self.memory[self.range(place)?]);
        Ok(())
    }

    fn lend(&self, place: MemoryRange) -> Option<LocalMemory<'_>> {
        Some((&self.memory, self.range(place).ok()?.start as u64))
    }

    fn write(&mut self, place: MemoryRange, from: &[u8]) -> Result<(), Denial> {
        let range = self.range(place)?;
        self.memory[range].copy_from_slice(from);
        Ok(())
    }

    fn update(&mut self, place: MemoryRange, op: AtomicOp) -> Result<u64, Denial> {
        if self.is_misaligned {
            return Err(Denial::Alignment);
        }
        let old = self.word(self.range(place)?.start);
        let new = match op {
            AtomicOp::FetchAdd(add) => old.wrapping_add(add),
            AtomicOp::CompareSwap { compare, swap } if compare == old => swap,
            AtomicOp::CompareSwap { .. } => old,
        };
        self.write(place, &new.to_ne_bytes()).map(|()| old)
    }

    fn bind(&mut self, _: PdId, bind: &Bind) -> Result<(), Denial> {
        (bind.region == Lkey(KEY)).then_some(()).ok_or(Denial::Key)
    }

    fn invalidate(&mut self, _: PdId, key: Rkey) -> Result<(), Denial> {
        self.invalidated.push(key);
        Ok(())
    }

    fn xrc_srq_pd(&self, srq: u32) -> Option<PdId> {
        (srq == SRQ).then_some(self.shared.pd())
    }

    fn take_from_srq(&mut self, _: Option<u32>, into: &mut ReceiveQueue) -> bool {
        self.shared.take(into)
    }

    fn complete(&mut self, completion: Completion) {
        self.completions.push(completion);
    }

    fn event(&mut self, event: Event) {
        self.events.push(event);
    }
}

pub struct End {
    pub qp: Qp,
    pub host: Model,
    pub discards: Vec<Discard>,
}

impl End {
    pub fn new(kind: QpType, number: u32) -> Self {
        Self::of(Qp::new(Qpn::new(number), kind, DOMAIN, &CAPACITY, false, false, Mtu::B1024))
    }

    pub fn of(qp: Qp) -> Self {
        static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let mut noise = vec![0; 2 * SIZE];
            fastrand::Rng::with_seed(1).fill(&mut noise);
            noise
        });
        let memory = NOISE[qp.number().get() as usize % 2 * SIZE..][..SIZE].to_vec();
        let (completions, events, invalidated) = Default::default();
        let (rights, shared) = (Access::all(), ReceiveQueue::new(DOMAIN, 16, 2));
        let host = Model {
            memory,
            rights,
            completions,
            events,
            invalidated,
            shared,
            is_misaligned: false,
        };
        Self { qp, host, discards: Vec::new() }
    }

    pub fn connect(&mut self, dest: u32, with: &Attributes) {
        let steps = Self::steps(self.qp.qp_type(), dest, with);
        steps.into_iter().for_each(|step| self.modify(step).unwrap());
    }

    /// Hands it one packet.
    pub fn take(&mut self, header: Header, payload: &[u8]) -> Result<(), Discard> {
        let grh = Grh::default();
        let packet = Packet { header, payload, unit: u32::MAX, grh: Some(&grh) };
        self.qp.receive(&packet, &mut self.host)
    }

    /// The headers of what it sends now, on a link like `outbox`.
    pub fn sends(&mut self, mut outbox: Outbox) -> Vec<Header> {
        let _ = self.qp.transmit(&mut self.host, &mut outbox);
        outbox.frames.into_iter().map(|(header, ..)| header).collect()
    }

    pub fn modify(&mut self, changes: QpAttr) -> Result<(), ModifyError> {
        self.qp.modify(&changes, &mut self.host)
    }

    pub fn move_to(&mut self, state: State) -> Result<(), ModifyError> {
        self.modify(QpAttr { state: Some(state), ..QpAttr::default() })
    }

    /// The three steps from reset to RTS, each with just the attributes that it needs.
    pub fn steps(kind: QpType, dest: u32, with: &Attributes) -> [QpAttr; 3] {
        let (connected, reliable) = (kind != QpType::Ud, kind.is_reliable());
        let none = QpAttr::default();
        [
            QpAttr {
                state: Some(State::Init),
                port: Some(1),
                pkey_index: Some(0),
                access: connected.then_some(with.access),
                qkey: (!connected).then_some(QKEY),
                ..none
            },
            QpAttr {
                state: Some(State::Rtr),
                route: connected.then_some(with.route),
                mtu: connected.then_some(with.mtu),
                dest: connected.then_some(Qpn::new(dest)),
                rq_psn: connected.then_some(with.rq_psn),
                max_dest_rd_atomic: reliable.then_some(with.max_dest_rd_atomic),
                min_rnr_timer: reliable.then_some(with.min_rnr_timer),
                ..none
            },
            QpAttr {
                state: Some(State::Rts),
                sq_psn: Some(with.sq_psn),
                timeout: reliable.then_some(with.timeout),
                retry_cnt: reliable.then_some(with.retry_cnt),
                rnr_retry: reliable.then_some(with.rnr_retry),
                max_rd_atomic: reliable.then_some(with.max_rd_atomic),
                ..none
            },
        ]
    }

    pub fn try_post(
        &mut self,
        id: u64,
        operation: Operation,
        data: Data<'_>,
        flags: SendFlags,
    ) -> Result<(), PostError> {
        let route = Route::default();
        let destination = match self.qp.qp_type() {
            QpType::Ud => Destination::Datagram { route: &route, qp: Qpn::new(2), qkey: 1 << 31 },
            QpType::XrcSend => Destination::XrcSrq(SRQ),
            _ => Destination::Peer,
        };
        self.qp.post_send(&Request { id, operation, data, destination, flags }, &mut self.host)
    }

    pub fn post(&mut self, id: u64, operation: Operation, sges: &[Sge]) {
        self.try_post(id, operation, Data::Registered(sges), SendFlags::SIGNALED).unwrap();
    }

    pub fn post_receive(&mut self, id: u64, sges: &[Sge]) {
        self.qp.post_receive(id, sges, &mut self.host).unwrap();
    }
}

/// A packet as it was sent.
#[derive(Clone)]
pub struct Sent {
    pub time: Duration,
    pub from_a: bool,
    pub header: Header,
    pub payload: Vec<u8>,
    pub unit: u32,
}

pub struct Outbox {
    /// Without one, frames stay whole, as on shared memory.
    pub window: Option<u32>,
    pub credit: Option<u32>,
    pub drops_under_load: bool,
    pub room: usize,
    pub frames: Vec<(Header, Vec<u8>, u32)>,
    /// The WRITEs that it has stored itself, if it can.
    pub placed: Option<Vec<(Reth, Vec<u8>)>>,
    /// The requests that it has carried out in a mapping, if it has one. An atomic finds 7 there.
    pub executed: Option<Vec<OneSided>>,
}

pub const RING: Outbox = link(None);
pub const WIRE: Outbox = narrow(1 << 17);

pub const fn narrow(window: u32) -> Outbox {
    link(Some(window))
}

const fn link(window: Option<u32>) -> Outbox {
    Outbox {
        window,
        credit: None,
        drops_under_load: false,
        room: usize::MAX,
        frames: Vec::new(),
        placed: None,
        executed: None,
    }
}

impl Link for Outbox {
    fn path(&self, _: &Route) -> PathLimits {
        let Self { window, credit, drops_under_load, .. } = *self;
        PathLimits { frame: 8192, window, credit, drops_under_load }
    }

    fn send(&mut self, frame: Frame<'_>, mut fill: impl Fill) -> Result<(), SendError> {
        self.room = self.room.checked_sub(1).ok_or(SendError::Blocked)?;
        let mut payload = vec![0; frame.length];
        let (front, back) = payload.split_at_mut(frame.length.min(1024));
        let filled = fill(0, front).and_then(|()| fill(front.len(), back));
        filled.map_err(|denial| SendError::Denied(denial, 0))?;
        if self.window.is_none() {
            self.frames.push((frame.header, payload, frame.mtu.bytes()));
        } else {
            for segment in frame.header.segments(frame.length, frame.mtu) {
                self.frames.push((segment.header, payload[segment.payload].to_vec(), u32::MAX));
            }
        }
        Ok(())
    }

    fn has_direct_access(&self, _: &Route, _: Qpn, is_oldest: bool) -> bool {
        self.executed.is_some() || (is_oldest && self.placed.is_some())
    }

    fn is_mapped(&self, _: Qpn, request: &OneSided) -> bool {
        self.executed.is_some() && request.target.key.0 == KEY
    }

    fn execute(&mut self, Offer { dest, request, .. }: Offer, mut fill: impl Fill) -> Option<u64> {
        if self.is_mapped(dest, request) {
            self.executed.as_mut()?.push(*request);
            return Some(7);
        }
        let mut bytes = vec![0; request.target.length as usize];
        let placed = self.placed.as_mut().filter(|_| fill(0, &mut bytes).is_ok())?;
        placed.push((request.target, bytes));
        Some(0)
    }
}

/// Decides a packet's fate: one delay for each copy that arrives.
pub type FaultModel = Box<dyn FnMut(&Sent) -> Vec<Duration>>;

pub struct Pair {
    pub a: End,
    pub b: End,
    pub now: Duration,
    pub log: Vec<Sent>,
    pub fault_model: FaultModel,
    pub whole_frames: bool,
    pub drops_under_load: bool,
    in_flight: Vec<Sent>,
}

/// The PSN of a connection's packet with this number.
pub fn psn(nth: u32) -> Psn {
    attributes().sq_psn + nth
}

pub fn attributes() -> Attributes {
    // Near the wrap, so that every test crosses it.
    let psn = Psn::new(0xFF_FFFE);
    Attributes {
        access: Access::REMOTE,
        timeout: 14,
        retry_cnt: 7,
        rnr_retry: 7,
        min_rnr_timer: 12,
        max_dest_rd_atomic: 4,
        max_rd_atomic: 4,
        sq_psn: psn,
        rq_psn: psn,
        ..Attributes::default()
    }
}

impl Pair {
    pub fn new(kind: QpType) -> Self {
        Self::with(kind, attributes(), attributes())
    }

    pub fn with(kind: QpType, for_a: Attributes, for_b: Attributes) -> Self {
        Self::of(End::new(kind, 1), for_a, End::new(kind, 2), for_b)
    }

    pub fn of(mut a: End, for_a: Attributes, mut b: End, for_b: Attributes) -> Self {
        a.connect(2, &for_a);
        b.connect(1, &for_b);
        let (now, log, in_flight) = Default::default();
        Self {
            a,
            b,
            now,
            log,
            fault_model: Box::new(|_| vec![LATENCY]),
            whole_frames: false,
            drops_under_load: false,
            in_flight,
        }
    }

    /// Loses the packets that `lost` picks, given each with its number among those of its sender.
    pub fn lose(&mut self, mut lost: impl FnMut(&Sent, usize) -> bool + 'static) {
        let mut counts = [0, 0];
        self.fault_model = Box::new(move |sent| {
            let count = &mut counts[usize::from(sent.from_a)];
            *count += 1;
            if lost(sent, *count - 1) { vec![] } else { vec![LATENCY] }
        });
    }

    pub fn sent_by(&self, a: bool) -> Vec<&Sent> {
        self.log.iter().filter(|sent| sent.from_a == a).collect()
    }

    /// Runs until nothing is left to happen.
    pub fn run(&mut self) {
        assert!(self.run_for(Duration::from_secs(600)), "the pair never came to rest");
    }

    /// Runs for at most `time`, and says whether the pair came to rest.
    pub fn run_for(&mut self, time: Duration) -> bool {
        let end = self.now + time;
        loop {
            let due = [self.drive(true), self.drive(false)];
            let next =
                self.in_flight.iter().map(|sent| sent.time).chain(due.into_iter().flatten()).min();
            let Some(next) = next.filter(|&next| next <= end) else {
                self.now = if next.is_some() { end } else { self.now };
                return next.is_none();
            };
            self.now = next;
            for sent in self.in_flight.extract_if(.., |sent| sent.time <= next) {
                let end = if sent.from_a { &mut self.b } else { &mut self.a };
                let grh = Grh::default();
                let packet = Packet {
                    header: sent.header,
                    payload: &sent.payload,
                    unit: sent.unit,
                    grh: Some(&grh),
                };
                end.discards.extend(end.qp.receive(&packet, &mut end.host).err());
            }
        }
    }

    /// Lets one end send, through a link that soon pushes back. Returns when it is next due.
    fn drive(&mut self, from_a: bool) -> Option<Duration> {
        let (end, now, lossy) =
            (if from_a { &mut self.a } else { &mut self.b }, self.now, !self.whole_frames);
        let mut outbox = Outbox {
            room: 5,
            drops_under_load: self.drops_under_load,
            ..if lossy { WIRE } else { RING }
        };
        end.qp.tick(now, |_| false, &mut end.host);
        let blocked = end.qp.transmit(&mut end.host, &mut outbox).is_err();
        let deadline = end.qp.deadline(now, lossy);
        for (header, payload, unit) in outbox.frames {
            let mut bytes = [0; Header::MAX_LEN];
            let length = header.encode(0, &mut bytes);
            let sent = Sent {
                time: now,
                from_a,
                header: Header::decode(&bytes[..length]).unwrap().0,
                payload,
                unit,
            };
            for delay in (self.fault_model)(&sent) {
                self.in_flight.push(Sent { time: now + delay, ..sent.clone() });
            }
            self.log.push(sent);
        }
        if blocked { Some(now + Duration::from_micros(1)) } else { deadline }
    }
}
