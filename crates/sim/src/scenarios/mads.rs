//! Agents that ask each other long questions and give long answers, through the MAD layer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyverbs_mad::*;
use anyverbs_transport::Packet;
use anyverbs_wire::{self as wire, Body, Position, Psn, Qpn, Service, Trailer};

use crate::world::{Scenario, World, address, host_of, pattern};

const GET_TABLE: Method = Method(0x12);
const TABLE: Method = Method(0x92);
/// The headers that each segment of subnet administration repeats.
const HEADERS: usize = 56;

pub struct Mads {
    ports: Vec<Port>,
    /// By the low half of its transaction ID.
    questions: Vec<Question>,
}

struct Question {
    /// Of the data of the request and of the response.
    lengths: [usize; 2],
    peer: usize,
    answered: bool,
}

struct Port {
    layer: MadLayer,
    agent: AgentId,
    /// When to ask which question.
    agenda: BTreeSet<(Duration, usize)>,
    /// The sends that have not finished, with the question if they ask one.
    unfinished: BTreeMap<WrId, Option<usize>>,
}

/// The way from one host's QP1 to another's.
pub fn between([own, peer]: [usize; 2]) -> Address {
    Address::new(address(own).into(), address(peer).into())
}

/// Puts a MAD on the wire.
pub fn transmit(world: &mut World, host: usize, mad: &Transmit) {
    let service = Service::Ud { qkey: QP1_QKEY, source: Qpn::GENERAL_SERVICES };
    let body = Body::Send(Position::ONLY, Trailer::None);
    let header = wire::Header::new(service, body, mad.address.remote_qpn, Psn::default());
    world.send([host, host_of(mad.address.remote.ip())], header, &mad.payload, u32::MAX);
}

impl Question {
    fn data(&self, transaction: u64, response: bool) -> Vec<u8> {
        pattern(
            2 * (transaction & 0xFFFF_FFFF) + u64::from(response),
            self.lengths[usize::from(response)],
        )
    }

    fn message(&self, transaction: u64, response: bool) -> Vec<u8> {
        let mut mad =
            Mad::new(Class::ADMINISTRATION, 2, [GET_TABLE, TABLE][usize::from(response)], 0x11);
        mad.header.transaction = transaction;
        // RMPP's version, its type for data, and its flag for active.
        mad.data[..3].copy_from_slice(&[1, 1, 1]);
        [&mad.encode()[..HEADERS], &self.data(transaction, response)].concat()
    }
}

impl Port {
    fn new() -> Self {
        let mut layer = MadLayer::default();
        let registration = Registration::new(Class::ADMINISTRATION, 2, &[GET_TABLE]);
        let agent = layer.register(Registration { rmpp: Rmpp::Layer, ..registration }).unwrap();
        Self { layer, agent, agenda: BTreeSet::new(), unfinished: BTreeMap::new() }
    }

    fn on_event(&mut self, world: &mut World, questions: &mut [Question], event: AgentEvent) {
        let received = match event {
            AgentEvent::Received(received) => received,
            AgentEvent::Finished { wr_id, outcome, .. } => {
                let asked = self.unfinished.remove(&wr_id).expect("a send finishes twice");
                let good = if asked.is_some() { Outcome::Answered } else { Outcome::Sent };
                let answered = asked.map(|number| questions[number].answered);
                assert!(
                    answered.is_none_or(|it| it == (outcome == good)),
                    "{asked:?}: {outcome:?}"
                );
                assert!(outcome == good || !world.weather.is_fair(), "{outcome:?} with no fault");
                return world.count(if outcome == good { "sends done" } else { "sends given up" });
            }
        };
        let Header { transaction, method, .. } = received.mad.header;
        let (question, response) = (&mut questions[transaction as u32 as usize], method == TABLE);
        let whole = received.whole.expect("a segment comes alone");
        assert!(whole[HEADERS..] == question.data(transaction, response), "a message is damaged");
        world.count("messages received");
        if response {
            return assert!(!std::mem::replace(&mut question.answered, true), "a second answer");
        }
        let (answer, patience) =
            (question.message(transaction, true), Patience::fixed(Mads::SPAN / 40, 8));
        match self.layer.send_message(
            world.now,
            self.agent,
            received.address,
            answer,
            Some(patience),
        ) {
            Ok(wr_id) => assert_eq!(self.unfinished.insert(wr_id, None), None),
            Err(refused) => assert_eq!(refused, Refused::TransactionInUse),
        }
    }
}

impl Scenario for Mads {
    const SPAN: Duration = Duration::from_secs(4);

    fn new(world: &mut World) -> Self {
        let mut ports: Vec<_> = (0..world.hosts).map(|_| Port::new()).collect();
        let (mut questions, mut at) = (Vec::new(), Duration::ZERO);
        for number in 0..world.rng.usize(1..12) {
            let [host, peer] = world.two_hosts();
            let lengths = [(); 2].map(|()| match world.rng.u8(..8) {
                0 => world.rng.usize(..30_000),
                1..4 => (200 * world.rng.usize(..3) + world.rng.usize(..3)).saturating_sub(1),
                _ => world.rng.usize(..2000),
            });
            at = if world.rng.bool() { world.soon(1) } else { at };
            ports[host].agenda.insert((at, number));
            questions.push(Question { lengths, peer, answered: false });
        }
        Self { ports, questions }
    }

    fn arrive(&mut self, world: &mut World, [from, to]: [usize; 2], packet: &Packet<'_>) {
        let (layer, way) = (&mut self.ports[to].layer, between([to, from]));
        let taken = layer.handle_datagram(world.now, way, Origin::Network, packet.payload);
        assert!(taken.is_ok() || !world.weather.is_fair(), "{taken:?} with no fault");
    }

    fn turn(&mut self, world: &mut World, host: usize) {
        let (port, now) = (&mut self.ports[host], world.now);
        while let Some(&(_, number)) = port.agenda.first().filter(|(at, _)| *at <= now) {
            port.agenda.pop_first();
            let (question, patience) =
                (&self.questions[number], Patience::fixed(Self::SPAN / 4, 3));
            let (way, message) =
                (between([host, question.peer]), question.message(number as u64, false));
            let wr_id = port.layer.send_message(now, port.agent, way, message, Some(patience));
            port.unfinished.insert(wr_id.unwrap(), Some(number));
        }
        port.layer.handle_timeout(now);
        loop {
            if let Some(mad) = port.layer.poll_transmit() {
                transmit(world, host, &mad);
                port.layer.handle_completion(now, mad.wr_id, SendStatus::Sent).unwrap();
            } else if let Some((_, event)) = port.layer.poll_event() {
                port.on_event(world, &mut self.questions, event);
            } else {
                break;
            }
        }
        world.wake(host, port.layer.poll_timeout());
        world.wake(host, port.agenda.first().map(|&(at, _)| at));
    }

    fn restart(&mut self, _: &mut World, host: usize) {
        let agenda = std::mem::take(&mut self.ports[host].agenda);
        self.ports[host] = Port { agenda, ..Port::new() };
    }

    fn finish(self, _: &mut World) {
        for Port { layer, agenda, unfinished, .. } in self.ports {
            assert_eq!((agenda.len(), unfinished.len()), (0, 0), "a send never finishes");
            assert_eq!((layer.unfinished_sends(), layer.poll_timeout()), (0, None), "a leak");
        }
    }
}
