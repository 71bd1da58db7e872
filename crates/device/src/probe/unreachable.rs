//! Peers that are not in this fabric. These are reported by default: the program is not at fault,
//! and would only see a timeout or a rejection.

use std::fmt::Write;
use std::net::SocketAddr;

use anyverbs_control::{FabricPort, Slot};
use anyverbs_transport::{QpAttr, Route};
use anyverbs_wire::Qpn;

use crate::objects::QpNumbers;
use crate::{Device, logging};

/// A message names no more fabrics than this.
const MAX_FABRICS: usize = 3;

impl Device {
    /// Whether `route` stays within this fabric, and no process here has given out the number `qp`.
    /// Numbers start at random, so another fabric's or host's is seldom one of them.
    #[inline]
    pub(crate) fn is_foreign_qp(&self, route: &Route, qp: Qpn) -> bool {
        let slot = Slot::of(qp);
        (route.local || route.dest == route.source)
            && slot != Slot::DAEMON
            && qp != Qpn::MULTICAST
            && !QpNumbers::of(&self.stats_page, slot).contains(qp)
    }

    /// Reports the peer that a QP has been given, if that is not in this fabric.
    pub(crate) fn check_peer(&self, attr: &QpAttr) {
        if let (Some(route), Some(qp)) = (&attr.route, attr.dest)
            && self.is_foreign_qp(route, qp)
        {
            self.report_foreign_qp(qp);
        }
    }

    #[cold]
    pub(crate) fn report_foreign_qp(&self, qp: Qpn) {
        let Some(others) = self.fabric.others() else { return };
        let mut message = format!(
            "peer QP {qp} cannot be reached, since fabric \"{}\" has no such QP",
            self.fabric
        );
        for other in others.iter().take(MAX_FABRICS) {
            let _ = write!(message, "\n  if it is in {other}, {}", other.remedy());
        }
        if others.len() > MAX_FABRICS {
            let _ = write!(message, "\n  {} more fabrics are running", others.len() - MAX_FABRICS);
        }
        if !self.port().is_infiniband() {
            message += "\n  if it is on another host or in another network namespace, run both with `anyverbs run --net IFACE`, and use a GID of that interface";
        }
        logging::warn(message);
    }

    /// Nothing in this fabric listens at `peer`. Says so if something in another does, and returns
    /// whether that is the case.
    pub(super) fn report_foreign_listener(&self, peer: SocketAddr) -> bool {
        let is_local = peer.ip().is_unspecified() || self.port().is_local(peer.ip().into());
        let found = is_local.then(|| self.fabric.other_with(FabricPort::Cm(peer.port())));
        let Some(other) = found.flatten() else { return false };
        logging::warn(format_args!(
            "the connection with {peer} failed: the listener on that port is in {other}; {}",
            other.remedy()
        ));
        true
    }
}
