//! Sequences of MADs: to a connection manager, an RMPP agent, and a subnet.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyverbs_mad::subnet::Subnet;
use anyverbs_mad::*;
use anyverbs_wire::Mtu;

const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));
const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2));
const PORT: u16 = 7174;
const SERVICES: [(PortSpace, QpType); 2] =
    [(PortSpace::Tcp, QpType::Rc), (PortSpace::Udp, QpType::Ud)];
const GET_TABLE: Method = Method(0x12);
const STEP: Duration = Duration::from_millis(100);

type Bytes = [u8; Mad::LEN];

/// A connection manager whose application accepts every request.
struct Host {
    cm: Cm,
    now: Duration,
    peer: Address,
}

impl Host {
    fn new(own: IpAddr, peer: IpAddr) -> Self {
        let mut cm = Cm::new(1, u128::from(own == SERVER));
        for (space, qp_type) in SERVICES {
            let id = cm.create(0, space, qp_type).unwrap();
            cm.bind(id, (own, PORT).into()).unwrap();
            cm.listen(id, 4, vec![own]).unwrap();
        }
        let tables = Registration::new(Class::ADMINISTRATION, 2, &[GET_TABLE]);
        cm.mad_layer().register(Registration { rmpp: Rmpp::Layer, ..tables }).unwrap();
        Self { cm, now: Duration::ZERO, peer: Address::new(own.into(), peer.into()) }
    }

    fn receive(&mut self, mad: &Bytes) -> bool {
        self.now += STEP;
        self.cm.handle_datagram(self.now, self.peer, Origin::Network, mad).is_ok()
    }

    /// Handles the connection manager's events, and returns the MADs that it sends.
    fn progress(&mut self) -> Vec<Bytes> {
        let Self { cm, now, .. } = self;
        while let Some(Event { id, kind, .. }) = cm.poll_event() {
            // A later MAD may have ended the connection already.
            let _ = match kind {
                EventKind::ConnectRequest { .. } => cm
                    .dequeue_request(id)
                    .and_then(|_| cm.accept(*now, id, Some(&Params::default()))),
                EventKind::ConnectResponse(_) => {
                    cm.accept(*now, id, None).and_then(|()| cm.disconnect(*now, id))
                }
                _ => Ok(()),
            };
        }
        let mut sent = Vec::new();
        while let Some(mad) = cm.poll_transmit() {
            cm.handle_completion(*now, mad.wr_id, SendStatus::Sent).unwrap();
            sent.push(mad.payload);
        }
        while cm.mad_layer().poll_event().is_some() {}
        sent
    }

    /// Checks that the connection manager holds nothing once its application has exited and its timers
    /// have expired.
    fn finish(mut self) {
        self.cm.destroy_owner(self.now, 0);
        for _ in 0..10_000 {
            self.progress();
            let Some(due) = self.cm.poll_timeout() else { break };
            self.now = self.now.max(due);
            self.cm.handle_timeout(self.now);
        }
        assert_eq!(
            (self.cm.resource_counts(), self.cm.poll_timeout()),
            (ResourceCounts::default(), None)
        );
    }
}

/// Every MAD that a client sends to the server, from its REQ on.
fn client_mads((space, qp_type): (PortSpace, QpType)) -> Vec<u8> {
    let (mut client, mut server) = (Host::new(CLIENT, SERVER), Host::new(SERVER, CLIENT));
    let id = client.cm.create(0, space, qp_type).unwrap();
    client.cm.resolve_address(id, (CLIENT, 0).into(), (SERVER, PORT).into(), Mtu::B1024).unwrap();
    client.cm.resolve_route(id).unwrap();
    client.cm.connect(Duration::ZERO, id, &Params::default()).unwrap();
    let mut mads = Vec::new();
    for _ in 0..3 {
        for mad in client.progress() {
            assert!(server.receive(&mad));
            mads.extend(mad);
        }
        server.progress().iter().for_each(|mad| assert!(client.receive(mad)));
    }
    mads
}

pub fn samples() -> Vec<Vec<u8>> {
    let segment = |flags, number| {
        let mut mad = Mad::new(Class::ADMINISTRATION, 2, GET_TABLE, 0x11);
        mad.data[..12].copy_from_slice(&[1, 1, flags, 0, 0, 0, 0, number, 0, 0, 0, 70]);
        mad.encode()
    };
    let request = |class, method, attribute| Mad::new(class, 1, method, attribute).encode();
    let mut directed = request(Class::SUBNET_DIRECTED, Method::GET, 0x15);
    directed[7] = 2;
    directed[32..36].fill(0xFF);
    directed[129..131].copy_from_slice(&[1, 2]);
    let mut samples = Vec::from(SERVICES.map(client_mads));
    samples.push([segment(3, 1), segment(1, 2), segment(5, 3)].concat());
    samples.push([directed, request(Class::SUBNET, Method::GET, 0x12)].concat());
    samples.push(request(Class::PERFORMANCE, Method::GET, 0x12).into());
    samples
}

pub fn accepts(bytes: &[u8]) -> bool {
    let (mut host, mut subnet) = (Host::new(SERVER, CLIENT), Subnet::one_switch());
    let [a, b] = ["a", "b"].map(|name| subnet.adapter_port(name, None).unwrap());
    let managers = [Class::SUBNET, Class::PERFORMANCE]
        .map(|class| subnet.layer(a).register(Registration::new(class, 1, &[])).unwrap());
    let mut all = true;
    for chunk in bytes.chunks(Mad::LEN) {
        let mut mad = [0; Mad::LEN];
        mad[..chunk.len()].copy_from_slice(chunk);
        let (agent, lid) = match Class(mad[1]) {
            Class::SUBNET_DIRECTED => (managers[0], 0xFFFF),
            Class::SUBNET => (managers[0], 1),
            Class::PERFORMANCE => (managers[1], 1),
            _ => {
                all &= host.receive(&mad);
                host.progress();
                continue;
            }
        };
        let to = Address::by_lid(lid, Class(mad[1]));
        all &= subnet.layer(a).send_message(host.now, agent, to, mad.into(), None).is_ok();
        subnet.run(host.now, |_| {});
        // Whatever the forwarding tables now hold, routing a packet must terminate.
        subnet.count(a, subnet.port(b).lid, 1, 1);
        assert!(subnet.destinations(a, 0xC000).len() <= 2);
    }
    host.finish();
    all
}
