//! The UDP link, where the kernel refuses packets or a socket has many senders; and a packet's addresses.

use anyverbs_control::Traffic;
use anyverbs_control::stats_page::ProcessFlag;
use anyverbs_sys::udp::IpFields;
use anyverbs_transport::{Data, Destination, Discard, QpType, Request, Route, SendFlags, State};
use anyverbs_wire::{Grh, Mtu};
use rustix::io::Errno;

use super::testbed::*;
use crate::fabric::platform::slot_of;
use crate::world::pattern;

/// Whether a UC message arrives as it was sent. Nothing would send it again.
fn arrives_whole(bed: &mut Testbed, [a, b]: [Qp; 2], length: usize) -> bool {
    let (from, into) = (bed.buffer(0, &pattern(1, length)), bed.zeros(1, length));
    bed.receive(b, 0, &into);
    bed.execute(a, SEND, &from).is_none()
        && bed.successes(b.cq) == [0]
        && into.bytes() == from.bytes()
}

#[test]
fn packets_wait_in_order_for_room_in_the_socket_but_not_for_ever() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ends @ [_, b] = bed.pair(QpType::Uc);
    bed.os(0).send_error = Some(Errno::AGAIN);
    bed.stream(ends, 0..30, 100);
    bed.run(millis(90));
    bed.os(0).send_error = None;
    bed.run(millis(1));
    assert_eq!(bed.successes(b.cq), Vec::from_iter(0..30));

    bed.os(0).send_error = Some(Errno::AGAIN);
    bed.stream(ends, 0..1, 3000);
    bed.run(millis(110));
    bed.os(0).send_error = None;
    bed.run(SOON);
    assert_eq!((bed.waiting(b.cq), bed.dropped(0, Discard::Undeliverable)), (0, 3));
    let sent = [Traffic::UdpPacketsSent, Traffic::UdpBytesSent].map(|it| bed.traffic(0, it));
    assert_eq!(sent, [30, 3000]);
}

#[test]
fn packets_that_the_kernel_refuses_are_lost_and_only_a_lasting_cause_is_reported_once() {
    let causes = [(Errno::NOBUFS, 0), (Errno::PERM, 0), (Errno::NETUNREACH, 1), (Errno::INVAL, 1)];
    for (errno, reports) in causes {
        let mut bed = Testbed::new(Link::Udp, 2);
        let ends = bed.pair(QpType::Rc);
        bed.os(0).send_error = Some(errno);
        bed.stream(ends, 0..2, 3000);
        assert_eq!(bed.dropped(0, Discard::Undeliverable), 6);
        bed.os(0).send_error = None;
        bed.run(SOON);
        assert_eq!(bed.successes(ends[0].cq), [0, 1]);
        assert_eq!(bed.hosts[0].seen.take(), vec![Seen::LinkFailed; reports]);
        assert_eq!(
            bed.traffic(0, Traffic::UdpBytesSent),
            bed.traffic(1, Traffic::UdpBytesReceived)
        );
    }
}

#[test]
fn a_kernel_that_cannot_segment_loses_nothing_and_is_asked_only_once() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ends = bed.pair(QpType::Uc);
    bed.os(0).cannot_segment = true;
    for calls in [2, 1] {
        assert!(arrives_whole(&mut bed, ends, 10_000));
        assert_eq!(std::mem::take(&mut bed.os(0).sends).len(), calls);
    }
    bed.os(0).sends_singly = true;
    assert!(arrives_whole(&mut bed, ends, 10_000));
}

#[test]
fn a_long_message_leaves_in_few_batches_that_the_kernel_takes_and_is_counted() {
    for mtu in [Mtu::B256, Mtu::B4096] {
        let mut bed = Testbed::new(Link::Udp, 2);
        let ends @ [a, b] = [0, 1].map(|host| bed.qp(host, QpType::Uc));
        bed.bring_up(a, b, |[_, rtr, _]| rtr.mtu = Some(mtu));
        bed.bring_up(b, a, |[_, rtr, _]| rtr.mtu = Some(mtu));
        assert!(arrives_whole(&mut bed, ends, 40_001));
        let packets = u64::from(mtu.packets(40_001));
        assert!(bed.os(0).sends.len() as u64 <= 1 + packets / 20);
        let sent = [Traffic::UdpPacketsSent, Traffic::UdpBytesSent].map(|it| bed.traffic(0, it));
        let received =
            [Traffic::UdpPacketsReceived, Traffic::UdpBytesReceived].map(|it| bed.traffic(1, it));
        assert_eq!([sent, received], [[packets, 40_001]; 2]);
    }
}

