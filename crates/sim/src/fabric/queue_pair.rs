//! A program's handle to one of its queue pairs.

use anyverbs_control::xrcd::XrcdId;
use anyverbs_device::engine::endpoint::Endpoint;
use anyverbs_device::engine::endpoints::{FIRST, Target};
use anyverbs_device::engine::event::Snapshot;
use anyverbs_device::{Error, Owner, QpId, QpSpec, SrqId, SrqSpec};
use anyverbs_transport::*;
use anyverbs_wire::{Mtu, Psn, Qpn};

use super::process::Objects;
use super::state::Fabric;
use super::watchdog::MAX_TIMEOUT;

pub const MAX_SGES: u32 = 3;
pub const MAX_INLINE: u32 = 64;
const RECEIVES: u32 = 64;
const QKEY: u32 = 1;

/// What the two ends of a connection have in common.
#[derive(Clone, Copy)]
pub struct PairConfig {
    pub kind: QpType,
    pub hosts: [usize; 2],
    pub sends: u32,
    /// Receives come from an SRQ.
    pub shared: bool,
}

pub struct QueuePair {
    pub number: Qpn,
    pub kind: QpType,
    /// This end's host, and its peer's.
    pub path: [usize; 2],
    pub peer: Qpn,
    /// Its send and receive completions may be polled in any order.
    pub has_two_cqs: bool,
    id: QpId,
    srq: Option<SrqId>,
    /// For XRC, the number of the peer's SRQ.
    peers_srq: u32,
}

impl QueuePair {
    /// Two connected QPs in RTS. The seed chooses their attributes, and often puts the PSNs just before
    /// the wrap.
    pub fn connect(fabric: &mut Fabric, config: PairConfig) -> [Self; 2] {
        let mut ends = [0, 1].map(|side| Self::create(fabric, config, side));
        (ends[0].peer, ends[1].peer) = (ends[1].number, ends[0].number);
        if let (QpType::XrcSend, Some(srq)) = (config.kind, ends[1].srq) {
            ends[0].peers_srq = ends[1].call(fabric, srq, |it| it.srq_number(srq));
        }
        let rng = &mut fabric.rng;
        let psns =
            [(); 2].map(|()| Psn::new(if rng.bool() { !rng.u32(..100) } else { rng.u32(..) }));
        let (mtu, rd_atomic) = (Mtu::from_code(rng.u8(1..=5)).unwrap(), rng.u8(1..6));
        ends[0].bring_up(fabric, psns, mtu, rd_atomic);
        ends[1].bring_up(fabric, [psns[1], psns[0]], mtu, rd_atomic);
        ends
    }

    fn create(fabric: &mut Fabric, config: PairConfig, side: usize) -> Self {
        let path = [config.hosts[side], config.hosts[1 - side]];
        let kind = match (config.kind, side) {
            (QpType::XrcSend, 1) => QpType::XrcReceive,
            (kind, _) => kind,
        };
        let cqs = fabric.process(path[0]).unwrap().cqs();
        let send_cq = cqs[fabric.rng.usize(..cqs.len())];
        let receive_cq =
            if fabric.rng.bool() { send_cq } else { cqs[fabric.rng.usize(..cqs.len())] };
        let process = fabric.process(path[0]).unwrap();
        let Objects { owner, pd } = process.objects();
        let srq_spec = SrqSpec { owner, pd, depth: RECEIVES, sges: MAX_SGES, xrc: None };
        let (id, number, srq) = process.call_all(|all| {
            if kind == QpType::XrcReceive {
                let xrcd = all.get(FIRST).alloc_pd(owner.context)?;
                all.get(FIRST).set_xrcd(xrcd, XrcdId(xrcd.0.into()))?;
                let srq = all.create_srq(&SrqSpec { xrc: Some((xrcd, receive_cq)), ..srq_spec })?;
                let first = all.get(FIRST);
                let id = first.snapshot().qps.next_id();
                let qp = first.create_xrc_qp(Owner { token: xrcd.0.into(), ..owner }, xrcd)?;
                return Ok((id, qp.number, Some(srq)));
            }
            let has_srq = config.shared && kind != QpType::XrcSend;
            let srq = has_srq.then(|| all.create_srq(&srq_spec)).transpose()?;
            let capacity = QpCap {
                sends: config.sends,
                receives: RECEIVES,
                send_sges: MAX_SGES,
                receive_sges: MAX_SGES,
                inline: MAX_INLINE,
            };
            let (id, number, _) = all.create_qp(&QpSpec {
                owner,
                qp_type: kind,
                pd,
                send_cq: Some(send_cq),
                receive_cq: Some(receive_cq),
                srq,
                capacity,
                signal_all: false,
                thread_domain: None,
            })?;
            Ok((id, number, srq))
        });
        if process
            .call(id, |it| Ok(it.snapshot().resources.cqs().table().find(receive_cq).is_none()))
        {
            fabric.count("QPs that complete to another endpoint");
        }
        Self {
            number,
            kind,
            path,
            peer: Qpn::default(),
            has_two_cqs: send_cq != receive_cq,
            id,
            srq,
            peers_srq: 0,
        }
    }

