//! A daemon that makes channels and reports deaths, each after a delay.

use std::cmp::Ordering;
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyverbs_control::PendingAck;
use anyverbs_device::engine::links::peer::ChannelEnd;
use anyverbs_sys::channel::{self, End};
use anyverbs_sys::stats_page::StatsPage;

use super::platform::{Request, Signal, slot_of};
use crate::world::{World, host_of};

/// What the daemon tells a process of a peer.
pub enum Notice {
    Linked(usize, io::Result<Box<ChannelEnd>>),
    Gone(usize),
}

#[derive(Default)]
struct Member {
    doorbell: Signal,
    linked: BTreeSet<usize>,
    notices: VecDeque<Notice>,
    has_left: bool,
}

pub struct Daemon {
    stats_page: Arc<StatsPage>,
    members: Vec<Member>,
    connection: Sender<(usize, Request)>,
    requests: Receiver<(usize, Request)>,
    /// The request that is served next, and when.
    next: Option<(Duration, usize, Request)>,
}

impl Daemon {
    pub fn new(hosts: usize) -> Self {
        let (connection, requests) = mpsc::channel();
        Self {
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

    pub fn doorbell(&self, host: usize) -> Signal {
        self.members[host].doorbell.clone()
    }

    /// What a process has yet to read.
    pub fn notices(&mut self, host: usize) -> &mut VecDeque<Notice> {
        &mut self.members[host].notices
    }

    /// Maps the end that `own` has of its channel to `peer`.
    pub fn open_channel(&self, file: &OwnedFd, [own, peer]: [usize; 2]) -> ChannelEnd {
        let end = match own.cmp(&peer) {
            Ordering::Less => End::First,
            Ordering::Equal => End::Both,
            Ordering::Greater => End::Second,
        };
        let lanes = channel::open(file.as_fd(), end).unwrap();
        ChannelEnd { lanes, waker: Box::new(self.doorbell(peer)), pid: None }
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
            Request::Link(peer) if self.members[peer].has_left => {
                self.notices(host).push_back(Notice::Gone(peer));
            }
            Request::Link(peer) if self.members[host].linked.contains(&peer) => {}
            Request::Link(peer) => self.link(world, host, peer),
            Request::Unlink(peer) => self.unlink(host, peer),
            Request::Leave => {
                self.members[host].has_left = true;
                self.send_pending_acks(world, host);
                (0..self.members.len()).for_each(|peer| self.unlink(host, peer));
            }
        }
    }

    fn link(&mut self, world: &mut World, a: usize, b: usize) {
        let file = channel::create().unwrap();
        for path @ [own, peer] in [[a, b], [b, a]] {
            let end = if !world.fault_model.is_fault_free() && world.one_in(30) {
                world.count_fault(path, "channels that fail to map");
                Err(io::ErrorKind::OutOfMemory.into())
            } else {
                Ok(self.open_channel(&file, path).into())
            };
            self.members[own].linked.insert(peer);
            self.notices(own).push_back(Notice::Linked(peer, end));
        }
    }

    fn unlink(&mut self, a: usize, b: usize) {
        for [own, peer] in [[a, b], [b, a]] {
            if self.members[own].linked.remove(&peer) {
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
