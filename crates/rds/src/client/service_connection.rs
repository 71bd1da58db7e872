//! A process's connection to the RDS service.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use anyverbs_control::{
    ConnectError, Connection, Credential, FabricName, FabricPort, NamespaceEnded,
};
use anyverbs_device::{Config, Policies, logging};
use anyverbs_sys::address_space::AddressSpace;
use anyverbs_sys::area::Area;
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::fork::{Generation, PrivateFd};
use anyverbs_sys::loan::Lender;
use anyverbs_sys::spawn::Background;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType, shutdown};

use super::capture::Capture;
use super::faults::Faults;
use crate::calls::{Answer, Call, SERVICE, SocketCall, VERSION};
use crate::error::{of_device, os};
use crate::info::Info;
use crate::protocol::header::PING_PORT;
use crate::shared::{ControlBlock, Locker, PeerMap, Word};
use crate::{Error, Result};

/// Bounds the route cache, in which each socket of this host takes a descriptor.
const MAX_ROUTES: usize = 256;
/// A process that holds a lock for longer has been stopped.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);

/// Where datagrams for an address go.
#[derive(Clone)]
pub enum Route {
    /// Straight into a socket of this host.
    Socket(Arc<ControlBlock>),
    /// Through the service, to another host.
    Peer(Arc<PeerMap>),
    /// To a port of this host that no socket has. The service answers pings, and drops the rest.
    Unbound,
}

/// State shared with the thread that watches for the service's exit.
struct Watcher {
    connection: Connection,
    /// Stops the thread without closing any socket.
    stop: Doorbell,
    /// The service is in a pid namespace that can end before this process's does.
    is_foreign: AtomicBool,
    ended: AtomicBool,
    sockets: Mutex<Vec<Weak<ControlBlock>>>,
}

/// One process's connection to the service of a fabric.
pub struct ServiceConnection {
    watcher: Arc<Watcher>,
    fabric: FabricName,
    /// Serializes calls, so that each answer reaches its caller.
    call_lock: Mutex<()>,
    /// `Some` once the service has been given access to this process's memory.
    lender: Mutex<Option<Lender>>,
    thread: Background,
    /// Whether the fabric's other users may have access to this process's memory.
    may_lend: bool,
    /// Opened early by a process that could not open it after its `setuid` or `chroot`.
    address_space: Option<PrivateFd>,
    _credential: Option<Arc<Credential>>,
    routes: Mutex<BTreeMap<SocketAddr, Route>>,
    pub(super) locker: Locker,
    pub(super) policies: Policies,
    pub(super) capture: Option<Capture>,
    pub(super) faults: Option<Faults>,
    made_in: Generation,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn send_hello(connection: Connection) -> std::io::Result<Option<(Connection, u32)>> {
    connection.send(&Call::Hello(VERSION), &[])?;
    Ok(match connection.receive::<Result<Answer>>()?.0 {
        Ok(Answer::Number(process @ 1..)) => Some((connection, process as u32)),
        _ => None,
    })
}

/// Prints the service's warning about a host, if there is one.
fn relay_warning(warnings: &PrivateFd) {
    let mut text = [0; 64];
    let Ok((length, _)) = net::recv(warnings, &mut text[..], RecvFlags::DONTWAIT) else { return };
    if let Ok(host) = String::from_utf8_lossy(&text[..length]).parse::<IpAddr>() {
        logging::warn(format_args!(
            "RDS peer {host} takes no connection, so datagrams for it wait; unless that host has the kernel's RDS, run its program with `anyverbs run --net IFACE` and bind to that address (`anyverbs ping {host}` tests the path)"
        ));
    }
}

impl Watcher {
    const HANGUP: u64 = 0;
    const WARNING: u64 = 1;
    const STOP: u64 = 2;

    /// Relays warnings until the service exits, and then wakes the blocked calls, as nothing else
    /// would. `events` is an epoll instance because the connection can move to another descriptor
    /// number, and `poll` would keep watching the old one.
    fn run(&self, events: &PrivateFd, warnings: &PrivateFd) {
        let mut room = [std::mem::MaybeUninit::uninit()];
        loop {
            match epoll::wait(events, &mut room, None) {
                Ok(([event], _)) if event.data.u64() == Self::WARNING => relay_warning(warnings),
                Ok(([event], _)) if event.data.u64() == Self::STOP => return,
                Err(Errno::INTR) => {}
                _ => break,
            }
        }
        if self.is_foreign.load(SeqCst) {
            anyverbs_sys::report(NamespaceEnded("RDS service"));
        }
        self.ended.store(true, SeqCst);
        for block in lock(&self.sockets).iter().filter_map(Weak::upgrade) {
            block.set(Word::Closed, true);
            block.area().wake();
            let _ = shutdown(block.far(), Shutdown::Both);
        }
    }
}

impl ServiceConnection {
    /// Connects to the service, which is started if the configuration names a program for that.
    pub fn open(config: &Config) -> Result<Arc<Self>> {
        let reached = config.fabric.reach(SERVICE, config.program.as_deref(), send_hello);
        Self::with_connection(reached.map_err(of_device)?, config)
    }

