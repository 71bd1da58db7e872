//! `anyverbs daemon`, which a program's first use of the device starts.

use std::os::fd::AsFd;

use anyhow::ensure;
use anyverbs_daemon::{Daemon, Until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub fn serve() -> anyhow::Result<()> {
    Ok(Daemon::run(detach()?.as_fd(), Until::Idle)?)
}

/// Makes this process a server that is independent of its first client, and returns its listener.
pub fn detach() -> anyhow::Result<std::io::Stdin> {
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
    Ok(input)
}
