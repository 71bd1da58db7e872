//! Recording in the statistics page the ACKs that this process has yet to send.
//!
//! An adapter has sent its ACK by the time that a program sees the message. Here the program could
//! end in between. So an ACK that outlasts its pass is recorded before the completion can be polled,
//! and that of a WRITE or an atomic by the next store after the one that changes the memory. If the process
//! ends or is stopped, the daemon sends those for the network, and local peers read theirs.

use std::sync::Arc;

use anyverbs_control::stats_page::{ACK_RECORDS, ProcessFlag};
use anyverbs_control::{Counters, PendingAck, PreparedAck, Slot, ToDaemon};
use anyverbs_transport::Packet;
use anyverbs_wire::{Body, Psn, Qpn};

use crate::engine::objects::qps::{QpContext, Qps};
use crate::engine::objects::table::QpId;
use crate::engine::platform::Platform;

pub(crate) struct PendingAcks {
    counters: Counters,
    platform: Arc<dyn Platform>,
    /// A bit for each record that is in use.
    used: u128,
    /// Whether that is any, which the end of each call asks.
    any: bool,
    /// Those of them that hold more than a plain ACK, and that no later response implies.
    not_implied: u128,
    /// The QP of each record in use.
    qps: [QpId; ACK_RECORDS],
    /// The daemon is to send a SEND's ACK to the network also if this process is only stopped.
    watches_sends: bool,
}

const _: () = assert!(ACK_RECORDS == u128::BITS as usize);

impl PendingAcks {
    pub fn new(counters: Counters, platform: Arc<dyn Platform>) -> Self {
        // This also maps the records' pages, whose first fault would delay a record.
        counters
            .stats_page
            .ack_records(counters.endpoint.position())
            .iter()
            .for_each(PendingAck::erase);
        Self {
            counters,
            platform,
            used: 0,
            any: false,
            not_implied: 0,
            qps: [QpId(0); _],
            watches_sends: true,
        }
    }

    /// Spares the daemon its wake-ups while only SENDs arrive. It sends their ACKs when the process has ended.
    pub fn forgo_watch_for_sends(&mut self) {
        self.watches_sends = false;
    }

    /// Prepares the record of the response to a request that changes memory, unless none is free. The record is to
    /// be made valid right after the store: any sooner would let a request succeed that the program's end cut short.
    #[inline(always)]
    pub fn prepare(&mut self, qpc: &mut QpContext, packet: &Packet<'_>) -> Option<PreparedAck<'_>> {
        let response = qpc.qp().acknowledgement_for(packet)?;
        self.watch_over(qpc);
        self.take_record(qpc, response)
    }

    /// Prepares the record of any response, without asking for the daemon's watch. A response implies an earlier
    /// plain ACK, and takes its record. Otherwise it gets a later one, so that readers find them in order.
    #[inline(always)]
    fn take_record(
        &mut self,
        qpc: &mut QpContext,
        response: (Psn, Body),
    ) -> Option<PreparedAck<'_>> {
        let Counters { stats_page, endpoint, .. } = &self.counters;
        let index = match qpc.ack_record() {
            None => self.used.trailing_ones(),
            Some(last) if self.not_implied & 1 << last == 0 => last.into(),
            Some(last) => (self.used | ((1 << last) - 1)).trailing_ones(),
        };
        let record = stats_page.ack_records(endpoint.position()).get(index as usize)?;
        self.qps[index as usize] = qpc.bindings().id;
        qpc.set_ack_record(Some(index as u8));
        (self.used, self.any) = (self.used | 1 << index, true);
        if !matches!(response.1, Body::Ack(_)) {
            self.not_implied |= 1 << index;
        }
        Some(PendingAck::prepare(record, qpc.qp(), response))
    }

    /// Has the daemon watch this process, if the QP's peer is on the network.
    #[inline(always)]
    fn watch_over(&self, qpc: &QpContext) {
        let Counters { stats_page, slot, .. } = &self.counters;
        if qpc.local_peer().is_none() && !stats_page.has_flag(ProcessFlag::AcksWatched, slot.0) {
            self.ask_for_watch();
        }
    }

    #[cold]
    fn ask_for_watch(&self) {
        let Counters { stats_page, slot, .. } = &self.counters;
        // The flag is set first, since the daemon clears it when the watch ends.
        stats_page.set_flag(ProcessFlag::AcksWatched, slot.0, true);
        if !self.platform.tell_daemon(&ToDaemon::WatchAcks) {
            // The daemon has no room for the request, so the next ACK asks again.
            stats_page.set_flag(ProcessFlag::AcksWatched, slot.0, false);
        }
    }

    /// Records the ACK of a QP that is not to send yet. Returns false if one is pending and no record is free.
    #[inline(never)]
    pub fn record_if_pending(&mut self, qpc: &mut QpContext) -> bool {
        if !qpc.qp().has_pending_response() {
            return true;
        }
        let response @ (psn, body) = qpc.qp().next_acknowledgement();
        let has_record = !matches!(body, Body::Ack(_)) && self.has_recorded(qpc.bindings().id, psn);
        if self.watches_sends {
            self.watch_over(qpc);
        }
        has_record || self.take_record(qpc, response).map(PreparedAck::commit).is_some()
    }

    #[cold]
    fn has_recorded(&self, qp: QpId, psn: Psn) -> bool {
        let records = self.counters.stats_page.ack_records(self.counters.endpoint.position());
        self.qps
            .iter()
            .zip(records)
            .any(|(&holder, it)| holder == qp && PendingAck::psn_of(it) == Some(psn))
    }

    /// Takes the ACKs for our QP `own` that a process of this host has recorded and not sent, the oldest first.
    /// Each record is looked at once, whatever that process writes meanwhile.
    pub fn take_from_peer(&self, peer: Slot, own: Qpn) -> impl Iterator<Item = PendingAck> {
        let is_ours = move |it: &PendingAck| it.grh.is_none() && it.header.dest == own;
        PendingAck::take(&self.counters.stats_page, peer, is_ours)
    }

    #[inline(always)]
    pub fn any(&self) -> bool {
        self.any
    }

    /// Erases the records of the ACKs that have left.
    #[inline(never)]
    pub fn erase_sent(&mut self, qps: &mut Qps) {
        let records = self.counters.stats_page.ack_records(self.counters.endpoint.position());
        let mut left = self.used;
        while left != 0 {
            let index = left.trailing_zeros() as usize;
            left &= left - 1;
            // The QP may have been destroyed, and its id given to another.
            let holder = qps.find_mut(self.qps[index]);
            if let Some(qpc) = holder.filter(|it| it.ack_record() >= Some(index as u8)) {
                if qpc.qp().has_pending_response() {
                    continue;
                }
                qpc.set_ack_record(None);
            }
            PendingAck::erase(&records[index]);
            self.used &= !(1 << index);
            self.not_implied &= !(1 << index);
        }
        self.any = self.used != 0;
    }
}
