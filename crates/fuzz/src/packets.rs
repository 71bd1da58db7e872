//! Sequences of RoCEv2 packets, into a connected queue pair that has work of every kind outstanding.

use anyverbs_transport::*;
use anyverbs_wire::{
    Aeth, AtomicOp, Body, Flow, Grh, Header, ICRC_LEN, Lkey, Mtu, Position, Psn, Qpn, Reth, Rkey,
    Service, Trailer, padding,
};

const MTU: Mtu = Mtu::B256;
const KEY: u32 = 7;
/// The memory that the key covers, from address 0.
const SIZE: u32 = 1024;
const REMOTE: Remote = Remote { address: 0, key: Rkey(KEY) };
const RECEIVES: u64 = 3;
const REQUESTS: [(Operation, u32); 4] = [
    (Operation::Send(Trailer::None), 300),
    (Operation::Read(REMOTE), 260),
    (Operation::Atomic(REMOTE, AtomicOp::FetchAdd(1)), 8),
    (Operation::Write(REMOTE, None), 4),
];

/// Stands in for the device: checks memory accesses, and records the `wr_id`s that complete.
#[derive(Default)]
struct MockHost {
    sends: Vec<u64>,
    receives: Vec<u64>,
}

impl Host for MockHost {
    fn check(&self, range: MemoryRange) -> Result<(), Denial> {
        let inside = range.address.saturating_add(range.length.into()) <= SIZE.into();
        if range.key == KEY && inside { Ok(()) } else { Err(Denial::Range) }
    }

    fn read(&self, range: MemoryRange, into: &mut [u8]) -> Result<(), Denial> {
        assert_eq!(into.len(), range.length as usize);
        self.check(range)
    }

    fn write(&mut self, range: MemoryRange, from: &[u8]) -> Result<(), Denial> {
        assert_eq!(from.len(), range.length as usize);
        self.check(range)
    }

    fn update(&mut self, range: MemoryRange, _: AtomicOp) -> Result<u64, Denial> {
        assert!(range.length == 8 && range.address.is_multiple_of(8));
        self.check(range).map(|()| 0)
    }

    fn bind(&mut self, _: PdId, _: &Bind) -> Result<(), Denial> {
        Err(Denial::Window)
    }

    fn invalidate(&mut self, _: PdId, key: Rkey) -> Result<(), Denial> {
        if key.0 == KEY { Err(Denial::Window) } else { Ok(()) }
    }

    fn xrc_srq_pd(&self, _: u32) -> Option<PdId> {
        None
    }

    fn take_from_srq(&mut self, _: Option<u32>, _: &mut ReceiveQueue) -> bool {
        false
    }

    fn complete(&mut self, completion: Completion) {
        let ids = if completion.opcode.is_receive() { &mut self.receives } else { &mut self.sends };
        ids.push(completion.id);
    }

    fn event(&mut self, _: Event) {}
}

struct NullLink;

impl Link for NullLink {
    fn path(&self, _: &Route) -> PathLimits {
        PathLimits { window: Some(1 << 16), ..PathLimits::lossless(512) }
    }

    fn send(&mut self, frame: Frame<'_>, mut fill: impl Fill) -> Result<(), SendError> {
        fill(0, &mut [0; 512][..frame.length]).map_err(|denial| SendError::Denied(denial, 0))
    }
}

fn connected(host: &mut MockHost) -> Qp {
    let capacity = QpCap { sends: 4, receives: 4, send_sges: 1, receive_sges: 1, inline: 0 };
    let mut qp = Qp::new(Qpn::new(2), QpType::Rc, PdId(0), &capacity, false, true, MTU);
    let to = |state| QpAttr { state: Some(state), ..QpAttr::default() };
    let (access, psn) = (Some(Access::REMOTE), Some(Psn::new(0)));
    let init = QpAttr { port: Some(1), pkey_index: Some(0), access, ..to(State::Init) };
    let (route, mtu, dest) = (Some(Route::default()), Some(MTU), Some(Qpn::new(3)));
    let (max_dest_rd_atomic, min_rnr_timer) = (Some(2), Some(1));
    let rtr = QpAttr {
        route,
        mtu,
        dest,
        rq_psn: psn,
        max_dest_rd_atomic,
        min_rnr_timer,
        ..to(State::Rtr)
    };
    let (timeout, retry_cnt, rnr_retry, max_rd_atomic) = (Some(14), Some(2), Some(2), Some(2));
    let rts =
        QpAttr { sq_psn: psn, timeout, retry_cnt, rnr_retry, max_rd_atomic, ..to(State::Rts) };
    [init, rtr, rts].iter().for_each(|attr| qp.modify(attr, host).unwrap());
    let sges = |length| [Sge { address: 0, length, key: Lkey(KEY) }];
    (0..RECEIVES).for_each(|id| qp.post_receive(id, &sges(SIZE), host).unwrap());
    for (id, (operation, length)) in (0..).zip(REQUESTS) {
        let (destination, flags) = (Destination::Peer, SendFlags::empty());
        let data = Data::Registered(&sges(length));
        qp.post_send(&Request { id, operation, data, destination, flags }, host).unwrap();
    }
    qp
}

