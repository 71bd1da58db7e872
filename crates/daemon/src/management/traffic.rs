//! The processes on a subnet's adapters: opening their ways, and counting what they send.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, OwnedFd};

use anyverbs_control::Slot;
use anyverbs_control::chart::{Chart, Sent, Way};
use anyverbs_mad::subnet::{PortId, PortView};
use anyverbs_wire::LidPath;
use rustix::io::Errno;

use super::{Location, Management, Outcome};
use crate::cm::refusal;

/// A device on an adapter.
pub(super) struct Member {
    pub location: Location,
    /// None until it has joined.
    slot: Option<Slot>,
}

impl Member {
    pub fn is_on(&self, location: Location) -> bool {
        self.location == location && self.slot.is_some()
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    /// It is made for the first member.
    chart: Option<(Chart, OwnedFd)>,
    /// How much of what the chart shows is in the ports' counters.
    counted: HashMap<(Slot, Way), Sent>,
}

impl Management {
    /// Returns the chart's file.
    pub(super) fn attach(&mut self, client: usize, node: &str) -> Outcome<OwnedFd> {
        let location = self.locate(node, None)?;
        let (_, file) = match &mut self.traffic.chart {
            Some(chart) => chart,
            none => {
                let file = Chart::create()?;
                none.insert((Chart::open(file.as_fd())?, file))
            }
        };
        let file = file.try_clone()?;
        self.members.insert(client, Member { location, slot: None });
        Ok(file)
    }

    /// A client has been given a slot.
    pub fn joined(&mut self, client: usize, slot: Slot) {
        if let Some(member) = self.members.get_mut(&client) {
            member.slot = Some(slot);
            let site = member.location.site;
            self.roce.set_on_adapter(slot.index(), true);
            self.publish(site);
        }
    }

    pub(super) fn detach(&mut self, client: usize) {
        if !self.members.contains_key(&client) {
            return;
        }
        self.settle_traffic();
        let (Some(Member { location, slot: Some(slot) }), Some((chart, _))) =
            (self.members.remove(&client), &self.traffic.chart)
        else {
            return;
        };
        // Its slot may next be that of a process in another subnet, or in none.
        for other in self.members.values().filter_map(|member| member.slot) {
            chart.row(other).set_open(Way::to(slot), []);
            chart.row(slot).set_open(Way::to(other), []);
        }
        for way in self.sites[location.site].groups.iter().filter_map(|&lid| Way::to_group(lid)) {
            chart.row(slot).set_open(way, []);
        }
        self.roce.set_on_adapter(slot.index(), false);
        self.publish(location.site);
    }

    pub(super) fn port_of(&self, slot: Slot) -> Outcome<PortView> {
        let member = self.members.values().find(|member| member.slot == Some(slot));
        let at =
            member.ok_or_else(|| refusal(Errno::NODEV, "the process is on no adapter"))?.location;
        Ok(self.sites[at.site].subnet.port(at.port))
    }

    /// Adds what has been sent to the counters of the ports that it has passed. That must be done
    /// before they are read, and before the ways change.
    pub(super) fn settle_traffic(&mut self) {
        let Ledger { chart: Some((chart, _)), counted } = &mut self.traffic else { return };
        for &Member { location, slot } in self.members.values() {
            let Some(slot) = slot else { continue };
            for (way, sent) in chart.row(slot).sent() {
                let before = counted.insert((slot, way), sent).unwrap_or_default();
                let (packets, bytes) = (
                    sent.packets.wrapping_sub(before.packets),
                    sent.bytes.wrapping_sub(before.bytes),
                );
                if packets != 0 || bytes != 0 {
                    self.sites[location.site].subnet.count(location.port, sent.lid, packets, bytes);
                }
            }
        }
    }

    /// Puts the ways among a subnet's members on the chart, as its tables and ports are now.
    pub(super) fn publish(&mut self, site: usize) {
        let mut slots: BTreeMap<PortId, Vec<Slot>> = BTreeMap::new();
        for member in self.members.values().filter(|member| member.location.site == site) {
            slots.entry(member.location.port).or_default().extend(member.slot);
        }
        let Some((chart, _)) = self.traffic.chart.as_ref().filter(|_| !slots.is_empty()) else {
            return;
        };
        let site = &mut self.sites[site];
        let (subnet, floods) = (&site.subnet, site.subnet.floods());
        let mut groups = subnet.groups();
        groups.extend(floods.then_some(LidPath::FIRST_MULTICAST));
        let ports: Vec<_> = slots.iter().map(|(&id, slots)| (id, subnet.port(id), slots)).collect();

        for (from, view, senders) in &ports {
            let rows = || senders.iter().map(|&slot| chart.row(slot));
            rows().for_each(|row| row.describe(view.lid, view.prefix, floods));
            for (to, view, receivers) in &ports {
                let leads_there =
                    |&bits: &u8| subnet.reach(*from, view.lid + u16::from(bits)) == [*to];
                let open: Vec<_> = (0..1 << view.lmc).filter(leads_there).collect();
                for &receiver in *receivers {
                    rows().for_each(|row| row.set_open(Way::to(receiver), open.iter().copied()));
                }
            }
            // Those that are no more are closed by this.
            for (lid, way) in
                groups.union(&site.groups).filter_map(|&lid| Some((lid, Way::to_group(lid)?)))
            {
                let reached = subnet.reach(*from, lid);
                let receivers = reached.iter().filter_map(|port| slots.get(port)).flatten();
                rows().for_each(|row| row.set_open(way, receivers.clone().map(|slot| slot.0)));
            }
        }
        site.groups = groups;
    }
}
