//! Management: the virtual InfiniBand subnet, programs' MAD agents, and the RoCE port's own.

mod files;
mod roce;
mod sites;
mod traffic;

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyverbs_control::management::{self, Answer, Refusal, Request};
use anyverbs_control::{Counters, Slot};
use anyverbs_mad::subnet::{PortEvent, PortId};
use anyverbs_mad::{AgentId, MadLayer};
use foldhash::HashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use slab::Slab;

use crate::cm::refusal;
use crate::qp1::discard;
use files::File;
use roce::Roce;
use sites::Site;
use traffic::Member;

type Outcome<T> = Result<T, Refusal>;

/// A port of a subnet, which is named by its position among the sites.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Location {
    site: usize,
    port: PortId,
}

/// The daemon's epoll set, and the mark that makes it call [`Management::on_ready`].
pub(crate) struct Watcher(pub OwnedFd, pub EventData);

impl Watcher {
    /// Reports once that a descriptor is ready.
    fn watch(&self, fd: impl std::os::fd::AsFd, flags: EventFlags) -> std::io::Result<()> {
        let flags = flags | EventFlags::ONESHOT;
        let modified = epoll::modify(&self.0, &fd, self.1, flags);
        Ok(modified.or_else(|_| epoll::add(&self.0, &fd, self.1, flags))?)
    }
}

pub(crate) struct Management {
    watcher: Watcher,
    counters: Counters,
    roce: Roce,
    /// The subnet in force, and those that have ended but still have programs on them.
    sites: Slab<Site>,
    current: Option<usize>,
    /// By client.
    files: HashMap<usize, File>,
    /// The client and the number of each agent, by its port (none for RoCE) and its ID there.
    agents: HashMap<(Option<Location>, AgentId), (usize, u8)>,
    /// The files that have something to write, and room for it as far as is known.
    unflushed: Vec<usize>,
    /// The clients that are devices on an adapter.
    members: HashMap<usize, Member>,
    traffic: traffic::Ledger,
    lingering: anyverbs_sys::events::Lingering,
}

impl Management {
    /// `roce` is the RoCE port's layer, here and in each call.
    pub fn new(watcher: Watcher, counters: Counters, roce: &mut MadLayer) -> Self {
        let (sites, current, files, agents, unflushed, members, traffic, lingering) =
            Default::default();
        let roce = Roce::new(roce, counters.board.clone());
        Self {
            watcher,
            counters,
            roce,
            sites,
            current,
            files,
            agents,
            unflushed,
            members,
            traffic,
            lingering,
        }
    }

    /// Carries out a client's call, and returns its reply if it has one.
    pub fn call(
        &mut self,
        now: Duration,
        (client, slot): (usize, Option<Slot>),
        request: Request,
        fds: Vec<OwnedFd>,
        roce: &mut MadLayer,
    ) -> Option<(Outcome<Answer>, Option<OwnedFd>)> {
        if !matches!(request, Request::Send(_)) {
            self.settle_traffic();
        }
        let mut carried = None;
        let mut carry = |fd| {
            carried = Some(fd);
            Answer::Done
        };
        let done = |()| Answer::Done;
        let outcome = match request {
            Request::Send(letter) => self.send(now, client, letter, fds, roce)?.map(done),
            Request::Load => self.load(fds).map(done),
            Request::Unload => self.unload().map(done),
            Request::Show { drawing } => {
                self.show(drawing).and_then(|text| Ok(carry(management::parcel(text.as_bytes())?)))
            }
            Request::Cable(node, port, plugged) => self.set_cable(&node, port, plugged).map(done),
            Request::Hold(node) => self.hold(&node, fds).map(Answer::Settling),
            Request::Describe(node) => self
                .locate(&node, None)
                .map(|at| Answer::Node(self.sites[at.site].subnet.node(at.port.node))),
            Request::PortOf(slot) => self.port_of(slot).map(Answer::Port),
            Request::RoceCounters => Ok(Answer::Counters(self.roce.counters().clone().into())),
            Request::Attach(node) if slot.is_none() => self.attach(client, &node).map(carry),
            Request::Attach(_) => Err(refusal(Errno::INVAL, "the process has joined already")),
            Request::Open(place) => self.open(client, place).map(carry),
            Request::Register(number, what) => self.register(client, number, what, roce).map(done),
            Request::Unregister(number) => self.unregister(client, number, roce).map(done),
        };
        Some((outcome, carried))
    }

    /// Forgets a client that has ended.
    pub fn dismiss(&mut self, client: usize, roce: &mut MadLayer) {
        self.detach(client);
        self.close(client, roce);
        self.drop_ended_sites();
    }

    /// Something that was watched is ready: a file has room, or a process has ended.
    pub fn on_ready(&mut self) {
        self.unflushed.extend(self.files.keys());
        self.release_holds();
    }

    /// Moves the subnets' MADs, and returns the port events that clients are to be told.
    pub fn run(&mut self, now: Duration) -> Vec<(usize, PortEvent)> {
        let mut told = Vec::new();
        for site in 0..self.sites.capacity() {
            let Some(Site { subnet, .. }) = self.sites.get_mut(site) else { continue };
            subnet.handle_timeout(now);
            subnet.run(now, |dropped| self.counters.dropped(discard(dropped)));
            while let Some((port, event)) = subnet.poll_port_event() {
                let there = |member: &Member| member.is_on(Location { site, port });
                let clients = self.members.iter().filter(|(_, member)| there(member));
                told.extend(clients.map(|(&client, _)| (client, event)));
            }
            // Before the subnet manager hears that its Set is done.
            if subnet.take_rerouted() {
                self.publish(site);
            }
            while let Some((port, agent, event)) = self.sites[site].subnet.poll_event() {
                self.deliver(Some(Location { site, port }), agent, event);
            }
        }
        self.flush();
        told
    }

    /// Answers for the RoCE port's counters, and passes on what has come for programs' agents.
    /// Returns whether that has given the port something to send.
    pub fn serve_roce(&mut self, roce: &mut MadLayer) -> bool {
        let before = roce.unfinished_sends();
        self.roce.serve(roce);
        while let Some((agent, event)) = roce.poll_event() {
            self.deliver(None, agent, event);
        }
        roce.unfinished_sends() > before
    }

    /// When to call [`Self::run`].
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.sites.iter().filter_map(|(_, site)| site.subnet.poll_timeout()).min()
    }
}
