use super::*;
use crate::{AgentEvent, AgentId, Class, Origin, Registration, RetryPolicy, SendStatus};

const GET_TABLE: Method = Method(0x12);
const TABLE: Method = Method(0x92);
const SECOND: Duration = Duration::from_secs(1);

/// A client (end 0) and a subnet administrator (end 1).
struct Pair {
    layers: [MadLayer; 2],
    agents: [AgentId; 2],
    now: Duration,
}

fn peer_of(end: usize) -> Address {
    Address::by_lid(2 - end as u16, Class::ADMINISTRATION)
}

fn message(method: Method, transaction: u64, data: usize) -> Vec<u8> {
    let mut mad = Mad::new(Class::ADMINISTRATION, 2, method, 0x11);
    mad.header.transaction = transaction;
    let mut message = Segment::new(DATA, 0, 0).to_mad(&mad, &[]).encode()[..56].to_vec();
    message.extend((0..data).map(|at| (at % 251) as u8));
    message
}

impl Pair {
    fn new(client: Rmpp) -> Self {
        let mut layers = [MadLayer::with_qp0(), MadLayer::with_qp0()];
        let agents =
            [(0, client, &[][..]), (1, Rmpp::Layer, &[GET_TABLE])].map(|(end, rmpp, methods)| {
                let registration = Registration::new(Class::ADMINISTRATION, 2, methods);
                layers[end].register(Registration { rmpp, ..registration }).unwrap()
            });
        Self { layers, agents, now: Duration::ZERO }
    }

    /// Carries MADs until there are none. Returns those that `arrives` let through.
    fn carry(&mut self, mut arrives: impl FnMut() -> bool) -> Vec<(Mad, Result<(), Dropped>)> {
        let mut carried = Vec::new();
        while let Some((end, sent)) =
            (0..2).find_map(|end| Some((end, self.layers[end].poll_transmit()?)))
        {
            self.layers[end].handle_completion(self.now, sent.wr_id, SendStatus::Sent).unwrap();
            if arrives() {
                let (layer, from) = (&mut self.layers[1 - end], peer_of(1 - end));
                let taken = layer.handle_datagram(self.now, from, Origin::Local, &sent.payload);
                carried.push((Mad::decode(&sent.payload).unwrap(), taken));
            }
        }
        carried
    }

    /// Carries MADs and lets time pass, until nothing waits.
    fn settle(&mut self, mut arrives: impl FnMut() -> bool) {
        loop {
            self.carry(&mut arrives);
            let Some(due) = self.layers.iter().filter_map(MadLayer::poll_timeout).min() else {
                return;
            };
            self.now = due;
            self.layers.iter_mut().for_each(|layer| layer.handle_timeout(due));
        }
    }

    /// The client asks, and the administrator starts to answer with this much data.
    fn ask(&mut self, data: usize) -> Vec<u8> {
        let request = Mad::new(Class::ADMINISTRATION, 2, GET_TABLE, 0x11);
        let retry_policy = Some(RetryPolicy::fixed(60 * SECOND, 0));
        self.layers[0].send(self.agents[0], peer_of(0), request, retry_policy).unwrap();
        self.carry(|| true);
        assert_eq!(self.events(1).0.len(), 1);
        self.answer(data)
    }

    fn answer(&mut self, data: usize) -> Vec<u8> {
        let table = message(TABLE, self.agents[0].transaction(0), data);
        let retry_policy = Some(RetryPolicy::fixed(SECOND / 10, 10));
        self.layers[1]
            .send_message(self.now, self.agents[1], peer_of(1), table.clone(), retry_policy)
            .unwrap();
        table
    }

    fn events(&mut self, end: usize) -> (Vec<Received>, Vec<Outcome>) {
        let (mut received, mut outcomes) = (Vec::new(), Vec::new());
        while let Some((_, event)) = self.layers[end].poll_event() {
            match event {
                AgentEvent::Received(mad) => received.push(*mad),
                AgentEvent::Finished { outcome, .. } => outcomes.push(outcome),
            }
        }
        (received, outcomes)
    }

    #[track_caller]
    fn assert_delivered(&mut self, table: &[u8]) {
        let (received, outcomes) = self.events(0);
        let whole: Vec<_> =
            received.iter().map(|it| &it.reassembled.as_ref().unwrap()[HEADER_END..]).collect();
        assert_eq!((whole, outcomes), (vec![&table[HEADER_END..]], vec![Outcome::Answered]));
        assert_eq!(self.events(1), (vec![], vec![Outcome::Sent]));
    }
}

#[test]
fn a_message_of_any_length_arrives_whole_and_leaves_nothing_behind() {
    for data in [0, 1, 199, 200, 201, 200 * 64, 200 * 65, 200 * 65 + 1, 1_000_000] {
        let mut pair = Pair::new(Rmpp::Layer);
        let table = pair.ask(data);
        pair.settle(|| true);
        pair.assert_delivered(&table);
        let Transfers { outgoing, incoming, incoming_bytes } = &pair.layers[0].transfers;
        assert_eq!((outgoing.len(), incoming.len(), *incoming_bytes), (0, 0, 0));
    }
}

#[test]
fn segments_and_acks_have_the_specified_numbers_and_lengths() {
    let mut pair = Pair::new(Rmpp::Layer);
    pair.ask(450);
    let fields = |(mad, _): (Mad, _)| (mad.header.method, mad.encode()[25..36].to_vec());
    assert_eq!(
        pair.carry(|| true).into_iter().map(fields).collect::<Vec<_>>(),
        [
            // 510 is 3 times 220, less 150 of padding.
            (TABLE, vec![1, 0xFB, 0, 0, 0, 0, 1, 0, 0, 1, 254]),
            (GET_TABLE, vec![2, 0xF9, 0, 0, 0, 0, 1, 0, 0, 0, 65]),
            (TABLE, vec![1, 0xF9, 0, 0, 0, 0, 2, 0, 0, 0, 0]),
            (TABLE, vec![1, 0xFD, 0, 0, 0, 0, 3, 0, 0, 0, 70]),
            (GET_TABLE, vec![2, 0xF9, 0, 0, 0, 0, 3, 0, 0, 0, 65]),
        ]
    );
}

