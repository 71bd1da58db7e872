//! Keeping the board's record of the ACKs that this process owes.
//!
//! An adapter has sent its ACK by the time that a program sees the message. Here the program could
//! end in between. So an ACK that outlasts its pass is recorded before the completion can be polled,
//! and that of a WRITE or an atomic as soon as the memory has changed. If the process ends, the daemon
//! sends those for the network, and local peers read theirs.

use std::sync::Arc;

use anyverbs_control::{Connection, Counters, PendingAck, Slot, ToDaemon};
use anyverbs_sys::stats_page::{ACK_RECORDS, ProcessFlag};
use anyverbs_transport::Packet;

use crate::QpId;
use crate::delivery::deliver_by_call;
use crate::engine::{Engine, ProgressMode};
use crate::links::Origin;
use crate::objects::QpContext;

pub(crate) struct PendingAcks {
    counters: Counters,
    daemon: Arc<Connection>,
    /// A bit for each record that is in use.
    used: u32,
    /// The QP of each such record.
    qps: [QpId; ACK_RECORDS],
}

const _: () = assert!(ACK_RECORDS == u32::BITS as usize);

impl PendingAcks {
    pub fn new(counters: Counters, daemon: Arc<Connection>) -> Self {
        // This also maps the records' pages, whose first fault would delay a record.
        counters.stats_page.ack_records(counters.slot.0).iter().for_each(PendingAck::erase);
        Self { counters, daemon, used: 0, qps: [QpId(0); _] }
    }

    /// Records the ACK for what a QP has executed, in place of its last. Returns false if no record
    /// is free.
    #[inline(always)]
    pub fn record(&mut self, qpc: &mut QpContext) -> bool {
        let index = qpc.ack_record.unwrap_or(self.used.trailing_ones() as u8);
        let records = self.counters.stats_page.ack_records(self.counters.slot.0);
        let Some(record) = records.get(usize::from(index)) else { return false };
        PendingAck::write(record, &qpc.qp);
        (self.qps[usize::from(index)], qpc.ack_record) = (qpc.bindings.id, Some(index));
        self.used |= 1 << index;
        let Counters { stats_page, slot } = &self.counters;
        if !qpc.qp.attributes().route.local
            && !stats_page.has_flag(ProcessFlag::AcksWatched, slot.0)
        {
            self.ask_for_watch();
        }
        true
    }

    #[cold]
    fn ask_for_watch(&self) {
        let Counters { stats_page, slot } = &self.counters;
        // The mark is set first, since the daemon clears it when the watch ends.
        stats_page.set_flag(ProcessFlag::AcksWatched, slot.0, true);
        if self.daemon.try_send(&ToDaemon::WatchAcks, &[]).is_err() {
            // The daemon has no room for the request, so the next ACK asks again.
            stats_page.set_flag(ProcessFlag::AcksWatched, slot.0, false);
        }
    }

    /// Records the ACK of a QP that is not to send yet, if it owes one. Returns whether it has.
    #[inline(never)]
    pub fn record_if_pending(&mut self, qpc: &mut QpContext) -> bool {
        qpc.qp.has_pending_response() && self.record(qpc)
    }
}

impl Engine {
    /// Sends the batch of UDP packets, and then erases the records of the ACKs that have left.
    #[inline(always)]
    pub fn send_batch(&mut self) {
        self.links.udp.send_batch();
        if self.resources.pending_acks.used != 0 {
            self.erase_sent_acks();
        }
    }

    #[inline(never)]
    fn erase_sent_acks(&mut self) {
        let PendingAcks { counters, used, qps, .. } = &mut self.resources.pending_acks;
        let mut left = *used;
        while left != 0 {
            let index = left.trailing_zeros() as usize;
            left &= left - 1;
            // The QP may have been destroyed, and its id given to another.
            let holder = self.qps.table.find_mut(qps[index]);
            if let Some(qpc) = holder.filter(|it| it.ack_record == Some(index as u8)) {
                if qpc.qp.has_pending_response() {
                    continue;
                }
                qpc.ack_record = None;
            }
            PendingAck::erase(&counters.stats_page.ack_records(counters.slot.0)[index]);
            *used &= !(1 << index);
        }
    }

    /// Takes the ACKs that a local process still owed us when it died.
    pub fn take_owed_acks(&mut self, from: Slot) {
        let Self { qps, resources, schedule, links, counters, .. } = self;
        if !counters.stats_page.has_died(from.0) {
            return;
        }
        let is_ours =
            |it: &PendingAck| it.grh.is_none() && Slot::of(it.header.dest) == counters.slot;
        let mut moved = false;
        for PendingAck { header, .. } in PendingAck::take(&counters.stats_page, from, is_ours) {
            let packet = Packet { header, payload: &[], unit: u32::MAX, grh: None };
            let objects = (&mut *qps, &mut *resources, &mut *schedule);
            // It is dropped if the process had sent it after all.
            let _ = deliver_by_call(objects, &mut links.tap, &packet, Origin::Local(from), false);
            moved = true;
        }
        if moved {
            self.finish_progress(ProgressMode::Thorough, true);
        }
    }
}
