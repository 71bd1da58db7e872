//! A process's handle to a socket: its addresses, its options and its registered memory.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyverbs_device::Spinner;
use anyverbs_sys::label::Label;
use anyverbs_sys::loan::SWEEP;
use anyverbs_sys::lock::Lock;
use anyverbs_sys::memory::Region;
use anyverbs_sys::readiness::Readiness;
use anyverbs_wire::limits;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::ServiceConnection;
use crate::calls::{Answer, Call, SocketCall};
use crate::error::os;
use crate::protocol::header::PROBE_PORT;
use crate::protocol::message::{Cookie, Vector};
use crate::shared::{ControlBlock, Timestamps, Word};
use crate::{Error, Result, Transport};

/// The kind in the [`Label`] of every socket's descriptor.
pub const LABEL: u8 = b'r';
/// Linux's smallest send limit. Its smallest receive limit is half of that.
const MIN_LIMIT: u64 = 2304;
/// The pages that an unaligned MiB touches.
const MAX_PAGES: u64 = 257;

pub(super) const UNBOUND: Error = Error::new(Errno::NOTCONN, "the socket is not bound");
pub(super) const NO_RDMA: Error = Error::new(Errno::OPNOTSUPP, "TCP has no RDMA and no atomics");

/// An option that is on or off.
#[derive(Clone, Copy, Debug)]
#[allow(
    missing_docs,
    reason = "they are `RDS_RECVERR`, `RDS_CONG_MONITOR`, `SO_ZEROCOPY` and `EPOLLET`"
)]
pub enum BoolOption {
    ReportErrors,
    MonitorCongestion,
    Zerocopy,
    EdgeTriggered,
}

/// `SO_SNDBUF` or `SO_RCVBUF`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Limit {
    Send,
    Receive,
}

/// One process's view of a socket. Only descriptors keep a socket open, and a handle does not.
pub struct Handle {
    pub(super) service: Arc<ServiceConnection>,
    block: Arc<ControlBlock>,
    /// The last datagram went directly to or from a local socket, so a reply may come soon enough to
    /// spin for.
    pub(super) should_spin: AtomicBool,
    pub(super) receive_spinner: Lock<Spinner>,
    pub(super) congestion_spinner: Lock<Spinner>,
}

/// Whether an address can be that of one host.
pub(super) fn is_unicast(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_multicast() && ip != IpAddr::from([255; 4])
}

pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

impl Limit {
    fn word(self) -> Word {
        match self {
            Self::Send => Word::SendLimit,
            Self::Receive => Word::ReceiveLimit,
        }
    }
}

impl BoolOption {
    fn word(self) -> Word {
        match self {
            Self::ReportErrors => Word::ReportErrors,
            Self::MonitorCongestion => Word::MonitorCongestion,
            Self::Zerocopy => Word::Zerocopy,
            Self::EdgeTriggered => Word::EdgeTriggered,
        }
    }
}

impl Handle {
    /// Makes a socket, and returns it with its descriptor, which is closed on `exec`.
    pub fn create(service: Arc<ServiceConnection>) -> Result<(Self, OwnedFd)> {
        let (near, far) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .map_err(os)?;
        // The host's defaults, which the kernel reports doubled.
        let limit = |size: usize| limits::RDS_BUFFER.min(size as u64 / 2);
        let send_limit = limit(sockopt::socket_send_buffer_size(&near).map_err(os)?);
        let receive_limit = limit(sockopt::socket_recv_buffer_size(&near).map_err(os)?);
        Readiness::prepare(near.as_fd()).map_err(os)?;
        let id = Label::attach(near.as_fd(), LABEL)?.id;
        let inode = rustix::fs::fstat(&near).map_err(os)?.st_ino;
        let open = Call::On(id, SocketCall::Open { send_limit, receive_limit, inode });
        let block = service.map_own_socket(service.call(&open, &[far.as_fd()])?)?;
        Ok((Self::of_block(service, block), near))
    }

    /// Attaches to an existing socket of which this process has a descriptor.
    pub fn attach(service: Arc<ServiceConnection>, id: u64) -> Result<Self> {
        let block =
            service.map_own_socket(service.call(&Call::On(id, SocketCall::Attach), &[])?)?;
        Ok(Self::of_block(service, block))
    }

