//! The verbs on XRC domains and receive QPs. One that needs the daemon or the QP's owner begins a *call*, and
//! returns its number for [`Endpoint::poll_reply`].

use anyverbs_control::Slot;
use anyverbs_control::xrcd::XrcdId;
use anyverbs_transport::{PdId, QpAttr};
use anyverbs_wire::Qpn;
use rustix::io::Errno;

use crate::engine::endpoint::Endpoint;
use crate::engine::endpoint::progress::Pass;
use crate::engine::objects::async_events::Owner;
use crate::engine::objects::table::ContextId;
use crate::engine::xrc::handles::{Handle, HandleState, XrcQp};
use crate::engine::xrc::message::{Call, NO_SUCH_QP, Reply};
use crate::error::Error;

const NOT_AN_XRCD: Error = Error::Unknown("XRC domain");

impl Endpoint {
    /// Begins a call that the caller is to send to the daemon.
    pub fn begin_daemon_call(&mut self) -> Result<u32, Error> {
        self.check_working().map(|()| self.xrc.handles().begin_call(Slot::DAEMON))
    }

    /// Makes progress, and ends the call if its reply has come, the endpoint has failed or it is `overdue`.
    pub fn poll_reply(&mut self, call: u32, overdue: bool) -> Option<Result<Reply, Error>> {
        if self.progress(Pass::Thorough) {
            self.program.on_post();
        }
        let handles = self.xrc.handles();
        (self.failed || overdue || !handles.is_waiting(call)).then(|| match handles.end_call(call) {
            Some(Reply::Refused(errno, why)) => Err(Error::Xrc(errno, why)),
            Some(reply) => Ok(reply),
            None if self.failed => Err(Error::Fatal),
            None => Err(Error::Xrc(
                Errno::TIMEDOUT.raw_os_error(),
                "the daemon, or the process that made the XRC receive QP, does not answer; it may be stopped".into(),
            )),
        })
    }

    /// If this process is the owner, the call is served as deferred work.
    fn call_owner(&mut self, qp: Qpn, call: Call) -> u32 {
        let stops = match &call {
            Call::Modify(attr) => attr.stops(),
            call => matches!(call, Call::Close(_)),
        };
        if let Some(id) = self.xrc.target_id(qp).filter(|_| stops) {
            self.quiesce_qp(id);
        }
        self.path.resources().deferred().request();
        self.xrc.call(qp, call)
    }

    /// Makes a PD an opening of an XRC domain.
    pub fn set_xrcd(&mut self, pd: PdId, xrcd: XrcdId) -> Result<(), Error> {
        self.common().set_xrcd(pd, xrcd)
    }

    pub fn create_xrc_qp(&mut self, owner: Owner, pd: PdId) -> Result<XrcQp, Error> {
        self.check_working()?;
        let xrcd = self.common().xrcd(pd).ok_or(NOT_AN_XRCD)?;
        self.common().qp_numbers().check_room(self.limits.max_qp)?;
        self.path.qps().check_room(u32::MAX, 0)?;
        self.common().acquire(pd.into())?;
        self.xrc.create_qp(&mut self.path, owner, (pd, xrcd), self.mtu)
    }

    /// The caller must end with [`finish_open`](Self::finish_open).
    pub fn begin_open(&mut self, owner: Owner, pd: PdId, qp: Qpn) -> Result<(XrcQp, u32), Error> {
        self.check_working()?;
        let xrcd = self.common().xrcd(pd).ok_or(NOT_AN_XRCD)?;
        self.common().acquire(pd.into())?;
        let handle =
            self.xrc.handles().insert(Handle { qp, owner, pd, state: HandleState::Opening });
        Ok((handle, self.call_owner(qp, Call::Open(owner.token, xrcd))))
    }

    pub fn finish_open(&mut self, qp: XrcQp, is_granted: bool) -> Result<(), Error> {
        let handle = self.xrc.handles().remove(qp.token)?;
        if is_granted && handle.state != HandleState::Lost {
            self.xrc.handles().insert(Handle { state: HandleState::Open, ..handle });
            return Ok(());
        }
        self.common().release(handle.pd.into())?;
        // An owner that was merely stopped will yet count the handle.
        let call = self.call_owner(qp.number, Call::Close(qp.token));
        self.xrc.handles().end_call(call);
        Err(NO_SUCH_QP)
    }

    /// There is no call if the QP has ended already.
    pub fn close_xrc_qp(&mut self, qp: XrcQp) -> Result<Option<u32>, Error> {
        let handle = self.xrc.handles().remove(qp.token)?;
        self.path.resources().withdraw_events(handle.owner);
        self.common().release(handle.pd.into())?;
        Ok((handle.state != HandleState::Lost)
            .then(|| self.call_owner(qp.number, Call::Close(qp.token))))
    }

    pub fn modify_xrc_qp(&mut self, qp: XrcQp, attr: &QpAttr) -> Result<u32, Error> {
        self.check_attr(attr, self.mtu)?;
        match self.xrc.handles().get(qp.token)?.state {
            HandleState::Lost => Err(Error::XrcOwnerGone(qp.number)),
            _ => Ok(self.call_owner(qp.number, Call::Modify((*attr).into()))),
        }
    }

    /// There is no call if the QP has ended.
    pub fn query_xrc_qp(&mut self, qp: XrcQp) -> Result<Option<u32>, Error> {
        let is_lost = self.xrc.handles().get(qp.token)?.state == HandleState::Lost;
        Ok((!is_lost).then(|| self.call_owner(qp.number, Call::Query)))
    }

    /// A context of this process that has a handle to an XRC receive QP of its own.
    pub fn context_with_handle(&self, qp: Qpn) -> Option<ContextId> {
        self.xrc.context_with_handle(qp)
    }
}
