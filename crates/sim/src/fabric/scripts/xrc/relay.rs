//! Requests for the SRQs of other processes than the owner.

use std::sync::atomic::Ordering::SeqCst;

use anyverbs_control::Traffic;
use anyverbs_device::EventKind;
use anyverbs_device::engine::endpoints::FIRST;
use anyverbs_device::engine::links::peer::ChannelEnd;
use anyverbs_device::engine::xrc::message::{Lease, Message, ToOwner, ToProxy, WireHeader};
use anyverbs_transport::{Discard, Failure, Operation, QpType, State};
use anyverbs_wire::{Aeth, AtomicOp, Body, Header, Mtu, Position, Psn, Qpn, Service, Trailer};
use rustix::io::Errno;

use super::*;
use crate::fabric::platform::slot_of;
use crate::world::pattern;

const SEND_ONLY: Body = Body::Send(Position::ONLY, Trailer::None);

#[test]
fn messages_for_the_srqs_of_several_processes_arrive_whole_and_complete_in_order() {
    for link in LINKS {
        let mut bed = Testbed::new(link, 4);
        let (handle, srqs) = (create(&bed), [1, 2, 3].map(|host| create_srq(&bed, host, DOMAIN)));
        let requester = connect(&mut bed, handle);
        // A run for one process is longer than a proxy takes at once.
        let srq_of = |id| if id < 100 { 1 } else { [1, 1, 0, 2, 0, 0, 1, 2][id as usize % 8] };
        let length_of = |id| if id < 100 { 8 } else { [0, 3000, 70_000][id as usize % 3] };
        let send = |id| send(&bed, requester, srqs[srq_of(id)], id, length_of(id));
        let buffers: Vec<_> = (0..124).map(send).collect();
        bed.run(SOON);
        assert_eq!(bed.successes(requester.cq), Vec::from_iter(0..124));
        for (index, srq) in srqs.iter().enumerate() {
            let own = Vec::from_iter((0..124).filter(|&id| srq_of(id) == index));
            assert_eq!(bed.successes(srq.cq), own);
        }
        assert!((0..).zip(buffers).all(|(id, it)| it.bytes() == pattern(id, length_of(id))));
        assert_eq!(bed.traffic(0, Traffic::Retries), 0);
        assert_eq!(bed.events(1), [(EventKind::Established, handle.token)]);
    }
}

#[test]
fn reads_writes_and_atomics_use_the_memory_of_the_srqs_process_also_for_a_slow_requester() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let (handle, srqs) = (create(&bed), [1, 2].map(|host| create_srq(&bed, host, DOMAIN)));
    let requester = connect(&mut bed, handle);
    // The second is more in all than the owner lets wait at once.
    let remote = [bed.buffer(1, &pattern(1, 1 << 20)), bed.zeros(2, 5 << 20)];
    let (from, into) = (bed.buffer(0, &pattern(2, 5 << 20)), bed.zeros(0, 4 << 20));
    bed.post_to(requester, srqs[1].to, 0, remote[1].write(), &from);
    bed.run(SOON);
    assert!(bed.successes(requester.cq) == [0] && remote[1].bytes() == from.bytes());

    bed.hosts[0].is_stopped = true;
    let parts = [(0, 1, 0), (1, 2, 1), (3, 1, 0)].map(|(offset, length, index)| {
        let part = into.part(offset << 20, length << 20);
        bed.post_to(requester, srqs[index].to, offset, remote[index].read(), &part);
        (part, remote[index].part(0, length << 20))
    });
    let (add, old) =
        (Operation::Atomic(remote[1].remote(), AtomicOp::FetchAdd(0)), bed.zeros(0, 8));
    bed.post_to(requester, srqs[1].to, 4, add, &old);
    for _ in 0..12 {
        bed.run(millis(1));
        bed.with_first(0, |it| it.drive(None));
    }
    bed.hosts[0].is_stopped = false;
    bed.run(SOON);
    assert_eq!(bed.successes(requester.cq), [0, 1, 3, 4]);
    assert!(parts.iter().all(|(local, remote)| local.bytes() == remote.bytes()));
    assert_eq!((old.bytes(), bed.traffic(0, Traffic::Retries)), (from.part(0, 8).bytes(), 0));
}

