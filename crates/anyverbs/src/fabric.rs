//! A fabric whose daemon is a thread of this process.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyverbs_control::FabricName;
use anyverbs_daemon::{Daemon, Until};
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::fork::Generation;

use crate::{Device, DeviceOptions, Error, Result};

/// A fabric that this process hosts, so that no `anyverbs` command is needed.
///
/// It lasts until its last clone, and the last device opened through it, is dropped. Other
/// processes of the same user can join it by name, also with `anyverbs run --fabric`.
#[derive(Clone, Debug)]
pub struct Fabric(Arc<Hosted>);

#[derive(Debug)]
struct Hosted {
    name: String,
    stop: Arc<Doorbell>,
    thread: Option<JoinHandle<()>>,
    made_in: Generation,
}

impl Fabric {
    /// Hosts a fabric under a name that no other has. Tests that each make one can run in parallel.
    pub fn private() -> Result<Self> {
        Self::host(&format!("private-{:016x}", anyverbs_sys::random()))
    }

    /// Hosts the fabric with this name. It fails if that is running already.
    pub fn host(name: &str) -> Result<Self> {
        let listener =
            name.parse::<FabricName>().map_err(Error::new)?.listen().map_err(Error::new)?;
        let stop = Arc::new(Doorbell::new().map_err(Error::new)?);
        let until = stop.clone();
        let serve = move || {
            if let Err(error) = Daemon::run(listener.as_fd(), Until::Readable(until.as_fd())) {
                anyverbs_device::report(format_args!("the fabric's daemon has failed: {error}"));
            }
        };
        let thread =
            Some(anyverbs_sys::spawn::thread("anyverbs-daemon", serve).map_err(Error::new)?);
        Ok(Self(Arc::new(Hosted {
            name: name.into(),
            stop,
            thread,
            made_in: Generation::current(),
        })))
    }

    /// The fabric's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Opens a device in the fabric. Each device is a member of its own, as another process's would be.
    pub fn open(&self) -> Result<Device> {
        self.options().open()
    }

    /// Options for opening a device in the fabric.
    pub fn options(&self) -> DeviceOptions {
        DeviceOptions::within(self.clone())
    }
}

impl Drop for Hosted {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.made_in.is_current() => {
                self.stop.ring();
                let _ = thread.join();
            }
            inherited => std::mem::forget(inherited),
        }
    }
}
