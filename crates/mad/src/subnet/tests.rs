//! The subnet, driven by MADs. Offsets are written out, so that they check the layouts.

use proptest::prelude::*;

use super::*;
use crate::{Address, Class, Dropped, Mad, Method, Outcome, Refused, Registration, RetryPolicy};

const SECOND: Duration = Duration::from_secs(1);
const NODE_INFO: u16 = 0x11;
const SWITCH_INFO: u16 = 0x12;
const PORT_INFO: u16 = 0x15;
const A: PortId = PortId { node: 1, number: 1 };
const B: PortId = PortId { node: 2, number: 1 };

/// A subnet with an agent on `a`. The switch has LID 1, `a` has 2 and `b` has 3.
struct Fixture {
    subnet: Subnet,
    agent: AgentId,
}

fn request(class: Class, method: Method, attribute: u16, modifier: u32) -> Mad {
    let mut mad = Mad::new(class, 1, method, attribute);
    mad.header.modifier = modifier;
    mad
}

fn directed(path: &[u8], attribute: u16) -> Mad {
    let mut smp = request(Class::SUBNET_DIRECTED, Method::GET, attribute, 0);
    smp.header.class_specific = path.len() as u16;
    smp.at_mut(32)[..4].fill(0xFF);
    smp.at_mut(129)[..path.len()].copy_from_slice(path);
    smp
}

impl Fixture {
    fn new() -> Self {
        let mut subnet = Subnet::one_switch();
        assert_eq!(["a", "b"].map(|name| subnet.adapter_port(name, None)), [Ok(A), Ok(B)]);
        let agent =
            subnet.layer(A).register(Registration::new(Class::SUBNET, 1, &[Method::TRAP])).unwrap();
        subnet.run(Duration::ZERO, |dropped| panic!("{dropped}"));
        while subnet.poll_port_event().is_some() {}
        Self { subnet, agent }
    }

    /// The response; or why there is none, and then the request has timed out.
    fn ask_at(&mut self, to: Address, message: Vec<u8>) -> Result<Mad, Dropped> {
        let (subnet, retry_policy) = (&mut self.subnet, Some(RetryPolicy::fixed(SECOND / 10, 0)));
        subnet
            .layer(A)
            .send_message(Duration::ZERO, self.agent, to, message, retry_policy)
            .unwrap();
        let mut dropped = None;
        subnet.run(Duration::ZERO, |reason| dropped = Some(reason));
        subnet.handle_timeout(SECOND / 10);
        subnet.run(SECOND / 10, |_| {});
        match subnet.poll_event().unwrap().2 {
            AgentEvent::Received(received) => {
                subnet.poll_event().unwrap();
                Ok(received.mad)
            }
            AgentEvent::Finished { outcome, .. } => {
                assert_eq!(outcome, Outcome::TimedOut);
                Err(dropped.unwrap())
            }
        }
    }

    fn ask(&mut self, lid: u16, mad: &Mad) -> Result<Mad, Dropped> {
        self.ask_at(Address::by_lid(lid, mad.header.class), mad.encode().into())
    }

    fn get(&mut self, lid: u16, attribute: u16, modifier: u32) -> [u8; 64] {
        let response =
            self.ask(lid, &request(Class::SUBNET, Method::GET, attribute, modifier)).unwrap();
        assert_eq!(response.header.status, 0);
        response.smp_data()
    }

    /// Reads an attribute, changes it, and returns the status of setting it.
    fn set(
        &mut self,
        lid: u16,
        attribute: u16,
        modifier: u32,
        change: impl FnOnce(&mut [u8]),
    ) -> u16 {
        let mut data = self.get(lid, attribute, modifier);
        if attribute == PORT_INFO {
            (data[32], data[33]) = (data[32] & 0xF0, 0);
        }
        change(&mut data);
        let mut smp = request(Class::SUBNET, Method::SET, attribute, modifier);
        smp.set_smp_data(&data);
        self.ask(lid, &smp).unwrap().header.status
    }

    fn counters(&mut self, lid: u16, method: Method, attribute: u16, select: [u8; 3]) -> Mad {
        let mut mad = request(Class::PERFORMANCE, method, attribute, 0);
        mad.at_mut(65)[..3].copy_from_slice(&select);
        self.ask(lid, &mad).unwrap()
    }

    fn events(&mut self) -> Vec<(PortId, PortEvent)> {
        std::iter::from_fn(|| self.subnet.poll_port_event()).collect()
    }
}

#[test]
fn a_directed_route_records_its_return_path_and_comes_back_along_it() {
    let mut fixture = Fixture::new();
    for (path, kind, back) in [(&[][..], 1, &[][..]), (&[1], 2, &[1]), (&[1, 2], 1, &[1, 1])] {
        let response = fixture.ask(0xFFFF, &directed(path, NODE_INFO)).unwrap();
        assert_eq!(
            (response.header.status, response.header.class_specific),
            (0x8000, path.len() as u16)
        );
        assert_eq!((response.at(66)[0], &response.at(193)[..back.len()]), (kind, back));
    }
}