#[test]
fn a_message_waits_for_a_receive_in_another_process() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let (handle, srq) = (create(&bed), create_srq(&bed, 2, DOMAIN));
    let (requester, buffers) = (connect(&mut bed, handle), [bed.zeros(0, 8), bed.zeros(2, 8)]);
    (0..3).for_each(|id| bed.post_to(requester, srq.to, id, SEND, &buffers[0]));
    bed.run(SOON);
    (0..3).for_each(|id| bed.receive_shared(2, srq.id, id, &buffers[1]));
    bed.run(SOON);
    assert_eq!([requester.cq, srq.cq].map(|cq| bed.successes(cq)), [[0, 1, 2]; 2]);
}

#[test]
fn a_reset_or_the_last_close_ends_the_proxies_and_a_new_connection_starts_afresh() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let (_, handle, srq) = (create(&bed), create(&bed), create_srq(&bed, 2, DOMAIN));
    let endings: [fn(&mut Testbed, Handle); 3] = [
        |bed, it| assert_eq!(modify(bed, it, state(State::Reset)).unwrap(), State::Reset),
        |bed, it| {
            [State::Error, State::Reset].into_iter().for_each(|to| drop(modify(bed, it, state(to))))
        },
        close,
    ];
    for end in endings {
        let requester = connect(&mut bed, handle);
        send(&bed, requester, srq, 0, 8);
        bed.run(SOON);
        // The proxy has executed this one, and the owner has yet to read its ACK.
        bed.hosts[2].is_stopped = true;
        send(&bed, requester, srq, 1, 8);
        bed.run(SOON);
        (bed.hosts[1].is_stopped, bed.hosts[2].is_stopped) = (true, false);
        bed.run(SOON);
        assert_eq!((bed.successes(srq.cq), bed.qp_count(2)), (vec![0, 1], 1));
        end(&mut bed, handle);
        bed.hosts[1].is_stopped = false;
        bed.run(SOON);
        assert_eq!((bed.successes(requester.cq), bed.qp_count(2)), (vec![0, 1], 0));
    }
}

#[test]
fn the_death_of_an_srqs_process_fails_the_request_that_it_had_and_no_other() {
    let mut bed = Testbed::new(Link::Shm, 4);
    let (handles, srqs) =
        ([(); 2].map(|()| create(&bed)), [2, 3].map(|it| create_srq(&bed, it, DOMAIN)));
    let requesters = handles.map(|handle| connect(&mut bed, handle));
    (2..4).for_each(|host| bed.hosts[host].is_stopped = true);
    (0..2).for_each(|index| drop(send(&bed, requesters[index], srqs[index], 0, 8)));
    bed.run(SOON);
    bed.kill(2);
    bed.run(SOON);
    bed.hosts[3].is_stopped = false;
    bed.run(SOON);
    let outcomes = requesters.map(|qp| bed.outcomes(qp.cq));
    assert_eq!(outcomes, [[(0, Some(Failure::RefusedAsInvalid))], [(0, None)]]);
}

#[test]
fn a_qp_that_fails_ends_its_proxies_also_after_another_proxy_has_died() {
    let mut bed = Testbed::new(Link::Shm, 4);
    let (handle, srqs) = (create(&bed), [2, 3].map(|host| create_srq(&bed, host, DOMAIN)));
    let requester = connect(&mut bed, handle);
    srqs.into_iter().for_each(|srq| drop(send(&bed, requester, srq, 0, 8)));
    bed.run(SOON);
    bed.kill(3);
    bed.run(SOON);
    assert_eq!((bed.successes(requester.cq).len(), bed.qp_count(2)), (2, 1));
    modify(&mut bed, handle, state(State::Error)).unwrap();
    bed.run(SOON);
    assert_eq!(bed.qp_count(2), 0);
}

