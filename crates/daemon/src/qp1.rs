//! QP1: moves management datagrams between the connection manager and the network, or back to it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use anyverbs_control::inquiry::Cut;
use anyverbs_control::{Counters, Traffic, echo};
use anyverbs_mad::{Address, Cm, Dropped, Mad, Origin, QP1_QKEY, SendStatus, Transmit};
use anyverbs_sys::interfaces;
use anyverbs_sys::udp::{self, Inbox, Marks};
use anyverbs_transport::Discard;
use anyverbs_wire::{Body, Flow, Header, ICRC_LEN, Position, Psn, Qpn, Service, Trailer, UDP_PORT};
use slab::Slab;

use crate::captures::Captures;
use crate::latecomers::{Latecomer, Latecomers};
use crate::ports::Group;

/// Batches or reports taken from one socket before others get a turn.
const TURN: usize = 64;
/// How long this host's addresses are taken to stay the same.
const FRESH: Duration = Duration::from_secs(1);
/// How long the network's word that a host cannot be reached counts: until the next resend.
const REMEMBERED: Duration = Duration::from_secs(5);

pub(crate) struct Qp1 {
    counters: Counters,
    /// Absent while it is being read.
    inbox: Option<Inbox>,
    psn: Psn,
    local: Option<(Duration, HashSet<IpAddr>)>,
    unreachable: HashMap<IpAddr, (Duration, SendStatus)>,
    pub captures: Captures,
    pub latecomers: Latecomers,
    pub cuts: Vec<Cut>,
}

pub(crate) fn discard(dropped: Dropped) -> Discard {
    match dropped {
        Dropped::Malformed(_) => Discard::Malformed,
        Dropped::NoRoute => Discard::NoRoute,
        _ => Discard::UnwantedMad,
    }
}

impl Qp1 {
    pub fn new(counters: Counters) -> Self {
        let (inbox, psn, local, unreachable, captures, latecomers, cuts) = Default::default();
        Self { counters, inbox, psn, local, unreachable, captures, latecomers, cuts }
    }

    fn is_local(&mut self, now: Duration, ip: IpAddr) -> bool {
        let read = || {
            (now, interfaces::addresses().into_iter().flatten().map(|address| address.ip).collect())
        };
        self.local.take_if(|(read_at, _)| now > *read_at + FRESH);
        ip.is_loopback() || self.local.get_or_insert_with(read).1.contains(&ip)
    }

    /// Sends all that the connection manager has to send, and what that gives rise to.
    pub fn transmit(&mut self, now: Duration, cm: &mut Cm, ports: &Slab<Group>) {
        for Latecomer { address, origin, mad, .. } in self.latecomers.release(now, cm) {
            self.deliver(now, cm, address, origin, &mad);
        }
        while let Some(transmit) = cm.poll_transmit() {
            let Transmit { address, payload, .. } = &transmit;
            let local = self.is_local(now, address.remote.ip());
            let passes = self.passes(address, payload);
            let status =
                if local || !passes { SendStatus::Sent } else { self.send(now, &transmit, ports) };
            // It was posted just now, so it cannot be unknown.
            let _ = cm.handle_completion(now, transmit.wr_id, status);
            if local && passes {
                self.deliver(now, cm, address.reversed(), Origin::Local, payload);
            }
        }
    }

    /// Whether a message on its way to `address` gets there. If so, it is recorded.
    fn passes(&mut self, address: &Address, mad: &[u8]) -> bool {
        let cut = self.cuts.contains(&Cut::between(address.local.ip(), address.remote.ip()));
        match cut {
            true => self.counters.dropped(Discard::PathDown),
            false => self.captures.record(address, mad),
        }
        !cut
    }

    fn deliver(
        &mut self,
        now: Duration,
        cm: &mut Cm,
        address: Address,
        origin: Origin,
        mad: &[u8],
    ) {
        if !self.latecomers.hold(address, origin, mad)
            && let Err(dropped) = cm.handle_datagram(now, address, origin, mad)
        {
            self.counters.dropped(discard(dropped));
        }
    }