fn encode(header: Header, payload: &[u8]) -> Vec<u8> {
    let (mut headers, pad) = ([0; Header::MAX_LEN], padding(payload.len()));
    let length = header.encode(pad, &mut headers);
    [&headers[..length], payload, &[0; 3][..pad]].concat()
}

pub fn samples() -> Vec<Vec<u8>> {
    let packet = |(psn, body, length): (u32, Body, usize)| {
        encode(Header::new(Service::Rc, body, Qpn::new(2), Psn::new(psn)), &vec![1; length])
    };
    let (range, aeth) = (Reth { address: 8, key: Rkey(KEY), length: 260 }, Aeth::default());
    let requests = [
        (0, Body::Send(Position::FIRST, Trailer::None), 0),
        (1, Body::Send(Position::LAST, Trailer::Immediate(1)), 5),
        (2, Body::Write { target: Some(range), last: false, immediate: None }, 0),
        (3, Body::Write { target: None, last: true, immediate: Some(1) }, 4),
        (4, Body::Read(range), 0),
        (6, Body::Atomic(8, Rkey(KEY), AtomicOp::FetchAdd(1)), 0),
        (7, Body::AtomicWrite(Reth { length: 8, ..range }), 8),
        (8, Body::Flush(1, range), 0),
    ];
    let responses = [
        (1, Body::Ack(aeth), 0),
        (2, Body::ReadResponse(Position::FIRST, aeth), 0),
        (3, Body::ReadResponse(Position::LAST, aeth), 4),
        (4, Body::AtomicAck(aeth, 1), 0),
        (5, Body::Cnp, 0),
        (5, Body::Ack(aeth), 0),
    ];
    vec![crate::join(requests.map(packet)), crate::join(responses.map(packet))]
}

/// Whatever arrives, each request and each receive completes once, and in order.
pub fn accepts(bytes: &[u8]) -> bool {
    check_grh_and_icrc(bytes);
    let mut host = MockHost::default();
    let (mut qp, mut all) = (connected(&mut host), true);
    for packet in crate::split(bytes) {
        let Ok((header, mut payload)) = Header::decode(packet) else {
            all = false;
            continue;
        };
        assert_eq!(Header::decode(&encode(header, payload)), Ok((header, payload)));
        // An input has no room for MTU-sized packets, so an empty first or middle packet stands for a
        // full one.
        if payload.is_empty() && !header.body.position().last {
            payload = &[0; 256];
        }
        // A receiver ignores the MigReq bit, so the input uses it to choose whether packets arrive in
        // one batch.
        if !header.migrated {
            qp.transmit(&mut host, &mut NullLink).unwrap();
        }
        let packet = Packet { header, payload, unit: u32::MAX, grh: None };
        all &= qp.receive(&packet, &mut host).is_ok();
    }
    qp.transmit(&mut host, &mut NullLink).unwrap();
    qp.move_to_error(&mut host);
    assert!(host.sends.iter().copied().eq(0..REQUESTS.len() as u64), "{:?}", host.sends);
    assert!(host.receives.iter().copied().eq(0..RECEIVES), "{:?}", host.receives);
    all
}

/// Parses the same bytes as a GRH, and as a packet with an ICRC.
fn check_grh_and_icrc(bytes: &[u8]) {
    if let Some(grh) = bytes.first_chunk().and_then(Grh::decode) {
        let again = Grh::decode(&grh.encode()).unwrap();
        assert_eq!((again.source, again.dest), (grh.source, grh.dest));
    }
    let flow = Flow { source: ([10, 0, 0, 1], 50000).into(), dest: ([10, 0, 0, 2], 4791).into() };
    if bytes.len() < 12 + ICRC_LEN {
        return assert!(flow.verify(0, bytes).is_err());
    }
    let mut with_icrc = bytes.to_vec();
    flow.set_icrc(u16::from_le_bytes([bytes[0], bytes[1]]), &mut with_icrc);
    assert_eq!(flow.verify(0, &with_icrc), Ok(&bytes[..bytes.len() - ICRC_LEN]));
}
