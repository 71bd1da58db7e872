//! Two hosts, a link between them, and a clock that jumps to the next deadline.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyverbs_wire::{Mtu, Qpn};

use crate::format::Message;
use crate::*;

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;
pub const CLIENT_IP: &str = "10.77.0.2";
pub const SERVER_IP: &str = "10.77.0.3";
pub const SERVICE: &str = "10.77.0.3:7174";
pub const CLIENT_OWNER: u64 = 11;
pub const SERVER_OWNER: u64 = 22;

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn socket(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn offer(qpn: u32) -> Params {
    Params { qpn: Qpn::new(qpn), ..Params::default() }
}

pub fn padded(data: &[u8], length: usize) -> Vec<u8> {
    [data, &vec![0; length - data.len()]].concat()
}

pub fn rejected(reason: RejectReason) -> EventKind {
    EventKind::Rejected { reason, private_data: vec![0; 148] }
}

pub fn message(payload: &[u8]) -> Message {
    Message::decode(&Mad::decode(payload).unwrap()).unwrap()
}

/// The link's faults, as probabilities and a longest delay.
#[derive(Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub delay_ms: u64,
}

pub struct World {
    pub now: Duration,
    pub hosts: [Cm; 2],
    pub events: [VecDeque<Event>; 2],
    /// Everything that was sent, also what the link then lost.
    pub sent: Vec<(Duration, Transmit)>,
    pub dropped: Vec<Dropped>,
    pub faults: Faults,
    /// Messages that the link always loses.
    pub lose: fn(&Message) -> bool,
    in_flight: BTreeMap<(Duration, usize, bool), Transmit>,
    random: fastrand::Rng,
}

impl World {
    pub fn new() -> Self {
        Self::seeded(1)
    }

    pub fn seeded(seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            hosts: [1, 2].map(|guid| Cm::new(guid, u128::from(seed) << 8 | u128::from(guid))),
            events: Default::default(),
            sent: Vec::new(),
            dropped: Vec::new(),
            faults: Faults::default(),
            lose: |_| false,
            in_flight: BTreeMap::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// Loopback addresses belong to the server, which is how it is looped to itself.
    fn host_of(address: IpAddr) -> Option<usize> {
        match address.to_string().as_str() {
            CLIENT_IP | "fd00::2" => Some(CLIENT),
            SERVER_IP | "10.77.1.3" | "fd00::3" | "127.0.0.1" | "::1" => Some(SERVER),
            _ => None,
        }
    }

    fn transmit(&mut self, host: usize, transmit: Transmit) {
        let routed = Self::host_of(transmit.address.remote.ip()).is_some();
        let status = if routed { SendStatus::Sent } else { SendStatus::Unreachable };
        self.hosts[host].handle_completion(self.now, transmit.wr_id, status).unwrap();
        for copy in [false, true] {
            let exists = !copy || self.random.f64() < self.faults.duplication;
            let lost =
                self.random.f64() < self.faults.loss || (self.lose)(&message(&transmit.payload));
            if routed && exists && !lost {
                let arrival = self.now + ms(self.random.u64(0..=self.faults.delay_ms));
                self.in_flight.insert((arrival, self.sent.len(), copy), transmit.clone());
            }
        }
        self.sent.push((self.now, transmit));
    }

    pub fn deliver(&mut self, transmit: &Transmit) -> Result<(), Dropped> {
        let address = transmit.address.reversed();
        let host = Self::host_of(address.local.ip()).unwrap();
        let local = Self::host_of(address.remote.ip()) == Some(host);
        let origin = if local { Origin::Local } else { Origin::Network };
        self.hosts[host].handle_datagram(self.now, address, origin, &transmit.payload)
    }

    /// Delivers all messages that are due and collects events, without advancing the clock.
    pub fn settle(&mut self) {
        loop {
            for host in [CLIENT, SERVER] {
                while let Some(transmit) = self.hosts[host].poll_transmit() {
                    self.transmit(host, transmit);
                }
                self.events[host].extend(std::iter::from_fn(|| self.hosts[host].poll_event()));
            }
            let due = self.in_flight.first_entry().filter(|entry| entry.key().0 <= self.now);
            let Some(transmit) = due.map(|entry| entry.remove()) else { return };
            let outcome = self.deliver(&transmit);
            self.dropped.extend(outcome.err());
        }
    }

    fn deadline(&self) -> Option<Duration> {
        let arrival = self.in_flight.keys().next().map(|key| key.0);
        self.hosts.iter().filter_map(Cm::poll_timeout).chain(arrival).min()
    }

    /// Jumps to the next deadline, if there is one.
    pub fn step(&mut self) -> bool {
        self.settle();
        let Some(deadline) = self.deadline() else { return false };
        self.now = self.now.max(deadline);
        self.hosts.iter_mut().for_each(|host| host.handle_timeout(self.now));
        self.settle();
        true
    }

    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        self.settle();
        while self.deadline().is_some_and(|deadline| deadline <= end) {
            self.step();
        }
        self.now = end;
    }

