//! Receiving: notifications first, then news of congestion, then one datagram.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Handle, blocks, spin_until, tally};
use crate::shared::queue::{INBOX, NOTICES, Window};
use crate::shared::records::{Datagram, Notice};
use crate::shared::{Block, Word};
use crate::{Error, Result};

/// Takes what a receive finds. What it fails to take stays queued.
pub trait Sink {
    /// Takes a notice, and says whether it has room for another.
    fn notice(&mut self, notice: Notice) -> Result<bool>;
    /// Takes the groups of ports whose congestion has ended.
    fn cleared(&mut self, groups: u64) -> Result<()>;
    /// Takes a datagram, and returns how many of its bytes it has copied.
    fn datagram(&mut self, datagram: &Datagram, payload: &Window<'_>) -> Result<usize>;
}

/// How to receive.
#[derive(Clone, Copy, Debug, Default)]
pub struct Manner {
    /// `MSG_PEEK`.
    pub peek: bool,
    /// `MSG_DONTWAIT`.
    pub hurried: bool,
}

impl Handle {
    /// Gives `sink` what is next, and says whether there was anything. It never sleeps: a caller
    /// that would waits until the descriptor is readable.
    pub fn receive(
        &self,
        fd: BorrowedFd<'_>,
        manner: Manner,
        sink: &mut impl Sink,
    ) -> Result<bool> {
        let block = self.block()?;
        let mut found = self.look(block, manner, sink);
        if matches!(found, Ok(false)) && !manner.hurried && self.lively.load(Relaxed) && blocks(fd)
        {
            block.set(Word::Watched, true);
            self.lively.store(spin_until(|| !INBOX.is_empty(block)), Relaxed);
            block.set(Word::Watched, false);
            found = self.look(block, manner, sink);
        }
        block.refresh(self.line.locker, Some(fd));
        match found {
            Ok(false) if block.is(Word::Closed) => Err(Error::GONE),
            found => found,
        }
    }

    fn look(&self, block: &Block, manner: Manner, sink: &mut impl Sink) -> Result<bool> {
        let locker = self.line.locker;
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
        let cleared = block.take(Word::Cleared);
        if cleared != 0 && block.is(Word::MonitorCongestion) {
            let keep = |_: &Error| _ = block.word(Word::Cleared).fetch_or(cleared, SeqCst);
            return sink.cleared(cleared).inspect_err(keep).map(|()| true);
        }
        let datagram = INBOX.as_reader(block, locker, || {
            let entry = INBOX.front(block)?;
            self.lively.store(entry.head.sequence == 0, Relaxed);
            let take = || {
                tally(entry.payload);
                INBOX.pop(block, &entry)
            };
            Some(sink.datagram(&entry.head, &entry.body).map(|copied| {
                block.count(Word::Received);
                block.add(Word::ReceivedBytes, copied as u64);
                !manner.peek && take()
            }))
        });
        let Some(relieved) = datagram.transpose()? else { return Ok(false) };
        if relieved && (block.is(Word::OnNetwork) || block.is(Word::Awaited)) {
            self.line.kick(block);
        }
        Ok(true)
    }
}
