//! The daemon's event loop, and its answers to clients.

mod channels;
mod membership;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyverbs_control::admin::{MAX_PARTITIONS, PartitionChange};
use anyverbs_control::cm::{self, Action};
use anyverbs_control::stats_page::StatsPage;
use anyverbs_control::{
    Announcer, Connection, Counters, EndpointId, FabricName, Slot, ToClient, ToDaemon, VERSION,
    management,
};
use anyverbs_sys::seqpacket::Socket;
use anyverbs_transport::limits;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;

use crate::client::Client;
use crate::cm::Service;
use crate::management::{Management, Watcher};
use crate::members::{Link, Members};
use crate::pending_acks::AckWatcher;
use crate::ports::SocketGroup;
use crate::qp1::Qp1;
use crate::retry_timer::RetryTimer;
use crate::xrcds::Xrcds;

/// How long the daemon waits for another client after the last has left.
const LINGER: Duration = Duration::from_secs(1);
/// How long the daemon polls for a client's next request before it sleeps. Requests come in bursts, and
/// waking from sleep takes longer than serving one. A longer spin keeps the client's own threads off a
/// core.
const SPIN: Duration = Duration::from_micros(25);
/// The most messages taken from one client before the others are served.
const BUDGET: usize = 64;
/// The budget for a client that has ended: more messages than its socket can hold.
const DRAIN_BUDGET: usize = 4096;

/// When a daemon stops.
#[derive(Clone, Copy, Debug)]
pub enum Until<'a> {
    /// Soon after its last client has left.
    Idle,
    /// When this descriptor becomes readable.
    Readable(BorrowedFd<'a>),
}

/// What a descriptor in the epoll set is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Stop,
    // In this order, so that a process that has ended frees its port before the next asks for it.
    Process(usize),
    Management,
    Client(usize),
    Port(usize),
    Listener,
}

impl Source {
    fn encode(self) -> EventData {
        let (kind, key) = match self {
            Self::Stop => (0, 0),
            Self::Listener => (1, 0),
            Self::Client(key) => (2, key),
            Self::Process(key) => (3, key),
            Self::Port(key) => (4, key),
            Self::Management => (5, 0),
        };
        EventData::new_u64((key as u64) << 8 | kind)
    }

    fn decode(data: EventData) -> Self {
        let key = (data.u64() >> 8) as usize;
        match data.u64() as u8 {
            0 => Self::Stop,
            1 => Self::Listener,
            2 => Self::Client(key),
            3 => Self::Process(key),
            5 => Self::Management,
            _ => Self::Port(key),
        }
    }
}

/// The daemon of one fabric.
pub struct Daemon {
    fabric: FabricName,
    epoll: OwnedFd,
    /// A descriptor that is closed at the limit, so that waiting clients can be accepted and
    /// disconnected.
    spare: Option<OwnedFd>,
    stats_file: Rc<OwnedFd>,
    counters: Counters,
    clients: Slab<Client>,
    members: Members,
    max_queued_fds: usize,
    /// Runs while a message or a channel waits to be sent.
    retry_timer: RetryTimer,
    xrcds: Xrcds,
    ack_watcher: AckWatcher,
    ports: Slab<SocketGroup>,
    service: Service,
    qp1: Qp1,
    management: Management,
    epoch: Instant,
    /// Until then, ports that no process uses stay open for the connection manager's last messages.
    grace: Option<Duration>,
}