    /// Lets time pass until the host has an event.
    #[track_caller]
    pub fn event(&mut self, host: usize) -> Event {
        self.settle();
        while self.events[host].is_empty() {
            assert!(self.step() && self.now.as_secs() < 3600, "no event will come");
        }
        self.events[host].pop_front().unwrap()
    }

    #[track_caller]
    pub fn expect(&mut self, host: usize, id: Id, kind: EventKind) {
        let event = self.event(host);
        assert_eq!((event.id, event.kind), (id, kind));
    }

    #[track_caller]
    pub fn expect_no_event(&mut self, host: usize) {
        self.settle();
        assert_eq!(self.events[host], []);
    }

    /// Destroys every id, and checks that nothing is left once all timers have run out.
    #[track_caller]
    pub fn finish(mut self) {
        for host in &mut self.hosts {
            host.destroy_owner(self.now, CLIENT_OWNER);
            host.destroy_owner(self.now, SERVER_OWNER);
        }
        while self.step() {}
        assert_eq!(self.hosts.map(|host| host.resource_counts()), [ResourceCounts::default(); 2]);
    }

    /// The sent messages that `wanted` selects.
    pub fn all_sent(&self, wanted: fn(&Message) -> bool) -> Vec<(Duration, Transmit)> {
        self.sent.iter().filter(|(_, sent)| wanted(&message(&sent.payload))).cloned().collect()
    }

    pub fn listen_as(&mut self, qp_type: QpType, address: &str, backlog: u32) -> Id {
        let server = &mut self.hosts[SERVER];
        let id = server.create(SERVER_OWNER, space_of(qp_type), qp_type).unwrap();
        server.bind(id, socket(address)).unwrap();
        server.listen(id, backlog, vec![ip(SERVER_IP), ip("fd00::3")]).unwrap();
        id
    }

    pub fn listen(&mut self) -> Id {
        self.listen_as(QpType::Rc, SERVICE, 0)
    }

    /// An id that is ready to connect, on the host that has `source`.
    pub fn resolve(&mut self, qp_type: QpType, source: &str, dest: &str) -> Id {
        let cm = &mut self.hosts[Self::host_of(ip(source)).unwrap()];
        let id = cm.create(CLIENT_OWNER, space_of(qp_type), qp_type).unwrap();
        cm.resolve_address(id, (ip(source), 0).into(), socket(dest), Mtu::B1024).unwrap();
        cm.resolve_route(id).unwrap();
        for kind in [EventKind::AddressResolved, EventKind::RouteResolved] {
            assert_eq!(cm.poll_event(), Some(Event { id, owner: CLIENT_OWNER, kind }));
        }
        id
    }

    pub fn dial_as(&mut self, qp_type: QpType, source: &str, dest: &str, params: &Params) -> Id {
        let id = self.resolve(qp_type, source, dest);
        self.hosts[Self::host_of(ip(source)).unwrap()].connect(self.now, id, params).unwrap();
        id
    }

    pub fn dial(&mut self, qpn: u32) -> Id {
        self.dial_as(QpType::Rc, CLIENT_IP, SERVICE, &offer(qpn))
    }

    /// Waits for the server's next connect request, and dequeues it.
    #[track_caller]
    pub fn request(&mut self) -> (Id, Params) {
        let Event { id, owner, kind } = self.event(SERVER);
        let EventKind::ConnectRequest { params, .. } = kind else { panic!("{kind:?}") };
        assert_eq!(owner, SERVER_OWNER);
        self.hosts[SERVER].dequeue_request(id).unwrap();
        (id, params)
    }

    #[track_caller]
    pub fn response(&mut self, host: usize, id: Id) -> Params {
        let event = self.event(host);
        let EventKind::ConnectResponse(params) = event.kind else { panic!("{event:?}") };
        assert_eq!(event.id, id);
        params
    }

    pub fn accept(&mut self, id: Id, qpn: u32) {
        self.hosts[SERVER].accept(self.now, id, Some(&offer(qpn))).unwrap();
    }

    pub fn confirm(&mut self, id: Id) {
        self.hosts[CLIENT].accept(self.now, id, None).unwrap();
    }

    /// Goes as far as the client's connect response.
    #[track_caller]
    pub fn offer_and_accept(&mut self, client_qpn: u32, server_qpn: u32) -> (Id, Id) {
        let client = self.dial(client_qpn);
        let (server, _) = self.request();
        self.accept(server, server_qpn);
        self.response(CLIENT, client);
        (client, server)
    }

    #[track_caller]
    pub fn establish(&mut self, client_qpn: u32, server_qpn: u32) -> (Id, Id) {
        let (client, server) = self.offer_and_accept(client_qpn, server_qpn);
        self.confirm(client);
        self.expect(SERVER, server, EventKind::Established);
        (client, server)
    }

    pub fn disconnect(&mut self, host: usize, id: Id) {
        self.hosts[host].disconnect(self.now, id).unwrap();
    }

    pub fn destroy(&mut self, host: usize, id: Id) {
        self.hosts[host].destroy(self.now, id).unwrap();
    }
}

fn space_of(qp_type: QpType) -> PortSpace {
    match qp_type {
        QpType::Rc => PortSpace::Tcp,
        QpType::Ud => PortSpace::Udp,
        _ => PortSpace::Ib,
    }
}
