//! The attributes with which a program modifies its own QP, as `rdma_init_qp_attr` returns them.

use anyverbs_wire::{Psn, Qpn};

use super::{Cm, IdState};
use crate::connection::{ConnectionAttrs, State};
use crate::{DATAGRAM_QKEY, Id, Path, QpType, Refused, Timeout};

/// The target state of a QP transition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// Initialised.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
}

/// The remote access that the QP allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum RemoteAccess {
    /// Nothing, since there is no peer yet.
    None,
    /// WRITE.
    Write,
    /// WRITE, READ and atomics.
    All,
}

/// The arguments of `ibv_modify_qp`. Those that are `Some` make up its mask, with the state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct QpAttributes {
    /// The port.
    pub port: Option<u8>,
    /// The index into the port's P_Key table.
    pub pkey_index: Option<u16>,
    /// The Q_Key.
    pub qkey: Option<u32>,
    /// The access flags.
    pub access: Option<RemoteAccess>,
    /// Both the address vector and the path MTU.
    pub path: Option<Path>,
    /// The peer's QP.
    pub dest_qpn: Option<Qpn>,
    /// The first PSN to expect.
    pub rq_psn: Option<Psn>,
    /// `max_dest_rd_atomic`.
    pub responder_resources: Option<u8>,
    /// The code of the delay that an RNR NAK asks for.
    pub min_rnr_timer: Option<u8>,
    /// The first PSN to send.
    pub sq_psn: Option<Psn>,
    /// `max_rd_atomic`.
    pub initiator_depth: Option<u8>,
    /// Retries after an ACK timeout.
    pub retry_count: Option<u8>,
    /// Retries after an RNR NAK.
    pub rnr_retry_count: Option<u8>,
    /// How long to wait for an acknowledgement.
    pub ack_timeout: Option<Timeout>,
}

impl Cm {
    /// The attributes that take the id's QP to `state`. The id needs a source address that is no
    /// wildcard. As in Linux, a UD id and one with no connection yet get those for INIT whatever
    /// they ask for.
    pub fn qp_attributes(&self, id: Id, state: QpState) -> Result<QpAttributes, Refused> {
        let endpoint = self.endpoint(id)?;
        endpoint.device_address().ok_or(Refused::WrongState)?;
        let connection = match endpoint.state {
            _ if endpoint.qp_type == QpType::Ud => {
                return Ok(QpAttributes { qkey: Some(DATAGRAM_QKEY), ..on_port() });
            }
            IdState::Connection(connection) => self.manager.connection(connection),
            _ => return Ok(init(RemoteAccess::None)),
        };
        let attrs = &connection.attrs;
        match connection.state {
            State::ReqSent if state == QpState::Init => {}
            State::ReqReceived { .. }
            | State::RepSent
            | State::RepReceived
            | State::Established => {}
            _ => return Err(Refused::WrongState),
        }
        Ok(match state {
            QpState::Init if attrs.responder_resources == 0 => init(RemoteAccess::Write),
            QpState::Init => init(RemoteAccess::All),
            QpState::Rtr => ready_to_receive(attrs),
            QpState::Rts => ready_to_send(attrs, endpoint.options.ack_timeout),
        })
    }
}

fn on_port() -> QpAttributes {
    QpAttributes { port: Some(1), pkey_index: Some(0), ..QpAttributes::default() }
}

fn init(access: RemoteAccess) -> QpAttributes {
    QpAttributes { access: Some(access), ..on_port() }
}

fn ready_to_receive(attrs: &ConnectionAttrs) -> QpAttributes {
    let responder = attrs.qp_type.is_responder();
    QpAttributes {
        path: Some(attrs.path),
        dest_qpn: Some(attrs.remote_qpn),
        rq_psn: Some(attrs.rq_psn),
        responder_resources: responder.then_some(attrs.responder_resources),
        min_rnr_timer: responder.then_some(0),
        ..QpAttributes::default()
    }
}

fn ready_to_send(attrs: &ConnectionAttrs, ack_timeout: Option<Timeout>) -> QpAttributes {
    let requester = attrs.qp_type.is_requester();
    let reliable = requester || attrs.qp_type.is_responder();
    QpAttributes {
        sq_psn: Some(attrs.sq_psn),
        initiator_depth: requester.then_some(attrs.initiator_depth),
        retry_count: requester.then_some(attrs.retry_count),
        rnr_retry_count: requester.then_some(attrs.rnr_retry_count),
        ack_timeout: reliable.then_some(ack_timeout.unwrap_or(attrs.ack_timeout)),
        ..QpAttributes::default()
    }
}
