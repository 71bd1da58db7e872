//! Completion channels and asynchronous events.
//!
//! As in libibverbs, taking an event is a `read` of the descriptor, which a program may make itself.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Weak};

use anyverbs_device::{AsyncEvent, CompChannel, Device, Error, EventKind};
use anyverbs_sys::events::EventQueue;
use anyverbs_sys::fork::Generation;
use anyverbs_sys::signals;
use rustix::fs::{OFlags, fcntl_getfl};
use zerocopy::IntoBytes;

use super::qp::Qp;
use super::{Cq, MaybeContext, Srq};
use crate::abi::*;
use crate::boundary::{Result, attempt, fail, or_null, os, status};
use crate::files::{Descriptor, FdKind, Waiter};
use crate::object::{EventClass, Handle, Object, UnackedEvents};

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
}

/// The file behind a descriptor of the kind [`FdKind::Events`].
enum EventFile {
    Completions(Arc<CompChannel>),
    Async(Arc<EventQueue<AsyncEvent>>),
}

impl EventFile {
    /// The program gets a copy of the queue's descriptor, since it may close that.
    fn open(self: &Arc<Self>) -> Result<Descriptor> {
        let queue_fd = match &**self {
            Self::Completions(queue) => queue.as_fd(),
            Self::Async(queue) => queue.as_fd(),
        };
        // Avoid fds 0 to 2: in place of a closed standard stream, the file would get the program's output.
        let copy = rustix::io::fcntl_dupfd_cloexec(queue_fd, 3).map_err(std::io::Error::from)?;
        Descriptor::open(FdKind::Events, self.clone(), copy, libc::O_CLOEXEC)
    }

    /// Moves the oldest event into `buffer`, as `ib_uverbs_comp_event_desc` or as
    /// `ib_uverbs_async_event_desc`, and returns its length.
    fn take(&self, buffer: &mut [u8]) -> Result<Option<usize>> {
        let (length, is_empty) = match self {
            Self::Completions(queue) => (size_of::<u64>(), queue.is_empty()),
            Self::Async(queue) => (size_of::<[u64; 2]>(), queue.is_empty()),
        };
        // Linux looks at the length only once it has an event.
        if is_empty {
            return Ok(None);
        }
        let buffer = buffer.get_mut(..length).ok_or_else(|| os(libc::EINVAL))?;
        let taken = match self {
            Self::Completions(queue) => queue.pop(|token| {
                // SAFETY: a queue withdraws its events before it is freed, and then waits for those taken.
                if let Some(cq) = unsafe { Handle::<Cq>::from_token(token) }.find() {
                    cq.unacked_events.add(EventClass::Completion);
                }
                buffer.copy_from_slice(token.as_bytes());
            }),
            Self::Async(queue) => queue.pop(|AsyncEvent { kind, token, port }| {
                let event_type = kind as u32;
                let element = if is_port_event(event_type) { port.into() } else { token };
                // SAFETY: an object withdraws its events before it is freed, and then waits for those taken.
                unsafe {
                    with_event_object(&ibv_async_event { element, event_type }, |it| {
                        it.add(EventClass::Async)
                    })
                };
                buffer.copy_from_slice([element, event_type.into()].as_bytes());
            }),
        };
        Ok(taken.map(|()| length))
    }
}

/// `read` on a completion channel or an `async_fd`.
pub fn read_event(descriptor: Descriptor, buffer: &mut [u8]) -> isize {
    let length = Waiter::new(descriptor).take(|it| it.file::<EventFile>()?.take(buffer));
    length.map_or(-1, |length| length as isize)
}

pub struct ChannelPrivate {
    notifier: Arc<CompChannel>,
    /// Each of the channel's CQs has a clone.
    pub cqs: Arc<()>,
    device: Weak<Device>,
    descriptor: Descriptor,
    pub generation: Generation,
}

impl Deref for ChannelPrivate {
    type Target = Arc<CompChannel>;

    fn deref(&self) -> &Arc<CompChannel> {
        &self.notifier
    }
}

pub type Channel = Object<ibv_comp_channel, ChannelPrivate>;

impl Channel {
    /// Rereads `fd`, which the program may have replaced with a duplicate.
    fn descriptor(&self) -> Descriptor {
        Descriptor { fd: self.public(|c| c.fd), ..self.descriptor }
    }
}

/// What a `read` of a completion channel would do now.
enum NextRead {
    /// With an event, or with another error than EAGAIN.
    Returns,
    GivesEagain,
    Blocks(Arc<Channel>),
}