    fn send(&mut self, now: Duration, transmit: &Transmit, ports: &Slab<Group>) -> SendStatus {
        let Address { local, remote, remote_qpn, .. } = transmit.address;
        let group =
            ports.iter().map(|(_, group)| group).find(|group| group.address.ip == local.ip());
        let reported =
            self.unreachable.remove(&remote.ip()).filter(|(at, _)| now < *at + REMEMBERED);
        let Some(group) = group.filter(|_| reported.is_none()) else {
            self.counters.dropped(Discard::Undeliverable);
            return reported.map_or(SendStatus::Unreachable, |(_, status)| status);
        };
        let service = Service::Ud { qkey: QP1_QKEY, source: Qpn::GENERAL_SERVICES };
        let header =
            Header::new(service, Body::Send(Position::ONLY, Trailer::None), remote_qpn, self.psn);
        self.psn += 1;
        let mut headers = [0; Header::MAX_LEN];
        let length = header.encode(0, &mut headers);
        let mut packet = [&headers[..length], &transmit.payload, &[0; ICRC_LEN]].concat();
        let flow = Flow {
            source: group.sender.address,
            dest: udp::endpoint(remote.ip(), UDP_PORT, group.address.interface),
        };
        flow.seal(0, &mut packet);

        let send = || group.sender.send(flow.dest, Marks::default(), &packet);
        // A first failure may be the report on an earlier packet, to another host.
        match send().or_else(|_| send()).map_err(|error| error.kind()) {
            Ok(()) => {
                self.counters.add(Traffic::UdpPacketsSent, 1);
                self.counters.add(Traffic::UdpBytesSent, Mad::LEN as u64);
            }
            Err(io::ErrorKind::NetworkUnreachable | io::ErrorKind::HostUnreachable) => {
                return SendStatus::Unreachable;
            }
            Err(_) => self.counters.dropped(Discard::Undeliverable),
        }
        SendStatus::Sent
    }

    /// Takes what has come for QP1 on one address, and the network's reports on what we sent.
    pub fn receive(&mut self, now: Duration, cm: &mut Cm, group: &Group) {
        self.unreachable.retain(|_, (at, _)| now < *at + REMEMBERED);
        let reports = std::iter::from_fn(|| udp::take_error(group.sender.as_fd()));
        for (ip, errno) in reports.take(TURN) {
            let closed = errno == rustix::io::Errno::CONNREFUSED.raw_os_error();
            let status = if closed { SendStatus::PortClosed } else { SendStatus::Unreachable };
            self.unreachable.insert(ip, (now, status));
        }
        let mut inbox = self.inbox.take().unwrap_or_default();
        for _ in 0..TURN {
            let Some(batch) = inbox.receive(group.own().as_fd()) else { break };
            let flow = Flow { source: batch.source, dest: group.endpoint() };
            self.unreachable.remove(&flow.source.ip());
            for packet in batch.packets() {
                if let Some(answer) = echo::answer(packet, flow.source, flow.dest) {
                    let flags = rustix::net::SendFlags::DONTWAIT;
                    // The asker takes silence for loss.
                    let _ = rustix::net::sendto(group.own(), &answer, flags, &flow.source);
                } else if let Err(reason) = self.take(now, cm, &flow, packet) {
                    self.counters.dropped(reason);
                }
            }
        }
        self.inbox = Some(inbox);
    }

    fn take(
        &mut self,
        now: Duration,
        cm: &mut Cm,
        flow: &Flow,
        packet: &[u8],
    ) -> Result<(), Discard> {
        let (header, mad) = flow.verify(0, packet).and_then(Header::decode)?;
        self.counters.add(Traffic::UdpPacketsReceived, 1);
        self.counters.add(Traffic::UdpBytesReceived, mad.len() as u64);
        let address = Address {
            local: flow.dest.ip().into(),
            remote: flow.source.ip().into(),
            remote_qpn: sender(&header)?,
            lid: None,
        };
        if self.passes(&address.reversed(), mad) {
            self.deliver(now, cm, address, Origin::Network, mad);
        }
        Ok(())
    }
}

/// The QP that sent a packet, if the packet is one for QP1.
fn sender(header: &Header) -> Result<Qpn, Discard> {
    match header.service {
        _ if header.dest != Qpn::GENERAL_SERVICES => Err(Discard::UnknownQp),
        _ if !header.in_default_partition() => Err(Discard::WrongPkey),
        Service::Ud { qkey: QP1_QKEY, source } => Ok(source),
        Service::Ud { .. } => Err(Discard::WrongQkey),
        _ => Err(Discard::WrongService),
    }
}
