//! `anyverbs daemon`, which a program's first use of the device starts.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::ensure;
use anyverbs_daemon::{Daemon, Until};
use anyverbs_sys::seqpacket;
use anyverbs_sys::spawn::adopted;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Resource, Rlimit, getppid, getrlimit, setrlimit};

/// The most servers of a user that stay while they have no client.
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
    // It must keep none of its first client's pipes open, and none of its folders busy.
    #[allow(unsafe_code)]
    // SAFETY: nothing has been opened yet.
    unsafe {
        anyverbs_sys::spawn::close_inherited();
    }
    std::env::set_current_dir("/")?;
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    loop {
        serve(input.as_fd())?;
        if !outwait_adopter(input.as_fd()) {
            return Ok(());
        }
    }
}

fn has_library(process: &Path) -> bool {
    let maps = std::fs::read(process.join("maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).contains("libanyverbs-")
}

/// If a program under `anyverbs run` has adopted this server, the server's end would send it a
/// SIGCHLD. So this waits for that program's end, or returns true when a client comes first.
fn outwait_adopter(listener: BorrowedFd<'_>) -> bool {
    let user = rustix::process::geteuid().as_raw();
    let claim = |place| seqpacket::claim(format!("anyverbs-idle/{user}/{place}").as_bytes()).ok();
    loop {
        let parent = getppid();
        if !adopted::parent_folder().is_some_and(|parent| has_library(&parent)) {
            return false;
        }
        let Some(_place) = (0..MAX_IDLE_SERVERS).find_map(claim) else { return false };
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
