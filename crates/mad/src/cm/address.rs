//! Giving an id its addresses, options and path.

use std::net::{IpAddr, SocketAddr};

use anyverbs_wire::Mtu;

use super::endpoint::Options;
use super::ports::{Binding, Port, Scope};
use super::{Cm, Stage};
use crate::{EventKind, Id, Path, PortSpace, QpType, Refused, Timeout};

/// A setting of an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum IdOption {
    /// The traffic class of a path that is resolved later.
    Tos(u8),
    /// The QP's ACK timeout, for the types that resend.
    AckTimeout(Timeout),
    /// Lets ids that all set it share an address, for as long as none listens. Once bound, it can
    /// only be switched on.
    ReuseAddress(bool),
    /// Keeps the IPv6 wildcard from covering IPv4.
    FamilyOnly(bool),
    /// Makes a wildcard cover this one address, for a host within this one.
    Host(IpAddr),
}

/// What an id has come to so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct IdInfo {
    /// Whose it is.
    pub owner: u64,
    /// Where its port is.
    pub space: PortSpace,
    /// The type of its QP.
    pub qp_type: QpType,
    /// Its own address, once bound. With a wildcard it belongs to no device yet.
    pub source: Option<SocketAddr>,
    /// The peer's address, once resolved.
    pub dest: Option<SocketAddr>,
    /// The way to the peer, once resolved. An incoming UD lookup brings none.
    pub path: Option<Path>,
}

impl Options {
    /// What a binding to `ip` covers.
    fn scope(&self, ip: IpAddr) -> Scope {
        Scope::new(self.host.filter(|_| ip.is_unspecified()).unwrap_or(ip), self.family_only)
    }
}

impl Cm {
    /// Takes a port, or with port 0 an ephemeral one. The caller has checked that the address is
    /// a wildcard or one of the host's.
    pub fn bind(&mut self, id: Id, mut address: SocketAddr) -> Result<(), Refused> {
        let endpoint = self.endpoints.get_mut(&id).ok_or(Refused::UnknownId)?;
        let Stage::Idle = endpoint.stage else { return Err(Refused::WrongState) };
        let port = match address.port() {
            0 => self.ports.ephemeral(endpoint.space, &mut self.manager.random)?,
            number => Port { space: endpoint.space, number },
        };
        let scope = endpoint.options.scope(address.ip());
        let binding = Binding { port, scope, shared: endpoint.options.reuse_address };
        self.ports.hold(binding)?;
        address.set_port(port.number);
        endpoint.binding = Some(binding);
        endpoint.source = Some(address);
        endpoint.stage = Stage::Bound;
        Ok(())
    }

    /// Takes the result of the caller's route lookup. [`EventKind::AddressResolved`] follows.
    ///
    /// An unbound id is bound to `source`. A bound one keeps its port, and its address too unless
    /// that is a wildcard. A wildcard `dest` means this host.
    pub fn resolve_address(
        &mut self,
        id: Id,
        source: SocketAddr,
        mut dest: SocketAddr,
        mtu: Mtu,
    ) -> Result<(), Refused> {
        let endpoint = self.endpoint(id)?;
        let (Stage::Idle | Stage::Bound) = endpoint.stage else { return Err(Refused::WrongState) };
        let mut source = endpoint.device_address().unwrap_or(source);
        if source.ip().is_unspecified() {
            return Err(Refused::NoSource);
        }
        if source.is_ipv4() != dest.is_ipv4() {
            return Err(Refused::FamilyMismatch);
        }
        if dest.ip().is_unspecified() {
            dest.set_ip(source.ip());
        }
        if endpoint.binding.is_none() {
            self.bind(id, source)?;
        }
        let endpoint = self.endpoint_mut(id)?;
        source.set_port(endpoint.source.map_or(0, |bound| bound.port()));
        endpoint.source = Some(source);
        endpoint.dest = Some(dest);
        endpoint.stage = Stage::AddressResolved(mtu);
        self.manager.events.push_back((id, EventKind::AddressResolved));
        Ok(())
    }

    /// Fixes the path, with the options set so far. [`EventKind::RouteResolved`] follows.
    pub fn resolve_route(&mut self, id: Id) -> Result<(), Refused> {
        let endpoint = self.endpoints.get_mut(&id).ok_or(Refused::UnknownId)?;
        let (&Stage::AddressResolved(mtu), Some(source), Some(dest)) =
            (&endpoint.stage, endpoint.source, endpoint.dest)
        else {
            return Err(Refused::WrongState);
        };
        let mut path = Path::new(source.ip().into(), dest.ip().into(), mtu);
        path.traffic_class = endpoint.options.tos;
        path.flow_label = self.manager.random.u32() & 0xF_FFFF;
        // The peer learns the ACK timeout through the lifetime. Code 0, "never", has none.
        if let Some(timeout) = endpoint.options.ack_timeout.filter(|timeout| timeout.code() != 0) {
            path.packet_lifetime = timeout.halved();
        }
        endpoint.stage = Stage::RouteResolved(path);
        self.manager.events.push_back((id, EventKind::RouteResolved));
        Ok(())
    }

    /// Changes a setting.
    pub fn set_option(&mut self, id: Id, option: IdOption) -> Result<(), Refused> {
        let endpoint = self.endpoints.get_mut(&id).ok_or(Refused::UnknownId)?;
        let old = endpoint.options;
        let new = match (option, &endpoint.stage) {
            (IdOption::Tos(tos), _) => Options { tos, ..old },
            (IdOption::AckTimeout(_), _) if !endpoint.qp_type.is_requester() => {
                return Err(Refused::QpType);
            }
            (IdOption::AckTimeout(timeout), _) => Options { ack_timeout: Some(timeout), ..old },
            (_, Stage::Listening(_)) => return Err(Refused::WrongState),
            (IdOption::ReuseAddress(reuse_address), Stage::Idle)
            | (IdOption::ReuseAddress(reuse_address @ true), _) => Options { reuse_address, ..old },
            (IdOption::FamilyOnly(family_only), Stage::Idle | Stage::Bound) => {
                Options { family_only, ..old }
            }
            (IdOption::Host(ip), Stage::Idle) => Options { host: Some(ip), ..old },
            _ => return Err(Refused::WrongState),
        };
        if let (Some(held), Some(source)) = (endpoint.binding, endpoint.source) {
            let wanted = match option {
                IdOption::ReuseAddress(shared) => Some(Binding { shared, ..held }),
                IdOption::FamilyOnly(_) => Some(Binding { scope: new.scope(source.ip()), ..held }),
                IdOption::Tos(_) | IdOption::AckTimeout(_) | IdOption::Host(_) => None,
            };
            if let Some(wanted) = wanted {
                self.ports.exchange(id, held, wanted)?;
                endpoint.binding = Some(wanted);
            }
        }
        endpoint.options = new;
        Ok(())
    }

    /// The owner, addresses and path of an id.
    pub fn query(&self, id: Id) -> Result<IdInfo, Refused> {
        let endpoint = self.endpoint(id)?;
        let path = match endpoint.stage {
            Stage::RouteResolved(path) => Some(path),
            Stage::Connection(_)
                if endpoint.qp_type == QpType::Ud && endpoint.binding.is_none() =>
            {
                None
            }
            Stage::Connection(connection) => Some(self.manager.connection(connection).terms.path),
            _ => None,
        };
        Ok(IdInfo {
            owner: endpoint.owner,
            space: endpoint.space,
            qp_type: endpoint.qp_type,
            source: endpoint.source,
            dest: endpoint.dest,
            path,
        })
    }
}
