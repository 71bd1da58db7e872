//! The QP, the CQs and the flow-control state that a connection's sender and receiver share.

use std::rc::Rc;

use anyverbs_control::cm::Action;
use anyverbs_device::{CqId, CqSpec, Device, Error, Owner, QpId, QpSpec};
use anyverbs_mad::{Id, IdOption, Params, Timeout};
use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, Completion, QpCap, QpType, Sge, State};
use anyverbs_wire::{Lkey, Qpn};

use super::{receive, send};
use crate::protocol::credits::Credits;
use crate::protocol::handshake::PrivateData;
use crate::service::link::Key;
use crate::service::network::Network;

/// An ACK timeout of 0.27 s, with seven retries. Linux gives up after one retry, which a software peer
/// may well miss.
const ACK_TIMEOUT: u8 = 16;
const RETRIES: u8 = 7;
/// An RNR timer of 0.32 ms, with unlimited retries.
const RNR_TIMER: u8 = 10;
const RNR_RETRIES: u8 = 7;
/// The maximum outstanding READs and atomics, in each direction.
const MAX_RD_ATOMIC: u8 = 64;

/// A QP with its memory, its CQs and its CM id. Each resource is `None` until it has been created.
pub(super) struct Queues {
    network: Rc<Network>,
    pub id: Id,
    qp: Option<(QpId, Qpn)>,
    /// For sends and for receives.
    cqs: [Option<CqId>; 2],
    key: Option<u32>,
    /// The receive ring, followed by the send ring and the staging area.
    pub memory: Region,
}

impl Queues {
    pub fn open(network: &Rc<Network>, id: Id, index: usize) -> Result<Self, Error> {
        let (adapter, memory) = (&network.adapter, Region::default());
        let mut queues =
            Self { network: network.clone(), id, qp: None, cqs: [None; 2], key: None, memory };
        let (device, context) = (&adapter.device, adapter.context);
        adapter
            .channel
            .act(id, Action::Set(IdOption::AckTimeout(Timeout::saturating(ACK_TIMEOUT))))?;
        queues.memory = Region::allocate((receive::BYTES + send::BYTES) as usize)?;
        let access = Access::LOCAL_WRITE | Access::ON_DEMAND;
        queues.key = Some(device.register(adapter.pd, queues.memory.clone(), 0, access)?);
        for (at, entries) in super::RINGS.into_iter().enumerate() {
            let (owner, notifier) = (
                Owner { context, token: (2 * index + at) as u64 },
                Some(adapter.comp_channel.clone() as _),
            );
            let spec = CqSpec {
                owner,
                entries,
                channel: notifier,
                timestamps: false,
                ignore_overrun: false,
            };
            queues.cqs[at] = Some(device.create_cq(spec)?.0);
        }
        let (qp, number, _) = device.create_qp(&QpSpec {
            owner: Owner { context, token: !(index as u64) },
            qp_type: QpType::Rc,
            pd: adapter.pd,
            send_cq: queues.cqs[0],
            receive_cq: queues.cqs[1],
            srq: None,
            capacity: QpCap {
                sends: send::ENTRIES,
                receives: receive::ENTRIES,
                ..QpCap::default()
            },
            signal_all: false,
            thread_domain: None,
        })?;
        queues.qp = Some((qp, number));
        queues.transition(State::Init)?;
        Ok(queues)
    }

    pub fn device(&self) -> &Device {
        &self.network.adapter.device
    }

    pub fn qp(&self) -> Result<QpId, Error> {
        self.qp.map(|(id, _)| id).ok_or(Error::Unknown("QP"))
    }

    pub fn sge(&self, address: u64, length: usize) -> Sge {
        Sge { address, length: length as u32, key: Lkey(self.key.unwrap_or(0)) }
    }

    fn cq(&self, receives: bool) -> Result<CqId, Error> {
        self.cqs[usize::from(receives)].ok_or(Error::Unknown("completion queue"))
    }

    /// Moves completions to `into`, and says whether there were any.
    pub fn poll(&self, receives: bool, into: &mut impl Extend<Completion>) -> Result<bool, Error> {
        let take = |_, entry: &anyverbs_device::Cqe| into.extend([entry.completion()]);
        Ok(self.device().poll_cq(self.cq(receives)?, usize::MAX, take)? > 0)
    }

    pub fn arm(&self, receives: bool, solicited_only: bool) -> Result<(), Error> {
        self.device().arm_cq(self.cq(receives)?, solicited_only)
    }

    pub fn act(&self, action: Action) -> Result<(), Error> {
        self.network.adapter.channel.act(self.id, action).map(drop)
    }

    /// Moves the QP to `state`, with the attributes that the connection manager has negotiated.
    pub fn transition(&self, state: State) -> Result<(), Error> {
        let mut changes = self.network.adapter.channel.init_qp_attr(self.id, state)?;
        changes.min_rnr_timer = changes.min_rnr_timer.and(Some(RNR_TIMER));
        changes.access = changes
            .access
            .and(Some(Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC));
        self.device().modify_qp(self.qp()?, &changes).map(drop)
    }

    pub fn conn_params(&self, private_data: PrivateData, key: Key) -> Params {
        Params {
            qpn: self.qp.map(|(_, number)| number).unwrap_or_default(),
            private_data: private_data.encode(key.local, key.peer),
            responder_resources: MAX_RD_ATOMIC,
            initiator_depth: MAX_RD_ATOMIC,
            retry_count: RETRIES,
            rnr_retry_count: RNR_RETRIES,
            ..Params::default()
        }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        // Each call fails only if there is nothing to undo, or if the device has failed.
        let _ = (self.act(Action::Disconnect), self.act(Action::Destroy));
        let _ = self.qp.map(|(qp, _)| self.device().destroy_qp(qp));
        let _ = self.cqs.map(|cq| cq.map(|cq| self.device().destroy_cq(cq)));
        let _ = self.key.map(|key| self.device().remove_key(key));
    }
}

/// The credits and ACK state, which both the sender and the receiver update.
#[derive(Default)]
pub(super) struct FlowControl {
    pub credits: Credits,
    pub sends_bare_fragments: bool,
    /// A receive has completed successfully.
    pub has_received: bool,
    /// The peer has asked for an acknowledgement.
    pub ack_requested: bool,
    /// The last ACK that was sent to the peer.
    pub last_ack_sent: u64,
}

impl FlowControl {
    pub fn is_ack_pending(&self) -> bool {
        self.ack_requested || self.credits.needs_update()
    }
}