#[test]
fn lost_segments_and_acks_are_resent() {
    for seed in 0..50 {
        let (mut pair, mut random) = (Pair::new(Rmpp::Layer), fastrand::Rng::with_seed(seed));
        let table = pair.ask(20_000);
        pair.settle(|| random.u8(..100) >= 3);
        pair.assert_delivered(&table);
    }
}

#[test]
fn a_long_request_is_reassembled_for_its_server_and_then_waits_for_its_response() {
    let mut pair = Pair::new(Rmpp::Layer);
    let (request, retry_policy) = (message(GET_TABLE, 0, 700), Some(RetryPolicy::fixed(SECOND, 3)));
    pair.layers[0]
        .send_message(pair.now, pair.agents[0], peer_of(0), request.clone(), retry_policy)
        .unwrap();
    pair.carry(|| true);
    assert_eq!(
        pair.events(1).0[0].reassembled.as_ref().unwrap()[HEADER_END..],
        request[HEADER_END..]
    );
    assert_eq!(pair.events(0), (vec![], vec![]));
    let table = pair.answer(300);
    pair.settle(|| true);
    pair.assert_delivered(&table);
}

#[test]
fn response_segments_that_match_no_request_make_no_state() {
    let mut pair = Pair::new(Rmpp::Layer);
    pair.answer(1000);
    assert_eq!(pair.carry(|| true)[0].1, Err(Dropped::Unmatched));
    assert_eq!((pair.layers[0].transfers.incoming.len(), pair.layers[0].poll_timeout()), (0, None));
    pair.settle(|| true);
    assert_eq!(
        [pair.events(0), pair.events(1)],
        [(vec![], vec![]), (vec![], vec![Outcome::TimedOut])]
    );
}

#[test]
fn an_agent_that_runs_rmpp_itself_sees_each_segment() {
    let mut pair = Pair::new(Rmpp::Agent);
    pair.ask(450);
    pair.carry(|| true);
    let first = pair.events(0).0.remove(0);
    let mut ack = Segment::new(ACK, 1, 9).to_mad(&first.mad, &[]);
    ack.header.method = GET_TABLE;
    pair.layers[0]
        .send_message(pair.now, pair.agents[0], peer_of(0), ack.encode().into(), None)
        .unwrap();
    pair.carry(|| true);
    let number = |it: &Received| (Segment::of(&it.mad).unwrap().number, it.reassembled.is_some());
    assert_eq!(pair.events(0).0.iter().map(number).collect::<Vec<_>>(), [(2, false), (3, false)]);
}

#[test]
fn a_transfer_whose_sender_falls_silent_is_aborted_and_freed() {
    let mut pair = Pair::new(Rmpp::Layer);
    pair.ask(20_000);
    let mut carried = 0..10;
    pair.settle(|| carried.next().is_some());
    assert_eq!([pair.events(0).1, pair.events(1).1], [[Outcome::TimedOut], [Outcome::TimedOut]]);
    assert_eq!(pair.layers[0].transfers.incoming_bytes, 0);
}

#[test]
fn lengths_outside_the_limits_are_refused() {
    let long = message(TABLE, 0, MAX_MESSAGE_LEN);
    assert_eq!(Rmpp::Layer.segments(&long), Err(Refused::Length(MAX_MESSAGE_LEN + 56)));
    assert_eq!(Rmpp::Layer.segments(&long[..MAX_MESSAGE_LEN]), Ok(true));
    assert_eq!(Rmpp::Layer.segments(&long[..35]), Err(Refused::Length(35)));
    assert_eq!(Rmpp::None.segments(&long[..257]), Err(Refused::Length(257)));
    assert_eq!(Rmpp::None.segments(&long[..36]), Ok(false));
}

#[test]
fn a_flood_of_first_segments_takes_bounded_memory_and_other_peers_are_served() {
    let mut pair = Pair::new(Rmpp::Layer);
    let retry_policy = Some(RetryPolicy::fixed(SECOND, 0));
    let request = message(GET_TABLE, 0, 20_000);
    pair.layers[0]
        .send_message(pair.now, pair.agents[0], peer_of(0), request, retry_policy)
        .unwrap();
    let mut first = pair.layers[0].poll_transmit().unwrap().payload;
    let (flooder, server) = (Address::by_lid(9, Class::ADMINISTRATION), &mut pair.layers[1]);
    for transaction in 0..3 * limits::RMPP_TRANSFERS as u64 {
        first[8..16].copy_from_slice(&transaction.to_be_bytes());
        let _ = server.handle_datagram(pair.now, flooder, Origin::Network, &first);
        while let Some(ack) = server.poll_transmit() {
            server.handle_completion(pair.now, ack.wr_id, SendStatus::Sent).unwrap();
        }
    }
    assert_eq!(server.transfers.incoming.len(), limits::RMPP_TRANSFERS);
    assert!(server.transfers.incoming_bytes <= limits::RMPP_TRANSFERS * Mad::LEN);

    (pair.layers[0], pair.agents[0]) = {
        let Pair { layers: [client, _], agents, .. } = Pair::new(Rmpp::Layer);
        (client, agents[0])
    };
    let table = pair.ask(20_000);
    pair.carry(|| true);
    pair.assert_delivered(&table);
}
