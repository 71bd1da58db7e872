//! Requests to a running daemon. None carries a descriptor, so none can open a port.

use std::sync::LazyLock;

use anyverbs::Fabric;
use anyverbs_control::cm::{self, Action, ChannelId};
use anyverbs_control::management::{self, Letter, Place};
use anyverbs_control::{FabricName, ToClient, ToDaemon, VERSION};
use anyverbs_mad::{Address, Class, Id, Mad, Method, Params, PortSpace, QpType, Registration};
use anyverbs_wire::Mtu;

static FABRIC: LazyLock<Fabric> = LazyLock::new(|| Fabric::private().unwrap());

pub fn samples() -> Vec<Vec<u8>> {
    let [any, service] = ["127.0.0.1:0", "127.0.0.1:7174"].map(|it| it.parse().unwrap());
    let create = || cm::Request::Create(ChannelId(0), 1, PortSpace::Tcp, QpType::Rc);
    let on = |id, action| cm::Request::On(Id(id), action);
    let connection = [
        cm::Request::Open(Vec::new()),
        create(),
        on(0, Action::Bind(service)),
        on(0, Action::Listen(1)),
        create(),
        on(1, Action::Resolve(any, service, Mtu::B1024)),
        on(1, Action::ResolveRoute),
        on(1, Action::Connect(Params::default())),
        cm::Request::NextEvent(ChannelId(0)),
        on(2, Action::Accept(Some((2, Params::default())))),
        on(1, Action::Disconnect),
    ];
    let message = Mad::new(Class::SUBNET, 1, Method::GET, 0x11).encode()[..64].into();
    let address = Address::by_lid(1, Class::SUBNET);
    let letter =
        Letter { agent: 0, address, patience: None, message: Some(message), confirm: true };
    let management = [
        management::Request::Hold("a".into()),
        management::Request::Open(Place::Port("a".into(), 1)),
        management::Request::Register(0, Registration::new(Class::SUBNET, 1, &[])),
        management::Request::Send(letter),
        management::Request::Cable("a".into(), 1, true),
    ];
    let encode = |request| postcard::to_stdvec(&request).unwrap();
    vec![
        crate::join(connection.map(ToDaemon::Cm).map(encode)),
        crate::join(management.map(ToDaemon::Manage).map(encode)),
    ]
}

/// The daemon ends each conversation, and is there for the next.
pub fn accepts(bytes: &[u8]) -> bool {
    let (connection, _) = FABRIC.name().parse::<FabricName>().unwrap().connect(None).unwrap();
    // More could fill the socket while the answers are not read.
    let mut requests = crate::split(bytes).take(50).map(postcard::from_bytes::<ToDaemon>);
    let sent = requests.all(|it| it.is_ok_and(|it| connection.send(&it, &[]).is_ok()));
    // No client may greet twice.
    let _ = connection.send(&ToDaemon::Hello(VERSION), &[]);
    let end = std::iter::repeat_with(|| connection.receive::<ToClient>()).find_map(Result::err);
    assert_ne!(end.map(|error| error.kind()), Some(std::io::ErrorKind::TimedOut));
    sent
}
