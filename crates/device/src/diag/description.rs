//! A running process, as `anyverbs stat` shows it.

use anyverbs_control::Slot;
use anyverbs_control::admin::{Description, MAX_LISTED_REGIONS, Peer, QpDescription};
use anyverbs_control::devices::DeviceInfo;
use anyverbs_transport::{Qp, QpType, ReceiveQueue, State};

use crate::engine::endpoints::FIRST;
use crate::engine::endpoints::all::AllEndpoints;

/// `inherited` is what the counters stood at when the slot became this process's.
pub(crate) fn describe(
    all: &mut AllEndpoints<'_>,
    (device, is_up): (&DeviceInfo, bool),
    inherited: &[u64],
) -> Description {
    let active = is_up && !all.get(FIRST).has_failed();
    let snapshots = all.snapshots();
    let (resources, qps) = (snapshots[0].resources, snapshots.iter().flat_map(|it| it.qps.iter()));
    let common = resources.common().lock();
    let counters = resources.counters().values().into_iter().zip(inherited);
    let total = |(count, bytes): (u64, u64), length| (count + 1, bytes.saturating_add(length));
    // The others are proxies for other processes' XRC receive QPs.
    let is_own = |qp: &&Qp| Slot::of(qp.number()) == resources.counters().slot;
    Description {
        name: Some(device.name.clone()),
        address: Some(device.address),
        active,
        counters: counters.map(|(now, &before)| now.wrapping_sub(before)).collect(),
        qps: qps.map(|(_, qpc)| qpc.qp()).filter(is_own).map(describe_qp).collect(),
        regions: common.keys().regions().take(MAX_LISTED_REGIONS).collect(),
        registered: common.keys().regions().map(|region| region.length).fold((0, 0), total),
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
            local: route.local || route.is_misaddressed,
        }),
        sends: qp.outstanding().len() as u32,
        receives: qp.receive_queue().map_or(0, ReceiveQueue::posted),
    }
}
