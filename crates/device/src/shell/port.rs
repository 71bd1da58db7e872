//! The port: its addresses and MTU, and the choice of a link to each peer.

use std::net::{IpAddr, Ipv4Addr};

use anyverbs_control::NetAddress;
use anyverbs_mad::subnet::NodeView;
use anyverbs_sys::interfaces;
use anyverbs_sys::interfaces::Address;
use anyverbs_transport::{Route, limits};
use anyverbs_wire::{Gid, LidPath, Mtu};

use crate::error::Error;
use crate::settings::config::Config;
use crate::settings::limits::Limits;

/// IPv6, UDP, the longest transport headers that have a payload, and the CRC, rounded up.
const OVERHEAD: u32 = 96;

/// One entry of the GID table.
#[derive(Clone, Debug)]
pub struct GidEntry {
    /// The address.
    pub gid: Gid,
    /// The name of its interface.
    pub interface: String,
    /// The index of its interface.
    pub index: u32,
}

/// The address of a peer, as a program gives it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    /// The peer's address.
    pub dest: Gid,
    /// The position of our own in the GID table.
    pub source_index: u8,
    /// The IPv6 flow label.
    pub flow_label: u32,
    /// The traffic class or type of service.
    pub traffic_class: u8,
    /// The hop limit; 0 is the system's default.
    pub hop_limit: u8,
}

impl From<Route> for Path {
    fn from(Route { dest, source_index, flow_label, traffic_class, hop_limit, .. }: Route) -> Self {
        Self { dest, source_index, flow_label, traffic_class, hop_limit }
    }
}

/// The port as it was when the device was opened.
#[derive(Clone, Debug)]
pub struct Port {
    /// The addresses of the network interface come first, after the repeats of the very first.
    addresses: Vec<GidEntry>,
    repeats: u8,
    /// How many of the entries have a socket, with the repeats.
    on_network: usize,
    wire: bool,
    mtu: Mtu,
    /// On InfiniBand, the adapter.
    adapter: Option<NodeView>,
    /// The one address of a virtual host.
    address: Option<IpAddr>,
    limits: Limits,
    /// Those of routes that set none: IPv4's and IPv6's.
    hop_limits: [u8; 2],
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Port {
    /// Reads the host's addresses, or asks the daemon about the node.
    pub fn new(config: &Config) -> Result<Self, Error> {
        let &Config { gid_index: repeats, wire, .. } = config;
        let (address, limits) = (config.address.map(IpAddr::from), config.debug.limits);
        let hop_limits = anyverbs_sys::udp::default_hop_limits();
        if let Some(adapter) = config.adapter()? {
            let gid = adapter.ports[adapter.data_port].gid();
            let addresses = vec![
                GidEntry { gid, interface: String::new(), index: 0 };
                usize::from(repeats) + 1
            ];
            let (mtu, adapter) = (Mtu::B4096, Some(adapter));
            return Ok(Self {
                addresses,
                repeats,
                on_network: 0,
                wire,
                mtu,
                adapter,
                address,
                limits,
                hop_limits,
            });
        }
        let net = config.net.as_deref();
        let mut all = interfaces::addresses()?;
        // Shared memory needs no interface, so this address is there even while loopback is down.
        let loopback = IpAddr::V4(Ipv4Addr::LOCALHOST);
        let choices = names(&all);
        if !all.iter().any(|address| address.ip == loopback) {
            all.push(Address { ip: loopback, interface: "lo".into(), index: 1 });
        }
        if let Some(ip) = address {
            all = vec![Address { ip, interface: "lo".into(), index: 1 }];
        }
        // An IPv4 alias is listed as "eth0:1".
        let chosen = |address: &Address| {
            net.is_some_and(|net| address.interface.split(':').next() == Some(net))
        };
        let listens = |address: &Address| chosen(address) || (wire && address.ip.is_loopback());
        all.sort_by_key(|it| {
            (!chosen(it), !listens(it), it.ip != loopback, it.ip.is_ipv6(), is_link_local(it.ip))
        });
        all.splice(..0, vec![all[0].clone(); repeats.into()]);
        let on_network = all.iter().filter(|address| listens(address)).count().min(limits::GIDS);

        let mut mtu = Mtu::B4096;
        if let Some(net) = net {
            let bytes = interfaces::mtu(net)
                .map_err(|_| Error::UnknownInterface(net.into(), choices.clone()))?;
            if !chosen(&all[0]) {
                return Err(Error::NoAddress(net.into(), choices));
            }
            mtu = Self::mtu_within(bytes).ok_or(Error::TinyMtu(net.into(), bytes))?;
        }
        let entry =
            |it: Address| GidEntry { gid: it.ip.into(), interface: it.interface, index: it.index };
        Ok(Self {
            addresses: all.into_iter().map(entry).collect(),
            repeats,
            on_network,
            wire,
            mtu,
            adapter: None,
            address,
            limits,
            hop_limits,
        })
    }

    /// The largest RoCE MTU that an interface with this MTU can carry.
    pub fn mtu_within(bytes: u32) -> Option<Mtu> {
        (1..=5).filter_map(Mtu::from_code).rfind(|mtu| mtu.bytes() + OVERHEAD <= bytes)
    }

    /// The adapter, if the link layer is InfiniBand.
    pub fn adapter(&self) -> Option<&NodeView> {
        self.adapter.as_ref()
    }

    /// Whether the link layer is InfiniBand.
    pub fn is_infiniband(&self) -> bool {
        self.adapter.is_some()
    }

    /// The limits of the port's device.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The address that `--address` has given the port.
    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    /// The GID table.
    pub fn gids(&self) -> &[GidEntry] {
        let usable = if self.wire { self.on_network } else { self.addresses.len() };
        &self.addresses[..usable.min(limits::GIDS)]
    }

    /// The position of an address in the GID table. Loopback has more addresses than are listed.
    pub fn index_of(&self, gid: Gid) -> u8 {
        let find =
            |wanted: &dyn Fn(Gid) -> bool| self.gids().iter().position(|entry| wanted(entry.gid));
        find(&|own| own == gid).or_else(|| find(&|own| own.ip().is_loopback())).unwrap_or(0) as u8
    }

    /// The active MTU.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    pub(crate) fn default_hop_limit(&self, dest: IpAddr) -> u8 {
        self.hop_limits[usize::from(dest.is_ipv6())]
    }

