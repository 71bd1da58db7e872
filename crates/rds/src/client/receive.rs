//! Receiving: notifications first, then congestion updates, then one datagram.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Handle, blocks, count_message};
use crate::protocol::header::Extensions;
use crate::shared::queue::{INBOX, NOTICES, RingSlice};
use crate::shared::records::{Datagram, Notice};
use crate::shared::{ControlBlock, Word};
use crate::{Error, Result};

/// Consumes what a receive finds. An item for which the sink returns an error stays queued.
pub trait Sink {
    /// Takes a notice, and says whether it has room for another.
    fn notice(&mut self, notice: Notice) -> Result<bool>;
    /// Takes the groups of ports whose congestion has ended.
    fn cleared(&mut self, groups: u64) -> Result<()>;
    /// Takes a datagram, and returns how many of its bytes it has copied.
    fn datagram(&mut self, datagram: &Datagram, payload: &RingSlice<'_>) -> Result<usize>;
}

/// The flags of a receive.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiveFlags {
    /// `MSG_PEEK`.
    pub peek: bool,
    /// `MSG_DONTWAIT`.
    pub dont_wait: bool,
}

impl Handle {
    /// Gives `sink` the next item, and says whether there was one. This never sleeps: a blocking caller
    /// waits until the descriptor is readable, and calls again.
    pub fn receive(
        &self,
        fd: BorrowedFd<'_>,
        flags: ReceiveFlags,
        sink: &mut impl Sink,
    ) -> Result<bool> {
        let block = self.block()?;
        let mut found = self.try_receive(block, flags, sink);
        if matches!(found, Ok(false))
            && !flags.dont_wait
            && self.should_spin.load(Relaxed)
            && blocks(fd)
            && let Some(mut spinner) = self.receive_spinner.try_lock()
        {
            block.set(Word::ReceiverSpinning, true);
            let has_come = spinner.spin(|| (!INBOX.is_empty(block)).then_some(())).is_some();
            self.should_spin.store(has_come, Relaxed);
            block.set(Word::ReceiverSpinning, false);
            found = self.try_receive(block, flags, sink);
        }
        block.update_readiness(self.service.locker, Some(fd));
        match found {
            Ok(false) if block.is(Word::Closed) => Err(Error::GONE),
            found => found,
        }
    }

    fn try_receive(
        &self,
        block: &ControlBlock,
        flags: ReceiveFlags,
        sink: &mut impl Sink,
    ) -> Result<bool> {
        let locker = self.service.locker;
        let notices = NOTICES.as_reader(block, locker, || {
            let mut taken = None;
            while let Some(entry) = NOTICES.front(block) {
                let Ok(more) = sink.notice(entry.head) else {
                    return taken.or(Some(Err(Error::FAULT)));
                };
                NOTICES.pop(block, &entry);
                taken = Some(Ok(true));
                if !more {
                    break;
                }
            }
            taken
        });
        if let Some(taken) = notices {
            return taken;
        }
        let cleared = block.take(Word::ClearedGroups);
        if cleared != 0 && block.is(Word::MonitorCongestion) {
            let keep = |_: &Error| _ = block.word(Word::ClearedGroups).fetch_or(cleared, SeqCst);
            return sink.cleared(cleared).inspect_err(keep).map(|()| true);
        }
        let datagram = INBOX.as_reader(block, locker, || {
            let entry = INBOX.front(block)?;
            self.should_spin.store(entry.head.sequence == 0, Relaxed);
            let take = || {
                count_message(entry.payload);
                if let Some(capture) = &self.service.capture
                    && let Datagram { from, cookie, is_captured: false, .. } = entry.head
                    && let Some(to) = block.address(Word::Bound)
                {
                    let extensions = Extensions { cookie, ..Extensions::default() };
                    capture.record([from, to], extensions, &entry.body, entry.body.length());
                }
                INBOX.pop(block, &entry)
            };
            Some(sink.datagram(&entry.head, &entry.body).map(|copied| {
                block.count(Word::Received);
                block.add(Word::ReceivedBytes, copied as u64);
                !flags.peek && take()
            }))
        });
        let Some(relieved) = datagram.transpose()? else { return Ok(false) };
        if relieved && (block.is(Word::OnNetwork) || block.is(Word::SenderWaiting)) {
            self.service.kick(block);
        }
        Ok(true)
    }
}
