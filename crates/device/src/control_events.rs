//! What the daemon tells a device: of channels, of peers that end, of the port, and of its own end.

use std::os::fd::{AsFd, OwnedFd};

use anyverbs_control::Slot;
use anyverbs_mad::subnet::PortEvent;

use crate::engine::{Engine, ProgressMode};
use crate::links::DrainScope;
use crate::objects::{AsyncEvent, EventKind, QpContext};

impl Engine {
    /// The daemon has made a channel to a process.
    pub fn on_linked(&mut self, slot: Slot, pid: Option<u32>, fds: Vec<OwnedFd>) {
        let linked = <[OwnedFd; 2]>::try_from(fds)
            .map_err(|_| rustix::io::Errno::MFILE.into())
            .and_then(|[channel, doorbell]| {
                self.links.shm.link(slot, channel.as_fd(), doorbell.into(), pid)
            });
        if let Err(error) = linked {
            crate::report(format_args!(
                "cannot open the shared memory to another process, so its QPs cannot be reached: {error}"
            ));
            self.links.shm.report_broken(slot);
            self.abandon(slot);
        }
        // The program may be waiting to leave until this has gone.
        self.progress(ProgressMode::Thorough);
    }

    /// A process has ended, or never was, or its channel to us is lost.
    pub fn on_gone(&mut self, slot: Slot) {
        // Its last frames may complete our requests.
        self.drain(Some(slot));
        self.abandon(slot);
        self.links.shm.forget(slot);
    }

    fn abandon(&mut self, slot: Slot) {
        self.links.shm.unlink(slot);
        self.forget_xrc_peer(slot);
        self.retry_blocked(true);
        let tied = |it: &QpContext| {
            it.qp.attributes().route.local && Slot::of(it.qp.attributes().dest) == slot
        };
        for id in self.qps.table.ids_where(|qpc| tied(qpc)) {
            let Some(qpc) = self.qps.table.find_mut(id) else { continue };
            let (qp, mut host) = qpc.split(&mut self.resources);
            qp.peer_gone(&mut host);
        }
        self.run_deferred();
    }

    /// Stops for good, as when the daemon has ended and with it any certainty about QP numbers.
    pub fn fail(&mut self) {
        if std::mem::replace(&mut self.failed, true) {
            return;
        }
        self.quiesce(DrainScope::All);
        self.links.udp.close();
        self.move_to_error(self.qps.table.ids_where(|_| true), None);
        self.raise_all(EventKind::DeviceFatal);
        self.run_deferred();
    }

    /// The port has changed.
    pub fn on_port_event(&mut self, event: PortEvent) {
        let kind = match event {
            PortEvent::Active => EventKind::PortActive,
            PortEvent::Down => EventKind::PortDown,
            PortEvent::Lid => EventKind::LidChanged,
            PortEvent::Pkey => EventKind::PkeyChanged,
            PortEvent::Manager => EventKind::ManagerChanged,
            PortEvent::Reregister => EventKind::Reregister,
            PortEvent::Gid => EventKind::GidChanged,
        };
        self.raise_all(kind);
    }

    fn raise_all(&self, kind: EventKind) {
        for (_, context) in self.resources.contexts.iter() {
            context.events.push(AsyncEvent { kind, token: 0 });
        }
    }
}
