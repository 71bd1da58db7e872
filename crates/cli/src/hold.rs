//! `anyverbs hold`: keeps a fabric's servers in this pid namespace, for programs in others.

use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;
use std::{io, mem, ptr};

use anyverbs_control::ConnectError;
use anyverbs_device::Config;
use anyverbs_rds::internal::ServiceConnection;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::Fabric;

/// How often to check whether the RDS service has exited.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Returns a signalfd for the signals that end the command. As process 1 of a container, the command
/// would not receive them otherwise. Also ignores SIGCHLD, since the servers are its children.
#[allow(unsafe_code, reason = "signal masks have no safe form")]
fn stop_signals() -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before it is used, and the descriptor is new.
    unsafe {
        let mut signals = mem::zeroed();
        libc::sigemptyset(&mut signals);
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
            libc::sigaddset(&mut signals, signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, &signals, ptr::null_mut());
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        match libc::signalfd(-1, &signals, libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}

/// Starts the servers, starts them again whenever they end, and returns at a signal.
pub fn run(Fabric { name }: Fabric) -> anyhow::Result<c_int> {
    let (stop, program) = (stop_signals()?, Some(crate::program()?));
    let config = Config { fabric: name.clone(), program, ..Config::default() };
    if !matches!(name.connect(None), Err(ConnectError::NotRunning(_))) {
        anyverbs_device::report(format_args!(
            "warning: fabric \"{name}\" is running already, and its daemon will end with the pid namespace that started it; if that is not this one, start `anyverbs hold` first"
        ));
    }
    let mut announced = false;
    loop {
        let (daemon, _) = name.connect(config.program.as_deref())?;
        let rds = ServiceConnection::open(&config)?;
        if !mem::replace(&mut announced, true) {
            crate::print(format!("holding fabric \"{name}\"\n").as_bytes())?;
        }
        while !rds.has_ended() {
            let mut fds =
                [PollFd::new(&stop, PollFlags::IN), PollFd::new(&daemon, PollFlags::RDHUP)];
            let timeout = Timespec::try_from(CHECK_INTERVAL)?;
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&timeout)))?;
            match fds.map(|fd| !fd.revents().is_empty()) {
                [true, _] => return Ok(0),
                [_, true] => break,
                _ => {}
            }
        }
    }
}
