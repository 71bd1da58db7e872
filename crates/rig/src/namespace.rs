//! A network namespace that lasts as long as its owner.

use std::fs::File;
use std::os::fd::AsFd;
use std::{panic, thread};

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::cmd::Cmd;
use crate::process::Output;

/// A private network stack. Its ports and abstract sockets, and so its daemon, are its own.
#[derive(Debug)]
pub struct Namespace {
    name: String,
}

impl Namespace {
    /// A namespace with only `lo`, which is up.
    pub fn new() -> Result<Self> {
        crate::require_root()?;
        let name = crate::unique_name();
        Cmd::line("ip netns add").arg(&name).run()?;
        let namespace = Self { name };
        namespace.ip("link set lo up")?;
        Ok(namespace)
    }

    /// The name that `ip netns` knows it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs `ip` on this namespace, with `arguments` split at white space.
    pub fn ip(&self, arguments: &str) -> Result<Output> {
        Cmd::line(&format!("ip -n {} {arguments}", self.name)).run()
    }

    /// The ids of the processes in the namespace.
    pub fn processes(&self) -> Result<Vec<u32>> {
        let listing = Cmd::line("ip netns pids").arg(&self.name).run()?;
        Ok(listing.stdout.lines().map(str::parse).collect::<Result<_, _>>()?)
    }

    /// Runs `work` on a thread inside the namespace. A socket that it returns stays there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        enter(&self.name, work)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if let Err(error) = Cmd::line("ip netns delete").arg(&self.name).run() {
            eprintln!("namespace {} is left behind: {error:#}", self.name);
        }
    }
}

pub(crate) fn enter<T: Send>(name: &str, work: impl FnOnce() -> T + Send) -> Result<T> {
    let handle = File::open(format!("/run/netns/{name}"))
        .with_context(|| format!("cannot open namespace {name}"))?;
    let inside = || {
        move_into_link_name_space(handle.as_fd(), Some(LinkNameSpaceType::Network))?;
        Ok(work())
    };
    thread::scope(|scope| scope.spawn(inside).join())
        .unwrap_or_else(|why| panic::resume_unwind(why))
}