impl NextRead {
    fn of(channel: Arc<Channel>) -> Self {
        let is_empty = channel.generation.is_current() && channel.notifier.is_empty();
        match is_empty.then(|| fcntl_getfl(channel.descriptor())) {
            Some(Ok(flags)) if flags.contains(OFlags::NONBLOCK) => Self::GivesEagain,
            Some(Ok(_)) => Self::Blocks(channel),
            _ => Self::Returns,
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: MaybeContext) -> Handle<Channel> {
    or_null(|| {
        let device = Arc::downgrade(&context.local()?.device);
        let notifier = Arc::new(CompChannel::new()?);
        let descriptor = Arc::new(EventFile::Completions(notifier.clone())).open()?;
        let public = ibv_comp_channel { context, fd: descriptor.fd, refcnt: 0 };
        let generation = Generation::current();
        Channel::create(|_| {
            Ok((
                public,
                ChannelPrivate { notifier, cqs: Arc::new(()), device, descriptor, generation },
            ))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Handle<Channel>) -> c_int {
    let close = |channel: &Channel| {
        if let cqs @ 1.. = Arc::strong_count(&channel.cqs) - 1 {
            return Err(Error::Held("completion channel", format!("CQs, {cqs} of them")));
        }
        channel.descriptor().close();
        Ok(())
    };
    status(|| channel.destroy(close))
}

/// Takes a handle and not a reference, since another thread may destroy the channel during the wait.
#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: Handle<Channel>,
    out: &mut MaybeUninit<Handle<Cq>>,
    context: &mut MaybeUninit<*mut c_void>,
) -> c_int {
    // A `read` is a cancellation point, also when it need not sleep.
    pthread_testcancel();
    let look = |it: Arc<Channel>| (it.descriptor(), NextRead::of(it));
    let Ok((descriptor, read)) = attempt(|| channel.to_arc().map(look)) else { return -1 };
    let spin = |channel: Arc<Channel>| {
        channel.device.upgrade().map_or(Ok(false), |it| it.spin_for_event(&channel.notifier))
    };
    match read {
        NextRead::Returns => {}
        NextRead::GivesEagain => return fail(libc::EAGAIN),
        NextRead::Blocks(channel) => {
            // A handler may call verbs, or leave, while its thread sleeps. So none may find that thread in a pass.
            if signals::as_blocking_read(|| attempt(|| spin(channel)) == Ok(true)).is_err() {
                return fail(libc::EINTR);
            }
        }
    }
    let mut token = 0u64;
    if read_event(descriptor, token.as_mut_bytes()) < 0 {
        return -1;
    }
    // SAFETY: a queue is not freed before its events are acknowledged.
    if let Some(cq) = out.write(unsafe { Handle::from_token(token) }).find() {
        context.write(cq.public(|c| c.cq_context));
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: &Cq, events: u32) {
    cq.unacked_events.acknowledge(EventClass::Completion, events);
}

/// A context's `async_fd`, which is closed on drop.
pub struct AsyncFd(Descriptor);

impl AsyncFd {
    /// `previous` is the context's `async_fd` so far. In a forked child that is the parent's, whose
    /// number and flags the child may rely on: so the new one takes its place.
    pub fn open(events: &Arc<EventQueue<AsyncEvent>>, previous: c_int) -> Result<Self> {
        let new = Self(Arc::new(EventFile::Async(events.clone())).open()?);
        let inherited = |it: &Descriptor| it.kind == FdKind::Events && !it.is_opened_here();
        let Some(old) = Descriptor::of(previous).filter(inherited) else { return Ok(new) };
        // SAFETY: the descriptor is open, and stays so.
        let mut place = std::mem::ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(old.fd) });
        rustix::fs::fcntl_getfl(old)
            .and_then(|flags| rustix::fs::fcntl_setfl(new.0, flags))
            .and_then(|()| rustix::io::dup3(new.0, &mut place, rustix::io::DupFlags::CLOEXEC))
            .map_err(std::io::Error::from)?;
        Descriptor::track(old.fd).map(Self).ok_or_else(|| os(libc::EBADF))
    }

    pub fn number(&self) -> c_int {
        self.0.fd
    }
}

impl Drop for AsyncFd {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// A port event carries a port number where other events carry an object.
fn is_port_event(kind: u32) -> bool {
    use EventKind::*;
    let kinds =
        [PortActive, PortDown, LidChanged, PkeyChanged, ManagerChanged, Reregister, GidChanged];
    kinds.map(|kind| kind as u32).contains(&kind)
}

/// Calls `count` with the unacknowledged events of the CQ, SRQ or QP that an event is about.
///
/// # Safety
/// The event must be one that the device raised, and not yet acknowledged.
unsafe fn with_event_object(event: &ibv_async_event, count: impl FnOnce(&UnackedEvents)) {
    const CQ_OVERRUN: u32 = EventKind::CqOverrun as u32;
    const SRQ_LIMIT: u32 = EventKind::SrqLimit as u32;
    // SAFETY: the kind of an event says what its token is, and the device's events have none.
    unsafe {
        match event.event_type {
            kind if is_port_event(kind) => None,
            CQ_OVERRUN => {
                Handle::<Cq>::from_token(event.element).find().map(|cq| count(&cq.unacked_events))
            }
            SRQ_LIMIT => Handle::<Srq>::from_token(event.element)
                .find()
                .map(|srq| count(&srq.unacked_events)),
            _ => Handle::<Qp>::from_token(event.element).find().map(|qp| count(&qp.unacked_events)),
        };
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(
    context: MaybeContext,
    out: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    let Ok(descriptor) = attempt(|| Ok(context.local()?.async_fd.0)) else { return -1 };
    let mut event = [0u64; 2];
    if read_event(descriptor, event.as_mut_bytes()) < 0 {
        return -1;
    }
    out.write(ibv_async_event { element: event[0], event_type: event[1] as u32 });
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    // SAFETY: the caller passes an event that it was given.
    unsafe { with_event_object(event, |events| events.acknowledge(EventClass::Async, 1)) };
}
