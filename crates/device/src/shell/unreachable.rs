//! Peers that are not in this fabric. These are reported by default: the program is not at fault,
//! and would only see a timeout or a rejection.

use std::net::SocketAddr;

use anyverbs_control::FabricPort;
use anyverbs_transport::QpAttr;

use crate::engine::objects::qp_numbers::QpNumbers;
use crate::logging;
use crate::shell::device::Device;
use crate::shell::foreign_qp;

/// Reports the peer that a QP has been given, if that is not in this fabric.
pub(super) fn check_peer(device: &Device, attr: &QpAttr) {
    if let (Some(route), Some(qp)) = (&attr.route, attr.dest)
        && QpNumbers::is_foreign(&device.counters().stats_page, route, qp)
    {
        foreign_qp::report(device.fabric(), device.port().is_infiniband(), qp);
    }
}

/// Nothing in this fabric listens at `peer`. Says so if something in another does, and returns
/// whether that is the case.
pub(super) fn report_foreign_listener(device: &Device, peer: SocketAddr) -> bool {
    let is_local = peer.ip().is_unspecified() || device.port().is_local(peer.ip().into());
    let found = is_local.then(|| device.fabric().other_with(FabricPort::Cm(peer.port())));
    let Some(other) = found.flatten() else { return false };
    logging::warn(format_args!(
        "the connection with {peer} failed: the listener on that port is in {other}; {}",
        other.remedy()
    ));
    true
}
