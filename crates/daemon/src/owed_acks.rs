//! Sending the ACKs that a process owes to other hosts, and cannot send.
//!
//! Its end is not the only such time, nor always known soon enough: a process that dumps core, or has
//! much memory to free, keeps its descriptors for longer than a requester waits. So the daemon also
//! watches a process while it holds ACKs back, and sends them once it has stopped taking packets.

use std::collections::BTreeMap;
use std::time::Duration;

use anyverbs_control::{Counter, Counters, OwedAck, Slot, Traffic};
use anyverbs_sys::board::Mark;
use anyverbs_sys::udp::{self, Marks};
use anyverbs_transport::Discard;
use anyverbs_wire::{Flow, Header, ICRC_LEN, UDP_PORT};
use slab::Slab;

use crate::ports::Group;

/// Longer than a running process holds an ACK back. Two of these fit in the shortest ACK timeout.
const PERIOD: Duration = Duration::from_millis(8);
/// The looks that find no new packet before a watch ends, so that an idle fabric uses no CPU.
const QUIET_LOOKS: u32 = 32;

#[derive(Default)]
struct Watch {
    /// The process's count of received packets at the last look.
    received: Option<u64>,
    quiet_looks: u32,
}

#[derive(Default)]
pub(crate) struct AckWatcher {
    watches: BTreeMap<Slot, Watch>,
    next_look: Option<Duration>,
}

impl AckWatcher {
    pub fn watch(&mut self, now: Duration, slot: Slot) {
        self.watches.insert(slot, Watch::default());
        self.next_look.get_or_insert(now + PERIOD / 2);
    }

    pub fn forget(&mut self, slot: Slot) {
        self.watches.remove(&slot);
    }

    pub fn poll_timeout(&self) -> Option<Duration> {
        self.next_look
    }

    pub fn handle_timeout(&mut self, now: Duration, ports: &Slab<Group>, counters: &Counters) {
        if self.next_look.is_none_or(|due| now < due) {
            return;
        }
        self.watches.retain(|&slot, watch| {
            let count = Counter::Traffic(Traffic::UdpPacketsReceived).of(&counters.board, slot.0);
            if watch.received.replace(count) != Some(count) {
                watch.quiet_looks = 0;
                return true;
            }
            send(slot, ports, counters);
            watch.quiet_looks += 1;
            // One more look follows, for an ACK that the process held back as it read the mark.
            if watch.quiet_looks == QUIET_LOOKS {
                counters.board.set(Mark::AcksWatched, slot.0, false);
            }
            watch.quiet_looks <= QUIET_LOOKS
        });
        self.next_look = (!self.watches.is_empty()).then_some(now + PERIOD);
    }
}

/// Sends each ACK once. Those for local peers stay on the board, where the peers find them.
pub(crate) fn send(slot: Slot, ports: &Slab<Group>, counters: &Counters) {
    for OwedAck { header, grh } in OwedAck::take(&counters.board, slot, |it| it.grh.is_some()) {
        let Some(grh) = grh else { continue };
        let (source, dest) = (grh.source.ip(), grh.dest.ip());
        let group = ports.iter().map(|(_, group)| group).find(|group| group.address.ip == source);
        let Some(group) = group.filter(|_| source.is_ipv4() == dest.is_ipv4()) else { continue };
        let mut headers = [0; Header::MAX_LEN];
        let length = header.encode(0, &mut headers);
        let mut packet = [&headers[..length], &[0; ICRC_LEN]].concat();
        let dest = udp::endpoint(dest, UDP_PORT, group.address.interface);
        Flow { source: group.sender.address, dest }.seal(0, &mut packet);
        let marks = Marks { traffic_class: grh.traffic_class, hop_limit: grh.hop_limit };
        let send = || group.sender.send(dest, marks, &packet);
        // A first failure may be the report on an earlier packet, to another host.
        match send().or_else(|_| send()) {
            Ok(()) => counters.add(Traffic::UdpPacketsSent, 1),
            Err(_) => counters.dropped(Discard::Undeliverable),
        }
    }
}