    /// The node's GUID. On RoCE it is locally administered, and made from the first address.
    pub fn guid(&self) -> u64 {
        if let Some(adapter) = &self.adapter {
            return adapter.guid;
        }
        let address = u128::from_be_bytes(self.addresses[0].gid.0);
        0x02 << 56 | (address as u64 ^ (address >> 72) as u64) & u64::MAX >> 8
    }

    /// The GUID of the device at this position in the list.
    pub fn guid_of(&self, device: u8) -> u64 {
        self.guid() ^ u64::from(device) << 58
    }

    /// How many entries of the GID table come before those of [`network`](Self::network).
    pub(crate) fn repeats(&self) -> u8 {
        self.repeats
    }

    /// The addresses on which other hosts reach us. They are the first of the GID table.
    pub fn network(&self) -> Vec<NetAddress> {
        let address = |entry: &GidEntry| NetAddress { ip: entry.gid.ip(), interface: entry.index };
        self.addresses[..self.on_network].iter().skip(self.repeats.into()).map(address).collect()
    }

    /// Whether an address is one of this host's.
    pub fn is_local(&self, gid: Gid) -> bool {
        gid.ip().is_loopback() || self.addresses.iter().any(|entry| entry.gid == gid)
    }

    fn source(&self, index: u8) -> Result<Gid, Error> {
        let gids = self.gids();
        Ok(gids.get(usize::from(index)).ok_or(Error::GidIndex(index, gids.len() - 1))?.gid)
    }

    /// Checks a path on InfiniBand. Whether the subnet carries it is found out for each frame.
    pub fn route_by_lid(&self, lid: LidPath, path: &Path) -> Result<Route, Error> {
        let &Path { dest, source_index, flow_label, traffic_class, hop_limit } = path;
        let source = self.source(source_index)?;
        let lid = Some(Some(lid).filter(|it| it.lid != 0).ok_or(Error::NoLid)?);
        Ok(Route {
            source,
            dest,
            flow_label,
            traffic_class,
            hop_limit,
            source_index,
            local: true,
            lid,
        })
    }

    /// Checks a path and chooses its link.
    pub fn route(&self, path: &Path) -> Result<Route, Error> {
        if self.is_infiniband() {
            return Err(Error::NoLid);
        }
        let &Path { dest, source_index, flow_label, traffic_class, hop_limit } = path;
        let (gids, source) = (self.gids(), self.source(source_index)?);
        if dest.ip().is_unspecified() {
            return Err(Error::NoGid);
        }
        let reaches_out = usize::from(source_index) < self.on_network
            && source.ip().is_ipv4() == dest.ip().is_ipv4();
        let here = self.is_local(dest);
        if here && self.wire && !(reaches_out && gids.iter().any(|entry| entry.gid == dest)) {
            return Err(Error::OffWire(dest));
        }
        // Loopback is on the network only for the sake of `wire`, and leads nowhere else.
        let confined = |gid: Gid| self.wire && gid.ip().is_loopback();
        let reaches_out = reaches_out && (here || !confined(source));
        let local = (here && !self.wire) || (dest.ip().is_multicast() && !reaches_out);
        match (local || reaches_out, self.on_network == 0 || confined(gids[0].gid)) {
            (true, _) => Ok(Route {
                source,
                dest,
                flow_label,
                traffic_class,
                hop_limit,
                source_index,
                local,
                lid: None,
            }),
            (false, true) => Err(Error::NoNetwork(dest)),
            (false, false) => Err(Error::WrongSource(dest, source)),
        }
    }
}

fn names(addresses: &[Address]) -> String {
    let mut names: Vec<_> =
        addresses.iter().map(|address| address.interface.escape_debug().to_string()).collect();
    names.sort();
    names.dedup();
    if names.is_empty() { "(no interface has an address)".into() } else { names.join(", ") }
}
