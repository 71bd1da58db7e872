//! The verbs on XRC domains and receive QPs. Each may wait for the daemon or for another process.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyverbs_control::xrcd::{Name, Request};
use anyverbs_control::{Slot, ToDaemon};
use anyverbs_transport::{PdId, QpAttr, State};
use anyverbs_wire::Qpn;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::handles::{Handle, NO_SUCH_QP, Pending};
use super::message::{Call, Message, Reply};
use super::{Target, Xrc};
use crate::device::EngineGuard;
use crate::engine::ProgressMode;
use crate::probe::Object;
use crate::{ContextId, Device, Error, Owner, QpId, QpReport, Verb};

/// A process answers at once, unless it has been stopped.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The pause between two looks for a reply doubles from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(2));

const NOT_AN_XRCD: Error = Error::Unknown("XRC domain");

/// The file that names an XRC domain.
#[derive(Clone, Copy, Debug)]
pub struct XrcdFile<'a> {
    /// Any descriptor of it.
    pub fd: BorrowedFd<'a>,
    /// The GUID of the device, which has domains of its own.
    pub guid: u64,
    /// Whether a domain is made if the file has none.
    pub create: bool,
    /// Whether it is an error if the file has one.
    pub exclusive: bool,
}

/// A handle to an XRC receive QP of any process.
#[derive(Clone, Copy, Debug)]
pub struct XrcQp {
    /// The QP's number.
    pub number: Qpn,
    token: u64,
}

impl Xrc {
    fn begin_call(&mut self, callee: Slot) -> u32 {
        self.last_call = self.last_call.wrapping_add(1).max(1);
        self.calls.insert(self.last_call, Pending { callee, reply: None });
        self.last_call
    }

    /// A context that has a handle to a QP of this process's own.
    pub fn session_with_handle(&self, qp: Qpn, id: QpId) -> Option<ContextId> {
        let mut holders = self.targets.get(&qp).filter(|it| it.id == id)?.holders.iter();
        let (_, token) = holders.find(|(slot, _)| *slot == Slot::of(qp))?;
        Some(self.handles.get(token)?.owner.context)
    }

    /// A context's handles, each with its QP's id if the QP is this process's.
    pub fn handles_of(&self, context: ContextId) -> Vec<(XrcQp, Option<QpId>)> {
        let handles = self.handles.iter().filter(|(_, it)| it.owner.context == context);
        let entry = |(&token, it): (_, &Handle)| {
            (XrcQp { number: it.qp, token }, self.targets.get(&it.qp).map(|it| it.id))
        };
        handles.map(entry).collect()
    }
}

impl Device {
    fn await_reply(&self, number: u32) -> Result<Reply, Error> {
        let (start, mut pause) = (Instant::now(), PAUSES.0);
        loop {
            let mut engine = self.lock()?;
            if engine.progress(ProgressMode::Thorough) {
                engine.policy.on_post();
            }
            let (failed, calls) = (engine.failed, &mut engine.resources.xrc.calls);
            let is_over = failed || start.elapsed() > TIMEOUT;
            if is_over || calls.get(&number).is_none_or(|it| it.reply.is_some()) {
                return match calls.remove(&number).and_then(|it| it.reply) {
                    Some(Reply::Refused(errno, why)) => Err(Error::Xrc(errno, why)),
                    Some(reply) => Ok(reply),
                    None if failed => Err(Error::Fatal),
                    None => Err(Error::Xrc(
                        Errno::TIMEDOUT.raw_os_error(),
                        "the daemon, or the process that made the XRC receive QP, does not answer; it may be stopped".into(),
                    )),
                };
            }
            drop(engine);
            std::thread::sleep(pause);
            pause = (2 * pause).min(PAUSES.1);
        }
    }

