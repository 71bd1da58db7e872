//! The life of a subnet: made by its first node or from a topology, shown, recabled, and ended.

use std::os::fd::OwnedFd;

use anyverbs_control::management::{self, LONGEST, Refusal};
use anyverbs_mad::subnet::{NameError, Subnet};
use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::{Location, Management, Outcome};
use crate::cm::refusal;

pub(super) struct Site {
    pub subnet: Subnet,
    /// The commands of `anyverbs run --node`, as pidfds. They may use the device only now and then.
    holders: Vec<OwnedFd>,
    /// The groups whose ways are on the chart.
    pub groups: std::collections::BTreeSet<u16>,
}

fn unknown(error: NameError) -> Refusal {
    refusal(Errno::NODEV, &error.to_string())
}

fn has_ended(process: &OwnedFd) -> bool {
    let polled =
        rustix::event::poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default()));
    polled.is_ok_and(|ready| ready > 0)
}

impl Management {
    /// Whether the daemon is needed although it has no client.
    pub fn is_held(&self) -> bool {
        let held = |site: &Site| site.subnet.is_loaded() || !site.holders.is_empty();
        self.current.is_some_and(|current| held(&self.sites[current]))
    }

    fn begin(&mut self, subnet: Subnet) -> usize {
        let site = Site { subnet, holders: Vec::new(), groups: Default::default() };
        *self.current.insert(self.sites.insert(site))
    }

    fn running(&self) -> Outcome<usize> {
        self.current.ok_or_else(|| {
            let message = "the fabric has no InfiniBand nodes; load some with `anyverbs fabric up`, \
                           or start a program with `anyverbs run --node`";
            refusal(Errno::NODEV, message)
        })
    }

    /// A port of an adapter. If there is no subnet, the one with one switch begins.
    pub(super) fn locate(&mut self, node: &str, number: Option<u8>) -> Outcome<Location> {
        let site = self.current.unwrap_or_else(|| self.begin(Subnet::one_switch()));
        let port = self.sites[site].subnet.adapter_port(node, number).map_err(unknown)?;
        Ok(Location { site, port })
    }

    pub(super) fn hold(&mut self, node: &str, mut fds: Vec<OwnedFd>) -> Outcome<bool> {
        let Location { site, port } = self.locate(node, None)?;
        if let Some(process) = fds.pop() {
            self.watcher.watch(&process, EventFlags::IN)?;
            self.sites[site].holders.push(process);
        }
        Ok(self.sites[site].subnet.is_settling(port))
    }

    pub(super) fn release_holds(&mut self) {
        self.sites.iter_mut().for_each(|(_, site)| site.holders.retain(|it| !has_ended(it)));
    }

    fn has_clients(&self, site: usize) -> bool {
        let files = self.files.values().filter_map(|file| file.location);
        files.chain(self.members.values().map(|member| member.location)).any(|at| at.site == site)
    }

    pub(super) fn load(&mut self, fds: Vec<OwnedFd>) -> Outcome<()> {
        let text = management::unwrap_parcel(fds, LONGEST)?;
        let subnet = Subnet::load(&String::from_utf8_lossy(&text))
            .map_err(|error| refusal(Errno::INVAL, &error.to_string()))?;
        self.release_holds();
        if self.is_held() || self.current.is_some_and(|site| self.has_clients(site)) {
            let message = match self.sites[self.running()?].subnet.is_loaded() {
                true => "the fabric has a topology already; end it with `anyverbs fabric down`",
                false => "programs run on the fabric's default switch; end them",
            };
            return Err(refusal(Errno::BUSY, &format!("{message}, or use another --fabric")));
        }
        self.begin(subnet);
        self.drop_ended_sites();
        Ok(())
    }

    pub(super) fn unload(&mut self) -> Outcome<()> {
        let site = self.running()?;
        self.sites[site].subnet.pull_all_cables();
        self.current = None;
        self.drop_ended_sites();
        Ok(())
    }

    pub(super) fn drop_ended_sites(&mut self) {
        for site in 0..self.sites.capacity() {
            if self.sites.contains(site) && self.current != Some(site) && !self.has_clients(site) {
                self.sites.remove(site);
            }
        }
    }

    pub(super) fn show(&self, drawing: bool) -> Outcome<String> {
        let (subnet, mut text) = (&self.sites[self.running()?].subnet, String::new());
        // A string takes all that is written to it.
        let _ = if drawing {
            subnet.write_drawing(&mut text)
        } else {
            subnet.write_topology(&mut text)
        };
        Ok(text)
    }

    pub(super) fn set_cable(&mut self, node: &str, number: u8, plugged: bool) -> Outcome<()> {
        let site = self.running()?;
        let subnet = &mut self.sites[site].subnet;
        subnet.set_cable(subnet.cabled_port(node, number).map_err(unknown)?, plugged);
        Ok(())
    }
}