#[test]
fn a_batch_goes_on_to_the_end_of_a_run_that_has_begun_in_it() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ends = bed.pair(QpType::Rc);
    assert!(arrives_whole(&mut bed, ends, 1));
    bed.os(0).sends.clear();
    let packet = bed.zeros(0, 1024);
    // The first run ends with its short packet, and the longest run of full packets follows.
    let lengths = [1024, 48].into_iter().chain([1024; 62]);
    let posted = bed.call(0, ends[0].id, |endpoint| {
        endpoint.post_sends(ends[0].id, |poster| {
            for length in lengths {
                let sges = [packet.part(0, length).sge];
                let (data, destination) = (Data::Registered(&sges), Destination::Peer);
                let (operation, flags) = (SEND, SendFlags::empty());
                poster.post(&Request { id: 0, operation, data, destination, flags })?;
            }
            Ok(())
        })
    });
    posted.unwrap();
    assert_eq!(Vec::from_iter(bed.os(0).sends.iter().map(|it| it.1)), [64]);
}

#[test]
fn a_datagram_comes_with_the_routing_header_that_it_was_sent_under() {
    for link in LINKS {
        let mut bed = Testbed::new(link, 2);
        let ([a, b], into) = (bed.pair(QpType::Ud), bed.zeros(1, 100));
        let ip_fields @ IpFields { traffic_class, hop_limit } =
            IpFields { traffic_class: 0x68, hop_limit: 9 };
        let route = &Route { traffic_class, hop_limit, ..bed.route([0, 1]) };
        bed.os(1).arriving = ip_fields;
        bed.receive(b, 0, &into);
        let to = Destination::Datagram { route, qp: b.number, qkey: QKEY };
        bed.post_to(a, to, 0, SEND, &bed.zeros(0, 9));
        bed.run(SOON);
        assert_eq!(bed.successes(b.cq), [0]);
        assert!(link == Link::Shm || bed.os(0).sends == [(ip_fields, 1)]);
        // The UDP header, the BTH and DETH, the padded payload and the ICRC.
        let (length, Route { source, dest, .. }) = (8 + 20 + 12 + 4, *route);
        let wanted = Grh { source, dest, traffic_class, hop_limit, length, ..Grh::default() };
        assert_eq!(Grh::decode(into.bytes().first_chunk().unwrap()), Some(wanted));
    }
}

#[test]
fn a_connected_qp_takes_nothing_from_a_third_process() {
    for link in LINKS {
        let mut bed = Testbed::new(link, 3);
        let ([_, b], third, target) =
            (bed.pair(QpType::Uc), bed.qp(2, QpType::Uc), bed.zeros(1, 1));
        bed.bring_up(third, b, |_| {});
        assert_eq!(bed.execute(third, target.write(), &bed.buffer(2, &[1])), None);
        assert_eq!((target.bytes(), bed.dropped(1, Discard::WrongSource)), (vec![0], 1));
    }
}

#[test]
fn a_packet_at_the_wrong_socket_is_passed_on_only_to_a_process_on_the_network() {
    let mut bed = Testbed::new(Link::Udp, 3);
    let [a, c] = bed.connect([0, 2].map(|host| bed.qp(host, QpType::Ud)));
    (0..9).for_each(|id| bed.receive(c, id, &bed.zeros(2, 5000)));
    let send = |bed: &mut Testbed, length| {
        bed.send([a, Qp { host: 1, ..c }], 0, &bed.zeros(0, length));
        bed.run(SOON);
        bed.successes(c.cq).len()
    };
    assert_eq!((send(&mut bed, 8), bed.dropped(1, Discard::UnknownQp)), (0, 1));
    bed.stats_page().set_flag(ProcessFlag::OnNetwork, slot_of(2).0, true);
    // The first finds no channel yet.
    assert_eq!([8, 8, 4096].map(|length| send(&mut bed, length)), [0, 1, 1]);
}

#[test]
fn qps_together_never_have_more_in_flight_than_the_receiving_socket_holds() {
    for (count, is_read) in [(1, false), (12, false), (12, true)] {
        let mut bed = Testbed::new(Link::Udp, 2);
        let senders: Vec<_> = (0..count).map(|_| bed.pair(QpType::Rc)[0]).collect();
        let (local, remote) = (bed.zeros(0, 600_000 / count), bed.zeros(1, 600_000 / count));
        let operation = if is_read { remote.read() } else { remote.write() };
        bed.hosts[usize::from(!is_read)].is_stopped = true;
        senders.iter().for_each(|&qp| bed.post(qp, 0, operation, &local));
        bed.run(micros(500));
        bed.hosts[usize::from(!is_read)].is_stopped = false;
        bed.run(SOON);
        assert!(senders.iter().all(|qp| bed.successes(qp.cq) == [0]));
        assert_eq!(bed.overflows, 0);
    }
}

