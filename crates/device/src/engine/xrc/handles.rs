//! This process's handles to XRC receive QPs, and its calls to their owners and to the daemon.

use std::collections::BTreeMap;

use anyverbs_control::Slot;
use anyverbs_control::xrcd::{Refusal, XrcdId};
use anyverbs_transport::PdId;
use anyverbs_wire::Qpn;
use rustix::io::Errno;

use crate::engine::datapath::Datapath;
use crate::engine::event::Event;
use crate::engine::objects::async_events::{EventKind, Owner};
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::ContextId;
use crate::engine::xrc::message::{NO_SUCH_QP, Reply};
use crate::error::Error;

/// A handle to an XRC receive QP of any process.
#[derive(Clone, Copy, Debug)]
pub struct XrcQp {
    /// The QP's number.
    pub number: Qpn,
    pub(crate) token: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HandleState {
    /// The QP's owner has not counted the handle yet.
    Opening,
    Open,
    /// The QP has ended with its process, and its number may come to name another.
    Lost,
}

#[derive(Clone, Copy)]
pub(crate) struct Handle {
    pub qp: Qpn,
    pub owner: Owner,
    pub pd: PdId,
    pub state: HandleState,
}

#[derive(Default)]
pub(crate) struct Handles {
    /// By token.
    handles: BTreeMap<u64, Handle>,
    /// The calls that await their reply, by number, each with its callee.
    calls: BTreeMap<u32, (Slot, Option<Reply>)>,
    last_call: u32,
}

impl Handles {
    pub fn insert(&mut self, handle: Handle) -> XrcQp {
        self.handles.insert(handle.owner.token, handle);
        XrcQp { number: handle.qp, token: handle.owner.token }
    }

    pub fn get(&self, token: u64) -> Result<Handle, Error> {
        self.handles.get(&token).copied().ok_or(NO_SUCH_QP)
    }

    pub fn remove(&mut self, token: u64) -> Result<Handle, Error> {
        self.handles.remove(&token).ok_or(NO_SUCH_QP)
    }

    pub fn of_context(&self, context: ContextId) -> Vec<XrcQp> {
        let handles = self.handles.iter().filter(|(_, it)| it.owner.context == context);
        handles.map(|(&token, it)| XrcQp { number: it.qp, token }).collect()
    }

    /// Returns the number of a new call, which is never 0.
    pub fn begin_call(&mut self, callee: Slot) -> u32 {
        self.last_call = self.last_call.wrapping_add(1).max(1);
        self.calls.insert(self.last_call, (callee, None));
        self.last_call
    }

    pub fn is_waiting(&self, call: u32) -> bool {
        self.calls.get(&call).is_some_and(|(_, reply)| reply.is_none())
    }

    /// Ends a call, and returns its reply if that has come.
    pub fn end_call(&mut self, call: u32) -> Option<Reply> {
        self.calls.remove(&call)?.1
    }

    pub fn on_reply(&mut self, from: Slot, call: u32, reply: Reply) {
        if let Some((_, room)) = self.calls.get_mut(&call).filter(|(callee, _)| *callee == from) {
            room.get_or_insert(reply);
        }
    }

    /// The daemon has answered a call about a domain.
    pub fn on_daemons_reply(&mut self, call: u32, outcome: Result<XrcdId, Refusal>) {
        let refused = |refusal: Refusal| {
            // The errnos are those of `ib_uverbs_open_xrcd`.
            let errno = match refusal {
                Refusal::Exists => Errno::INVAL,
                Refusal::Missing => Errno::AGAIN,
                Refusal::Full => Errno::NOMEM,
            };
            Reply::Refused(errno.raw_os_error(), refusal.to_string())
        };
        self.on_reply(Slot::DAEMON, call, outcome.map_or_else(refused, Reply::Xrcd));
    }

    /// Raises a QP's event on each of its handles.
    pub fn raise(&self, resources: &Resources, qp: Qpn, kind: EventKind) {
        for handle in
            self.handles.values().filter(|it| it.qp == qp && it.state == HandleState::Open)
        {
            resources.raise(handle.owner, kind);
        }
    }

    /// A process has ended, and its QPs with it.
    pub fn on_owner_gone(&mut self, path: &mut Datapath, owner: Slot) {
        for (_, reply) in self.calls.values_mut().filter(|(callee, _)| *callee == owner) {
            reply.get_or_insert_with(|| NO_SUCH_QP.into());
        }
        for handle in self.handles.values_mut().filter(|it| Slot::of(it.qp) == owner) {
            if std::mem::replace(&mut handle.state, HandleState::Lost) == HandleState::Open {
                path.emit(Event::XrcOwnerGone(handle.qp));
                path.resources().raise(handle.owner, EventKind::QpFatal);
            }
        }
    }
}