    /// Connects to the service if it is running.
    pub fn existing(fabric: &FabricName) -> Result<Option<Arc<Self>>> {
        match fabric.reach(SERVICE, None, send_hello) {
            Err(ConnectError::NotRunning(_)) => Ok(None),
            reached => {
                let config = Config { fabric: fabric.clone(), ..Config::default() };
                Self::with_connection(reached.map_err(of_device)?, &config).map(Some)
            }
        }
    }

    fn with_connection(
        (connection, process): (Connection, u32),
        config: &Config,
    ) -> Result<Arc<Self>> {
        let events = PrivateFd::from(epoll::create(CreateFlags::CLOEXEC).map_err(os)?);
        let pair =
            net::socketpair(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let [warnings, far_end] = <[OwnedFd; 2]>::from(pair.map_err(os)?).map(PrivateFd::from);
        let stop = Doorbell::new()?;
        let add = |fd, kind, flags| epoll::add(&events, fd, EventData::new_u64(kind), flags);
        add(connection.as_fd(), Watcher::HANGUP, EventFlags::RDHUP).map_err(os)?;
        add(warnings.as_fd(), Watcher::WARNING, EventFlags::IN).map_err(os)?;
        add(stop.as_fd(), Watcher::STOP, EventFlags::IN).map_err(os)?;
        let credential = Credential::obtain(&config.fabric, SERVICE, &connection, &Call::Adopt)?;
        let (is_foreign, ended, sockets) = Default::default();
        let watcher = Arc::new(Watcher { connection, stop, is_foreign, ended, sockets });
        let (to_run, to_stop) = (watcher.clone(), watcher.clone());
        let service = Self {
            watcher,
            fabric: config.fabric.clone(),
            call_lock: Mutex::default(),
            lender: Mutex::default(),
            thread: Background::start(
                "anyverbs-rds",
                move || to_run.run(&events, &warnings),
                move || to_stop.stop.ring(),
            )?,
            may_lend: config.fabric.users().are_trusted(),
            address_space: credential
                .as_ref()
                .and_then(|_| AddressSpace::own().ok())
                .map(PrivateFd::from),
            _credential: credential,
            routes: Mutex::default(),
            policies: config.debug.policies,
            locker: Locker { process, timeout: LOCK_TIMEOUT },
            capture: Capture::open(&config.debug),
            faults: Faults::new(&config.debug),
            made_in: Generation::current(),
        };
        let configure = Call::Configure { nets: config.nets.clone() };
        let (answer, _) = service.call(&configure, &[far_end.as_fd()])?;
        service.watcher.is_foreign.store(matches!(answer, Answer::Number(0)), SeqCst);
        Ok(Arc::new(service))
    }

    /// Whether the service has ended.
    pub fn has_ended(&self) -> bool {
        self.watcher.ended.load(SeqCst)
    }

    /// A forked child has none of the memory that its parent mapped.
    pub(super) fn check_process(&self) -> Result<()> {
        if self.made_in.is_current() {
            Ok(())
        } else {
            Err(of_device(anyverbs_device::Error::Inherited))
        }
    }

    pub(super) fn call(
        &self,
        call: &Call,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(Answer, Vec<OwnedFd>)> {
        self.check_process()?;
        let (_guard, connection) = (lock(&self.call_lock), &self.watcher.connection);
        match connection.send(call, fds).and_then(|()| connection.receive::<Result<Answer>>()) {
            Ok((answer, fds)) => Ok((answer?, fds)),
            Err(_) => {
                // Answers would no longer match calls.
                let _ = shutdown(connection, Shutdown::Both);
                Err(Error::GONE)
            }
        }
    }

    /// Asks the service to process a socket.
    pub(super) fn kick(&self, block: &ControlBlock) {
        if block.word(Word::Kicked).swap(1, SeqCst) == 0 {
            // If this fails the service has ended, which the next call reports.
            let _ = self.watcher.connection.send(&Call::On(block.id, SocketCall::Kick), &[]);
        }
    }

    /// Gives the service access to this process's memory, which RDMA and atomics need, and then runs `lend`.
    pub(super) fn with_lender<T>(&self, lend: impl FnOnce(&mut Lender) -> T) -> Result<T> {
        self.check_process()?;
        if !self.may_lend {
            // Whoever can send to a socket can write to its queue of operations.
            let why = "RDMA on an RDS socket would open this process's memory to the other users of a fabric that it shares; leave out --share";
            return Err(Error::advice(Errno::PERM, why));
        }
        let mut known = lock(&self.lender);
        if let Some(lender) = &mut *known {
            return Ok(lend(lender));
        }
        let early = self.address_space.as_ref().map(|it| it.as_fd().try_clone_to_owned());
        let space = early.unwrap_or_else(AddressSpace::own).map_err(|error| {
            let why = format!(
                "RDMA on an RDS socket needs /proc/thread-self/mem, which cannot be opened: {error}"
            );
            Error::advice(Errno::OPNOTSUPP, why)
        })?;
        let (lender, loans) = Lender::new()?;
        self.call(&Call::LendMemory, &[space.as_fd(), loans.as_fd()])?;
        Ok(lend(known.insert(lender)))
    }

    /// Checks up to `max` loans, and releases the pages that the service has finished with.
    pub(super) fn sweep_loans(&self, max: usize) {
        if self.made_in.is_current()
            && let Some(lender) = &mut *lock(&self.lender)
        {
            lender.sweep(max);
        }
    }

    /// Maps one of this process's own sockets.
    pub(super) fn map_own_socket(
        &self,
        answer: (Answer, Vec<OwnedFd>),
    ) -> Result<Arc<ControlBlock>> {
        let Route::Socket(block) = map(answer)? else { return Err(Error::GONE) };
        if let Some(capture) = &self.capture {
            block.set(Word::Capture, capture.id);
        }
        if self.faults.is_some() {
            block.set(Word::Impaired, true);
        }
        let mut sockets = lock(&self.watcher.sockets);
        sockets.retain(|socket| socket.strong_count() > 0);
        sockets.push(Arc::downgrade(&block));
        Ok(block)
    }

    pub(super) fn route(&self, socket: u64, to: SocketAddr) -> Result<Route> {
        match lock(&self.routes).get(&to) {
            Some(Route::Socket(block)) if block.is(Word::Closed) => {}
            Some(Route::Unbound) | None => {}
            Some(route) => return Ok(route.clone()),
        }
        let route = map(self.call(&Call::On(socket, SocketCall::Resolve(to)), &[])?)?;
        if matches!(route, Route::Unbound)
            && to.port() != PING_PORT
            && let Some(other) = self.fabric.other_with(FabricPort::Rds(to.port()))
        {
            logging::warn(format_args!(
                "RDS datagrams for {to} are dropped: the socket on that port is in {other}; {}",
                other.remedy()
            ));
        }
        let mut routes = lock(&self.routes);
        routes.retain(|_, route| !matches!(route, Route::Socket(block) if block.is(Word::Closed)));
        if routes.len() == MAX_ROUTES {
            routes.clear();
        }
        routes.insert(to, route.clone());
        Ok(route)
    }

    /// Tells the service that a descriptor of a socket has been closed. If that was the last
    /// descriptor, the socket's port is free and its memory is no longer touched when this returns.
    pub fn on_closed(&self, socket: u64) {
        // The service may have noticed by itself.
        let _ = self.call(&Call::On(socket, SocketCall::Close { forced: false }), &[]);
        self.sweep_loans(usize::MAX);
    }

    /// The state of all of the fabric's RDS.
    pub fn info(&self) -> Result<Info> {
        let file = self.call(&Call::Info, &[])?.1.pop().ok_or_else(|| os(Errno::MFILE))?;
        let mut bytes = Vec::new();
        std::fs::File::from(file).read_to_end(&mut bytes)?;
        Ok(postcard::from_bytes(&bytes).map_err(std::io::Error::other)?)
    }

    /// Breaks every connection to another host that is up, and returns their number.
    pub fn reset(&self) -> Result<u64> {
        self.number(&Call::Reset)
    }

    /// Arms the receive queues for every completion, or again for solicited ones only.
    pub fn wake_always(&self, always: bool) -> Result<()> {
        self.call(&Call::WakeAlways(always), &[]).map(drop)
    }

    pub(super) fn number(&self, call: &Call) -> Result<u64> {
        match self.call(call, &[])?.0 {
            Answer::Number(number) => Ok(number),
            _ => Err(Error::GONE),
        }
    }
}

/// Maps the shared memory that was passed with an answer.
fn map((answer, mut fds): (Answer, Vec<OwnedFd>)) -> Result<Route> {
    let mut next = || fds.pop().ok_or_else(|| os(Errno::MFILE));
    Ok(match answer {
        Answer::Socket(id) => {
            let (far, memory) = (next()?, next()?);
            Route::Socket(Arc::new(ControlBlock::open(id, memory.as_fd(), far)?))
        }
        Answer::Peer => Route::Peer(Arc::new(PeerMap(Area::open(next()?.as_fd())?))),
        Answer::Done | Answer::Number(_) => Route::Unbound,
    })
}

impl Drop for ServiceConnection {
    fn drop(&mut self) {
        if self.made_in.is_current() {
            self.thread.stop();
            let _ = shutdown(&self.watcher.connection, Shutdown::Both);
        }
    }
}