#[test]
fn a_qp_that_ends_gives_its_share_of_the_socket_to_those_that_wait() {
    let endings: [fn(&Testbed, Qp); 3] = [
        Testbed::destroy,
        |bed, qp| bed.move_to(qp, State::Reset),
        |bed, qp| bed.move_to(qp, State::Error),
    ];
    for end in endings {
        let mut bed = Testbed::new(Link::Udp, 2);
        let [waits, gone] = [(); 2].map(|()| bed.pair(QpType::Rc));
        let hogs = [(); 40].map(|()| bed.qp(0, QpType::Rc));
        for hog in hogs {
            bed.bring_up(hog, bed.qp(1, QpType::Rc), |[.., rts]| rts.timeout = Some(20));
            bed.post(hog, 0, SEND, &bed.zeros(0, 200_000));
        }
        bed.stream(gone, 0..1, 8);
        bed.stream(waits, 0..1, 8);
        bed.run(SOON);
        assert_eq!(bed.waiting(waits[0].cq), 0);
        // The waiter's first packet is lost, so its timer must be running too.
        bed.os(0).send_error = Some(Errno::NOBUFS);
        hogs.into_iter().rev().chain([gone[0]]).for_each(|qp| end(&bed, qp));
        bed.os(0).send_error = None;
        bed.run(SOON);
        assert_eq!(bed.waiting(waits[0].cq), 1);
    }
}

#[test]
fn a_paced_sender_goes_on_soon_after_its_markers_were_lost() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ends @ [_, b] = bed.pair(QpType::Ud);
    bed.os(1).send_error = Some(Errno::NOBUFS);
    bed.stream(ends, 0..200, 1000);
    bed.run(SOON);
    assert!((20..100).contains(&bed.waiting(b.cq)));
    bed.os(1).send_error = None;
    bed.run(millis(4));
    assert_eq!(bed.successes(b.cq), Vec::from_iter(0..200));
    assert_eq!(bed.hosts.iter().flat_map(|it| it.seen.take()).next(), None);
}

#[test]
fn a_programs_own_event_loop_reads_the_socket_and_runs_the_timers() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ends @ [a, b] = bed.pair(QpType::Rc);
    let timeout = |bed: &Testbed| bed.with_first(1, |it| it.poll_timeout());
    bed.with_first(1, |it| it.take_over());
    bed.run(millis(50));
    assert_eq!(timeout(&bed), None);
    bed.with_first(1, |it| it.drive(None));
    bed.stream(ends, 0..1, 8);
    bed.run(micros(200));
    assert_eq!(bed.successes(b.cq), [0; 0], "a poll leaves the socket to the event loop");
    bed.with_first(1, |it| it.drive(Some(0)));
    assert_eq!((bed.waiting(b.cq), timeout(&bed)), (1, None));
    assert_eq!(bed.os(1).told, [], "the daemon has no ACKs to watch for");
    bed.run(micros(200));
    assert_eq!([a, b].map(|qp| bed.successes(qp.cq)), [[0]; 2]);

    bed.os(1).send_error = Some(Errno::NOBUFS);
    bed.stream([b, a], 1..2, 8);
    bed.os(1).send_error = None;
    let wait = timeout(&bed).unwrap();
    bed.run(wait);
    assert!(bed.waiting(a.cq) == 0 && timeout(&bed).is_some());
    bed.run(micros(200));
    assert_eq!(bed.successes(a.cq), [1]);

    bed.post_expecting_more(b);
    assert_eq!(timeout(&bed), Some(micros(0)));
}

#[test]
fn under_a_programs_own_event_loop_the_daemon_still_watches_for_the_ack_of_a_write() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let [a, _] = bed.pair(QpType::Rc);
    bed.with_first(1, |it| it.take_over());
    bed.run(millis(50));
    let (target, source) = (bed.zeros(1, 8), bed.zeros(0, 8));
    bed.post(a, 0, target.write(), &source);
    bed.run(micros(200));
    bed.with_first(1, |it| it.drive(Some(0)));
    assert_eq!(bed.os(1).told, [anyverbs_control::ToDaemon::WatchAcks]);
}

#[test]
fn small_packets_of_a_paced_sender_do_not_overflow_a_socket_that_is_not_read() {
    for length in [2000, 20_000, 60_000, 200_000] {
        let mut bed = Testbed::new(Link::Udp, 2);
        let ends @ [a, b] = [0, 1].map(|host| bed.qp(host, QpType::Uc));
        bed.bring_up(a, b, |[_, rtr, _]| rtr.mtu = Some(Mtu::B256));
        bed.bring_up(b, a, |[_, rtr, _]| rtr.mtu = Some(Mtu::B256));
        bed.hosts[1].is_stopped = true;
        bed.stream(ends, 0..30, length);
        bed.run(SOON);
        bed.hosts[1].is_stopped = false;
        bed.run(SOON);
        assert_eq!((bed.overflows, bed.waiting(b.cq)), (0, 30), "{length} bytes");
    }
}
