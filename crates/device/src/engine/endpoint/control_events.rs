//! What the daemon and `anyverbs fault` tell an endpoint: of channels, of peers that end, of the port, and
//! of the daemon's own end.

use std::io;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyverbs_control::admin::NetworkPartition;
use anyverbs_control::xrcd::{Refusal, XrcdId};
use anyverbs_control::{EndpointId, NetAddress, Slot};
use anyverbs_mad::subnet::PortEvent;
use anyverbs_wire::{Mtu, Qpn};

use crate::engine::endpoint::Endpoint;
use crate::engine::endpoint::progress::Pass;
use crate::engine::event::Event;
use crate::engine::links::fault_queue::DrainScope;
use crate::engine::links::peer::ChannelEnd;
use crate::engine::links::raw::LinkError;
use crate::engine::links::tap::{Tap, TapOptions};
use crate::engine::objects::async_events::EventKind;

impl Endpoint {
    /// The daemon has made a channel to another endpoint, which we may have failed to map.
    pub fn on_linked(&mut self, peer: EndpointId, end: io::Result<ChannelEnd>) {
        match end {
            Ok(end) => self.path.links_mut().shm_mut().link(peer, end),
            Err(error) => {
                self.path.emit(Event::LinkFailed(&LinkError::Channel(error)));
                self.abandon(peer.slot());
                self.path.links_mut().shm_mut().report_broken(peer.slot());
            }
        }
        // The program may be waiting to leave until its output has gone.
        self.progress(Pass::Thorough);
    }

    pub(crate) fn on_new_sibling(&mut self, sibling: EndpointId, end: ChannelEnd) {
        self.path.links_mut().shm_mut().link(sibling, end);
        self.path.resources_mut().siblings_mut().on_new_sibling();
    }

    /// A process has ended, or never was, or its channel to us is lost.
    pub fn on_gone(&mut self, slot: Slot) {
        // The process's last frames may complete our requests.
        self.drain(Some(slot));
        self.abandon(slot);
        self.path.links_mut().shm_mut().forget(slot);
    }

    fn abandon(&mut self, slot: Slot) {
        let path = &mut self.path;
        path.links_mut().shm_mut().unlink(slot);
        self.xrc.on_peer_gone(path, slot);
        path.retry_blocked(true);
        for id in path.qps().ids_where(|qpc| qpc.local_peer() == Some(slot)) {
            if let Some((qp, mut host)) = path.with_host(id) {
                qp.peer_gone(&mut host);
            }
        }
        self.run_deferred();
    }

    /// The daemon has answered a call about an XRC domain.
    pub fn on_xrcd_reply(&mut self, call: u32, outcome: Result<XrcdId, Refusal>) {
        self.xrc.handles().on_daemons_reply(call, outcome);
    }

    /// The progress thread may end with the device, and then nothing would end a delay.
    fn end_chaos(&mut self) {
        if let Some(chaos) = self.path.resources_mut().chaos() {
            chaos.end();
        }
        self.path.resources_mut().end_delays();
    }

    /// This endpoint's part in the device's failure.
    pub(crate) fn stop(&mut self) {
        if std::mem::replace(&mut self.failed, true) {
            return;
        }
        self.end_chaos();
        self.path.resources_mut().cqs_mut().arm_deferred();
        self.quiesce(DrainScope::All);
        self.path.links_mut().udp_mut().close();
        for id in self.path.qps().ids_where(|_| true) {
            self.path.move_to_error(id, None);
        }
    }

    /// [`stop`](Self::stop), after a panic. The endpoint may be in any state, so nothing more is sent or
    /// received, and no step relies on the last.
    #[cold]
    pub(crate) fn fail_after_panic(&mut self) {
        let succeeds = |step: &mut dyn FnMut()| catch_unwind(AssertUnwindSafe(step)).is_ok();
        self.failed = true;
        self.path.resources_mut().cqs_mut().take_unsignalled().iter().for_each(|it| it.signal());
        succeeds(&mut || self.end_chaos());
        succeeds(&mut || self.path.resources_mut().cqs_mut().arm_deferred());
        succeeds(&mut || self.path.links_mut().udp_mut().close());
        for slot in (0..=u8::MAX).map(Slot) {
            succeeds(&mut || self.path.links_mut().shm_mut().unlink(slot));
        }
        let mut flushed = succeeds(&mut || self.read_messages());
        for id in self.path.qps().ids_where(|_| true) {
            flushed &= succeeds(&mut || self.path.move_to_error(id, None));
        }
        if !(succeeds(&mut || self.run_deferred()) && flushed) {
            self.path.resources_mut().cqs_mut().fail_all();
        }
        self.common().on_failure();
    }

    /// The port with this number has changed.
    pub fn on_port_event(&mut self, number: u8, event: PortEvent) {
        let kind = match event {
            PortEvent::Active => EventKind::PortActive,
            PortEvent::Down => EventKind::PortDown,
            PortEvent::Lid => EventKind::LidChanged,
            PortEvent::Pkey => EventKind::PkeyChanged,
            PortEvent::Manager => EventKind::ManagerChanged,
            PortEvent::Reregister => EventKind::Reregister,
            PortEvent::Gid => EventKind::GidChanged,
        };
        self.common().contexts().raise_everywhere(kind, number);
    }

    /// The port's address at a position is a new one, whose packets come to `listener`.
    pub fn set_address(
        &mut self,
        position: u8,
        address: NetAddress,
        listener: OwnedFd,
    ) -> io::Result<()> {
        if self.failed {
            return Ok(());
        }
        self.program.on_new_socket();
        let outcome = self.path.links_mut().udp_mut().set_address(position, address, listener);
        self.path.links_mut().update_flags();
        outcome
    }

    /// Connected QPs keep their path MTU, and lose the packets that no longer fit.
    pub fn set_mtu(&mut self, mtu: Mtu) {
        if std::mem::replace(&mut self.mtu, mtu) != mtu {
            for id in self.path.qps().ids_where(|_| true) {
                if let Some(qpc) = self.path.qps_mut().find_mut(id) {
                    qpc.qp_mut().set_port_mtu(mtu);
                }
            }
        }
    }

    /// With a cause, no packet leaves or arrives from now on.
    pub fn set_port_down(&mut self, cause: Option<&'static str>) {
        self.change_tap(|tap| tap.set_port_down(cause));
    }

    /// Takes on the port's state and the partitions from another endpoint.
    pub(crate) fn copy_faults(&mut self, from: &Self) {
        if let Some(tap) = from.path.links().tap() {
            self.set_port_down(tap.port_down());
            self.set_partitions(tap.partitions().to_vec());
        }
    }

    pub fn set_partitions(&mut self, partitions: Vec<NetworkPartition>) {
        self.change_tap(|tap| tap.set_partitions(partitions));
    }

    fn change_tap(&mut self, change: impl FnOnce(&mut Tap)) {
        let (platform, counters) = (&self.platform, self.path.resources().counters().clone());
        let make = || Tap::new(TapOptions::default(), platform.clone(), counters);
        self.path.links_mut().change_tap(make, change);
    }

    /// Moves a QP to the error state with `QP_FATAL`. Returns false if there is no such QP.
    pub fn fail_qp(&mut self, number: Qpn) -> bool {
        let id = self.path.qps_mut().by_qpn(number).map(|qpc| qpc.bindings().id);
        id.inspect(|&id| self.path.move_to_error(id, Some(EventKind::QpFatal))).is_some()
    }
}
