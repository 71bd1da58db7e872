//! Channels on shared memory: asking for them, reading them in time, full rings, and their pages.

use anyverbs_control::stats_page::ACK_RECORDS;
use anyverbs_device::engine::event::Tracing;
use anyverbs_transport::{Failure, QpType};

use super::testbed::*;

#[test]
fn each_qp_for_a_process_that_has_ended_without_a_channel_fails_soon() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let (peer, buffer) = (bed.qp(1, QpType::Rc), bed.zeros(0, 8));
    bed.kill(1);
    for _ in 0..2 {
        let qp = bed.qp(0, QpType::Rc);
        bed.bring_up(qp, peer, |_| {});
        assert_eq!(bed.execute(qp, SEND, &buffer), Some(Failure::PeerGone));
    }
}

#[test]
fn all_peers_hear_of_their_channels_that_could_not_be_mapped_while_the_daemon_had_no_room() {
    let mut bed = Testbed::new(Link::Shm, 3);
    (bed.is_daemon_stopped, bed.os(1).cannot_map) = (true, true);
    let pairs = [0, 2].map(|host| bed.connect([host, 1].map(|it| bed.qp(it, QpType::Rc))));
    pairs.iter().for_each(|&ends| bed.stream(ends, 0..1, 8));
    (bed.is_daemon_stopped, bed.os(1).is_daemon_full) = (false, true);
    bed.run(SOON);
    bed.os(1).is_daemon_full = false;
    bed.run(SOON);
    assert_eq!(pairs.map(|[a, _]| bed.outcomes(a.cq)), [[(0, Some(Failure::PeerGone))]; 2]);
}

#[test]
fn a_frame_whose_sender_has_missed_the_arming_waits_for_a_tick_at_most() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ends @ [_, b] = bed.pair(QpType::Uc);
    bed.stream(ends, 0..1, 8);
    bed.run(micros(200));
    // The sender would look after its backlog.
    bed.hosts[0].is_stopped = true;
    bed.stream(ends, 1..2, 8);
    bed.miss_doorbell(1);
    bed.run(millis(1));
    assert_eq!(bed.waiting(b.cq), 2);
}

#[test]
fn a_thorough_pass_reads_a_ring_that_others_leave_to_its_sender_for_a_moment() {
    for packets in [false, true] {
        let tracing = Tracing { packets, ..Tracing::default() };
        let mut bed = Testbed::pair_with(Link::Shm, 1, Options { tracing, ..Options::default() });
        let ends @ [_, b] = bed.pair(QpType::Uc);
        for received in [3, 6] {
            bed.stream(ends, 0..3, 8);
            bed.with_first(1, |it| it.drive(None));
            assert_eq!(bed.waiting(b.cq), received);
        }
    }
}

#[test]
fn a_ring_stays_in_the_active_set_while_it_has_frames() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let pairs = [0, 2].map(|host| bed.connect([host, 1].map(|it| bed.qp(it, QpType::Uc))));
    bed.hosts[1].is_stopped = true;
    for received in 1..3 {
        pairs.iter().for_each(|&ends| bed.stream(ends, 0..1, 8));
        for _ in 0..5 {
            bed.with_first(1, |it| it.poll_timeout());
            bed.run(millis(2));
        }
        bed.with_first(1, |it| it.drive(None));
        assert_eq!(pairs.map(|[_, b]| bed.waiting(b.cq)), [received; 2]);
    }
}

#[test]
fn a_request_whose_ack_is_in_the_ring_does_not_time_out() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ends @ [a, b] = [0, 1].map(|host| bed.qp(host, QpType::Rc));
    bed.bring_up(a, b, |[.., rts]| rts.retry_cnt = Some(0));
    bed.bring_up(b, a, |_| {});
    bed.run(SOON);
    bed.hosts[0].is_stopped = true;
    bed.stream(ends, 0..1, 8);
    for _ in 0..2 {
        bed.with_first(0, |it| it.poll_timeout());
        bed.run(LONG);
    }
    assert_eq!(bed.successes(a.cq), [0]);
}