#[test]
fn a_route_may_start_or_end_by_lid() {
    let mut fixture = Fixture::new();
    let (mut starts, mut ends) = (directed(&[2], 0x10), directed(&[1], 0x10));
    starts.at_mut(32)[..2].copy_from_slice(&[0, 2]);
    ends.at_mut(34)[..2].copy_from_slice(&[0, 3]);
    assert_eq!(fixture.ask(1, &starts).unwrap().smp_data()[..2], *b"b\0");
    assert_eq!(fixture.ask(0xFFFF, &ends).unwrap().smp_data()[..2], *b"b\0");
}

#[test]
fn a_bad_hop_count_pointer_or_port_is_refused_at_the_start_and_dropped_on_the_way() {
    let mut fixture = Fixture::new();
    let with = |pointer_and_count| {
        let mut smp = directed(&[1, 2], NODE_INFO);
        smp.header.class_specific = pointer_and_count;
        smp
    };
    for smp in [with(64), with(255), with(0x0102), with(0x0402), directed(&[2], NODE_INFO)] {
        assert_eq!(check_directed_route(&smp.encode(), 1), Err(Refused::DirectedRoute));
        assert_eq!(fixture.ask(0xFFFF, &smp), Err(Dropped::NoRoute));
    }
    // A port with no cable, one that is not there, and an adapter as a switch.
    for path in [&[1, 9][..], &[1, 255], &[1, 2, 1]] {
        let smp = directed(path, NODE_INFO);
        assert_eq!(check_directed_route(&smp.encode(), 1), Ok(()));
        assert_eq!(fixture.ask(0xFFFF, &smp), Err(Dropped::NoRoute));
    }
}

#[test]
fn a_bad_class_version_method_attribute_or_modifier_gets_its_status() {
    let mut fixture = Fixture::new();
    let (smp, counters, get, set) = (Class::SUBNET, Class::PERFORMANCE, Method::GET, Method::SET);
    for (mad, status) in [
        (Mad::new(smp, 9, get, NODE_INFO), 0x04),
        (Mad::new(counters, 9, get, 0x12), 0x04),
        (request(counters, Method(0x12), 0x12, 0), 0x08),
        (request(counters, get, 0x99, 0), 0x0C),
        (request(smp, get, 0x99, 0), 0x0C),
        (request(smp, set, NODE_INFO, 0), 0x0C),
        (request(smp, get, SWITCH_INFO, 0), 0x0C),
        (request(smp, get, 0x20, 0), 0x0C),
        (request(Class(0x09), get, 1, 0), 0x0C),
        (directed(&[1, 2], 0x20), 0x800C),
        (request(smp, get, PORT_INFO, 2), 0x1C),
        (request(smp, get, 0x16, 1), 0x1C),
    ] {
        let header = fixture.ask(3, &mad).unwrap().header;
        assert_eq!((header.method, header.status), (Method::GET_RESPONSE, status), "{mad:?}");
    }
    assert_eq!(fixture.counters(3, get, 0x12, [2, 0, 0]).header.status, 0x1C);
}

#[test]
fn a_mad_on_the_wrong_qp_or_of_another_base_version_is_dropped() {
    let mut fixture = Fixture::new();
    for (class, other) in [(Class::SUBNET, Class::PERFORMANCE), (Class::PERFORMANCE, Class::SUBNET)]
    {
        let mut message = request(class, Method::GET, 0x12, 0).encode();
        assert_eq!(
            fixture.ask_at(Address::by_lid(1, other), message.into()),
            Err(Dropped::WrongQp)
        );
        message[0] = 2;
        let dropped = fixture.ask_at(Address::by_lid(1, class), message.into());
        assert_eq!(dropped, Err(crate::Malformed::BaseVersion(2).into()));
    }
}