#[test]
fn a_request_that_is_lost_on_its_way_to_a_proxy_is_sent_again() {
    let mut bed = Testbed::new(Link::Udp, 3);
    let (handle, srq) = (create(&bed), create_srq(&bed, 2, DOMAIN));
    let requester = connect(&mut bed, handle);
    for (id, error) in [(0, None), (1, Some(Errno::NOBUFS)), (2, None)] {
        bed.os(0).send_error = error;
        send(&bed, requester, srq, id, 8);
    }
    bed.run(SOON);
    assert_eq!([requester.cq, srq.cq].map(|cq| bed.successes(cq)), [[0, 1, 2]; 2]);
}

#[test]
fn a_proxy_sends_only_so_much_of_a_response_for_a_stopped_requester() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let (handle, srq) = (create(&bed), create_srq(&bed, 2, DOMAIN));
    let (requester, [local, remote]) =
        (connect(&mut bed, handle), [0, 2].map(|it| bed.zeros(it, 7 << 20)));
    bed.hosts[0].is_stopped = true;
    bed.post_to(requester, srq.to, 1, remote.read(), &local);
    bed.run(SOON);
    assert!((1 << 19..2 << 20).contains(&bed.traffic(2, Traffic::ShmBytesSent)));
}

#[test]
fn a_qp_forgets_the_cq_of_an_srq_that_is_destroyed() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let (handle, srq) = (create(&bed), create_srq(&bed, 1, DOMAIN));
    let requester = connect(&mut bed, handle);
    send(&bed, requester, srq, 0, 8);
    bed.run(SOON);
    bed.call(1, FIRST, |it| it.destroy_srq(srq.id).and(it.destroy_cq(srq.cq.id))).unwrap();
    let heir = bed.create_cq(1, bed.cq_spec(1, 1)).unwrap();
    assert_eq!(heir.id, srq.cq.id);
    let ends = bed.connect([bed.qp(0, QpType::Rc), bed.create_qp(heir, |_| {}).unwrap()]);
    bed.stream(ends, 0..2, 8);
    bed.run(SOON);
    assert_eq!((bed.state_of(ends[1]), query(&mut bed, handle)), (State::Error, Some(State::Rtr)));
}

/// A host, and a script's end of a channel to it.
type Channel = (usize, ChannelEnd);

/// Puts a frame into a ring, as no engine would.
fn inject_frame(bed: &mut Testbed, (host, end): &mut Channel, header: Header, payload: &[u8]) {
    let (ring, head) = (&mut end.lanes.0.ring, |room: &mut _| header.encode(0, room));
    let fill = anyverbs_transport::fill_from(payload);
    assert_eq!(ring.push(Mtu::B1024.code(), false, || false, head, payload.len(), fill), Ok(true));
    bed.stats_page().ready_set(slot_of(*host).index()).store(u64::MAX, SeqCst);
    end.waker.wake();
    bed.run(micros(20));
}

fn inject(bed: &mut Testbed, channel: &mut Channel, message: Message, payload: &[u8]) {
    let header = Header::new(Service::Rc, SEND_ONLY, Qpn::new(0), Psn::new(0));
    inject_frame(bed, channel, header, &message.encode(payload));
}

#[test]
fn the_owner_keeps_only_so_much_for_a_stopped_proxy_from_a_requester_without_a_window() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let (handle, srq) = (create(&bed), create_srq(&bed, 2, DOMAIN));
    let mut channel = (1, bed.take_channel(0, 1));
    connect(&mut bed, handle);
    bed.hosts[2].is_stopped = true;
    let Destination::XrcSrq(srq) = srq.to else { unreachable!() };
    let header = Header::new(Service::Xrc { srq }, SEND_ONLY, handle.qp.number, Psn::new(0));
    (0..200).for_each(|_| inject_frame(&mut bed, &mut channel, header, &[0; 32 << 10]));
    // The proxy has 64 of them, and 4 MiB wait.
    assert_eq!(bed.dropped(1, Discard::Undeliverable), 200 - 64 - 128);

    // The proxy takes a few, which makes room for no more than as many.
    for stopped in [2, 1, 2] {
        (1..3).for_each(|host| bed.hosts[host].is_stopped = host == stopped);
        bed.run(SOON);
    }
    (0..100).for_each(|_| inject_frame(&mut bed, &mut channel, header, &[0; 32 << 10]));
    let dropped = bed.dropped(1, Discard::Undeliverable);
    assert!((8 + 36..8 + 100).contains(&dropped), "{dropped}");
}