/// Stops the third host, and has so many QPs of the first wait for room in the ring to it.
fn block_qps(bed: &mut Testbed, count: usize) {
    let connect = |_| bed.connect([0, 2].map(|host| bed.qp(host, QpType::Uc)));
    let pairs = Vec::from_iter((0..count).map(connect));
    bed.hosts[2].is_stopped = true;
    pairs.into_iter().for_each(|ends| bed.stream(ends, 0..2, 300_000));
    bed.run(SOON);
}

#[test]
fn qps_that_wait_for_one_full_ring_hold_up_no_output_for_another() {
    let calls: [fn(&Testbed); 2] =
        [|bed| bed.with_first(0, |it| it.leave()), |bed| bed.with_first(0, |it| it.drive(None))];
    for call in calls {
        let mut bed = Testbed::new(Link::Shm, 3);
        let ends @ [_, b] = bed.pair(QpType::Uc);
        block_qps(&mut bed, 12);
        assert!(!bed.with_first(0, |it| it.has_unsent_output()), "every channel has come");
        bed.hosts[0].is_stopped = true;
        // This is more than the QP may send in one turn.
        bed.stream(ends, 0..1, 300_000);
        call(&bed);
        bed.run(SOON);
        assert_eq!(bed.waiting(b.cq), 1);
    }
}

#[test]
fn a_qp_that_waits_for_a_full_ring_holds_up_no_ack() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let [a, b] = bed.pair(QpType::Rc);
    block_qps(&mut bed, 1);
    bed.stream([b, a], 0..1, 8);
    bed.run(micros(100));
    assert_eq!(bed.waiting(b.cq), 1);
}

#[test]
fn rings_give_their_pages_back_within_a_second_of_their_last_long_payload() {
    let mut bed = Testbed::new(Link::Shm, 4);
    let pairs = [1, 2, 3].map(|host| bed.connect([0, host].map(|it| bed.qp(it, QpType::Uc))));
    let at_first = bed.channel_bytes();
    pairs[..2].iter().for_each(|&ends| bed.stream(ends, 0..1, 400_000));
    // The third ring is the one that stays in the active set.
    for _ in 0..10 {
        bed.stream(pairs[2], 0..1, 8);
        bed.run(SOON);
    }
    assert!(bed.channel_bytes() > at_first + 700_000);
    bed.run(millis(950));
    assert!(bed.channel_bytes() < at_first + 200_000);
    assert!(bed.is_at_rest());
}

#[test]
fn all_that_a_dead_peer_has_left_in_the_whole_depth_of_its_ring_arrives() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ends @ [a, b] = bed.pair(QpType::Uc);
    let buffers = [0, 1].map(|host| bed.zeros(host, 1 << 20));
    let send = |bed: &mut Testbed| {
        bed.receive(b, 0, &buffers[1]);
        bed.send(ends, 0, &buffers[0]);
        bed.run(micros(500));
    };
    // A stream that is this slow is tried without the caches, and so with all of the ring.
    (0..16).for_each(|_| send(&mut bed));
    bed.hosts[1].is_stopped = true;
    // A pass ends after so many frames, or after so many bytes.
    bed.stream(ends, 0..760, 8);
    (0..3).for_each(|_| send(&mut bed));
    bed.stream(ends, 0..1, 900 << 10);
    bed.run(SOON);
    assert_eq!(bed.waiting(a.cq), 16 + 764);
    bed.kill(0);
    bed.run(SOON);
    bed.hosts[1].is_stopped = false;
    bed.run(SOON);
    assert_eq!(bed.successes(b.cq).len(), 16 + 764);
}

#[test]
fn a_pass_takes_no_more_frames_from_a_peer_than_it_has_ack_records() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ends @ [_, b] = bed.pair(QpType::Uc);
    bed.hosts[1].is_stopped = true;
    bed.stream(ends, 0..300, 8);
    bed.with_first(1, |it| it.drive(None));
    assert_eq!(bed.waiting(b.cq), ACK_RECORDS);
}
