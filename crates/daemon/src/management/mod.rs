//! Management: the virtual InfiniBand subnet, and programs' MAD agents.

mod files;
mod subnets;
mod traffic;

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyverbs_control::management::{Answer, Refusal, Request};
use anyverbs_control::{Counters, Slot, payload};
use anyverbs_mad::subnet::{PortEvent, PortId};
use anyverbs_mad::{AgentId, MadLayer};
use foldhash::HashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use slab::Slab;

use crate::cm::refusal;
use crate::qp1::discard;
use files::File;
use subnets::SubnetState;
use traffic::Member;

type Outcome<T> = Result<T, Refusal>;

/// A port, with the key of its subnet in `Management::subnets`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Location {
    subnet_key: usize,
    port: PortId,
}

/// The daemon's epoll set, and the event data that makes the daemon call [`Management::on_ready`].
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
    /// The current subnet, and those that have ended but still have programs on them.
    subnets: Slab<SubnetState>,
    current: Option<usize>,
    /// The MAD files, by client.
    files: HashMap<usize, File>,
    /// The client and the number of each agent, by its port (none for RoCE) and its ID there.
    agents: HashMap<(Option<Location>, AgentId), (usize, u8)>,
    /// The files that have something to write, and room for it as far as is known.
    with_output: Vec<usize>,
    /// The clients that are devices on an adapter.
    members: HashMap<usize, Member>,
    traffic: traffic::TrafficAccounting,
    lingering: anyverbs_sys::event_socket::Lingering,
}

impl Management {
    pub fn new(watcher: Watcher, counters: Counters) -> Self {
        let (subnets, current, files, agents, with_output, members, traffic, lingering) =
            Default::default();
        Self {
            watcher,
            counters,
            subnets,
            current,
            files,
            agents,
            with_output,
            members,
            traffic,
            lingering,
        }
    }

    /// Carries out a client's call, and returns its reply if it has one. `roce` is the RoCE ports' layer.
    pub fn call(
        &mut self,
        now: Duration,
        (client, slot): (usize, Option<Slot>),
        request: Request,
        fds: Vec<OwnedFd>,
        roce: &mut MadLayer,
    ) -> Option<(Outcome<Answer>, Option<OwnedFd>)> {
        if !matches!(request, Request::Send(_)) {
            self.update_port_counters();
        }
        let mut carried = None;
        let mut carry = |fd| {
            carried = Some(fd);
            Answer::Done
        };
        let done = |()| Answer::Done;
        let outcome = match request {
            Request::Send(request) => self.send(now, client, request, fds, roce)?.map(done),
            Request::Load => self.load(fds).map(done),
            Request::Unload => self.unload().map(done),
            Request::Show { drawing } => {
                self.show(drawing).and_then(|text| Ok(carry(payload::create(text.as_bytes())?)))
            }
            Request::Cable(node, port, plugged) => self.set_cable(&node, port, plugged).map(done),
            Request::Hold(node) => self.hold(&node, fds).map(Answer::Settling),
            Request::Describe(node) => self
                .locate(&node, None)
                .map(|at| Answer::Node(self.subnets[at.subnet_key].subnet.node(at.port.node))),
            Request::PortOf(slot, number) => self.port_of(slot, number).map(Answer::Port),
            Request::Attach(node) if slot.is_none() => self.attach(client, &node).map(carry),
            Request::Attach(_) => Err(refusal(Errno::INVAL, "the process has joined already")),
            Request::Open(place) => self.open(client, place).map(carry),
            Request::Register(number, what) => self.register(client, number, what, roce).map(done),
            Request::Unregister(number) => self.unregister(client, number, roce).map(done),
        };
        Some((outcome, carried))
    }

    /// Forgets a client that has ended.
    pub fn remove_client(&mut self, client: usize, roce: &mut MadLayer) {
        self.detach(client);
        self.close(client, roce);
        self.drop_ended_subnets();
    }

    /// Something that was watched is ready: a file has room, or a process has ended.
    pub fn on_ready(&mut self) {
        self.with_output.extend(self.files.keys());
        self.release_holds();
    }

    /// Moves the subnets' MADs, and returns the port events that clients are to be told, each with its
    /// port's number.
    pub fn run(&mut self, now: Duration) -> Vec<(usize, u8, PortEvent)> {
        let mut port_events = Vec::new();
        for subnet_key in 0..self.subnets.capacity() {
            let Some(SubnetState { subnet, .. }) = self.subnets.get_mut(subnet_key) else {
                continue;
            };
            subnet.handle_timeout(now);
            subnet.run(now, |dropped| self.counters.dropped(discard(dropped)));
            while let Some((port, event)) = subnet.poll_port_event() {
                let there = |member: &Member| member.is_on(Location { subnet_key, port });
                let clients = self.members.iter().filter(|(_, member)| there(member));
                port_events.extend(clients.map(|(&client, _)| (client, port.number, event)));
            }
            // Publish the new routes before the subnet manager gets the response to its Set.
            if subnet.take_rerouted() {
                self.publish(subnet_key);
            }
            while let Some((port, agent, event)) = self.subnets[subnet_key].subnet.poll_event() {
                self.deliver(Some(Location { subnet_key, port }), agent, event);
            }
        }
        self.send_queued();
        port_events
    }

    /// Delivers the events of programs' agents on the RoCE ports.
    pub fn deliver_roce(&mut self, roce: &mut MadLayer) {
        while let Some((agent, event)) = roce.poll_event() {
            self.deliver(None, agent, event);
        }
    }

    /// When to call [`Self::run`].
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.subnets.iter().filter_map(|(_, state)| state.subnet.poll_timeout()).min()
    }
}