    fn bring_up(&self, fabric: &mut Fabric, [own, peers]: [Psn; 2], mtu: Mtu, rd_atomic: u8) {
        let (connected, reliable) = (self.kind != QpType::Ud, self.kind.is_reliable());
        let none = QpAttr::default();
        let init = QpAttr {
            port: Some(1),
            pkey_index: Some(0),
            access: connected.then_some(Access::REMOTE),
            qkey: (!connected).then_some(QKEY),
            ..none
        };
        let rtr = QpAttr {
            route: connected.then(|| fabric.route(self.path)),
            mtu: connected.then_some(mtu),
            dest: connected.then_some(self.peer),
            rq_psn: connected.then_some(peers),
            max_dest_rd_atomic: reliable.then_some(rd_atomic),
            min_rnr_timer: reliable.then_some(fabric.rng.u8(10..20)),
            ..none
        };
        // A run without faults must end without failures, and a full send buffer outlasts a short timeout.
        let has_few_retries = !fabric.fault_model.is_fault_free() && fabric.one_in(4);
        let rts = QpAttr {
            sq_psn: Some(own),
            timeout: reliable.then_some(fabric.rng.u8(12..=MAX_TIMEOUT)),
            retry_cnt: reliable.then_some(if has_few_retries { fabric.rng.u8(..2) } else { 7 }),
            rnr_retry: reliable.then_some(7),
            max_rd_atomic: reliable.then_some(rd_atomic),
            ..none
        };
        for (state, attr) in [(State::Init, init), (State::Rtr, rtr), (State::Rts, rts)] {
            self.modify(fabric, QpAttr { state: Some(state), ..attr });
        }
    }

    fn call<T>(
        &self,
        fabric: &mut Fabric,
        target: impl Target,
        call: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> T {
        fabric.process(self.path[0]).expect("a dead program calls a verb").call(target, call)
    }

    fn modify(&self, fabric: &mut Fabric, attr: QpAttr) {
        self.call(fabric, self.id, |it| it.modify_qp(self.id, &attr));
    }

    /// A move to SQD asks for the event that ends the drain.
    pub fn move_to(&self, fabric: &mut Fabric, state: State) {
        fabric.trace(format_args!("QP {} moves to {state}", self.number));
        let en_sqd_async_notify = (state == State::Sqd).then_some(true);
        self.modify(
            fabric,
            QpAttr { state: Some(state), en_sqd_async_notify, ..QpAttr::default() },
        );
    }

    pub fn destroy(self, fabric: &mut Fabric) {
        self.call(fabric, self.id, |it| it.destroy_qp(self.id));
    }

    /// Reads the QP's state machine. Its process must be alive.
    pub fn inspect<T>(&self, fabric: &Fabric, read: impl Fn(&Qp) -> T) -> T {
        self.find(fabric, |it| Some(read(it.qps.find(self.id)?.qp()))).unwrap()
    }

    /// What `read` finds on any endpoint of the QP's process.
    fn find<T>(&self, fabric: &Fabric, read: impl Fn(Snapshot<'_>) -> Option<T>) -> Option<T> {
        let mut found = None;
        fabric.inspect(self.path[0]).unwrap().inspect(|it| found = found.take().or(read(it)));
        found
    }

    /// Whether the QP is in the error state, or has ended with its process.
    pub fn has_failed(&self, fabric: &Fabric) -> bool {
        !fabric.is_alive(self.path[0]) || self.inspect(fabric, Qp::state) == State::Error
    }

    pub fn post(
        &self,
        fabric: &mut Fabric,
        id: u64,
        operation: Operation,
        data: Data<'_>,
        flags: SendFlags,
    ) {
        fabric.trace(format_args!("QP {} posts {id}: {operation:?} {flags:?}", self.number));
        let (route, expects_more) = (fabric.route(self.path), fabric.one_in(10));
        let destination = match self.kind {
            QpType::Ud => Destination::Datagram { route: &route, qp: self.peer, qkey: QKEY },
            QpType::XrcSend => Destination::XrcSrq(self.peers_srq),
            _ => Destination::Peer,
        };
        self.call(fabric, self.id, |it| {
            it.post_sends(self.id, |poster| {
                if expects_more {
                    poster.expect_more();
                }
                Ok(poster.post(&Request { id, operation, data, destination, flags })?)
            })
        });
    }

    pub fn post_receive(&self, fabric: &mut Fabric, id: u64, list: &[Sge]) {
        let receive = std::iter::once((id, list));
        match self.srq {
            Some(srq) => self.call(fabric, srq, |it| it.post_srq_receives(srq, receive)),
            None => self.call(fabric, self.id, |it| it.post_receives(self.id, receive)),
        }
    }

    pub fn limit_shared_receives(&self, fabric: &mut Fabric, total: u64) {
        self.call(fabric, self.id, |it| it.limit_shared_receives(self.id, total));
    }

    /// The receives that are still in the QP's SRQ.
    pub fn shared_receives(&self, fabric: &Fabric) -> usize {
        let posted = |it: Snapshot<'_>| Some(it.resources.srqs().find(self.srq?)?.queue().posted());
        self.find(fabric, posted).unwrap_or(0) as usize
    }
}
