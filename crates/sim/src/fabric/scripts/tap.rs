//! `--fault`, partitions and captures.

use std::io;
use std::sync::{Arc, Mutex};

use anyverbs_control::admin::NetworkPartition;
use anyverbs_device::Impairment;
use anyverbs_device::engine::links::tap::TapOptions;
use anyverbs_device::engine::platform::PacketCapture;
use anyverbs_transport::{Discard, Failure, QpType};
use anyverbs_wire::{Grh, Header, Mtu};

use super::testbed::*;
use crate::world::{address, host_of, pattern};

fn impaired(link: Link, host: usize, change: impl FnOnce(&mut Impairment)) -> Testbed {
    let mut tap = TapOptions::default();
    change(&mut tap.impairment);
    Testbed::pair_with(link, host, Options { tap: Some(tap), ..Options::default() })
}

#[test]
fn a_delayed_packet_leaves_at_its_time_though_its_program_sleeps() {
    for link in LINKS {
        let mut bed = impaired(link, 0, |it| it.delay = millis(20));
        let ends @ [_, b] = bed.pair(QpType::Uc);
        bed.stream(ends, 0..1, 8);
        bed.run(micros(19_900));
        assert_eq!(bed.waiting(b.cq), 0);
        bed.run(micros(200));
        assert_eq!(bed.waiting(b.cq), 1);
        bed.run(SOON);
        assert!(bed.is_at_rest());
    }
}

#[test]
fn a_rate_holds_its_sender_back_and_loses_nothing() {
    for link in LINKS {
        let mut bed = impaired(link, 0, |it| it.rate = Some(1_000_000));
        let ends @ [a, b] = bed.pair(QpType::Uc);
        bed.stream(ends, 0..50, 942);
        bed.run(micros(20_500));
        assert!(bed.waiting(b.cq) == 20 && (21..25).contains(&bed.waiting(a.cq)));
        bed.run(millis(30));
        assert_eq!(bed.successes(b.cq), Vec::from_iter(0..50));
    }
}

#[test]
fn delayed_packets_wait_for_a_link_that_has_no_room() {
    let mut bed = impaired(Link::Shm, 0, |it| it.delay = micros(100));
    let ends @ [_, b] = bed.pair(QpType::Uc);
    bed.hosts[1].is_stopped = true;
    bed.stream(ends, 0..1500, 8);
    bed.run(SOON);
    bed.hosts[1].is_stopped = false;
    bed.run(SOON);
    assert_eq!(bed.successes(b.cq), Vec::from_iter(0..1500));
}

#[test]
fn rc_gets_through_every_fault_soon_and_each_is_counted() {
    for (link, host) in LINKS.into_iter().flat_map(|link| [(link, 0), (link, 1)]) {
        let mut bed = impaired(link, host, |it| {
            (it.drop, it.corrupt, it.duplicate, it.reorder) = (0.05, 0.05, 0.05, 0.05)
        });
        let [a, _] = bed.pair(QpType::Rc);
        let (from, into) = (bed.buffer(0, &pattern(1, 2000)), bed.zeros(1, 2000));
        for id in 0..60 {
            bed.post(a, id, into.write(), &from);
            bed.run(millis(1));
        }
        bed.run(millis(30));
        assert_eq!(bed.successes(a.cq), Vec::from_iter(0..60));
        assert!(into.bytes() == from.bytes());
        // Shared memory has no CRC, so there the sender drops what it has corrupted.
        let checker = if link == Link::Shm { host } else { 1 - host };
        assert!(
            bed.dropped(host, Discard::ByFault) > 0 && bed.dropped(checker, Discard::BadIcrc) > 0
        );
    }
}

#[test]
fn under_injected_loss_a_request_is_sent_exactly_as_often_as_its_retry_count_says() {
    for link in LINKS {
        let mut bed = impaired(link, 0, |it| it.drop = 1.0);
        let a = bed.qp(0, QpType::Rc);
        bed.bring_up(a, bed.qp(1, QpType::Rc), |[.., rts]| rts.retry_cnt = Some(2));
        bed.post(a, 0, SEND, &bed.zeros(0, 8));
        bed.run(LONG);
        assert_eq!(bed.outcomes(a.cq), [(0, Some(Failure::NoAnswer))]);
        assert_eq!(bed.dropped(0, Discard::ByFault), 3);
    }
}

#[test]
fn a_qp_that_ends_sends_its_delayed_or_lost_last_ack_unless_everything_is_to_be_lost() {
    type Fault = fn(&mut Impairment);
    let faults: [(Fault, usize); 5] = [
        (|it| it.delay = LONG, 1),
        (|it| it.drop = 0.999_999, 1),
        (|it| it.corrupt = 0.999_999, 1),
        (|it| it.drop = 1.0, 0),
        (|it| it.corrupt = 1.0, 0),
    ];
    for (link, (fault, acked)) in LINKS.into_iter().flat_map(|link| faults.map(|it| (link, it))) {
        let mut bed = impaired(link, 1, fault);
        let pairs @ [[_, b], _] = [(); 2].map(|()| bed.pair(QpType::Rc));
        pairs.iter().for_each(|&ends| bed.stream(ends, 0..1, 8));
        bed.run(micros(100));
        bed.destroy(b);
        bed.run(micros(100));
        assert_eq!(pairs.map(|[a, _]| bed.waiting(a.cq)), [acked, 0]);
        bed.with_first(1, |it| it.leave());
        bed.run(micros(100));
        assert_eq!(pairs.map(|[a, _]| bed.waiting(a.cq)), [acked; 2]);
    }
}

