//! Completion channels and asynchronous events.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use anyverbs_device::{Error, EventKind, Notifier};

use super::qp::Qp;
use super::{Cq, MaybeContext, Srq};
use crate::abi::*;
use crate::boundary::{attempt, await_event, or_null, status};
use crate::object::{Handle, Object, Unacknowledged};

pub type Channel = Object<ibv_comp_channel, Arc<Notifier>>;

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: MaybeContext) -> Handle<Channel> {
    or_null(|| {
        let notifier = Arc::new(Notifier::new()?);
        Channel::create(|_| {
            Ok((
                ibv_comp_channel { context, fd: notifier.as_fd().as_raw_fd(), refcnt: 0 },
                notifier,
            ))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Handle<Channel>) -> c_int {
    // Each of its completion queues holds a reference.
    let unused = |channel: &Channel| Arc::strong_count(channel) == 1;
    status(|| {
        channel.destroy(|channel| {
            if unused(channel) { Ok(()) } else { Err(Error::Busy("completion channel")) }
        })
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: &Channel,
    out: &mut MaybeUninit<Handle<Cq>>,
    context: &mut MaybeUninit<*mut c_void>,
) -> c_int {
    loop {
        let taken = channel.pop(|token| {
            // SAFETY: a queue withdraws its events before it is freed, and then waits for those taken.
            if let Some(cq) = out.write(unsafe { Handle::from_token(token) }).find() {
                cq.unacknowledged.add();
                context.write(cq.public(|c| c.cq_context));
            }
        });
        match taken {
            Some(()) => return 0,
            None if await_event(channel.public(|c| c.fd)) => {}
            None => return -1,
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: &Cq, events: u32) {
    cq.unacknowledged.acknowledge(events);
}

/// Such an event has the number of the port where others have an object.
fn is_about_port(kind: u32) -> bool {
    use EventKind::*;
    let kinds =
        [PortActive, PortDown, LidChanged, PkeyChanged, ManagerChanged, Reregister, GidChanged];
    kinds.map(|kind| kind as u32).contains(&kind)
}

/// Passes the count of the object that an event is about to `count`.
///
/// # Safety
/// The event must be one that the device raised, and not yet acknowledged.
unsafe fn with_subject(event: &ibv_async_event, count: impl FnOnce(&Unacknowledged)) {
    const CQ_OVERRUN: u32 = EventKind::CqOverrun as u32;
    const SRQ_LIMIT: u32 = EventKind::SrqLimit as u32;
    // SAFETY: the kind of an event says what its token is, and the device's events have none.
    unsafe {
        match event.event_type {
            kind if is_about_port(kind) => None,
            CQ_OVERRUN => {
                Handle::<Cq>::from_token(event.element).find().map(|cq| count(&cq.unacknowledged))
            }
            SRQ_LIMIT => Handle::<Srq>::from_token(event.element)
                .find()
                .map(|srq| count(&srq.unacknowledged)),
            _ => Handle::<Qp>::from_token(event.element).find().map(|qp| count(&qp.unacknowledged)),
        };
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(
    context: MaybeContext,
    out: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    loop {
        let taken = attempt(|| {
            let events = context.session()?.events;
            let taken = events.pop(|event| {
                let element = if is_about_port(event.kind as u32) { 1 } else { event.token };
                let event = out.write(ibv_async_event { element, event_type: event.kind as u32 });
                // SAFETY: an object withdraws its events before it is freed, and then waits for those taken.
                unsafe { with_subject(event, Unacknowledged::add) };
            });
            Ok(taken.ok_or(events.as_fd().as_raw_fd()))
        });
        match taken {
            Ok(Ok(())) => return 0,
            Ok(Err(fd)) if await_event(fd) => {}
            _ => return -1,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    // SAFETY: the caller passes an event that it was given.
    unsafe { with_subject(event, |events| events.acknowledge(1)) };
}