#[test]
fn a_port_steps_through_its_states_and_carries_data_only_at_the_last() {
    let mut fixture = Fixture::new();
    let mut step = |lid, port, state| {
        let status = fixture.set(lid, PORT_INFO, port, |data| data[32] |= state);
        (status, fixture.subnet.port(B).state, fixture.subnet.destinations(A, 3).len())
    };
    assert_eq!(step(3, 0, state::DOWN), (0, state::INIT, 0));
    assert_eq!(step(3, 0, state::ACTIVE), (0x1C, state::INIT, 0));
    assert_eq!(step(3, 0, state::ARMED), (0, state::ARMED, 0));
    assert_eq!(step(3, 0, state::ACTIVE), (0, state::ACTIVE, 0));
    assert_eq!(step(1, 2, state::ARMED), (0, state::ACTIVE, 0));
    assert_eq!(step(1, 2, state::ACTIVE), (0, state::ACTIVE, 1));
    assert_eq!(fixture.events(), [(B, PortEvent::Down), (B, PortEvent::Active)]);

    assert_eq!(fixture.set(1, PORT_INFO, 2, |data| data[33] = 0x30), 0);
    assert_eq!(
        (fixture.subnet.port(B).state, fixture.get(1, PORT_INFO, 2)[33] >> 4),
        (state::DOWN, 3)
    );
    assert_eq!(fixture.set(1, PORT_INFO, 2, |data| data[33] = 0x20), 0);
    assert_eq!(fixture.subnet.destinations(A, 3), [B]);
}

#[test]
fn a_set_that_is_refused_changes_nothing() {
    let mut fixture = Fixture::new();
    let before = fixture.get(3, PORT_INFO, 0);
    for (at, value) in [(16, 0xC0), (29, 0x08), (36, 0x60), (33, 0x50), (32, 2)] {
        assert_eq!(fixture.set(3, PORT_INFO, 0, |data| (data[19], data[at]) = (7, value)), 0x1C);
        assert_eq!(fixture.get(3, PORT_INFO, 0), before);
    }
}

#[test]
fn data_follows_the_table_its_top_and_the_partition() {
    let mut fixture = Fixture::new();
    for (attribute, lid, at, wrong, right) in [
        (0x19, 1, 3, 0xFF, 2),
        (0x19, 1, 3, 1, 2),
        (SWITCH_INFO, 1, 7, 2, 3),
        (0x16, 3, 1, 1, 0xFF),
    ] {
        for (value, reached) in [(wrong, vec![]), (right, vec![B])] {
            fixture.subnet.take_rerouted();
            assert_eq!(fixture.set(lid, attribute, 0, |data| data[at] = value), 0);
            assert_eq!(
                (fixture.subnet.take_rerouted(), fixture.subnet.destinations(A, 3)),
                (true, reached)
            );
        }
    }
}

#[test]
fn a_group_is_every_port_until_a_manager_runs_and_then_what_the_table_says() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.subnet.destinations(A, 0xC021), [A, B]);
    assert!(fixture.subnet.set_sm_running(B, true) && !fixture.subnet.set_sm_running(B, true));
    assert_eq!(fixture.subnet.destinations(A, 0xC021), [A]);
    assert_eq!(fixture.set(1, 0x1B, 1, |data| data[3] = 0b110), 0);
    assert_eq!(
        (fixture.subnet.groups(), fixture.subnet.destinations(A, 0xC021)),
        ([0xC021].into(), vec![A, B])
    );
}

#[test]
fn the_tables_that_govern_nothing_keep_what_is_set() {
    let mut fixture = Fixture::new();
    for (attribute, modifier, other) in [(0x17, 0x0102, 0x0201), (0x18, 0x3_0002, 0x1_0002)] {
        assert_eq!(fixture.set(1, attribute, modifier, |data| data[1] = 0x77), 0);
        assert_eq!(
            [modifier, other].map(|it| fixture.get(1, attribute, it)[1] == 0x77),
            [true, false]
        );
    }
}

#[test]
fn an_m_key_protects_as_its_level_says() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.set(3, PORT_INFO, 0, |data| (data[7], data[34]) = (9, 0x40)), 0);
    assert_eq!(fixture.get(3, PORT_INFO, 0)[7], 0);
    let mut set = request(Class::SUBNET, Method::SET, 0x16, 0);
    assert_eq!(fixture.ask(3, &set), Err(Dropped::WrongMkey));
    assert_eq!(fixture.get(3, PORT_INFO, 0)[45], 1);
    set.at_mut(31)[0] = 9;
    assert_eq!(fixture.ask(3, &set).unwrap().header.status, 0);
}

#[test]
fn a_pulled_cable_raises_trap_128_until_it_is_repressed() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.set(1, PORT_INFO, 0, |data| data[19] = 2), 0);
    assert_eq!(fixture.set(1, SWITCH_INFO, 0, |data| data[11] |= 4), 0);
    assert_eq!(fixture.get(1, SWITCH_INFO, 0)[11] & 4, 0);
    fixture.subnet.set_cable(B, false);
    let mut trap = |now| {
        fixture.subnet.handle_timeout(now);
        fixture.subnet.run(now, |dropped| panic!("{dropped}"));
        let Some((A, _, AgentEvent::Received(trap))) = fixture.subnet.poll_event() else {
            panic!()
        };
        trap
    };
    let (mut first, second) = (trap(SECOND), trap(2 * SECOND));
    assert_eq!(
        (&first, first.mad.header.method, first.mad.header.attribute),
        (&second, Method::TRAP, 2)
    );
    assert_eq!(first.mad.smp_data()[..12], [0x81, 0, 0, 2, 0, 128, 0, 1, 0, 0, 0, 1]);
    first.mad.header.method = Method::TRAP_REPRESS;
    fixture.subnet.layer(A).send(fixture.agent, first.address, first.mad, None).unwrap();
    fixture.subnet.run(2 * SECOND, |dropped| panic!("{dropped}"));
    fixture.subnet.poll_event().unwrap();
    assert_eq!(
        (fixture.subnet.poll_timeout(), fixture.events()),
        (None, vec![(B, PortEvent::Down)])
    );
    assert_eq!(fixture.get(1, SWITCH_INFO, 0)[11] & 4, 4);
}