#[test]
fn messages_that_no_owner_or_proxy_would_send_are_dropped() {
    let mut bed = Testbed::new(Link::Shm, 4);
    let (handle, srq) = (create(&bed), create_srq(&bed, 2, DOMAIN));
    let requester = connect(&mut bed, handle);
    send(&bed, requester, srq, 0, 8);
    let [mut owner, mut proxy] = [1, 2].map(|host| (host, bed.take_channel(3, host)));
    let lease = Lease { qp: handle.qp.number, epoch: 1 };
    inject(&mut bed, &mut proxy, Message::ToProxy(lease, ToProxy::Release), &[]);
    assert_eq!((bed.dropped(2, Discard::WrongSource), bed.qp_count(2)), (1, 1));

    let response = |body| {
        let header = Header::new(Service::Xrc { srq: 0 }, body, Qpn::new(2), Psn::new(0));
        Message::ToOwner(lease, ToOwner::Response(WireHeader::new(&header)))
    };
    let ack = Body::Ack(Aeth::default());
    inject(&mut bed, &mut owner, response(ack), &[0; 4]);
    inject(&mut bed, &mut owner, response(SEND_ONLY), &[]);
    assert_eq!(bed.dropped(1, Discard::Undeliverable), 2);

    // The requester's ring takes about a thousand, and the owner keeps as many.
    bed.hosts[0].is_stopped = true;
    (0..2100).for_each(|_| inject(&mut bed, &mut owner, response(ack), &[]));
    assert!((50..200).contains(&bed.dropped(1, Discard::Undeliverable)));
}

#[test]
fn each_message_goes_to_the_srq_that_it_names_among_those_of_one_process() {
    for host in [1, 2] {
        let mut bed = Testbed::new(Link::Shm, 3);
        let (handle, srqs) = (create(&bed), [(); 3].map(|()| create_srq(&bed, host, DOMAIN)));
        let requester = connect(&mut bed, handle);
        [2, 0, 1].into_iter().for_each(|id| drop(send(&bed, requester, srqs[id], id as u64, 8)));
        bed.run(SOON);
        assert_eq!(srqs.map(|srq| bed.successes(srq.cq)), [[0], [1], [2]]);
    }
}

#[test]
fn a_qp_that_is_closed_first_takes_in_the_messages_that_have_arrived() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let (_, handle, srq) = (create(&bed), create(&bed), create_srq(&bed, 1, DOMAIN));
    let requester = connect(&mut bed, handle);
    send(&bed, requester, srq, 0, 8);
    close(&mut bed, handle);
    bed.run(SOON);
    assert_eq!([requester.cq, srq.cq].map(|cq| bed.successes(cq)), [[0]; 2]);
}

#[test]
fn under_chaos_a_message_is_stored_and_completed_at_once_in_any_process() {
    for (host, seed) in [1, 2].into_iter().flat_map(|host| (0..8).map(move |seed| (host, seed))) {
        let mut options = vec![Options::default(); 3];
        options[host] = Options::chaos(seed);
        let mut bed = Testbed::with(Link::Shm, options);
        let (handle, srq) = (create(&bed), create_srq(&bed, host, DOMAIN));
        let requester = connect(&mut bed, handle);
        let into = send(&bed, requester, srq, 0, 8);
        bed.run_until(|bed| bed.waiting(srq.cq) == 1 || into.bytes() != [0; 8]);
        assert_eq!((bed.waiting(srq.cq), into.bytes()), (1, pattern(0, 8)));
    }
}
