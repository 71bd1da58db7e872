//! What exists once in a process, and anew in each forked child.

use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use anyverbs_device::{Config, Device};
use anyverbs_sys::faults;
use anyverbs_sys::fork::Generation;

use crate::boundary::Result;
use crate::object::lock;

/// A value behind a lock. A forked child starts with a default one, and leaves the parent's alone,
/// whose lock may be held for ever.
#[derive(Default)]
pub struct PerProcess<T>(AtomicPtr<(Generation, Mutex<T>)>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        loop {
            let known = self.0.load(SeqCst);
            // SAFETY: a stored pointer is from `Box::into_raw`, and is freed only with `self`.
            let stored = unsafe { known.as_ref() };
            if let Some((_, mutex)) = stored.filter(|(made_in, _)| made_in.is_current()) {
                return lock(mutex);
            }
            let fresh = Box::into_raw(Box::new((Generation::current(), Mutex::default())));
            if self.0.compare_exchange(known, fresh, SeqCst, SeqCst).is_err() {
                // SAFETY: it was never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let known = *self.0.get_mut();
        // SAFETY: a stored pointer is from `Box::into_raw`, and no guard outlives `self`.
        unsafe {
            if known.as_ref().is_some_and(|(made_in, _)| made_in.is_current()) {
                drop(Box::from_raw(known));
            }
        }
    }
}

static DEVICE: PerProcess<Weak<Device>> = PerProcess::new();

/// The process's device. It is opened for its first user, and closes with its last.
pub fn device() -> Result<Arc<Device>> {
    let mut current = DEVICE.lock();
    if let Some(device) = current.upgrade().filter(|device| !device.has_failed()) {
        return Ok(device);
    }
    let device = Arc::new(Device::open(&Config::from_env()?)?);
    *current = Arc::downgrade(&device);
    faults::install();
    Ok(device)
}

/// The process's device, if it is open.
pub fn current_device() -> Option<Arc<Device>> {
    DEVICE.lock().upgrade()
}

#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    anyverbs_device::before_exit();
    // SAFETY: this is all that libc's function does.
    unsafe { libc::syscall(libc::SYS_exit_group, status) };
    unreachable!("the process has ended")
}

#[unsafe(no_mangle)]
extern "C" fn _Exit(status: c_int) -> ! {
    _exit(status)
}