#[test]
fn counters_count_words_at_each_port_saturate_and_reset_as_selected() {
    let mut fixture = Fixture::new();
    let number =
        |mad: &Mad, at: usize, length| crate::format::bytes(0, length).get(mad.at(64 + at));
    fixture.subnet.count(A, 3, 10, 40_000);
    // Ten packets with 24 bytes of headers, and the MAD that asks.
    let at_b = fixture.counters(3, Method::GET, 0x12, [1, 0, 0]);
    assert_eq!([28, 36, 24].map(|at| number(&at_b, at, 4)), [10_060 + 72, 11, 0]);
    let at_switch = fixture.counters(1, Method::GET, 0x1D, [2, 0, 0]);
    assert_eq!([8, 24, 40].map(|at| number(&at_switch, at, 8)), [10_060 + 72, 11, 11]);

    fixture.subnet.count(A, 3, 0, 1 << 40);
    assert_eq!(number(&fixture.counters(3, Method::GET, 0x12, [1, 0, 0]), 28, 4), u32::MAX.into());
    assert!(number(&fixture.counters(3, Method::GET, 0x1D, [1, 0, 0]), 16, 8) > 1 << 38);
    let reset = fixture.counters(3, Method::SET, 0x12, [1, 0x20, 0]);
    assert_eq!([28, 36].map(|at| number(&reset, at, 4)), [0, 14]);

    fixture.subnet.count(A, 77, 5, 0);
    assert_eq!(number(&fixture.counters(1, Method::GET, 0x12, [0xFF, 0, 0]), 12, 2), 5);
}

#[test]
fn the_default_switch_takes_as_many_adapters_as_it_has_ports() {
    let mut subnet = Subnet::one_switch();
    let ports: Vec<_> =
        (0..254).map(|it| subnet.adapter_port(&format!("n{it}"), None).unwrap()).collect();
    let guids: BTreeSet<_> = ports.iter().map(|&port| subnet.port(port).guid).collect();
    assert_eq!(guids.len(), 254);
    assert!(ports.iter().all(|&to| subnet.destinations(ports[0], subnet.port(to).lid) == [to]));
    assert_eq!(
        [subnet.adapter("one more"), subnet.adapter("a\nb")],
        [Err(NameError::Full), Err(NameError::Invalid)]
    );
}

#[test]
fn a_guid_that_is_new_to_the_default_switch_is_that_of_the_new_node() {
    let mut subnet = Subnet::one_switch();
    for (name, guid) in [("0x1234", 0x1234), ("0x1235", 0x1235), ("0000:0000:0000:1234", 0x1234)] {
        let port = subnet.adapter_port(name, None).unwrap();
        assert_eq!([subnet.node(port.node).guid, subnet.port(port).guid], [guid; 2]);
    }
    assert_eq!(subnet.network.nodes.len(), 3);
}

proptest! {
    #[test]
    fn no_smp_can_crash_the_subnet_or_keep_it_busy(
        smps in prop::collection::vec((0..3usize, 0x10..0x1Du16, any::<[u8; 4]>(), prop::collection::vec(prop_oneof![8 => Just(0), 3 => 0..5u8, 1 => any::<u8>()], 64)), 1..30)
    ) {
        let Fixture { mut subnet, agent } = Fixture::new();
        for (hops, attribute, modifier, data) in smps {
            let mut smp = directed(&[1, 2][..hops], attribute);
            smp.header.method = Method::SET;
            smp.header.modifier = u32::from_be_bytes(modifier.map(|it| it.saturating_sub(200)));
            smp.at_mut(64)[..64].copy_from_slice(&data);
            subnet.layer(A).send(agent, Address::by_lid(0xFFFF, Class::SUBNET), smp, None).unwrap();
            subnet.run(SECOND, |_| {});
            subnet.count(A, subnet.port(B).lid, 1, 1);
            subnet.configure();
        }
        prop_assert!(subnet.destinations(A, 0xC000).len() <= 2);
    }
}
