//! How the endpoints of one device find each other's queues, and pass each other messages.
//!
//! A QP is on the endpoint of its SRQ or of its send CQ. If another of its CQs was bound to another endpoint
//! before, its completions go there as messages. That is slower, and no program can tell otherwise.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};

use anyverbs_transport::limits;

use crate::engine::objects::cq::Cqe;
use crate::engine::objects::table::{CqId, QpId, SrqId};

/// CQs and SRQs with higher ids stay on the first endpoint.
const MOVABLE: usize = 4096;
/// No thread has this id.
const NO_POLLER: usize = 0;

/// A queue that is made on the first endpoint, and moves to that of the first QP that uses it.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Cq(CqId),
    Srq(SrqId),
}

#[derive(Clone, Copy)]
pub(crate) enum SiblingMessage {
    /// For a CQ of the receiver.
    Completed(CqId, Cqe),
    /// For a CQ of the receiver: the QP has been reset or destroyed.
    Purge(CqId, QpId),
    /// A completion of a QP of the receiver has been polled, and frees so many send queue entries.
    Polled(QpId, u32),
    /// A CQ of the sender has overflowed, so the receiver's QPs that use it must stop.
    Overrun(CqId),
}

/// The part of an endpoint that others use without its lock. It has cache lines of its own, and is seldom
/// written, since every poll reads it.
#[repr(align(128))]
struct Inbox {
    is_pending: AtomicBool,
    /// The thread that has last polled a CQ there, until the progress thread finds that polling has stopped.
    poller: AtomicUsize,
    sender: Sender<SiblingMessage>,
}

/// What any thread may look up without a lock.
pub struct Directory {
    cqs: [AtomicU8; MOVABLE],
    srqs: [AtomicU8; MOVABLE],
    inboxes: [OnceLock<Arc<Inbox>>; limits::ENDPOINTS],
}

impl Directory {
    pub(crate) fn new() -> Arc<Self> {
        let none = || [const { AtomicU8::new(0) }; _];
        Arc::new(Self { cqs: none(), srqs: none(), inboxes: Default::default() })
    }

    #[inline(always)]
    fn entry(&self, queue: Queue) -> Option<&AtomicU8> {
        match queue {
            Queue::Cq(id) => self.cqs.get(id.0 as usize),
            Queue::Srq(id) => self.srqs.get(id.0 as usize),
        }
    }

    /// The index of a queue's endpoint. It stays the same while that endpoint's lock is held.
    #[inline(always)]
    pub(crate) fn home(&self, queue: Queue) -> u8 {
        self.entry(queue).map_or(0, |home| home.load(Relaxed))
    }

    /// Whether an endpoint's progress is in the hands of another thread of the program than the caller.
    #[inline]
    pub(crate) fn has_other_poller(&self, endpoint: u8) -> bool {
        let inbox = self.inboxes[usize::from(endpoint) % limits::ENDPOINTS].get();
        inbox.is_some_and(|it| {
            ![NO_POLLER, anyverbs_sys::thread_id()].contains(&it.poller.load(Relaxed))
        })
    }

    pub(crate) fn is_movable(&self, queue: Queue) -> bool {
        self.entry(queue).is_some()
    }

    pub(crate) fn set_home(&self, queue: Queue, endpoint: u8) {
        if let Some(home) = self.entry(queue) {
            home.store(endpoint, Relaxed);
        }
    }
}

/// One endpoint's view of the others.
pub(crate) struct Siblings {
    directory: Arc<Directory>,
    own: u8,
    /// How many others there are, and which of those was helped last.
    count: u8,
    turn: u8,
    inbox: Arc<Inbox>,
    /// The inbox's, so that a poll need not read that. Without siblings it is not published there.
    poller: usize,
    messages: Receiver<SiblingMessage>,
    /// A bit for each endpoint that has been sent a message during the current call.
    addressed: u8,
}

const _: () = assert!(limits::ENDPOINTS <= u8::BITS as usize);

impl Siblings {
    pub fn new(directory: Arc<Directory>, own: u8) -> Self {
        let (sender, messages) = channel();
        let inbox = Arc::new(Inbox { is_pending: false.into(), poller: NO_POLLER.into(), sender });
        directory.inboxes[usize::from(own)].get_or_init(|| inbox.clone());
        Self { directory, own, count: 0, turn: 0, inbox, poller: NO_POLLER, messages, addressed: 0 }
    }

    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    pub fn on_new_sibling(&mut self) {
        self.count += 1;
        self.poller = self.inbox.poller.load(Relaxed);
    }

    #[inline(always)]
    fn set_poller(&mut self, thread: usize) {
        if self.poller != thread {
            anyverbs_wire::cold_path();
            self.poller = thread;
            if self.count > 0 {
                self.inbox.poller.store(thread, Relaxed);
            }
        }
    }

    /// The calling thread polls a CQ of this endpoint.
    #[inline(always)]
    pub fn on_poll(&mut self) {
        self.set_poller(anyverbs_sys::thread_id());
    }

    pub fn on_polling_stopped(&mut self) {
        self.set_poller(NO_POLLER);
    }

    /// The next sibling in turn, unless another thread polls that.
    #[inline]
    pub fn next_to_help(&mut self) -> Option<u8> {
        if self.count == 0 {
            return None;
        }
        self.turn = if self.turn + 1 < self.count { self.turn + 1 } else { 0 };
        let index = self.turn + u8::from(self.turn >= self.own);
        (!self.directory.has_other_poller(index)).then_some(index)
    }

    /// Sends a message, unless `to` is this endpoint or none.
    #[cold]
    pub fn send(&mut self, to: u8, message: SiblingMessage) {
        let inbox = self.directory.inboxes.get(usize::from(to)).and_then(OnceLock::get);
        if let Some(inbox) = inbox.filter(|_| to != self.own)
            && inbox.sender.send(message).is_ok()
        {
            inbox.is_pending.store(true, SeqCst);
            self.addressed |= 1 << to;
        }
    }

    #[cold]
    pub fn send_to_cq(&mut self, cq: CqId, message: SiblingMessage) {
        self.send(self.directory.home(Queue::Cq(cq)), message);
    }

    pub fn broadcast(&mut self, message: SiblingMessage) {
        (0..limits::ENDPOINTS as u8).for_each(|to| self.send(to, message));
    }

    #[inline(always)]
    pub fn has_messages(&self) -> bool {
        self.inbox.is_pending.load(Relaxed)
    }

    pub fn take_messages(&mut self) -> Vec<SiblingMessage> {
        self.inbox.is_pending.swap(false, SeqCst);
        self.messages.try_iter().collect()
    }

    #[inline(always)]
    pub fn has_addressed(&self) -> bool {
        self.addressed != 0
    }

    /// The endpoints that have messages from this call, a bit for each.
    pub fn take_addressed(&mut self) -> u8 {
        std::mem::take(&mut self.addressed)
    }
}