impl Daemon {
    /// Serves the clients that connect to `listener`.
    pub fn run(listener: BorrowedFd<'_>, until: Until<'_>) -> io::Result<()> {
        let stats_file = StatsPage::create()?;
        let counters = Counters::new(StatsPage::open(stats_file.as_fd())?.into(), Slot::DAEMON, 0);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let fabric = FabricName::of_listener(listener)?;
        let mut service = Service::new(Announcer::new(fabric.clone()));
        let watcher = Watcher(epoll.try_clone()?, Source::Management.encode());
        let mut daemon = Self {
            fabric,
            epoll,
            management: Management::new(watcher, counters.clone(), service.cm.mad_layer()),
            spare: Some(stats_file.try_clone()?),
            qp1: Qp1::new(counters.clone()),
            counters,
            stats_file: Rc::new(stats_file),
            clients: Slab::new(),
            members: Members::default(),
            max_queued_fds: channels::max_queued_fds(),
            retry_timer: RetryTimer::default(),
            xrcds: Xrcds::default(),
            ack_watcher: AckWatcher::default(),
            ports: Slab::new(),
            service,
            epoch: Instant::now(),
            grace: None,
        };
        // Edge-triggered, so that running out of descriptors does not become a busy loop.
        daemon.watch(listener, Source::Listener, EventFlags::IN | EventFlags::ET)?;
        if let Until::Readable(stop) = until {
            daemon.watch(stop, Source::Stop, EventFlags::IN)?;
        }

        let (mut events, mut last_busy) = (Vec::with_capacity(1024), Instant::now());
        let mut spin_until = Duration::ZERO;
        loop {
            let idle = daemon.clients.is_empty()
                && !daemon.management.is_held()
                && matches!(until, Until::Idle);
            let timeout = idle.then(|| LINGER.saturating_sub(last_busy.elapsed()));
            if timeout == Some(Duration::ZERO) {
                return Ok(());
            }
            let now = daemon.epoch.elapsed();
            let due = [
                daemon.service.poll_timeout(),
                daemon.management.poll_timeout(),
                daemon.qp1.deferred_reqs.poll_timeout(),
                daemon.ack_watcher.poll_timeout(),
                daemon.retry_timer.poll_timeout(),
                daemon.grace,
            ]
            .into_iter()
            .flatten()
            .map(|due| due.saturating_sub(now));
            let timeout = due.chain(timeout).min();
            let spins = now < spin_until && timeout != Some(Duration::ZERO);
            let timeout = if spins { Some(Duration::ZERO) } else { timeout };
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            rustix::io::retry_on_intr(|| {
                epoll::wait(&daemon.epoll, spare_capacity(&mut events), timeout.as_ref())
            })?;
            if events.is_empty() && spins {
                std::thread::yield_now();
                continue;
            }
            events.sort_by_key(|event| Source::decode(event.data));
            for event in events.drain(..) {
                match Source::decode(event.data) {
                    Source::Stop => return Ok(()),
                    Source::Listener => daemon.accept(listener),
                    Source::Client(key) => {
                        daemon.serve(key, BUDGET);
                        spin_until = daemon.epoch.elapsed() + SPIN;
                    }
                    Source::Process(key) => {
                        // Drain the socket first: the process's last message may be a MAD send that asked
                        // for no reply.
                        daemon.serve(key, DRAIN_BUDGET);
                        daemon.remove_client(key);
                    }
                    Source::Management => daemon.management.on_ready(),
                    Source::Port(key) => daemon.receive(key),
                }
                daemon.progress();
                if !idle || !daemon.clients.is_empty() {
                    last_busy = Instant::now();
                }
            }
            let now = daemon.epoch.elapsed();
            daemon.ack_watcher.handle_timeout(now, &daemon.ports, &daemon.counters);
            daemon.service.handle_timeout(now);
            daemon.progress();
            daemon.retry_sends(now);
            if daemon.grace.is_some() {
                daemon.close_unused_ports();
            }
        }
    }