#[test]
fn a_partition_cuts_one_path_at_either_end_on_every_endpoint_until_it_is_healed() {
    for (link, host) in LINKS.into_iter().flat_map(|link| [(link, 0), (link, 1)]) {
        let mut bed =
            Testbed::with(link, vec![Options { extra_cores: 2, ..Options::default() }; 3]);
        let set = |bed: &Testbed, partitions: &[_]| {
            bed.endpoints(host).tell_all(|it| it.set_partitions(partitions.into())).unwrap()
        };
        let early = bed.pair(QpType::Uc);
        set(&bed, &[NetworkPartition::between(address(0), address(1))]);
        let late = bed.pair(QpType::Uc);
        let other = bed.connect([2, host].map(|host| bed.qp(host, QpType::Uc)));
        let arrivals = |bed: &mut Testbed| {
            [early, late, other].map(|ends| {
                bed.stream(ends, 0..1, 8);
                bed.run(SOON);
                bed.successes(ends[1].cq).len()
            })
        };
        assert_eq!((arrivals(&mut bed), bed.dropped(host, Discard::PathDown)), ([0, 0, 1], 2));
        set(&bed, &[]);
        assert_eq!(arrivals(&mut bed), [1; 3]);
    }
}

/// A capture that keeps each frame's path, PSN and number of packets, and whose first write fails.
struct Capture(u64, Mutex<Vec<([usize; 2], u32, u32)>>);

impl PacketCapture for Capture {
    fn id(&self) -> u64 {
        self.0
    }

    fn record(
        &self,
        ip: Grh,
        (header, mtu): (Header, Mtu),
        payload: &[u8],
        _: bool,
    ) -> io::Result<()> {
        let frames = &mut *self.1.lock().unwrap();
        frames.push((
            [ip.source, ip.dest].map(|it| host_of(it.ip())),
            header.psn.get(),
            mtu.packets(payload.len() as u32),
        ));
        if frames.len() == 1 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

#[test]
fn each_capture_has_each_frame_once_even_if_it_had_to_wait_for_room() {
    for files in [[0, 0], [0, 1]] {
        let captures = [1, 2].map(|id| Arc::new(Capture(id, Mutex::default())));
        let options = files.map(|file| {
            let tap = TapOptions { capture: Some(captures[file].clone()), ..Default::default() };
            Options { tap: Some(tap), ..Options::default() }
        });
        let mut bed = Testbed::with(Link::Shm, options.into());
        let ends = bed.pair(QpType::Uc);
        bed.stream(ends, 0..1500, 8);
        bed.stream(ends, 1500..1501, 3000);
        bed.run(SOON);
        let sent =
            Vec::from_iter((0..=1500).map(|psn| ([0, 1], psn, if psn < 1500 { 1 } else { 3 })));
        assert!(files.iter().all(|&file| *captures[file].1.lock().unwrap() == sent));
        assert_eq!(bed.hosts[0].seen.take(), [Seen::LinkFailed]);
    }
}

#[test]
fn a_tap_that_injects_no_loss_leaves_other_loss_free_of_retries() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let partition = NetworkPartition::between(address(2), address(3));
    bed.with_first(0, |it| it.set_partitions(vec![partition]));
    let ends @ [a, b] = [0, 1].map(|host| bed.qp(host, QpType::Rc));
    bed.bring_up(a, b, |[.., rts]| rts.retry_cnt = Some(0));
    bed.bring_up(b, a, |_| {});
    bed.os(0).send_error = Some(rustix::io::Errno::NOBUFS);
    bed.stream(ends, 0..1, 8);
    bed.os(0).send_error = None;
    bed.run(LONG);
    assert_eq!(bed.successes(a.cq), [0]);
}

#[test]
fn a_reordered_packet_follows_the_next_one_or_leaves_alone_after_a_while() {
    let mut bed = impaired(Link::Shm, 0, |it| it.reorder = 1.0);
    let (ends @ [_, b], into) = (bed.pair(QpType::Ud), [(); 3].map(|()| bed.zeros(1, 41)));
    for (id, into) in (0..).zip(&into) {
        bed.receive(b, id, into);
        bed.send(ends, id, &bed.buffer(0, &[id as u8]));
    }
    bed.run(micros(200));
    assert_eq!(bed.waiting(b.cq), 2);
    bed.run(millis(1));
    assert_eq!(into.map(|it| it.bytes()[40]), [1, 0, 2]);
}
