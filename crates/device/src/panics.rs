//! After a panic inside the device, which is a bug of ours: it fails as an adapter does.
//!
//! The engine may be in any state, so nothing more is sent or received, and no step relies on the last.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::SeqCst;

use anyverbs_control::Slot;
use rustix::net::{Shutdown, shutdown};

use crate::device::Shared;
use crate::engine::Engine;
use crate::{AsyncEvent, EventKind};

fn succeeds(step: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(step)).is_ok()
}

impl Shared {
    /// Flushes every QP and raises `DEVICE_FATAL`. The device's thread then calls [`Self::disconnect`].
    #[cold]
    pub fn on_panic(&self, engine: &mut Engine) {
        if self.panicked.swap(true, SeqCst) {
            return;
        }
        crate::report("the device has failed, by a bug in anyverbs; please report the panic above");
        let had_failed = std::mem::replace(&mut engine.failed, true);
        succeeds(|| engine.links.udp.close());
        for slot in (0..=u8::MAX).map(Slot) {
            succeeds(|| engine.links.shm.unlink(slot));
        }
        let mut flushed = true;
        for id in engine.qps.table.ids_where(|_| true) {
            flushed &= succeeds(|| engine.move_to_error(vec![id], None));
        }
        flushed &= succeeds(|| engine.run_deferred());
        if !flushed {
            // Some completions will never come, so polling must fail where it would find none.
            for (_, cq) in engine.resources.cqs.iter_mut() {
                cq.overrun = true;
                cq.channel.iter().for_each(|channel| channel.push(cq.owner.token));
            }
        }
        for (_, context) in engine.resources.contexts.iter().filter(|_| !had_failed) {
            context.events.push(AsyncEvent { kind: EventKind::DeviceFatal, token: 0 });
        }
        self.doorbell.ring();
    }

    /// Leaves the daemon, which then tells the peers what it tells them when a process ends.
    pub fn disconnect(&self) {
        let _ = shutdown(&*self.daemon, Shutdown::Both);
        self.cm.lock().unwrap_or_else(PoisonError::into_inner).close();
    }
}
