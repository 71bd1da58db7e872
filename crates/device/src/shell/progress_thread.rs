//! The progress thread: it makes progress while the program does not, and listens to the daemon.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyverbs_control::admin::{AdminCommand, Reply};
use anyverbs_control::devices::PortState;
use anyverbs_control::{
    Counters, FabricName, Identity, NamespaceEnded, Slot, ToClient, admin, run_stats,
};
use anyverbs_sys::channel;
use anyverbs_sys::channel::End;
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::fork::PrivateFd;
use anyverbs_sys::spawn::Background;
use anyverbs_transport::limits;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use crate::diag::observer::SharedDiagnostics;
use crate::diag::stalls::Watchdog;
use crate::diag::{description, inventory};
use crate::engine::endpoint::Endpoint;
use crate::engine::endpoint::thread::NextStep;
use crate::engine::endpoints::FIRST;
use crate::engine::endpoints::all::AllEndpoints;
use crate::engine::endpoints::thread::Turns;
use crate::engine::links::peer::ChannelEnd;
use crate::engine::policy::thread::TICK;
use crate::error::Error;
use crate::logging;
use crate::shell::cm_connection::CmConnection;
use crate::shell::shared::Shared;
use crate::shell::{lock, port_changes};

/// The doorbell, the daemon and the listeners.
const MAX_WATCHED: usize = 2 + limits::GIDS + limits::GROUPS as usize;
/// How often a thread that stays awake looks at its doorbell, if another endpoint may be waiting for that.
const DOORBELL_PERIOD: Duration = Duration::from_micros(20);
/// How soon standard error is tried again, when it has had no room for a message.
const LOG_RETRY: Duration = Duration::from_millis(10);
/// How far the statistics of `anyverbs run` may lag behind WRITEs that were stored directly, which do not
/// wake the thread.
const RUN_STATS_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct ProgressThread {
    shared: Arc<Shared>,
    diagnostics: SharedDiagnostics,
    counters: Counters,
    /// What the counters stood at when the slot became ours.
    inherited: Vec<u64>,
    /// The daemon is in a pid namespace that can end before this process's does.
    daemon_is_foreign: bool,
    /// Whether a peer may name a process and an address for a direct WRITE.
    trusts_peers: bool,
}

/// Why a wait ended.
#[derive(Default)]
struct Woken {
    doorbell: bool,
    daemon: bool,
}

impl ProgressThread {
    /// `is_visible` says that the daemon can see this process in its pid namespace.
    pub fn new(
        shared: Arc<Shared>,
        diagnostics: SharedDiagnostics,
        counters: Counters,
        fabric: &FabricName,
        is_visible: bool,
    ) -> Self {
        let (inherited, trusts_peers) = (counters.values(), fabric.users().are_trusted());
        Self {
            shared,
            diagnostics,
            counters,
            inherited,
            daemon_is_foreign: !is_visible,
            trusts_peers,
        }
    }

    /// Starts the thread. After a panic it closes `cm` too.
    pub fn start(self, cm: Arc<Mutex<CmConnection>>) -> io::Result<Background> {
        let to_stop = Arc::downgrade(&self.shared);
        let run = move || {
            let Counters { stats_page, slot, .. } = &self.counters;
            stats_page.run_with_liveness(slot.0, || {
                if !self.run() {
                    // The daemon then tells the peers what it tells them when a process ends.
                    let _ = shutdown(self.shared.daemon(), Shutdown::Both);
                    lock(&cm).close();
                }
            });
        };
        Background::start("anyverbs", run, move || {
            if let Some(shared) = to_stop.upgrade() {
                shared.close();
            }
        })
    }

    /// Returns when the device is closed or the daemon has ended, and with false after a panic.
    fn run(&self) -> bool {
        anyverbs_sys::spawn::prefer_short_slices();
        logging::MessageQueue::on_progress_thread();
        let (endpoints, signals) = (self.shared.endpoints(), self.shared.signals());
        let has_panicked =
            catch_unwind(AssertUnwindSafe(|| self.serve())).is_err() || signals.has_panicked();
        if has_panicked {
            endpoints.fail_after_panic();
        }
        signals.log().write_what_fits();
        !has_panicked
    }

