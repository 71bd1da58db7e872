//! Moves MADs from each port's layer through the subnet, to an agent of the port that they reach.

use std::time::Duration;

use anyverbs_wire::{Gid, LidPath};

use super::forwarding::{PacketTrace, VirtualLane};
use super::node::{self, PortId, state};
use super::{Subnet, sma};
use crate::format::smp::{self, Notice};
use crate::{
    Address, AgentId, Class, Dropped, Mad, MadLayer, Method, Origin, Registration, RetryPolicy,
    SendStatus, TrafficCount, Transmit, WrId, performance,
};

/// A trap is resent at this interval and this many times, unless the subnet manager represses it.
const TRAP_PERIOD: Duration = Duration::from_millis(250);
const TRAP_REPEATS: u32 = 20;

/// One packet with a MAD and its DETH.
const ONE_MAD: TrafficCount =
    TrafficCount { packets: 1, bytes: Mad::LEN as u64 + 8, multicast: false };

/// The MAD layer and trap state of an end port, that is, a port that has a LID.
pub(super) struct MadPort {
    pub layer: MadLayer,
    /// The agent that sends the port's traps.
    trap_agent: Option<AgentId>,
    /// The newest trap of each trap number. A new one supersedes the one before it.
    traps: Vec<(u16, WrId)>,
}

impl Default for MadPort {
    fn default() -> Self {
        let mut layer = MadLayer::with_qp0();
        let trap_agent = layer.register_built_in(Registration::new(Class::SUBNET, 1, &[])).ok();
        Self { layer, trap_agent, traps: Vec::new() }
    }
}

impl Subnet {
    /// Delivers all queued MADs, and the responses and traps that they cause. The reason for each
    /// MAD that reaches no agent is passed to `dropped`.
    pub fn run(&mut self, now: Duration, mut dropped: impl FnMut(Dropped)) {
        loop {
            if let Some(port) = self.dirty.pop_first() {
                self.drain(now, port, &mut dropped);
            } else if let Some((port, notice)) = self.network.notices.pop_front() {
                self.trap(port, notice);
            } else if std::mem::take(&mut self.network.enabled) {
                self.configure();
            } else {
                return;
            }
        }
    }

    fn drain(&mut self, now: Duration, port: PortId, dropped: &mut impl FnMut(Dropped)) {
        while let Some(transmit) = self.layer(port).poll_transmit() {
            let up = self.network[port].info.state == state::ACTIVE;
            // A response that QP1 cannot post fails at once. A request waits for its resend.
            let answers = Method(transmit.payload[3]).is_response();
            let failed = answers && !up && transmit.address.remote_qpn.get() != 0;
            let status = if failed { SendStatus::Unreachable } else { SendStatus::Sent };
            // The send was posted just now, so its `wr_id` cannot be unknown.
            let _ = self.layer(port).handle_completion(now, transmit.wr_id, status);
            self.deliver(now, port, &transmit).unwrap_or_else(&mut *dropped);
        }
        self.dirty.remove(&port);
        let MadPort { layer, trap_agent, .. } = self.mad_ports.entry(port).or_default();
        // Discard the trap agent's events: no outcome of a trap needs handling.
        while trap_agent.and_then(|agent| layer.poll_event_of(agent)).is_some() {}
        let events = std::iter::from_fn(|| layer.poll_event());
        self.events.extend(events.map(|(agent, event)| (port, agent, event)));
        match layer.poll_timeout() {
            Some(deadline) => self.deadlines.insert(port, deadline),
            None => self.deadlines.remove(&port),
        };
    }

    fn deliver(&mut self, now: Duration, from: PortId, transmit: &Transmit) -> Result<(), Dropped> {
        let (mut mad, asked) = (Mad::decode(&transmit.payload)?, transmit.address);
        let (class, path) = (mad.header.class, asked.lid.ok_or(Dropped::NoRoute)?);
        if asked.remote_qpn != Address::by_lid(path.lid, class).remote_qpn {
            return Err(Dropped::WrongQp);
        }
        let (network, mut trace) = (&self.network, PacketTrace::default());
        let source = network[from].lid(path.path_bits);
        let arrived = match class {
            Class::SUBNET_DIRECTED => network.forward_directed(&mut trace, from, path, &mut mad),
            Class::SUBNET => network
                .forward(&mut trace, from, path.lid, VirtualLane::Management)
                .zip(Some(source)),
            _ if path.lid >= LidPath::FIRST_MULTICAST => None,
            _ => {
                trace = network.trace(from, path.lid, false);
                trace.destinations.pop().zip(Some(source))
            }
        };
        self.network.count(&trace, ONE_MAD);
        let (in_port, source) = arrived.ok_or(Dropped::NoRoute)?;

        let to = self.network.end_port(in_port);
        let path_bits = self.network[to].path_bits(path.lid).unwrap_or(0);
        let gid = |id: PortId| {
            let port = &self.network[id];
            if path.global { node::gid(port.info.prefix, port.guid) } else { Gid::default() }
        };
        let lid = Some(LidPath { lid: source, path_bits, ..path });
        let address = Address { local: gid(to), remote: gid(from), lid, ..asked };

        let response = if class.belongs_on_qp0() && sma::handles(&mad) {
            Some(self.network.handle_smp(in_port, mad)?)
        } else if class == Class::PERFORMANCE && !mad.header.method.is_response() {
            let node = &mut self.network.nodes[to.node];
            let first = u8::from(!node.is_switch());
            performance::answer(mad, &mut node.counters[first.into()..], first, in_port.number)
        } else {
            return self.layer(to).handle_datagram(now, address, Origin::Local, &mad.encode());
        };
        let response = response.ok_or(Dropped::Unclaimed)?;
        self.layer(to).respond(address, response).map(drop).map_err(|_| Dropped::InboxFull)
    }

    fn trap(&mut self, port: PortId, notice: Notice) {
        let (info, kind) = (&self.network[port].info, self.network.nodes[port.node].kind);
        if info.sm_lid == 0 {
            return;
        }
        let mut trap = Mad::new(Class::SUBNET, 1, Method::TRAP, smp::NOTICE);
        trap.set_smp_data(&notice.encode(info.lid, kind as u8));
        self.traps = self.traps.wrapping_add(1);
        trap.header.transaction = self.traps.into();
        let address = Address::by_lid(info.sm_lid, Class::SUBNET);

        self.dirty.insert(port);
        let MadPort { layer, trap_agent, traps } = self.mad_ports.entry(port).or_default();
        let earlier = traps.extract_if(.., |(number, _)| *number == notice.number());
        earlier.for_each(|(_, wr_id)| layer.cancel(wr_id));
        let retry_policy = Some(RetryPolicy::fixed(TRAP_PERIOD, TRAP_REPEATS));
        let sent = trap_agent.and_then(|agent| layer.send(agent, address, trap, retry_policy).ok());
        traps.extend(sent.map(|wr_id| (notice.number(), wr_id)));
    }
}
