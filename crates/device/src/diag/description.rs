//! A running process, as `anyverbs stat` shows it.

use std::net::IpAddr;

use anyverbs_control::Slot;
use anyverbs_control::admin::{Description, MAX_LISTED_REGIONS, Peer, QpDescription};
use anyverbs_transport::{Qp, QpType, ReceiveQueue, State};

use crate::engine::endpoint::Endpoint;
use crate::engine::event::Snapshot;

/// `inherited` is what the counters stood at when the slot became this process's.
pub(crate) fn describe(
    endpoint: &Endpoint,
    address: Option<IpAddr>,
    inherited: &[u64],
) -> Description {
    let Snapshot { qps, resources, .. } = endpoint.snapshot();
    let counters = resources.counters.values().into_iter().zip(inherited);
    let total = |(count, bytes): (u64, u64), length| (count + 1, bytes.saturating_add(length));
    // The others are proxies for other processes' XRC receive QPs.
    let is_own = |qp: &&Qp| Slot::of(qp.number()) == resources.counters.slot;
    Description {
        address,
        active: !endpoint.has_failed() && !endpoint.is_port_down(),
        counters: counters.map(|(now, &before)| now.wrapping_sub(before)).collect(),
        qps: qps.iter().map(|(_, qpc)| &qpc.qp).filter(is_own).map(describe_qp).collect(),
        regions: resources.keys.regions().take(MAX_LISTED_REGIONS).collect(),
        registered: resources.keys.regions().map(|region| region.length).fold((0, 0), total),
    }
}

fn describe_qp(qp: &Qp) -> QpDescription {
    let (number, route) = (qp.attributes().dest, qp.attributes().route);
    let connected = qp.qp_type() != QpType::Ud && !matches!(qp.state(), State::Reset | State::Init);
    let lid = route.lid.map(|path| path.lid);
    QpDescription {
        number: qp.number(),
        kind: qp.qp_type(),
        state: qp.state(),
        peer: (connected && number.get() != 0).then_some(Peer {
            number,
            address: route.dest.ip(),
            lid,
            local: route.local,
        }),
        sends: qp.outstanding().len() as u32,
        receives: qp.receive_queue().map_or(0, ReceiveQueue::posted),
    }
}
