//! The device's thread: it makes progress while the program does not, and listens to the daemon.

use std::io;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyverbs_control::admin::{self, AdminCommand};
use anyverbs_control::{Identity, NamespaceEnded, ToClient};
use anyverbs_sys::fork::PrivateFd;
use anyverbs_sys::lock::Guard;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::device::Shared;
use crate::engine::Engine;
use crate::policy::{Plan, TICK, ThreadState};

/// Why a wait ended.
#[derive(Default)]
struct Woken {
    doorbell: bool,
    daemon: bool,
}

fn lock(shared: &Shared) -> Guard<'_, Engine> {
    shared.engine.lock().expect("no signal handler runs on this thread")
}

pub(crate) fn run(shared: &Shared) {
    anyverbs_sys::spawn::prefer_short_slices();
    if catch_unwind(AssertUnwindSafe(|| serve(shared))).is_err() {
        shared.on_panic(&mut lock(shared));
    }
    if shared.panicked.load(SeqCst) {
        shared.disconnect();
    }
}

fn serve(shared: &Shared) {
    let (identity, mut thread) = (Identity::current(), ThreadState::default());
    let (mut woken, mut last_wait) = (Woken::default(), Instant::now());
    let mut sockets: Vec<Arc<PrivateFd>> = Vec::new();
    let mut turns = 0u32;
    while !shared.closing.load(SeqCst) && !shared.panicked.load(SeqCst) {
        if woken.daemon && !read_daemon_messages(shared, &identity) {
            return;
        }
        let mut engine = lock(shared);
        let plan = engine.thread_turn(&mut thread, woken.doorbell || woken.daemon);
        turns = turns.wrapping_add(1);
        let timeout = match plan {
            Plan::Sleep { timeout, network } => {
                sockets.extend(engine.links.udp.sockets().filter(|_| network));
                engine.update_run_stats();
                let guard = engine.links.tap.as_ref().and_then(|tap| tap.timeout());
                timeout.into_iter().chain(guard).min()
            }
            // Under a stream that never ends, the daemon must still be heard.
            Plan::Again if turns.is_multiple_of(64) && last_wait.elapsed() > TICK => {
                engine.update_run_stats();
                Some(Duration::ZERO)
            }
            Plan::Again => {
                drop(engine);
                woken = Woken::default();
                // The lock is not fair, and the program may want it.
                std::hint::spin_loop();
                continue;
            }
        };
        drop(engine);
        woken = wait(shared, &sockets, timeout);
        sockets.clear();
        last_wait = Instant::now();
    }
}

fn wait(shared: &Shared, sockets: &[Arc<PrivateFd>], timeout: Option<Duration>) -> Woken {
    const MOST: usize = 2 + crate::links::MAX_SOCKETS;
    let mut watched = [shared.doorbell.as_fd(), shared.daemon.as_fd()]
        .into_iter()
        .chain(sockets.iter().map(AsFd::as_fd));
    let mut fds: [PollFd<'_>; MOST] = std::array::from_fn(|_| {
        PollFd::from_borrowed_fd(watched.next().unwrap_or(shared.doorbell.as_fd()), PollFlags::IN)
    });
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    // An interrupted wait is a short one.
    let _ = rustix::event::poll(&mut fds[..MOST.min(2 + sockets.len())], timeout.as_ref());
    let woken =
        Woken { doorbell: !fds[0].revents().is_empty(), daemon: !fds[1].revents().is_empty() };
    if woken.doorbell {
        shared.doorbell.clear();
    }
    woken
}

/// Acts on the daemon's messages. Returns false if it has ended.
fn read_daemon_messages(shared: &Shared, identity: &Identity) -> bool {
    loop {
        match shared.daemon.try_receive() {
            Ok((ToClient::Linked(slot, peer), fds)) => {
                let pid = peer.pid_for(identity).filter(|_| shared.trusts_peers);
                lock(shared).on_linked(slot, pid, fds)
            }
            Ok((ToClient::Port(event), _)) => lock(shared).on_port_event(event),
            Ok((ToClient::Partitions(partitions), _)) => lock(shared).on_partitions(partitions),
            Ok((ToClient::Admin(command), fds)) => {
                // A program that leaves at the order's event waits for the lock, and so for the reply.
                let mut engine = lock(shared);
                let reply = engine.execute_admin_command(command, &shared.port);
                // The one who asked takes silence for a process that is stopped.
                let _ = admin::reply(&reply, fds);
                assert!(command != AdminCommand::Panic, "`anyverbs fault` has ordered a panic");
            }
            Ok((ToClient::Xrcd(number, outcome), _)) => {
                lock(shared).resources.xrc.on_daemons_reply(number, outcome)
            }
            Ok((ToClient::Gone(slot), _)) => lock(shared).on_gone(slot),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
            _ => {
                if shared.daemon_is_foreign {
                    crate::report(NamespaceEnded("daemon"));
                } else {
                    crate::report(crate::Error::Fatal);
                }
                lock(shared).fail();
                return false;
            }
        }
    }
}
