//! A child process that cannot outlive its owner or hang it.

use std::fmt;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::wait::{WAIT_TIMEOUT, wait_until};

/// The time between SIGTERM and SIGKILL. A command in a guest ends only if the script that
/// stands for it on the host gets to run its exit trap.
const GRACE: Duration = Duration::from_secs(1);

/// A running child whose output is being captured. Dropping it ends the child.
#[derive(Debug)]
pub struct Process {
    command: String,
    child: Child,
    pidfd: OwnedFd,
    // Files, not pipes: they never fill up, and reading them does not wait for a grandchild.
    stdout: File,
    stderr: File,
}

/// What a process printed, and how it ended. `Display` shows all of it.
#[derive(Clone, Debug)]
pub struct Output {
    /// The whole command line, wrappers included.
    pub command: String,
    /// `None` if the process was still running.
    pub status: Option<ExitStatus>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Process {
    pub(crate) fn spawn(mut command: Command) -> Result<Self> {
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let mut child = command.spawn().with_context(|| format!("cannot start `{line}`"))?;
        match pidfd_open(Pid::from_child(&child), PidfdFlags::empty()) {
            Ok(pidfd) => Ok(Self { command: line, child, pidfd, stdout, stderr }),
            Err(error) => {
                child.kill()?;
                child.wait()?;
                Err(error).with_context(|| format!("cannot watch `{line}`"))
            }
        }
    }

    /// The process ID. Every wrapper of a [`Cmd`](crate::Cmd) execs, so it is the program's own.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What the process has printed so far.
    pub fn output(&mut self) -> Result<Output> {
        Ok(Output {
            command: self.command.clone(),
            // The status comes first, so that a process reported as ended has its output whole.
            status: self.status()?,
            stdout: contents(&self.stdout)?,
            stderr: contents(&self.stderr)?,
        })
    }

    /// Waits until the process has printed `text` on either stream.
    pub fn wait_for_text(&mut self, text: &str) -> Result<()> {
        self.wait_for(&format!("it prints {text:?}"), |output| Ok(output.contains(text)))
    }

    /// Waits until `condition` holds, and fails at once if the process ends before that.
    pub fn wait_for(
        &mut self,
        what: &str,
        mut condition: impl FnMut(&Output) -> Result<bool>,
    ) -> Result<()> {
        let waited = wait_until(what, || {
            let output = self.output()?;
            let holds = condition(&output)?;
            ensure!(holds || output.status.is_none(), "the process ended before {what}");
            Ok(holds)
        });
        waited.or_else(|error| Err(anyhow!("{error:#}\n{}", self.output()?)))
    }

    /// Waits for the process to end, with any status.
    pub fn wait(self) -> Result<Output> {
        self.wait_within(WAIT_TIMEOUT)
    }

    /// Like [`wait`](Self::wait), with a time limit of the caller's choice.
    pub fn wait_within(mut self, limit: Duration) -> Result<Output> {
        any_ends(&[&self], Instant::now() + limit)?;
        let output = self.output()?;
        ensure!(output.status.is_some(), "timed out after {limit:?}\n{output}");
        Ok(output)
    }

    /// Ends the process with SIGKILL, as a crash would, and returns when it is gone.
    pub fn kill(mut self) -> Result<Output> {
        self.child.kill()?;
        self.wait()
    }

    pub(crate) fn status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Each step fails only if the process is gone already.
        let _ = pidfd_send_signal(&self.pidfd, Signal::TERM);
        let _ = any_ends(&[self], Instant::now() + GRACE);
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Output {
    /// Whether the process ended with status 0.
    pub fn succeeded(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }

    /// The status that the process ended with, unless it runs or a signal has ended it.
    pub fn code(&self) -> Option<i32> {
        self.status?.code()
    }

    /// The word that follows `name` on standard output.
    pub fn word_after(&self, name: &str) -> Result<&str> {
        let mut words = self.stdout.split_whitespace().skip_while(|&word| word != name);
        words.nth(1).with_context(|| format!("no {name} in\n{self}"))
    }

    /// Whether `text` appears on either stream.
    pub fn contains(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "$ {}", self.command)?;
        for (stream, text) in [("out", &self.stdout), ("err", &self.stderr)] {
            text.lines().try_for_each(|line| writeln!(f, "  {stream}| {line}"))?;
        }
        match self.status {
            Some(status) => write!(f, "  [{status}]"),
            None => write!(f, "  [still running]"),
        }
    }
}

/// Sleeps until one of `processes` has ended; false if `deadline` came first.
///
/// This does not wake in between, which would disturb a measurement on a machine with few cores.
pub(crate) fn any_ends(processes: &[&Process], deadline: Instant) -> Result<bool> {
    let mut watched: Vec<_> =
        processes.iter().map(|process| PollFd::new(&process.pidfd, PollFlags::IN)).collect();
    loop {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?;
        match poll(&mut watched, Some(&left)) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// Reads without seeking, because the child writes at the same file offset.
fn contents(file: &File) -> Result<String> {
    let mut bytes = vec![0; usize::try_from(file.metadata()?.len())?];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
