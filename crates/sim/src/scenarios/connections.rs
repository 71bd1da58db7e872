//! Programs that connect, accept, reject, disconnect and quit, through the connection manager.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyverbs_mad::*;
use anyverbs_transport::Packet;
use anyverbs_wire::{Mtu, Psn, Qpn};

use super::mads::{between, transmit};
use crate::world::{Scenario, World, address, pattern};

const PORT: u16 = 7174;
const CLIENT: usize = 0;
const SERVER: usize = 1;

pub struct Connections {
    hosts: Vec<Host>,
    calls: Vec<Call>,
}

/// One attempt to connect. Its arrays are by role.
struct Call {
    hosts: [usize; 2],
    qps: [Qpn; 2],
    welcome: bool,
    /// A program has quit, or a host has restarted, so it may end in any way.
    disturbed: bool,
    /// How often the server's program has heard of it, since that last started.
    requests: u32,
    /// The first PSNs from the client and from the server, as each end has been told.
    psns: [Option<[Psn; 2]>; 2],
    /// A letter for each event of its ids.
    stories: [String; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Deed {
    Dial(usize),
    Answer(Id),
    Disconnect(Id),
    Quit(Id),
}

struct Host {
    cm: Cm,
    listener: Id,
    /// The call and the role of each id, and the letters of its events.
    ids: BTreeMap<Id, (usize, usize, String)>,
    agenda: BTreeSet<(Duration, Deed)>,
}

impl Call {
    fn offer(&self, role: usize) -> Params {
        let (qpn, length) = (self.qps[role], [56, 148][role]);
        Params { qpn, private_data: pattern(qpn.get().into(), length), ..Params::default() }
    }

    fn check_offer(&self, role: usize, offer: &Params) {
        assert_eq!(offer.qpn, self.qps[role], "two connections are crossed");
        assert!(offer.private_data.starts_with(&self.offer(role).private_data), "damaged data");
    }
}

impl Host {
    fn new(world: &mut World, host: usize) -> Self {
        let mut cm = Cm::new(1 + host as u64, world.rng.u128(..));
        let listener = cm.create(0, PortSpace::Tcp, QpType::Rc).unwrap();
        cm.bind(listener, (address(host), PORT).into()).unwrap();
        cm.listen(listener, world.rng.u32(..4), vec![address(host)]).unwrap();
        Self { cm, listener, ids: BTreeMap::new(), agenda: BTreeSet::new() }
    }

    fn plan(&mut self, world: &mut World, deed: Deed) {
        let at = if world.rng.bool() { world.now } else { world.soon(4) };
        self.agenda.insert((at, deed));
    }

    fn adopt(&mut self, world: &mut World, id: Id, number: usize, role: usize) {
        self.ids.insert(id, (number, role, String::new()));
        if world.one_in(8) {
            self.plan(world, Deed::Quit(id));
        }
    }

    fn destroy(&mut self, world: &mut World, calls: &mut [Call], id: Id) {
        self.cm.destroy(world.now, id).unwrap();
        let (number, role, story) = self.ids.remove(&id).unwrap();
        calls[number].stories[role] = story;
    }

    fn act(&mut self, world: &mut World, calls: &mut [Call], deed: Deed) {
        let now = world.now;
        let id = match deed {
            Deed::Dial(number) => {
                let [from, to] = calls[number].hosts.map(address);
                let id = self.cm.create(0, PortSpace::Tcp, QpType::Rc).unwrap();
                self.cm
                    .resolve_address(id, (from, 0).into(), (to, PORT).into(), Mtu::B1024)
                    .unwrap();
                self.cm.resolve_route(id).unwrap();
                self.cm.connect(now, id, &calls[number].offer(CLIENT)).unwrap();
                return self.adopt(world, id, number, CLIENT);
            }
            Deed::Answer(id) | Deed::Disconnect(id) | Deed::Quit(id) => id,
        };
        let Some(&(number, role, _)) = self.ids.get(&id) else { return };
        let call = &mut calls[number];
        match deed {
            Deed::Disconnect(_) => self.cm.disconnect(now, id).unwrap(),
            Deed::Answer(_) if !call.welcome => {
                let data = call.offer(SERVER).private_data;
                let rejected = self.cm.reject(now, id, RejectReason::APPLICATION, &data);
                assert!(rejected.is_ok() || call.disturbed, "{rejected:?}");
                self.destroy(world, calls, id);
            }
            Deed::Answer(_) => {
                if let Err(refused) = self.accept(world, call, id, role) {
                    assert!(call.disturbed, "call {number}: {refused}");
                    self.destroy(world, calls, id);
                }
            }
            _ => {
                call.disturbed = true;
                self.destroy(world, calls, id);
            }
        }
    }

    fn accept(
        &mut self,
        world: &mut World,
        call: &mut Call,
        id: Id,
        role: usize,
    ) -> Result<(), Refused> {
        let [rtr, rts] = [QpState::Rtr, QpState::Rts].map(|state| self.cm.qp_attributes(id, state));
        assert_eq!(rtr?.dest_qpn, Some(call.qps[1 - role]), "the QP is aimed at another");
        let mut psns = [rts?.send_psn.unwrap(), rtr?.receive_psn.unwrap()];
        psns.rotate_left(role);
        call.psns[role] = Some(psns);
        self.cm.accept(world.now, id, (role == SERVER).then(|| call.offer(SERVER)).as_ref())?;
        if role == CLIENT {
            self.plan(world, Deed::Disconnect(id));
        }
        Ok(())
    }

    fn on_event(&mut self, world: &mut World, calls: &mut [Call], Event { id, kind, .. }: Event) {
        if let EventKind::ConnectRequest { params, .. } = &kind {
            let number = calls.iter().position(|call| call.qps[CLIENT] == params.qpn).unwrap();
            calls[number].check_offer(CLIENT, params);
            calls[number].requests += 1;
            assert_eq!(calls[number].requests, 1, "call {number} is put to its listener twice");
            self.adopt(world, id, number, SERVER);
        }
        let (number, role, story) = self.ids.get_mut(&id).expect("an event for no id");
        let (call, role) = (&calls[*number], *role);
        world.note(format_args!("call {number}, role {role}: event {}", kind.code()));
        let (letter, next) = match kind {
            EventKind::AddressResolved | EventKind::RouteResolved => return,
            EventKind::ConnectRequest { .. } => ('Q', Some(Deed::Answer(id))),
            EventKind::ConnectResponse(params) => {
                call.check_offer(SERVER, &params);
                ('P', Some(Deed::Answer(id)))
            }
            EventKind::Established => ('E', Some(Deed::Disconnect(id))),
            EventKind::Disconnected(_) => ('D', Some(Deed::Disconnect(id))),
            EventKind::TimeWaitExit => ('T', None),
            EventKind::Rejected { private_data, .. } => {
                assert!(call.disturbed || private_data == call.offer(SERVER).private_data);
                ('J', None)
            }
            EventKind::Unreachable(_) => ('U', None),
            other => panic!("{other:?} on RC"),
        };
        story.push(letter);
        let possible = match role {
            CLIENT => ["J", "U", "PJ", "PDT"].as_slice(),
            _ => &["QJ", "QU", "QEJ", "QEDT"],
        };
        assert!(possible.iter().any(|it| it.starts_with(&**story)), "call {number}: {story}");
        match next {
            Some(deed) => self.plan(world, deed),
            None => self.destroy(world, calls, id),
        }
    }
}

impl Scenario for Connections {
    const SPAN: Duration = Duration::from_secs(8);

    fn new(world: &mut World) -> Self {
        let mut hosts: Vec<_> = (0..world.hosts).map(|host| Host::new(world, host)).collect();
        let call = |number| {
            let call = Call {
                hosts: world.two_hosts(),
                qps: [world.new_qp_number(), world.new_qp_number()],
                welcome: !world.one_in(5),
                disturbed: false,
                requests: 0,
                psns: [None; 2],
                stories: Default::default(),
            };
            hosts[call.hosts[CLIENT]].plan(world, Deed::Dial(number));
            call
        };
        let calls = (0..16).map(call).collect();
        Self { hosts, calls }
    }

    fn arrive(&mut self, world: &mut World, [from, to]: [usize; 2], packet: &Packet<'_>) {
        // Duplicates and a full backlog are a part of normal life.
        let (cm, way) = (&mut self.hosts[to].cm, between([to, from]));
        let _ = cm.handle_datagram(world.now, way, Origin::Network, packet.payload);
    }

    fn turn(&mut self, world: &mut World, number: usize) {
        let (host, now) = (&mut self.hosts[number], world.now);
        host.cm.handle_timeout(now);
        loop {
            if let Some(mad) = host.cm.poll_transmit() {
                transmit(world, number, &mad);
                host.cm.handle_completion(now, mad.wr_id, SendStatus::Sent).unwrap();
            } else if let Some(event) = host.cm.poll_event() {
                host.on_event(world, &mut self.calls, event);
            } else if let Some(&(_, deed)) = host.agenda.first().filter(|(at, _)| *at <= now) {
                host.agenda.pop_first();
                host.act(world, &mut self.calls, deed);
            } else {
                break;
            }
        }
        world.wake(number, host.cm.poll_timeout());
        world.wake(number, host.agenda.first().map(|&(at, _)| at));
    }

    fn restart(&mut self, world: &mut World, host: usize) {
        self.hosts[host] = Host::new(world, host);
        for call in self.calls.iter_mut().filter(|call| call.hosts.contains(&host)) {
            call.disturbed = true;
            call.requests *= u32::from(call.hosts[SERVER] != host);
        }
    }

    fn finish(self, world: &mut World) {
        for Host { mut cm, listener, ids, .. } in self.hosts {
            assert_eq!(ids, BTreeMap::new(), "ids wait for an event that never comes");
            cm.destroy(world.now, listener).unwrap();
            assert_eq!(cm.census(), Census::default(), "a leak");
        }
        for (number, call) in self.calls.iter().enumerate() {
            if call.disturbed {
                world.count("connections cut short");
                continue;
            }
            let stories = if call.welcome { ["PDT", "QEDT"] } else { ["J", "Q"] };
            assert_eq!(call.stories, stories, "call {number}");
            assert_eq!(call.psns[CLIENT], call.psns[SERVER], "call {number}");
            world.count(if call.welcome {
                "connections made and ended"
            } else {
                "connections rejected"
            });
        }
    }
}
