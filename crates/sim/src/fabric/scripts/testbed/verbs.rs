//! The verbs, with the choices that most scripts make.

use std::ops::Range;
use std::sync::Arc;

use anyverbs_device::engine::endpoints::FIRST;
use anyverbs_device::{CqId, CqSpec, Cqe, Error, Owner, QpId, QpSpec, SrqId, SrqSpec};
use anyverbs_sys::memory::Region;
use anyverbs_transport::{
    Access, Data, Destination, Failure, Operation, QpAttr, QpCap, QpType, Remote, Request,
    SendFlags, Sge, State,
};
use anyverbs_wire::{Lkey, Mtu, Psn, Qpn, Trailer};

use super::{SOON, Testbed, micros};
use crate::fabric::memory::{self, NO_KEY};

pub const SEND: Operation = Operation::Send(Trailer::None);
pub const QKEY: u32 = 1;
/// The address by which requests name the first byte of any buffer.
pub const START: u64 = 0x10_0000;
/// The size of a queue.
const DEPTH: u32 = 2000;

#[derive(Clone, Copy)]
pub struct Cq {
    pub host: usize,
    pub id: CqId,
    pub token: u64,
}

#[derive(Clone, Copy)]
pub struct Qp {
    pub host: usize,
    pub id: QpId,
    pub number: Qpn,
    pub token: u64,
    pub kind: QpType,
    /// Where its requests complete.
    pub cq: Cq,
}

/// Registered memory, or a part of it.
#[derive(Clone)]
pub struct Buffer {
    pub region: Region,
    pub sge: Sge,
}

impl Buffer {
    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.sge.length as usize];
        self.region.read(0, &mut bytes).unwrap();
        bytes
    }

    pub fn remote(&self) -> Remote {
        memory::remote(self.sge)
    }

    pub fn write(&self) -> Operation {
        Operation::Write(self.remote(), None)
    }

    pub fn read(&self) -> Operation {
        Operation::Read(self.remote())
    }

    pub fn part(&self, offset: u64, length: u32) -> Self {
        let sge = Sge { address: self.sge.address + offset, length, ..self.sge };
        Self { region: self.region.part(offset, length.into()).unwrap(), sge }
    }

    /// The same memory, under a key that nothing has.
    pub fn unregistered(&self) -> Self {
        Self { sge: Sge { key: Lkey(NO_KEY), ..self.sge }, ..self.clone() }
    }
}

pub fn state(state: State) -> QpAttr {
    QpAttr { state: Some(state), ..QpAttr::default() }
}

/// Making objects.
impl Testbed {
    /// With a new token.
    pub fn owner(&self, host: usize) -> Owner {
        self.last_token.set(self.last_token.get() + 1);
        Owner { context: self.hosts[host].context, token: self.last_token.get() }
    }

    pub fn cq_spec(&self, host: usize, entries: u32) -> CqSpec {
        let (owner, channel) = (self.owner(host), Arc::new(self.hosts[host].channel.clone()));
        CqSpec { owner, entries, channel: Some(channel), timestamps: false, ignore_overrun: false }
    }

    pub fn create_cq(&self, host: usize, spec: CqSpec) -> Result<Cq, Error> {
        let token = spec.owner.token;
        self.call(host, FIRST, |it| it.create_cq(spec)).map(|(id, _)| Cq { host, id, token })
    }

    pub fn cq(&self, host: usize) -> Cq {
        self.create_cq(host, self.cq_spec(host, DEPTH)).unwrap()
    }

    pub fn srq_spec(&self, host: usize) -> SrqSpec {
        SrqSpec { owner: self.owner(host), pd: self.hosts[host].pd, depth: 500, sges: 1, xrc: None }
    }

    pub fn create_srq(&self, host: usize, spec: &SrqSpec) -> Result<SrqId, Error> {
        self.endpoints(host).call_all(|all| all.create_srq(spec))
    }

    pub fn qp_spec(&self, cq: Cq, qp_type: QpType) -> QpSpec {
        QpSpec {
            owner: self.owner(cq.host),
            qp_type,
            pd: self.hosts[cq.host].pd,
            send_cq: Some(cq.id),
            receive_cq: Some(cq.id),
            srq: None,
            capacity: QpCap { sends: DEPTH, receives: DEPTH, ..QpCap::default() },
            signal_all: false,
            thread_domain: None,
        }
    }

