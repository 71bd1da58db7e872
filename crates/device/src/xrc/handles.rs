//! The handles to an XRC receive QP: their calls as the owner serves them, and their events.

use anyverbs_control::Slot;
use anyverbs_control::xrcd::{Refusal, XrcdId};
use anyverbs_transport::{PdId, State};
use anyverbs_wire::Qpn;
use rustix::io::Errno;

use super::Xrc;
use super::message::{Call, Message, Reply};
use crate::engine::Engine;
use crate::probe::Object;
use crate::{Error, EventKind, Owner, QpReport};

pub(super) const NO_SUCH_QP: Error = Error::Unknown("QP in this XRC domain");

pub(super) struct Handle {
    pub qp: Qpn,
    pub owner: Owner,
    pub domain: PdId,
    /// Whether the QP's owner has counted it.
    pub open: bool,
    /// The QP has ended with its process, and its number may come to name another.
    pub lost: bool,
}

/// A call of this process.
pub(super) struct Pending {
    pub callee: Slot,
    pub reply: Option<Reply>,
}

impl Xrc {
    pub(super) fn on_reply(&mut self, from: Slot, number: u32, reply: Reply) {
        if let Some(pending) = self.calls.get_mut(&number).filter(|it| it.callee == from) {
            pending.reply.get_or_insert(reply);
        }
    }

    /// The daemon has answered a call about a domain.
    pub fn on_daemons_reply(&mut self, number: u32, outcome: Result<XrcdId, Refusal>) {
        let refused = |refusal: Refusal| {
            // Those of `ib_uverbs_open_xrcd`.
            let errno = match refusal {
                Refusal::Exists => Errno::INVAL,
                Refusal::Missing => Errno::AGAIN,
                Refusal::Full => Errno::NOMEM,
            };
            Reply::Refused(errno.raw_os_error(), refusal.to_string())
        };
        self.on_reply(Slot::DAEMON, number, outcome.map_or_else(refused, Reply::Xrcd));
    }
}

impl Engine {
    pub(super) fn serve(&mut self, from: Slot, number: u32, qp: Qpn, call: Call) {
        let reply = self.carry_out(from, qp, call).unwrap_or_else(Reply::from);
        self.resources.xrc.send(from, &Message::Reply { number, reply }, &[]);
    }

    fn carry_out(&mut self, from: Slot, qp: Qpn, call: Call) -> Result<Reply, Error> {
        let target = self.resources.xrc.targets.get_mut(&qp).ok_or(NO_SUCH_QP)?;
        let id = target.id;
        match call {
            Call::Open(token, xrcd) if self.qps.table.get(id)?.bindings.xrcd == Some(xrcd) => {
                target.holders.push((from, token))
            }
            Call::Open(..) => return Err(NO_SUCH_QP),
            _ if !target.holders.iter().any(|&(slot, _)| slot == from) => return Err(NO_SUCH_QP),
            Call::Close(token) => {
                self.remove_holders(qp, |holder| holder == (from, token));
                return Ok(Reply::Closed);
            }
            Call::Modify(attr) => {
                self.send_delayed_acks();
                if self.apply_changes(id, &attr)? == State::Reset {
                    self.resources.xrc.end_connection(qp);
                }
            }
            Call::Query => {}
        }
        Ok(Reply::Qp(QpReport::of(&self.qps.table.get(id)?.qp).into()))
    }

    /// Forgets the handles that are `gone`, and destroys the QP if they were its last.
    pub(super) fn remove_holders(&mut self, qp: Qpn, gone: impl Fn((Slot, u64)) -> bool) {
        let Some(target) = self.resources.xrc.targets.get_mut(&qp) else { return };
        target.holders.retain(|&holder| !gone(holder));
        let (id, is_unused) = (target.id, target.holders.is_empty());
        if !target.holders.iter().any(|&(slot, _)| slot == self.counters.slot) {
            // What keeps it now is no leak of this process.
            self.resources.on_destroyed(Object::Qp(id.0));
        }
        if is_unused {
            self.send_delayed_acks();
            self.resources.xrc.end_connection(qp);
            self.resources.xrc.targets.remove(&qp);
            if let Ok(qpc) = self.qps.remove(id) {
                self.schedule.forget(&qpc);
            }
        }
    }

    /// Sends an event on its way to every handle, as Linux does.
    pub(super) fn broadcast_event(&mut self, qp: Qpn, kind: EventKind) {
        let xrc = &mut self.resources.xrc;
        let mut slots = match xrc.targets.get(&qp) {
            Some(target) => target.holders.iter().map(|&(slot, _)| slot).collect(),
            None => Vec::from_iter(xrc.proxies.contains_key(&qp).then_some(Slot::of(qp))),
        };
        slots.sort();
        slots.dedup();
        for slot in slots {
            xrc.send(slot, &Message::Event(qp, kind.into()), &[]);
        }
    }

    pub(super) fn raise_on_handles(&self, qp: Qpn, kind: EventKind) {
        let handles = self.resources.xrc.handles.values();
        for handle in handles.filter(|it| it.qp == qp && it.open && !it.lost) {
            handle.owner.raise(&self.resources.contexts, kind);
        }
    }

    /// A process has ended, and its QPs with it.
    pub(super) fn lose_handles(&mut self, owner: Slot) {
        let xrc = &mut self.resources.xrc;
        for pending in xrc.calls.values_mut().filter(|it| it.callee == owner) {
            pending.reply.get_or_insert_with(|| NO_SUCH_QP.into());
        }
        for handle in xrc.handles.values_mut().filter(|it| Slot::of(it.qp) == owner) {
            if !std::mem::replace(&mut handle.lost, true) && handle.open {
                crate::report(Error::XrcOwnerGone(handle.qp));
                handle.owner.raise(&self.resources.contexts, EventKind::QpFatal);
            }
        }
    }
}