    /// No signal handler runs on this thread, so no call is refused.
    fn serve(&self) -> Result<(), Error> {
        let (endpoints, signals, run_stats) =
            (self.shared.endpoints(), self.shared.signals(), self.shared.run_stats());
        let (mut woken, mut last_wait) = (Woken::default(), Instant::now());
        let (mut peers, mut turns) = (Peers::new(), Turns::default());
        let mut sockets = Vec::with_capacity(MAX_WATCHED);
        let (mut count, mut next_look) = (0u32, Instant::now());
        while !self.shared.is_closing() && !signals.has_panicked() {
            if woken.daemon {
                self.read_daemon_messages(&mut peers)?;
            }
            count = count.wrapping_add(1);
            // Under a stream that never ends, the daemon and the other endpoints' peers must still be heard.
            let must_listen = || match endpoints.are_several() {
                true => last_wait.elapsed() > DOORBELL_PERIOD,
                false => count.is_multiple_of(64) && last_wait.elapsed() > TICK,
            };
            let timeout = match endpoints.thread_turn(&mut turns, woken.doorbell || woken.daemon)? {
                NextStep::Sleep { timeout, network } => {
                    endpoints.tell(FIRST, |it| {
                        sockets.extend(it.descriptors().iter().filter(|_| network).cloned());
                    })?;
                    timeout
                }
                NextStep::Again if must_listen() => Some(Duration::ZERO),
                NextStep::Again => {
                    woken = Woken::default();
                    // The locks are not fair, and the program may want one.
                    std::hint::spin_loop();
                    continue;
                }
            };
            let watchdog = self.run_watchdog(&mut next_look, turns.has_timers())?;
            run_stats.update();
            let log = signals.log().write_what_fits().then_some(LOG_RETRY);
            let run_stats = run_stats::is_enabled().then_some(RUN_STATS_PERIOD);
            woken = self
                .wait(&sockets, [timeout, watchdog, log, run_stats].into_iter().flatten().min());
            sockets.clear();
            last_wait = Instant::now();
        }
        Ok(())
    }

    /// Looks for stalls if it is time to, and returns how soon that is due again.
    fn run_watchdog(
        &self,
        next_look: &mut Instant,
        has_timers: bool,
    ) -> Result<Option<Duration>, Error> {
        if !has_timers && !logging::explains() && !logging::checks() {
            return Ok(None);
        }
        let now = Instant::now();
        if now >= *next_look {
            *next_look = now + Watchdog::PERIOD;
            self.shared.endpoints().call_all(|all| {
                self.diagnostics.look_for_stalls(all.iter().map(Endpoint::snapshot));
                Ok(())
            })?;
        }
        Ok(Some(*next_look - now))
    }

