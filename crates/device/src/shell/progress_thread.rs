//! The progress thread: it makes progress while the program does not, and listens to the daemon.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyverbs_control::admin::{AdminCommand, Reply};
use anyverbs_control::{Counters, Identity, NamespaceEnded, ToClient, admin, run_stats};
use anyverbs_sys::fork::PrivateFd;
use anyverbs_transport::limits;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::diag::{description, inventory};
use crate::engine::endpoint::Endpoint;
use crate::engine::endpoint::thread::NextStep;
use crate::engine::policy::wait::TICK;
use crate::error::Error;
use crate::shell::platform;
use crate::shell::shared::{Locked, Shared};

/// The doorbell, the daemon and the listeners.
const MAX_WATCHED: usize = 2 + limits::GIDS + limits::GROUPS as usize;
/// How soon standard error is tried again, when it has had no room for a message.
const LOG_RETRY: Duration = Duration::from_millis(10);
/// How far the statistics of `anyverbs run` may lag behind WRITEs that were stored directly, which do not
/// wake the thread.
const RUN_STATS_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct ProgressThread {
    pub shared: Arc<Shared>,
    pub counters: Counters,
    /// What the counters stood at when the slot became ours.
    pub inherited: Vec<u64>,
    /// The first address of the port.
    pub address: Option<IpAddr>,
    /// The daemon is in a pid namespace that can end before this process's does.
    pub daemon_is_foreign: bool,
    /// Whether a peer may name a process and an address for a direct WRITE.
    pub trusts_peers: bool,
}

/// Why a wait ended.
#[derive(Default)]
struct Woken {
    doorbell: bool,
    daemon: bool,
}

impl ProgressThread {
    /// Returns when the device is closed or the daemon has ended, and with false after a panic.
    pub fn run(&self) -> bool {
        anyverbs_sys::spawn::prefer_short_slices();
        let shared = &self.shared;
        if catch_unwind(AssertUnwindSafe(|| self.serve())).is_err() {
            shared.on_panic(&mut self.lock());
        }
        shared.log.write_what_fits();
        !shared.panicked.load(SeqCst)
    }

    fn lock(&self) -> anyverbs_sys::lock::Guard<'_, Locked> {
        self.shared.state.lock().expect("no signal handler runs on this thread")
    }

    fn serve(&self) {
        let (shared, identity) = (&self.shared, Identity::current());
        let (mut woken, mut last_wait) = (Woken::default(), Instant::now());
        let (mut sockets, mut turns) = (Vec::new(), 0u32);
        while !shared.closing.load(SeqCst) && !shared.panicked.load(SeqCst) {
            if woken.daemon && !self.read_daemon_messages(&identity) {
                return;
            }
            let mut state = self.lock();
            turns = turns.wrapping_add(1);
            let timeout = match state.endpoint.thread_turn(woken.doorbell || woken.daemon) {
                NextStep::Sleep { timeout, network } => {
                    sockets
                        .extend(state.endpoint.descriptors().iter().filter(|_| network).cloned());
                    timeout
                }
                // Under a stream that never ends, the daemon must still be heard.
                NextStep::Again if turns.is_multiple_of(64) && last_wait.elapsed() > TICK => {
                    Some(Duration::ZERO)
                }
                NextStep::Again => {
                    drop(state);
                    shared.log.write_what_fits();
                    woken = Woken::default();
                    // The lock is not fair, and the program may want it.
                    std::hint::spin_loop();
                    continue;
                }
            };
            state.run_stats.update();
            drop(state);
            let log = shared.log.write_what_fits().then_some(LOG_RETRY);
            let run_stats = run_stats::is_enabled().then_some(RUN_STATS_PERIOD);
            woken = self.wait(&sockets, [timeout, log, run_stats].into_iter().flatten().min());
            sockets.clear();
            last_wait = Instant::now();
        }
    }

    fn wait(&self, sockets: &[Arc<PrivateFd>], timeout: Option<Duration>) -> Woken {
        let Shared { doorbell, daemon, .. } = &*self.shared;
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

    fn tell(&self, event: impl FnOnce(&mut Endpoint)) {
        let _ = self.shared.tell(event);
    }

    /// Acts on the daemon's messages. Returns false if the daemon has ended.
    fn read_daemon_messages(&self, identity: &Identity) -> bool {
        loop {
            match self.shared.daemon.try_receive() {
                Ok((ToClient::Linked(slot, peer), fds)) => {
                    let pid = peer.pid_for(identity).filter(|_| self.trusts_peers);
                    let end = <[OwnedFd; 2]>::try_from(fds).map_err(|_| Errno::MFILE.into());
                    let end = end.and_then(|[file, doorbell]| {
                        platform::open_channel(
                            file.as_fd(),
                            [self.counters.slot, slot],
                            doorbell.into(),
                            pid,
                        )
                    });
                    self.tell(|it| it.on_linked(slot, end));
                }
                Ok((ToClient::Gone(slot), _)) => self.tell(|it| it.on_gone(slot)),
                Ok((ToClient::Port(event), _)) => self.tell(|it| it.on_port_event(event)),
                Ok((ToClient::Partitions(partitions), _)) => {
                    self.tell(|it| it.set_partitions(partitions))
                }
                Ok((ToClient::Xrcd(call, outcome), _)) => {
                    self.tell(|it| it.on_xrcd_reply(call, outcome))
                }
                // A program that leaves at the command's event waits for the lock, and so for the reply,
                // which goes into a memory file. The sender takes silence for a process that is stopped.
                Ok((ToClient::Admin(command), fds)) => self.tell(|endpoint| {
                    let _ = admin::reply(&self.execute(endpoint, command), fds);
                    assert!(command != AdminCommand::Panic, "`anyverbs fault` has ordered a panic");
                }),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                _ => {
                    if self.daemon_is_foreign {
                        self.shared.log.report(NamespaceEnded("daemon"));
                    } else {
                        self.shared.log.report(Error::Fatal);
                    }
                    self.shared.log.write_what_fits();
                    self.tell(Endpoint::fail);
                    return false;
                }
            }
        }
    }

    fn execute(&self, endpoint: &mut Endpoint, command: AdminCommand) -> Reply {
        match command {
            AdminCommand::Describe => {
                return Reply::Described(
                    description::describe(endpoint, self.address, &self.inherited).into(),
                );
            }
            AdminCommand::Inventory => return Reply::Inventory(inventory::inventory(endpoint)),
            AdminCommand::StopQp(number) if !endpoint.fail_qp(number) => return Reply::NoSuchQp,
            AdminCommand::Port(up) => endpoint.set_port_down(!up),
            AdminCommand::Fail => endpoint.fail(),
            AdminCommand::StopQp(_) | AdminCommand::Barrier | AdminCommand::Panic => {}
        }
        Reply::Done
    }
}