    fn call_daemon(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Result<Reply, Error> {
        let number = self.lock_unfailed()?.resources.xrc.begin_call(Slot::DAEMON);
        if let Err(error) = self.shared.daemon.send(&ToDaemon::Xrcd(number, request), fds) {
            self.lock()?.resources.xrc.calls.remove(&number);
            return Err(error.into());
        }
        self.await_reply(number)
    }

    /// If this process is the owner, the call is served as the lock is released.
    fn call_owner(&self, mut engine: EngineGuard<'_>, qp: Qpn, call: Call) -> Result<Reply, Error> {
        let stops = match &call {
            Call::Modify(attr) => matches!(attr.state, Some(State::Reset | State::Error)),
            call => matches!(call, Call::Close(_)),
        };
        if let Some(id) = engine.resources.xrc.targets.get(&qp).map(|it| it.id).filter(|_| stops) {
            engine.quiesce_qp(id);
        }
        let xrc = &mut engine.resources.xrc;
        let number = xrc.begin_call(Slot::of(qp));
        xrc.send(Slot::of(qp), &Message::Call { number, qp, call }, &[]);
        engine.resources.has_deferred_work = true;
        drop(engine);
        self.await_reply(number)
    }

    fn call_for_report(
        &self,
        engine: EngineGuard<'_>,
        qp: Qpn,
        call: Call,
    ) -> Result<QpReport, Error> {
        match self.call_owner(engine, qp, call)? {
            Reply::Qp(report) => Ok(*report),
            _ => Err(NO_SUCH_QP),
        }
    }

    /// Opens the XRC domain of a file, or with no file makes one for this opening alone.
    pub fn open_xrcd(&self, context: ContextId, file: Option<XrcdFile<'_>>) -> Result<PdId, Error> {
        let domain = self.alloc_pd(context)?;
        let reply = match file {
            Some(file) => self.open_named(file),
            None => {
                self.call_daemon(Request::Open { name: None, create: true, exclusive: false }, &[])
            }
        };
        match reply {
            Ok(Reply::Xrcd(id)) => {
                self.lock()?.resources.xrc.domains.insert(domain.0, id);
                Ok(domain)
            }
            other => {
                self.dealloc_pd(domain)?;
                other.and(Err(Error::Fatal))
            }
        }
    }

    fn open_named(
        &self,
        XrcdFile { fd, guid, create, exclusive }: XrcdFile<'_>,
    ) -> Result<Reply, Error> {
        let stat = rustix::fs::fstat(fd).map_err(std::io::Error::from)?;
        let name = Some(Name { guid, inode: (stat.st_dev, stat.st_ino) });
        // The daemon is to hold the inode only. The open file would keep the program's `flock` alive.
        let path = format!("/proc/thread-self/fd/{}", fd.as_raw_fd());
        let inode = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        self.call_daemon(
            Request::Open { name, create, exclusive },
            &[inode.as_ref().map_or(fd, AsFd::as_fd)],
        )
    }

    /// Closes one opening of an XRC domain, if nothing uses that. Any other domain is just destroyed.
    pub fn close_xrcd(&self, domain: PdId) -> Result<(), Error> {
        // Once the domain is destroyed, another thread may open one under the same local number.
        let id = self.lock()?.resources.xrc.domains.remove(&domain.0);
        let destroyed = self.dealloc_pd(domain);
        match id {
            // A daemon that has ended holds no reference.
            Some(id) if destroyed.is_ok() => drop(self.call_daemon(Request::Close(id), &[])),
            Some(id) => drop(self.lock()?.resources.xrc.domains.insert(domain.0, id)),
            None => {}
        }
        destroyed
    }

    /// Makes an XRC receive QP, and returns the first handle to it.
    pub fn create_xrc_qp(&self, owner: Owner, domain: PdId) -> Result<XrcQp, Error> {
        let engine = &mut *self.enter_verb_unfailed(Verb::CreateQp)?;
        let (qps, resources) = (&mut engine.qps, &mut engine.resources);
        let xrcd = resources.xrc.id_of(domain).ok_or(NOT_AN_XRCD)?;
        qps.table.check_room(self.port().limits().max_qp, 0)?;
        resources.pds.get(domain)?.users.count(true);
        engine.schedule.reserve(qps.table.len() + 1);
        let bindings = qps
            .insert(|id, number| super::responder(id, number, xrcd, self.port().mtu()))?
            .bindings;
        resources.on_made(Object::Qp(bindings.id.0));
        let (qp, token) = (bindings.number, owner.token);
        resources.xrc.targets.insert(qp, Target::new(bindings.id, (Slot::of(qp), token)));
        resources.xrc.handles.insert(token, Handle { qp, owner, domain, open: true, lost: false });
        Ok(XrcQp { number: qp, token })
    }

    /// Makes another handle to an XRC receive QP of the domain, and returns it with the QP's state.
    pub fn open_xrc_qp(
        &self,
        owner: Owner,
        domain: PdId,
        qp: Qpn,
    ) -> Result<(XrcQp, State), Error> {
        let mut engine = self.lock_unfailed()?;
        let (resources, token) = (&mut engine.resources, owner.token);
        let xrcd = resources.xrc.id_of(domain).ok_or(NOT_AN_XRCD)?;
        resources.pds.get(domain)?.users.count(true);
        resources.xrc.handles.insert(token, Handle { qp, owner, domain, open: false, lost: false });
        let report = self.call_for_report(engine, qp, Call::Open(token, xrcd));
        let mut engine = self.lock()?;
        let resources = &mut engine.resources;
        let handle = resources.xrc.handles.get_mut(&token).filter(|it| !it.lost);
        if let (Ok(report), Some(handle)) = (&report, handle) {
            handle.open = true;
            return Ok((XrcQp { number: qp, token }, report.state));
        }
        resources.xrc.handles.remove(&token);
        resources.pds.get(domain)?.users.count(false);
        // An owner that was merely stopped will yet count the handle. No call has the number 0.
        resources.xrc.send(
            Slot::of(qp),
            &Message::Call { number: 0, qp, call: Call::Close(token) },
            &[],
        );
        resources.has_deferred_work = true;
        report.and(Err(NO_SUCH_QP))
    }

    /// Gives a handle up. The QP is destroyed with its last, in whichever process that is.
    pub fn close_xrc_qp(&self, XrcQp { number, token }: XrcQp) -> Result<(), Error> {
        let mut engine = self.enter_verb(Verb::DestroyQp)?;
        let resources = &mut engine.resources;
        let handle = resources.xrc.handles.remove(&token).ok_or(NO_SUCH_QP)?;
        handle.owner.withdraw(&resources.contexts);
        resources.pds.get(handle.domain)?.users.count(false);
        if !handle.lost {
            // An owner that does not answer now acts on it later, or has ended.
            let _ = self.call_owner(engine, number, Call::Close(token));
        }
        Ok(())
    }

    /// [`modify_qp`](Self::modify_qp), through a handle.
    pub fn modify_xrc_qp(&self, qp: XrcQp, attr: &QpAttr) -> Result<State, Error> {
        let engine = self.enter_to_modify(attr)?;
        if engine.resources.xrc.handles.get(&qp.token).ok_or(NO_SUCH_QP)?.lost {
            return Err(Error::XrcOwnerGone(qp.number));
        }
        self.check_route(attr, self.port().mtu())?;
        Ok(self.call_for_report(engine, qp.number, Call::Modify((*attr).into()))?.state)
    }

    /// [`query_qp`](Self::query_qp), through a handle.
    pub fn query_xrc_qp(&self, qp: XrcQp) -> Result<QpReport, Error> {
        let engine = self.enter_verb(Verb::QueryQp)?;
        if engine.resources.xrc.handles.get(&qp.token).ok_or(NO_SUCH_QP)?.lost {
            return Ok(QpReport {
                state: State::Error,
                attributes: Default::default(),
                draining: false,
            });
        }
        self.call_for_report(engine, qp.number, Call::Query)
    }
}