    /// An RC QP on `cq`, unless `change` says otherwise.
    pub fn create_qp(&self, cq: Cq, change: impl FnOnce(&mut QpSpec)) -> Result<Qp, Error> {
        let (host, mut spec) = (cq.host, self.qp_spec(cq, QpType::Rc));
        change(&mut spec);
        let (id, number, _) = self.endpoints(host).call_all(|all| all.create_qp(&spec))?;
        Ok(Qp { host, id, number, token: spec.owner.token, kind: spec.qp_type, cq })
    }

    /// A QP in RESET, with a CQ of its own.
    pub fn qp(&self, host: usize, kind: QpType) -> Qp {
        self.create_qp(self.cq(host), |it| it.qp_type = kind).unwrap()
    }

    pub fn register(&self, host: usize, bytes: &[u8], access: Access) -> Buffer {
        let (region, pd) = (Region::allocate(bytes.len()).unwrap(), self.hosts[host].pd);
        region.write(0, bytes).unwrap();
        let key = self.call(host, FIRST, |it| it.register(pd, region.clone(), START, access));
        let sge = Sge { address: START, length: bytes.len() as u32, key: Lkey(key.unwrap()) };
        Buffer { region, sge }
    }

    /// A buffer with every right.
    pub fn buffer(&self, host: usize, bytes: &[u8]) -> Buffer {
        self.register(host, bytes, Access::LOCAL_WRITE | Access::REMOTE | Access::BIND)
    }

    pub fn zeros(&self, host: usize, length: usize) -> Buffer {
        self.buffer(host, &vec![0; length])
    }

    pub fn deregister(&self, host: usize, key: u32) -> Result<(), Error> {
        self.endpoints(host).change_key(key, |it| it.remove_key(key))
    }

    pub fn destroy(&self, qp: Qp) {
        self.call(qp.host, qp.id, |it| it.destroy_qp(qp.id)).unwrap();
    }
}

/// Connecting QPs.
impl Testbed {
    /// The attributes for INIT, RTR and RTS. A request fails after eight timeouts of 67 ms.
    pub fn steps(&self, kind: QpType, path: [usize; 2], peer: Qpn) -> [QpAttr; 3] {
        let [mut init, mut rtr, mut rts] = [State::Init, State::Rtr, State::Rts].map(state);
        (init.port, init.pkey_index, rts.sq_psn) = (Some(1), Some(0), Some(Psn::new(0)));
        if kind == QpType::Ud {
            init.qkey = Some(QKEY);
        } else {
            (init.access, rtr.route) = (Some(Access::REMOTE), Some(self.route(path)));
            (rtr.mtu, rtr.dest, rtr.rq_psn) = (Some(Mtu::B1024), Some(peer), rts.sq_psn);
        }
        if kind.is_reliable() {
            (rtr.max_dest_rd_atomic, rtr.min_rnr_timer) = (Some(16), Some(12));
            (rts.max_rd_atomic, rts.timeout) = (Some(16), Some(14));
            (rts.retry_cnt, rts.rnr_retry) = (Some(7), Some(7));
        }
        [init, rtr, rts]
    }

    pub fn modify(&self, qp: Qp, attr: QpAttr) -> Result<State, Error> {
        self.call(qp.host, qp.id, |it| it.modify_qp(qp.id, &attr))
    }

    pub fn move_to(&self, qp: Qp, to: State) {
        self.modify(qp, state(to)).unwrap();
    }

    pub fn state_of(&self, qp: Qp) -> State {
        self.call(qp.host, qp.id, |it| it.query_qp(qp.id)).unwrap().state
    }

    /// Brings one end to RTS.
    pub fn bring_up(&self, qp: Qp, peer: Qp, change: impl FnOnce(&mut [QpAttr; 3])) {
        let mut steps = self.steps(qp.kind, [qp.host, peer.host], peer.number);
        change(&mut steps);
        for step in steps {
            self.modify(qp, step).unwrap();
        }
    }

    /// Brings both ends to RTS, and waits for their channel.
    pub fn connect(&mut self, ends @ [a, b]: [Qp; 2]) -> [Qp; 2] {
        self.bring_up(a, b, |_| {});
        self.bring_up(b, a, |_| {});
        self.run(SOON);
        ends
    }

    /// Connected QPs on the first two hosts.
    pub fn pair(&mut self, kind: QpType) -> [Qp; 2] {
        self.connect([self.qp(0, kind), self.qp(1, kind)])
    }
}

/// Posting and polling.
impl Testbed {
    pub fn try_post(&self, qp: Qp, request: &Request<'_>) -> Result<(), Error> {
        self.call(qp.host, qp.id, |it| it.post_sends(qp.id, |poster| Ok(poster.post(request)?)))
    }