    fn watch(&self, fd: impl AsFd, source: Source, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, source.encode(), flags)?)
    }

    fn accept(&mut self, listener: BorrowedFd<'_>) {
        loop {
            let socket = match Socket::accept(listener) {
                Ok(socket) => socket,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => break,
            };
            if let Ok(connection) = Connection::among(socket, self.fabric.users()) {
                self.add_client(connection);
            }
        }
        // There is no descriptor for the clients that still wait. Disconnect them, so that they do not
        // hang.
        self.spare = None;
        while Socket::accept(listener).is_ok() {}
        self.spare = self.epoll.try_clone().ok();
    }

    fn add_client(&mut self, connection: Connection) {
        if self.watch(&connection, Source::Client(self.clients.vacant_key()), CLIENT_EVENTS).is_ok()
        {
            self.clients.insert(Client::new(connection));
        }
    }

    fn serve(&mut self, key: usize, budget: usize) {
        for _ in 0..budget {
            let Some(client) = self.clients.get_mut(key) else { return };
            client.send_queued();
            if let Some(slot) = client.slot {
                self.make_pending_links(slot);
            }
            let client = &self.clients[key];
            // Read no more requests from a client until it has read its answers.
            if client.is_backlogged() {
                return;
            }
            let valid = match client.connection.try_receive() {
                Ok((message, fds)) => self.answer(key, message, fds),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => false,
            };
            if !valid {
                return self.remove_client(key);
            }
        }
        // More messages may be waiting. This makes epoll report the client again.
        let _ = epoll::modify(
            &self.epoll,
            &self.clients[key].connection,
            Source::Client(key).encode(),
            CLIENT_EVENTS,
        );
    }

    /// Serves the clients that something waits for, when the retry timer expires, and keeps that timer
    /// running for as long as there are any.
    fn retry_sends(&mut self, now: Duration) {
        if self.retry_timer.expire(now) {
            for key in self.waiting_clients().collect::<Vec<_>>() {
                if let Some(client) = self.clients.get_mut(key) {
                    client.outbox.resume();
                    self.serve(key, BUDGET);
                }
            }
            self.progress();
        }
        if self.waiting_clients().next().is_some() {
            self.retry_timer.start(now);
        } else {
            self.retry_timer.reset();
        }
    }

    fn waiting_clients(&self) -> impl Iterator<Item = usize> {
        let with_messages = self.clients.iter().filter(|(_, client)| !client.outbox.is_empty());
        let with_links = self.members.by_slot.values().filter(|it| !it.pending_links.is_empty());
        with_messages.map(|(key, _)| key).chain(with_links.map(|member| member.client))
    }

    /// Returns false if the message is not one that this client could send now.
    fn answer(&mut self, key: usize, message: ToDaemon, mut fds: Vec<OwnedFd>) -> bool {
        let client = &mut self.clients[key];
        match (message, client.handshake_done, client.slot) {
            (ToDaemon::Hello(version), false, _) => {
                client.handshake_done = version == VERSION;
                client.send(ToClient::Hello(VERSION), vec![self.stats_file.clone()]);
                if let Some(process) = client.open_process() {
                    let source = Source::Process(key).encode();
                    return epoll::add(&self.epoll, process, source, EventFlags::IN).is_ok();
                }
            }
            (ToDaemon::Adopt, ..) => {
                let Some(socket) = fds.pop() else { return false };
                self.add_client(Connection::adopted(socket.into()));
            }
            (ToDaemon::Join { identity, addresses }, true, None)
                if addresses.len() <= limits::GIDS =>
            {
                let Some(doorbell) = fds.pop() else { return false };
                match self.join(key, identity, addresses, doorbell) {
                    Ok((slot, sockets)) => {
                        let client = &mut self.clients[key];
                        let is_visible = client.connection.peer_pid().is_some();
                        client.send(ToClient::Partitions(self.qp1.partitions.clone()), Vec::new());
                        client.send(ToClient::Joined { slot, is_visible }, sockets);
                    }
                    Err(refusal) => {
                        self.close_unused_ports();
                        self.clients[key].send(ToClient::Refused(refusal), Vec::new());
                    }
                }
            }
            (ToDaemon::Link(own, peer), true, Some(slot)) => {
                if !self.request_link(Link { own: EndpointId::new(slot, own), peer }) {
                    self.clients[key].send(ToClient::Gone(peer.slot()), Vec::new());
                }
            }
            (ToDaemon::Unlink(peer), true, Some(slot)) => {
                self.unlink(slot, peer);
                self.unlink(peer, slot);
            }
            (ToDaemon::Cm(request), true, _) => self.call_cm(key, request),
            (ToDaemon::Manage(request), true, slot) => self.manage((key, slot), request, fds),
            (ToDaemon::Xrcd(number, request), true, Some(slot)) => {
                let outcome = self.xrcds.call(slot, request, fds.pop());
                client.send(ToClient::Xrcd(number, outcome), Vec::new());
            }
            (ToDaemon::WatchAcks, true, Some(slot)) => {
                self.ack_watcher.watch(self.epoch.elapsed(), slot)
            }
            (ToDaemon::Capture, true, _) => {
                if let Some(file) = fds.pop() {
                    self.qp1.captures.add(key, file.into());
                }
            }
            (ToDaemon::ListMembers, true, None) => {
                let members = self.members.by_slot.iter().map(|(&slot, it)| (slot, it.identity));
                client.send(ToClient::Members(members.collect()), Vec::new());
                client.send(ToClient::Partitions(self.qp1.partitions.clone()), Vec::new());
            }
            (ToDaemon::Admin(slot, command), true, None) => {
                let may_queue = self.may_queue_fds();
                let member = self.members.by_slot.get(&slot).map(|it| &mut self.clients[it.client]);
                if let Some(member) = member
                    && member.is_responsive()
                    && (may_queue || member.outbox.has_room_for(fds.len()))
                {
                    member.send(ToClient::Admin(command), fds.into_iter().map(Rc::new).collect());
                }
            }
            (ToDaemon::ChangePartitions(change), true, None) => self.change_partitions(change),
            _ => return false,
        }
        true
    }

    fn call_cm(&mut self, key: usize, request: cm::Request) {
        let now = self.epoch.elapsed();
        let (closed, binds) = match request {
            cm::Request::On(id, Action::Destroy) => (self.service.port_served_by(key, id), false),
            _ => (None, matches!(request, cm::Request::On(_, Action::Bind(_)))),
        };
        let (reply, fd) = self.service.call(now, key, request);
        let port = reply.view.as_ref().and_then(|(_, view)| Some(view.info.source?.port()));
        if let Some(port) = port {
            self.qp1.captures.on_bound(key, port);
        }
        if let Some(port) = closed.or(port.filter(|_| binds)) {
            self.qp1.deferred_reqs.expect(now, key, port);
        }
        // The call's events must be queued by the time that it returns.
        self.progress();
        self.clients[key].send(ToClient::Cm(reply.into()), fd.into_iter().map(Rc::new).collect());
    }

    fn change_partitions(&mut self, change: PartitionChange) {
        let partitions = &mut self.qp1.partitions;
        match change {
            PartitionChange::Add(partition)
                if partitions.len() < MAX_PARTITIONS && !partitions.contains(&partition) =>
            {
                partitions.push(partition)
            }
            PartitionChange::Add(_) => return,
            PartitionChange::Remove(which) => {
                partitions.retain(|&partition| which.is_some_and(|which| which != partition))
            }
        }
        for member in self.members.by_slot.values() {
            self.clients[member.client].send(ToClient::Partitions(partitions.clone()), Vec::new());
        }
    }

    fn manage(
        &mut self,
        client: (usize, Option<Slot>),
        request: management::Request,
        fds: Vec<OwnedFd>,
    ) {
        if !matches!(request, management::Request::Send(_)) {
            // The MADs that the client has sent before this call must leave first.
            self.progress();
        }
        let (now, roce) = (self.epoch.elapsed(), self.service.cm.mad_layer());
        if let Some((reply, fd)) = self.management.call(now, client, request, fds, roce) {
            // The call must have taken effect by the time that it returns.
            self.progress();
            let fds = fd.into_iter().map(Rc::new).collect();
            self.clients[client.0].send(ToClient::Managed(reply.into()), fds);
        }
    }

    fn receive(&mut self, key: usize) {
        if let Some(group) = self.ports.get(key) {
            self.qp1.receive(self.epoch.elapsed(), &mut self.service.cm, group);
        }
    }

    /// Sends the queued MADs, and delivers the queued events.
    fn progress(&mut self) {
        let now = self.epoch.elapsed();
        self.qp1.transmit(now, &mut self.service.cm, &self.ports);
        while self.management.serve_roce(self.service.cm.mad_layer()) {
            self.qp1.transmit(now, &mut self.service.cm, &self.ports);
        }
        self.service.queue_events();
        for (key, event) in self.management.run(now) {
            if let Some(client) = self.clients.get_mut(key).filter(|it| !it.is_backlogged()) {
                client.send(ToClient::Port(event), Vec::new());
            }
        }
    }
}

const CLIENT_EVENTS: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::ET);