    fn of_block(service: Arc<ServiceConnection>, block: Arc<ControlBlock>) -> Self {
        let [receive_spinner, congestion_spinner] =
            [service.policies; 2].map(|it| Lock::new(Spinner::new(it)));
        Self { service, block, should_spin: false.into(), receive_spinner, congestion_spinner }
    }

    /// The socket's id.
    pub fn id(&self) -> u64 {
        self.block.id
    }

    /// Whether the socket has ended.
    pub fn is_closed(&self) -> bool {
        !self.block().is_ok_and(|block| !block.is(Word::Closed))
    }

    /// The service connection through which the socket was created or attached.
    pub fn service(&self) -> &ServiceConnection {
        &self.service
    }

    pub(super) fn block(&self) -> Result<&ControlBlock> {
        self.service.check_process().map(|()| &*self.block)
    }

    fn call(&self, call: SocketCall) -> Result<Answer> {
        Ok(self.service.call(&Call::On(self.id(), call), &[])?.0)
    }

    /// Ends the socket, whatever descriptors it still has.
    pub fn close(&self) -> Result<()> {
        self.call(SocketCall::Close { forced: true }).map(drop)
    }

    /// Binds the socket to an address of this host. Port 0 picks a free one.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let address = canonical(address);
        if !is_unicast(address.ip()) {
            return Err(Error::new(
                Errno::INVAL,
                "RDS binds to one address of this host, and not to a wildcard or a group",
            ));
        }
        if address.port() == PROBE_PORT {
            return Err(Error::new(Errno::INVAL, "RDS keeps port 1 for itself"));
        }
        self.call(SocketCall::Bind(address)).map(drop)
    }

    /// Sets the default destination.
    pub fn connect(&self, address: SocketAddr) -> Result<()> {
        match canonical(address) {
            address if is_unicast(address.ip()) => {
                self.block().map(|it| it.set_address(Word::Peer, address))
            }
            address if address.ip().is_unspecified() => {
                Err(Error::new(Errno::DESTADDRREQ, "a wildcard is no destination"))
            }
            _ => Err(Error::new(Errno::INVAL, "RDS has no broadcast and no multicast")),
        }
    }

    /// The bound address and the default destination.
    pub fn addresses(&self) -> Result<[Option<SocketAddr>; 2]> {
        self.block().map(|block| [Word::Bound, Word::Peer].map(|word| block.address(word)))
    }

    pub(super) fn bound(&self) -> Result<SocketAddr> {
        self.block()?.address(Word::Bound).ok_or(UNBOUND)
    }

    /// Reads a boolean option.
    pub fn option(&self, switch: BoolOption) -> Result<bool> {
        self.block().map(|block| block.is(switch.word()))
    }

    /// Sets a boolean option.
    pub fn set_option(&self, switch: BoolOption, on: bool) -> Result<()> {
        self.block().map(|block| block.set(switch.word(), on))
    }

    /// A limit in bytes, which is half of what `getsockopt` reports.
    pub fn limit(&self, limit: Limit) -> Result<u64> {
        self.block().map(|block| block.get(limit.word()))
    }

    /// Sets a limit, clamped to our own bounds. The kernel's maximum, which only root can raise, does
    /// not apply.
    pub fn set_limit(&self, fd: BorrowedFd<'_>, limit: Limit, bytes: u32) -> Result<()> {
        let block = self.block()?;
        let min = match limit {
            Limit::Send => MIN_LIMIT,
            Limit::Receive => MIN_LIMIT / 2,
        };
        block.set(limit.word(), u64::from(bytes).clamp(min, limits::RDS_BUFFER));
        block.update_readiness(self.service.locker, Some(fd));
        block.area().wake();
        Ok(())
    }

    /// The `rds_rx_trace_so` that is in force, as a number.
    pub fn traces(&self) -> Result<u32> {
        self.block().map(|block| block.get(Word::Traces) as u32)
    }

    /// Sets the `rds_rx_trace_so`.
    pub fn set_traces(&self, traces: u32) -> Result<()> {
        self.block().map(|block| block.set(Word::Traces, traces))
    }

    /// Whether and how datagrams come with their time of arrival.
    pub fn timestamps(&self) -> Result<Timestamps> {
        self.block().map(ControlBlock::timestamps)
    }

    /// Sets whether and how datagrams are timestamped.
    pub fn set_timestamps(&self, timestamps: Timestamps) -> Result<()> {
        self.block().map(|block| block.set(Word::Timestamps, timestamps.bits()))
    }

    /// The transport to other hosts, once one is chosen.
    pub fn transport(&self) -> Result<Option<Transport>> {
        self.block().map(ControlBlock::transport)
    }

    /// Chooses the transport, before `bind` chooses the default.
    pub fn set_transport(&self, transport: Transport) -> Result<()> {
        if self.block()?.choose_transport(transport) {
            Ok(())
        } else {
            Err(Error::new(Errno::OPNOTSUPP, "the socket has a transport already"))
        }
    }

    /// The type of service.
    pub fn tos(&self) -> Result<u8> {
        self.block().map(|block| block.get(Word::Tos) as u8)
    }

    /// Sets the type of service.
    pub fn set_tos(&self, tos: u8) -> Result<()> {
        let block = self.block()?;
        let transport =
            block.transport().ok_or(Error::new(Errno::NOTTY, "the socket has no transport yet"))?;
        if block.is(Word::Tos) || block.is(Word::HasSent) {
            return Err(Error::new(
                Errno::INVAL,
                "the type of service is set once, before the first send",
            ));
        }
        block.set(Word::Tos, if transport == Transport::Tcp { 0 } else { tos });
        Ok(())
    }

    /// Drops the messages for an address that are not acknowledged yet.
    pub fn cancel(&self, to: SocketAddr) -> Result<()> {
        self.bound()?;
        self.call(SocketCall::Cancel(canonical(to))).map(drop)
    }

    /// Fails unless the socket is one that can do RDMA.
    pub fn check_rdma(&self) -> Result<()> {
        self.bound()?;
        if self.transport()? == Some(Transport::Tcp) { Err(NO_RDMA) } else { Ok(()) }
    }

    /// Lets peers read, write and update the pages of `memory`, until the cookie is freed or the
    /// socket is closed. With `once`, the datagram of the first RDMA frees it.
    pub fn register(&self, memory: &Region, once: bool) -> Result<Cookie> {
        self.check_rdma()?;
        let page = rustix::param::page_size() as u64;
        let slack = memory.address() % page;
        let pages = (slack + memory.length()).div_ceil(page);
        if memory.length() == 0 {
            return Err(Error::new(Errno::INVAL, "the range to register is empty"));
        }
        if pages > MAX_PAGES {
            return Err(Error::new(Errno::MSGSIZE, "one cookie covers at most 257 pages"));
        }
        memory.populate(true).map_err(|_| Error::FAULT)?;
        let key = self.with_loans([memory.whole_pages()], &mut [[0; 2]], |vectors| {
            let [loan, length] = vectors[0];
            self.service.number(&Call::On(self.id(), SocketCall::Register { loan, length, once }))
        })?;
        Ok(Cookie(slack << 32 | key))
    }

    /// Lends regions to the service, fills in one of `vectors` for each, and calls `submit` to pass
    /// those to the service. The service ends the loans, unless `submit` fails. A loan keeps its pages
    /// until it ends.
    pub fn with_loans<T>(
        &self,
        regions: impl IntoIterator<Item = Region>,
        vectors: &mut [Vector],
        submit: impl FnOnce(&[Vector]) -> Result<T>,
    ) -> Result<T> {
        const FULL: Error =
            Error::new(Errno::NOMEM, "the process has its limit of ranges under RDMA");
        self.check_rdma()?;
        let lent = self.service.with_lender(|lender| {
            let loans = regions.into_iter().map_while(|it| Some([lender.lend(&it)?, it.length()]));
            vectors.iter_mut().zip(loans).map(|(vector, loan)| *vector = loan).count()
        })?;
        let outcome = if lent == vectors.len() { submit(vectors) } else { Err(FULL) };
        if outcome.is_err() {
            let lent = &vectors[..lent];
            self.service.with_lender(|lender| lent.iter().for_each(|it| lender.withdraw(it[0])))?;
        }
        outcome
    }

    /// Fails unless a cookie is one of this socket's.
    pub fn check_cookie(&self, cookie: Cookie) -> Result<()> {
        self.call(SocketCall::Check(cookie)).map(drop)
    }

    /// Frees a cookie. When this returns, no peer touches its memory any more.
    pub fn free(&self, cookie: Cookie) -> Result<()> {
        self.call(SocketCall::Free(cookie)).map(|_| self.service.sweep_loans(SWEEP))
    }
}
