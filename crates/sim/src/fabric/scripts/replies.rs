//! Programs that answer each other by WRITEs, and watch their memory for those.

use anyverbs_device::Cqe;
use anyverbs_device::engine::endpoints::polling::AfterPoll;
use anyverbs_transport::QpType;

use super::testbed::*;

/// The program of the first host, and its peer.
struct Exchange {
    bed: Testbed,
    ends: [Qp; 2],
    /// What each host watches.
    targets: [Buffer; 2],
}

impl Exchange {
    /// The first host's thread has had to deliver one reply.
    fn new(link: Link, hides_pids: bool) -> Self {
        let mut bed = Testbed::new(link, 2);
        bed.hides_pids = hides_pids;
        let (ends, targets) = (bed.pair(QpType::Rc), [0, 1].map(|host| bed.zeros(host, 1)));
        let mut exchange = Self { bed, ends, targets };
        assert_eq!(exchange.request(), AfterPoll::Return);
        exchange.reply(1);
        exchange.bed.run(SOON);
        assert_eq!(exchange.targets[0].bytes(), [1]);
        exchange
    }

    /// Posts a WRITE and polls for its completion. Returns what that poll asks for.
    fn request(&mut self) -> AfterPoll {
        let Self { bed, ends: [qp, _], targets } = self;
        bed.post(*qp, 0, targets[1].write(), &bed.zeros(0, 1));
        loop {
            let polled = bed.endpoints(0).poll_cq(qp.cq.id, 1, |_, _| {}).unwrap();
            if polled.count == 1 {
                return polled.next;
            }
            bed.run(micros(1));
        }
    }

    fn reply(&mut self, value: u8) {
        let Self { bed, ends: [_, qp], targets } = self;
        bed.post(*qp, 0, targets[0].write(), &bed.buffer(1, &[value]));
    }

    /// Spins as `ibv_poll_cq` does, and returns for how many microseconds.
    fn spin(&mut self) -> usize {
        let mut count = 0;
        while self.bed.endpoints(0).spin_for_reply(self.ends[0].cq.id) {
            self.bed.run(micros(1));
            count += 1;
        }
        count
    }
}

#[test]
fn the_poll_that_completes_a_request_takes_in_the_reply_without_the_thread() {
    for link in LINKS {
        let mut exchange = Exchange::new(link, true);
        exchange.bed.hosts[0].is_stopped = true;
        for value in 2..6 {
            assert_eq!(exchange.request(), AfterPoll::SpinForReply);
            exchange.reply(value);
            assert!(exchange.spin() < 40);
            assert_eq!(exchange.targets[0].bytes(), [value], "on {link:?}");
        }
    }
}

#[test]
fn a_reply_that_comes_after_the_spin_waits_for_no_tick_of_the_thread() {
    for link in LINKS {
        let mut exchange = Exchange::new(link, true);
        for value in 2..6 {
            assert_eq!(exchange.request(), AfterPoll::SpinForReply);
            assert!(exchange.spin() <= 40);
            assert_eq!(exchange.bed.successes(exchange.ends[0].cq), [0; 0]);
            exchange.bed.run(micros(100));
            exchange.reply(value);
            exchange.bed.run(micros(100));
            assert_eq!(exchange.targets[0].bytes(), [value], "on {link:?}");
        }
    }
}

#[test]
fn a_completion_that_comes_during_a_spin_ends_it_and_belongs_to_the_same_poll() {
    for link in LINKS {
        let mut exchange = Exchange::new(link, true);
        assert_eq!(exchange.request(), AfterPoll::SpinForReply);
        let [own, peer] = exchange.ends;
        exchange.bed.stream([peer, own], 7..8, 8);
        assert!(exchange.spin() < 40);
        let mut ids = Vec::new();
        for count in [1, 0] {
            let take = |_, entry: &Cqe| ids.push(entry.completion().id);
            assert_eq!(exchange.bed.endpoints(0).take_waiting(own.cq.id, 4, take), count);
        }
        assert_eq!(ids, [7]);
    }
}

#[test]
fn a_program_whose_replies_end_with_a_send_is_not_held_up() {
    for link in LINKS {
        let mut exchange = Exchange::new(link, true);
        let [own, peer] = exchange.ends;
        for id in 0..4 {
            exchange.reply(2);
            exchange.bed.stream([peer, own], id..id + 1, 8);
            exchange.bed.run(SOON);
            assert_eq!(exchange.bed.successes(own.cq), [id]);
            assert_eq!(exchange.request(), AfterPoll::Return);
        }
    }
}

#[test]
fn one_spin_in_vain_is_the_last_until_the_thread_delivers_another_write() {
    for link in LINKS {
        let mut exchange = Exchange::new(link, true);
        assert_eq!((exchange.request(), exchange.spin()), (AfterPoll::SpinForReply, 40));
        assert_eq!(exchange.request(), AfterPoll::Return);
    }
}

#[test]
fn a_poll_does_not_spin_while_the_program_has_other_work_or_its_peer_can_store_the_reply() {
    let other_work: [fn(&mut Exchange); 3] = [
        |Exchange { bed, ends, targets }| {
            bed.hosts[1].is_stopped = true;
            bed.post(ends[0], 0, targets[1].write(), &bed.zeros(0, 1));
        },
        |Exchange { bed, ends, .. }| {
            bed.stream([ends[1], ends[0]], 0..1, 8);
            bed.run(SOON);
        },
        |Exchange { bed, ends, .. }| bed.endpoints(0).arm_cq(ends[0].cq.id, false).unwrap(),
    ];
    for work in other_work {
        let mut exchange = Exchange::new(Link::Shm, true);
        exchange.request();
        work(&mut exchange);
        assert_eq!(exchange.spin(), 0);
    }
    assert_eq!(Exchange::new(Link::Shm, false).request(), AfterPoll::Return);
}
