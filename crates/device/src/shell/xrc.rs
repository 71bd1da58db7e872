//! The verbs on XRC domains and receive QPs. Each may wait for the daemon or for another process.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyverbs_control::ToDaemon;
use anyverbs_control::xrcd::{Name, Request};
use anyverbs_transport::{PdId, QpAttr, State};
use anyverbs_wire::Qpn;
use rustix::fs::{Mode, OFlags};

use crate::engine::endpoint::Endpoint;
use crate::engine::endpoints::FIRST;
use crate::engine::objects::async_events::Owner;
use crate::engine::objects::qps::QpReport;
use crate::engine::objects::table::ContextId;
use crate::engine::xrc::handles::XrcQp;
use crate::engine::xrc::message::{NO_SUCH_QP, Reply};
use crate::error::Error;
use crate::settings::faults::Verb;
use crate::shell::device::Device;

/// A process answers at once, unless it has been stopped.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The pause between two looks for a reply doubles from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(2));

/// The file that names an XRC domain.
#[derive(Clone, Copy, Debug)]
pub struct XrcdFile<'a> {
    /// Any descriptor of the file.
    pub fd: BorrowedFd<'a>,
    /// The GUID of the device, which has domains of its own.
    pub guid: u64,
    /// Whether a domain is made if the file has none.
    pub create: bool,
    /// Whether it is an error if the file has one.
    pub exclusive: bool,
}

impl Device {
    fn await_reply(&self, call: u32) -> Result<Reply, Error> {
        let (start, mut pause) = (Instant::now(), PAUSES.0);
        loop {
            if let Some(reply) =
                self.call(FIRST, |it| it.poll_reply(call, start.elapsed() > TIMEOUT).transpose())?
            {
                return Ok(reply);
            }
            std::thread::sleep(pause);
            pause = (2 * pause).min(PAUSES.1);
        }
    }

    fn await_report(&self, call: u32) -> Result<QpReport, Error> {
        match self.await_reply(call)? {
            Reply::Qp(report) => Ok(*report),
            _ => Err(NO_SUCH_QP),
        }
    }

    fn call_daemon(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Result<Reply, Error> {
        let call = self.call(FIRST, Endpoint::begin_daemon_call)?;
        if let Err(error) = self.shared().daemon().send(&ToDaemon::Xrcd(call, request), fds) {
            self.call(FIRST, |it| Ok(it.poll_reply(call, true)))?;
            return Err(error.into());
        }
        self.await_reply(call)
    }

    /// Opens the XRC domain of a file, or with no file makes one for this opening alone.
    pub fn open_xrcd(&self, context: ContextId, file: Option<XrcdFile<'_>>) -> Result<PdId, Error> {
        let pd = self.verb(Verb::AllocPd, FIRST, |it| it.alloc_pd(context))?;
        let reply = match file {
            Some(file) => self.open_named(file),
            None => {
                self.call_daemon(Request::Open { name: None, create: true, exclusive: false }, &[])
            }
        };
        match reply {
            Ok(Reply::Xrcd(id)) => self.call(FIRST, |it| it.set_xrcd(pd, id)).map(|()| pd),
            other => self.close_xrcd(pd).and(other).and(Err(Error::Fatal)),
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

    /// Closes one opening of an XRC domain, if nothing uses that. Any other PD is just destroyed.
    pub fn close_xrcd(&self, pd: PdId) -> Result<(), Error> {
        if let Some(id) = self.verb(Verb::DeallocPd, FIRST, |it| it.dealloc_pd(pd))? {
            // A daemon that has ended holds no reference.
            let _ = self.call_daemon(Request::Close(id), &[]);
        }
        Ok(())
    }

    /// Makes an XRC receive QP, and returns the first handle to it.
    pub fn create_xrc_qp(&self, owner: Owner, pd: PdId) -> Result<XrcQp, Error> {
        self.verb(Verb::CreateQp, FIRST, |it| it.create_xrc_qp(owner, pd))
    }

    /// Makes another handle to an XRC receive QP of the domain, and returns it with the QP's state.
    pub fn open_xrc_qp(
        &self,
        owner: Owner,
        pd: PdId,
        number: Qpn,
    ) -> Result<(XrcQp, State), Error> {
        let (qp, call) = self.call(FIRST, |it| it.begin_open(owner, pd, number))?;
        let report = self.await_report(call);
        let opened = self.call(FIRST, |it| it.finish_open(qp, report.is_ok()));
        report.and_then(|report| opened.map(|()| (qp, report.state)))
    }

    /// Gives a handle up. The QP is destroyed with its last, in whichever process that is.
    pub fn close_xrc_qp(&self, qp: XrcQp) -> Result<(), Error> {
        if let Some(call) = self.verb(Verb::DestroyQp, FIRST, |it| it.close_xrc_qp(qp))? {
            // An owner that does not answer now acts on the call later, or has ended.
            let _ = self.await_reply(call);
        }
        Ok(())
    }

    /// [`modify_qp`](Self::modify_qp), through a handle.
    pub fn modify_xrc_qp(&self, qp: XrcQp, attr: &QpAttr) -> Result<State, Error> {
        let call = self.verb(Verb::ModifyQp, FIRST, |it| it.modify_xrc_qp(qp, attr))?;
        Ok(self.await_report(call)?.state)
    }

    /// [`query_qp`](Self::query_qp), through a handle.
    pub fn query_xrc_qp(&self, qp: XrcQp) -> Result<QpReport, Error> {
        match self.verb(Verb::QueryQp, FIRST, |it| it.query_xrc_qp(qp))? {
            Some(call) => self.await_report(call),
            None => Ok(QpReport {
                state: State::Error,
                attributes: Default::default(),
                draining: false,
            }),
        }
    }
}
