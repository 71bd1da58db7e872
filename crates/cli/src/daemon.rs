//! `anyverbs daemon`, which a program's first use of the device starts.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::ensure;
use anyverbs_daemon::{Daemon, Until};
use anyverbs_sys::seqpacket;
use anyverbs_sys::spawn::adopted;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Resource, Rlimit, getppid, getrlimit, setrlimit};

/// Limits how many of a user's servers keep running without a client.
const MAX_IDLE_SERVERS: u32 = 64;

pub fn serve() -> anyhow::Result<()> {
    run_server(|listener| Ok(Daemon::run(listener, Until::Idle)?))
}

/// Makes this process a server that is independent of its first client. `serve` is given the
/// listener, and returns when it has no client.
pub fn run_server(serve: impl Fn(BorrowedFd<'_>) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let input = std::io::stdin();
    ensure!(
        rustix::net::sockopt::socket_acceptconn(&input) == Ok(true),
        "the daemon starts by itself, when a program under `anyverbs run` needs it"
    );
    // The server must not keep its first client's pipes open, nor its working directory busy.
    #[allow(unsafe_code)]
    // SAFETY: nothing has been opened yet.
    unsafe {
        anyverbs_sys::spawn::close_inherited();
    }
    std::env::set_current_dir("/")?;
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })?;
    loop {
        serve(input.as_fd())?;
        if !wait_for_adopter_exit(input.as_fd()) {
            return Ok(());
        }
    }
}

fn has_library(process: &Path) -> bool {
    let maps = std::fs::read(process.join("maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).contains("libanyverbs-")
}

/// If a program under `anyverbs run` has adopted this server, the server's exit would send it a
/// SIGCHLD. So this waits for that program to exit, or returns true when a client connects first.
fn wait_for_adopter_exit(listener: BorrowedFd<'_>) -> bool {
    let user = rustix::process::geteuid().as_raw();
    let claim = |index| seqpacket::claim(format!("anyverbs-idle/{user}/{index}").as_bytes()).ok();
    loop {
        let parent = getppid();
        if !adopted::parent_folder().is_some_and(|parent| has_library(&parent)) {
            return false;
        }
        let Some(_claim) = (0..MAX_IDLE_SERVERS).find_map(claim) else { return false };
        while getppid() == parent {
            let second = Timespec { tv_sec: 1, tv_nsec: 0 };
            if rustix::event::poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&second))
                == Ok(1)
            {
                return true;
            }
        }
    }
}