    fn wait(&self, sockets: &[Arc<PrivateFd>], timeout: Option<Duration>) -> Woken {
        let (doorbell, daemon) = (self.shared.signals().doorbell(), self.shared.daemon());
        let mut watched =
            [doorbell.as_fd(), daemon.as_fd()].into_iter().chain(sockets.iter().map(AsFd::as_fd));
        let mut fds: [PollFd<'_>; MAX_WATCHED] = std::array::from_fn(|_| {
            PollFd::from_borrowed_fd(watched.next().unwrap_or(doorbell.as_fd()), PollFlags::IN)
        });
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // An interrupted wait is a short one.
        let _ =
            rustix::event::poll(&mut fds[..MAX_WATCHED.min(2 + sockets.len())], timeout.as_ref());
        let woken =
            Woken { doorbell: !fds[0].revents().is_empty(), daemon: !fds[1].revents().is_empty() };
        if woken.doorbell {
            doorbell.clear();
        }
        woken
    }

    /// Acts on the daemon's messages. Fails if the daemon has ended.
    fn read_daemon_messages(&self, peers: &mut Peers) -> Result<(), Error> {
        let (endpoints, signals, daemon) =
            (self.shared.endpoints(), self.shared.signals(), self.shared.daemon());
        loop {
            match daemon.try_receive() {
                Ok((ToClient::Linked(own, peer, identity), fds)) => {
                    let pid = identity.pid_for(&peers.viewer).filter(|_| self.trusts_peers);
                    let end = peers.open_channel([self.counters.slot, peer.slot()], fds, pid);
                    endpoints.tell(own, |it| {
                        let exists = it.id().index() == own;
                        it.on_linked(peer, if exists { end } else { Err(Errno::NODEV.into()) });
                    })
                }
                Ok((ToClient::Gone(slot), _)) => {
                    peers.doorbells.remove(&slot);
                    endpoints.tell_all(|it| it.on_gone(slot))
                }
                Ok((ToClient::Port(number, event), _)) => {
                    endpoints.tell(FIRST, |it| it.on_port_event(number, event))
                }
                Ok((ToClient::Interface(interface, positions), sockets)) => {
                    port_changes::follow_interface(&self.shared, *interface, positions, sockets)
                }
                Ok((ToClient::Partitions(partitions), _)) => {
                    endpoints.tell_all(|it| it.set_partitions(partitions.clone()))
                }
                Ok((ToClient::Xrcd(call, outcome), _)) => {
                    endpoints.tell(FIRST, |it| it.on_xrcd_reply(call, outcome))
                }
                // A program that leaves at the command's event waits for the locks, and so for the reply,
                // which goes into a memory file. The sender takes silence for a process that is stopped.
                Ok((ToClient::Admin(command), fds)) => endpoints.call_all(|all| {
                    let _ = admin::reply(&self.execute(all, &command), fds);
                    assert!(command != AdminCommand::Panic, "`anyverbs fault` has ordered a panic");
                    Ok(())
                }),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                _ => {
                    if self.daemon_is_foreign {
                        signals.log().report(NamespaceEnded("daemon"));
                    } else {
                        signals.log().report(Error::Fatal);
                    }
                    signals.log().write_what_fits();
                    endpoints.call_all(|all| {
                        all.fail();
                        Err(Error::Fatal)
                    })
                }
            }?;
        }
    }

    fn execute(&self, all: &mut AllEndpoints<'_>, command: &AdminCommand) -> Reply {
        let port = self.shared.port();
        match *command {
            AdminCommand::Describe => {
                let device = (port.device(), port.why_down().is_none());
                return Reply::Described(
                    description::describe(all, device, &self.inherited).into(),
                );
            }
            AdminCommand::Inventory => return Reply::Inventory(inventory::inventory(all)),
            AdminCommand::StopQp(number) if !all.iter_mut().any(|it| it.fail_qp(number)) => {
                return Reply::NotFound;
            }
            AdminCommand::DisablePort(ref devices, _) | AdminCommand::Fail(ref devices)
                if !devices.matches(port.device()) =>
            {
                return Reply::NotFound;
            }
            AdminCommand::DisablePort(_, is_disabled) => {
                let new = (*port).clone().with_state(PortState { interface: None, is_disabled });
                port_changes::replace(&self.shared, all, new);
            }
            AdminCommand::Fail(_) => all.fail(),
            AdminCommand::StopQp(_) | AdminCommand::Barrier | AdminCommand::Panic => {}
        }
        Reply::Done
    }
}

/// What the thread knows of the other processes.
struct Peers {
    viewer: Identity,
    /// All channels to one process share a descriptor of its doorbell.
    doorbells: BTreeMap<Slot, Arc<Doorbell>>,
}

impl Peers {
    fn new() -> Self {
        Self { viewer: Identity::current(), doorbells: BTreeMap::new() }
    }

    /// Maps our end of a channel between the slots `own` and `peer`, from the descriptors of `Linked`.
    fn open_channel(
        &mut self,
        [own, peer]: [Slot; 2],
        fds: Vec<OwnedFd>,
        pid: Option<u32>,
    ) -> io::Result<ChannelEnd> {
        let [file, doorbell] = <[OwnedFd; 2]>::try_from(fds).map_err(|_| Errno::MFILE)?;
        let lanes = channel::open(file.as_fd(), if own < peer { End::First } else { End::Second })?;
        let waker = self.doorbells.entry(peer).or_insert_with(|| Arc::new(doorbell.into())).clone();
        Ok(ChannelEnd { lanes, waker, pid })
    }
}