    pub fn post_to(&self, qp: Qp, to: Destination<'_>, id: u64, operation: Operation, on: &Buffer) {
        let (data, flags) = (Data::Registered(std::slice::from_ref(&on.sge)), SendFlags::SIGNALED);
        self.try_post(qp, &Request { id, operation, data, destination: to, flags }).unwrap();
    }

    pub fn post(&self, qp: Qp, id: u64, operation: Operation, buffer: &Buffer) {
        self.post_to(qp, Destination::Peer, id, operation, buffer);
    }

    /// Posts a SEND that may wait for the next to share its system call.
    pub fn post_expecting_more(&self, qp: Qp) {
        let (data, destination, flags) =
            (Data::Inline(&[1]), Destination::Peer, SendFlags::empty());
        let posted = self.call(qp.host, qp.id, |it| {
            it.post_sends(qp.id, |poster| {
                poster.expect_more();
                Ok(poster.post(&Request { id: 0, operation: SEND, data, destination, flags })?)
            })
        });
        posted.unwrap();
    }

    /// Posts a SEND on a QP of any type but XRC.
    pub fn send(&self, [qp, peer]: [Qp; 2], id: u64, buffer: &Buffer) {
        let route = &self.route([qp.host, peer.host]);
        let datagram = Destination::Datagram { route, qp: peer.number, qkey: QKEY };
        let to = if qp.kind == QpType::Ud { datagram } else { Destination::Peer };
        self.post_to(qp, to, id, SEND, buffer);
    }

    pub fn receive(&self, qp: Qp, id: u64, buffer: &Buffer) {
        let receive = std::iter::once((id, std::slice::from_ref(&buffer.sge)));
        self.call(qp.host, qp.id, |it| it.post_receives(qp.id, receive)).unwrap();
    }

    pub fn receive_shared(&self, host: usize, srq: SrqId, id: u64, buffer: &Buffer) {
        let receive = std::iter::once((id, std::slice::from_ref(&buffer.sge)));
        self.call(host, srq, |it| it.post_srq_receives(srq, receive)).unwrap();
    }

    /// Posts a receive and a SEND of `length` bytes for each id.
    pub fn stream(&self, ends @ [a, b]: [Qp; 2], ids: Range<u64>, length: usize) {
        let (from, into) = (self.zeros(a.host, length), self.zeros(b.host, length + 40));
        ids.clone().for_each(|id| self.receive(b, id, &into));
        ids.for_each(|id| self.send(ends, id, &from));
    }

    /// One poll.
    pub fn try_poll(&self, cq: Cq) -> Result<Vec<Cqe>, Error> {
        let mut entries = Vec::new();
        let polled = self.endpoints(cq.host).poll_cq(cq.id, usize::MAX, |_, it| entries.push(*it));
        polled.map(|polled| assert_eq!(polled.count, entries.len())).map(|()| entries)
    }

    /// Polls once, and returns the ids of the completions, which must all be successes.
    #[track_caller]
    pub fn successes(&self, cq: Cq) -> Vec<u64> {
        let (ids, failures): (_, Vec<_>) = self.outcomes(cq).into_iter().unzip();
        assert_eq!(failures.into_iter().flatten().next(), None);
        ids
    }

    pub fn outcomes(&self, cq: Cq) -> Vec<(u64, Option<Failure>)> {
        let entries = self.try_poll(cq).unwrap();
        entries.iter().map(|it| (it.completion().id, it.completion().failure)).collect()
    }

    /// Polls as a busy program does, and makes no call after the first that finds a success.
    #[track_caller]
    pub fn busy_poll(&mut self, cq: Cq) -> Vec<u64> {
        for _ in 0..5000 {
            match self.successes(cq) {
                ids if ids.is_empty() => self.run(micros(2)),
                ids => return ids,
            }
        }
        panic!("no completion comes")
    }

    /// The completions in a CQ. Unlike a poll, this makes no progress.
    pub fn waiting(&self, cq: Cq) -> usize {
        let mut count = 0;
        self.process(cq.host).inspect(|it| {
            count += it.resources.cqs().table().find(cq.id).map_or(0, |cq| cq.entries().len())
        });
        count
    }

    /// Runs one request, which must complete soon, and returns its failure.
    #[track_caller]
    pub fn execute(&mut self, qp: Qp, operation: Operation, buffer: &Buffer) -> Option<Failure> {
        self.post(qp, 0, operation, buffer);
        self.run(SOON);
        let outcomes = self.outcomes(qp.cq);
        assert_eq!(outcomes.len(), 1, "{outcomes:?}");
        outcomes[0].1
    }
}
