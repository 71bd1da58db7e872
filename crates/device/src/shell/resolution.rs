//! Address resolution, as Linux does it for a QP, an address handle or a connection manager's id:
//! the route gives the hop limit, and its next hop must answer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyverbs_control::cm::Resolution;
use anyverbs_sys::udp::{IpRoute, Neighbour};
use anyverbs_transport::Route;
use rustix::io::Errno;

use crate::error::Error;
use crate::shell::port::{Path, Port};

/// How long Linux lets a verb wait for a neighbour.
const NEIGHBOUR_TIMEOUT: Duration = Duration::from_secs(1);

/// With an IPv4 source address Linux takes a host that has no route to be on that address's link,
/// asks for it there, and times out.
fn find_route(source: Option<IpAddr>, dest: IpAddr, scope: u32) -> Result<IpRoute, Error> {
    IpRoute::find(source, dest, scope).map_err(|errno| {
        let errno = if source.is_some() && dest.is_ipv4() { Errno::TIMEDOUT } else { errno };
        Error::NoRoute(dest, errno.raw_os_error())
    })
}

impl Port {
    /// [`route`](Self::route) for a path that a program gives to a QP or an address handle. This
    /// may wait for a second, so the device's lock must not be held.
    pub fn resolve(&self, path: &Path) -> Result<Route, Error> {
        let route = self.route(path)?;
        let dest = route.dest.ip();
        if dest.is_multicast() {
            return Ok(route);
        }
        let found = if self.is_local(route.dest) {
            IpRoute::default()
        } else {
            let scope = self.gids()[usize::from(route.source_index)].index;
            find_route(Some(route.source.ip()), dest, scope)?
        };
        if let Some(next_hop) = found.unresolved.filter(|it| !it.wait(NEIGHBOUR_TIMEOUT)) {
            return Err(Error::NoNeighbour(next_hop.ip));
        }
        Ok(Route { hop_limit: found.hop_limit.unwrap_or(self.default_hop_limit(dest)), ..route })
    }

    /// The route from an id, which may have been `given` an address, to `dest`. It comes with the next
    /// hop, if that has yet to answer. The port of its source is 0.
    pub(crate) fn resolve_ip(
        &self,
        given: Option<IpAddr>,
        dest: SocketAddr,
    ) -> Result<(Resolution, Option<Neighbour>), Error> {
        let ip = dest.ip();
        let loopback = if ip.is_ipv4() {
            IpAddr::from(Ipv4Addr::LOCALHOST)
        } else {
            Ipv6Addr::LOCALHOST.into()
        };
        let loopback = self.address().unwrap_or(loopback);
        let mut ours = self.network();
        ours.retain(|own| own.ip.is_ipv4() == ip.is_ipv4());

        let (mut found, mut peer) = (IpRoute::default(), ip);
        let chosen = if ip.is_unspecified() {
            peer = loopback;
            loopback
        } else if self.is_local(ip.into()) {
            if ip.is_loopback() { loopback } else { ip }
        } else if let Some(first) = ours.first() {
            self.check_source(given.unwrap_or(first.ip), ip)?;
            if let SocketAddr::V6(dest) = dest
                && dest.ip().is_unicast_link_local()
                && ![0, first.interface].contains(&dest.scope_id())
            {
                return Err(Error::NoRoute(ip, Errno::NETUNREACH.raw_os_error()));
            }
            if !ip.is_multicast() {
                found = find_route(given, ip, first.interface)?;
            }
            found.source.filter(|&it| ours.iter().any(|own| own.ip == it)).unwrap_or(first.ip)
        } else {
            loopback
        };
        let source = given.unwrap_or(chosen);
        self.check_source(source, peer)?;
        let hop_limit = found.hop_limit.unwrap_or(self.default_hop_limit(ip));
        let resolution =
            Resolution { source: (source, 0).into(), dest, mtu: self.mtu(), hop_limit };
        Ok((resolution, found.unresolved))
    }

    fn check_source(&self, source: IpAddr, dest: IpAddr) -> Result<(), Error> {
        let source_index = self.index_of(source.into());
        self.route(&Path { dest: dest.into(), source_index, ..Path::default() }).map(drop)
    }
}
