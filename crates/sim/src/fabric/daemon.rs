//! A daemon that makes channels and reports deaths, each after a delay.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyverbs_control::stats_page::StatsPage;
use anyverbs_control::{EndpointId, PendingAck};
use anyverbs_device::engine::links::peer::ChannelEnd;
use anyverbs_sys::channel::{self, End};

use super::platform::{Request, Signal, host_in, slot_of};
use crate::world::{World, host_of};

/// What the daemon tells a process of a peer.
pub enum Notice {
    /// For the process's endpoint with this index.
    Linked(u8, EndpointId, io::Result<Box<ChannelEnd>>),
    Gone(usize),
}

#[derive(Default)]
struct Member {
    doorbell: Signal,
    /// Our end and the peer's, of each channel.
    linked: BTreeSet<[EndpointId; 2]>,
    notices: VecDeque<Notice>,
    has_left: bool,
}

pub struct Daemon {
    /// The files of the channels, if they are to be kept.
    pub files: Option<Vec<OwnedFd>>,
    stats_page: Arc<StatsPage>,
    members: Vec<Member>,
    connection: Sender<(usize, Request)>,
    requests: Receiver<(usize, Request)>,
    /// The request that is served next, and when.
    next: Option<(Duration, usize, Request)>,
}

/// Maps one end of a channel.
pub fn open_channel(file: &OwnedFd, end: End, peers_doorbell: &Signal) -> ChannelEnd {
    let lanes = channel::open(file.as_fd(), end).unwrap();
    ChannelEnd { lanes, waker: Arc::new(peers_doorbell.clone()), pid: None }
}

impl Daemon {
    pub fn new(hosts: usize) -> Self {
        let (connection, requests) = mpsc::channel();
        Self {
            files: None,
            stats_page: StatsPage::open(StatsPage::create().unwrap().as_fd()).unwrap().into(),
            members: (0..hosts).map(|_| Member::default()).collect(),
            connection,
            requests,
            next: None,
        }
    }

    pub fn stats_page(&self) -> &Arc<StatsPage> {
        &self.stats_page
    }

    pub fn connect(&self) -> Sender<(usize, Request)> {
        self.connection.clone()
    }

    /// A process has died. Its peers can see that at once, and the daemon learns it after its delay.
    pub fn on_death(&self, host: usize) {
        self.stats_page.mark_dead(slot_of(host).0);
        self.connection.send((host, Request::Leave)).unwrap();
    }

    pub fn doorbell(&self, host: usize) -> Signal {
        self.members[host].doorbell.clone()
    }

    /// What a process has yet to read.
    pub fn notices(&mut self, host: usize) -> &mut VecDeque<Notice> {
        &mut self.members[host].notices
    }

    /// When [`serve`](Self::serve) is due.
    pub fn deadline(&mut self, world: &mut World) -> Option<Duration> {
        if self.next.is_none() {
            let (host, request) = self.requests.try_recv().ok()?;
            self.next = Some((world.now + 2 * world.scheduling_delay(), host, request));
        }
        self.next.map(|(due, ..)| due)
    }

    pub fn serve(&mut self, world: &mut World) {
        let (_, host, request) = self.next.take().unwrap();
        world.trace(format_args!("the daemon serves host {host}: {request:?}"));
        match request {
            Request::Link([_, peer]) if self.members[host_in(peer.slot())].has_left => {
                self.notices(host).push_back(Notice::Gone(host_in(peer.slot())));
            }
            Request::Link(ends) if self.members[host].linked.contains(&ends) => {}
            Request::Link(ends) => self.link(world, ends),
            Request::Unlink(peer) => self.unlink(host, peer),
            Request::Leave => {
                self.members[host].has_left = true;
                self.send_pending_acks(world, host);
                (0..self.members.len()).for_each(|peer| self.unlink(host, peer));
            }
        }
    }

    fn link(&mut self, world: &mut World, [a, b]: [EndpointId; 2]) {
        let file = channel::create().unwrap();
        for (ends, end) in [([a, b], End::First), ([b, a], End::Second)] {
            let path @ [own, peer] = ends.map(|it| host_in(it.slot()));
            let end = if !world.fault_model.is_fault_free() && world.one_in(30) {
                world.count_fault(path, "channels that fail to map");
                Err(io::ErrorKind::OutOfMemory.into())
            } else {
                Ok(open_channel(&file, end, &self.doorbell(peer)).into())
            };
            self.members[own].linked.insert(ends);
            self.notices(own).push_back(Notice::Linked(ends[0].index(), ends[1], end));
        }
        if let Some(files) = &mut self.files {
            files.push(file);
        }
    }

    fn unlink(&mut self, a: usize, b: usize) {
        for [own, peer] in [[a, b], [b, a]] {
            let (linked, slot) = (&mut self.members[own].linked, slot_of(peer));
            let before = linked.len();
            linked.retain(|[_, it]| it.slot() != slot);
            if linked.len() < before {
                self.notices(own).push_back(Notice::Gone(peer));
            }
        }
    }

    fn send_pending_acks(&self, world: &mut World, host: usize) {
        for ack in PendingAck::take(&self.stats_page, slot_of(host), |it| it.grh.is_some()) {
            world.count("ACKs sent for the dead");
            world.send([host, host_of(ack.grh.unwrap().dest.ip())], ack.header, &[]);
        }
    }
}
