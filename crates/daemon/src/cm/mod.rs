//! The connection manager's interface to programs: event channels, their events, and the ownership of
//! ids.

mod actions;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyverbs_control::cm::{
    Answer, ChannelId, Event, EventBody, Refusal, Reply, Request, Resolution, View,
};
use anyverbs_control::devices::InterfaceState;
use anyverbs_control::injection::Losses;
use anyverbs_control::{Announcement, Announcer, NetAddress};
use anyverbs_mad::{Cm, EventKind, Id, IdOption, Origin, QpState, Refused, Transmit};
use anyverbs_sys::event_socket::Lingering;
use anyverbs_sys::events::EventQueue;
use rustix::io::Errno;
use slab::Slab;

use crate::late_events::LateEvents;
use crate::neighbours::AddressQueries;

struct Channel {
    client: usize,
    network: Vec<NetAddress>,
    /// The interfaces of its devices, which may have no address at times.
    interfaces: BTreeSet<u32>,
    events: EventQueue<Event>,
}

impl Channel {
    /// Takes out the events that `unwanted` picks. Returns the oldest, if no others are left.
    fn withdraw(&self, unwanted: impl FnMut(&Event) -> bool) -> Option<Event> {
        self.events.remove(unwanted).pop_front().filter(|_| self.events.is_empty())
    }
}

/// The program's token for an id or a membership, with its event count.
#[derive(Default)]
struct UserData {
    token: u64,
    /// The events that the program has taken. librdmacm waits until as many are acknowledged.
    taken: u32,
    /// The id's next step after a resolution fails until that has queued its event.
    resolves_asynchronously: bool,
}

impl UserData {
    fn new(token: u64) -> Self {
        Self { token, ..Self::default() }
    }

    fn end(self, withdrawn: Option<Event>) -> Answer {
        Answer::Ended(self.taken, withdrawn.map(|event| Event { token: self.token, ..event }))
    }
}

pub(crate) struct Service {
    pub cm: Cm,
    /// An id's owner is the position of its channel.
    channels: Slab<Channel>,
    /// The ids that programs have been given.
    user_data: HashMap<Id, UserData>,
    memberships: Slab<(Id, UserData)>,
    announcer: Announcer,
    listeners: HashMap<Id, Announcement>,
    queries: AddressQueries,
    lingering: Lingering,
    pub late_events: LateEvents,
}

type Outcome<T> = Result<T, Refusal>;

pub(crate) fn refusal(errno: Errno, message: &str) -> Refusal {
    Refusal { errno: errno.raw_os_error(), message: message.into() }
}

/// Whether an event is removed or migrated with `id`: the id's own events, and a listener's connect
/// requests that have not been taken.
fn concerns(event: &Event, id: Id) -> bool {
    event.id == id
        || matches!(event.body, EventBody::Cm(EventKind::ConnectRequest { listener, .. }) if listener == id)
}

fn resolve(cm: &mut Cm, id: Id, resolution: Resolution) -> Result<(), Refused> {
    let Resolution { source, dest, mtu, hop_limit } = resolution;
    cm.resolve_address(id, source, dest, mtu)?;
    cm.set_option(id, IdOption::HopLimit(hop_limit))
}

impl Service {
    pub fn new(announcer: Announcer) -> Self {
        let random = anyverbs_sys::random;
        let cm =
            Cm::new(0x02 << 56 | random() >> 8, u128::from(random()) << 64 | u128::from(random()));
        Self {
            cm,
            channels: Slab::new(),
            user_data: HashMap::new(),
            memberships: Slab::new(),
            announcer,
            listeners: HashMap::new(),
            queries: AddressQueries::default(),
            lingering: Lingering::default(),
            late_events: LateEvents::default(),
        }
    }

    pub fn poll_timeout(&self) -> Option<Duration> {
        [self.cm.poll_timeout(), self.queries.poll_timeout()].into_iter().flatten().min()
    }

    pub fn handle_timeout(&mut self, now: Duration) {
        self.cm.handle_timeout(now);
        for (id, resolution) in self.queries.finish(now) {
            let ended = self.cm.end_address_query(id);
            let errno =
                match resolution.map(|it| ended.and_then(|()| resolve(&mut self.cm, id, it))) {
                    Some(Ok(())) => continue,
                    Some(Err(refused)) => refused.errno(),
                    None => Errno::TIMEDOUT.raw_os_error(),
                };
            if let Ok(info) = self.cm.query(id) {
                let event = Event { id, token: 0, body: EventBody::AddressError(errno) };
                self.post(now, info.owner as usize, event);
            }
        }
    }

    /// Whether a channel's process is on the network at this address.
    pub fn uses(&self, address: NetAddress) -> bool {
        self.channels.iter().any(|(_, channel)| channel.network.contains(&address))
    }

    /// Lets the listeners on an interface take requests at the addresses that it has now.
    pub fn follow(&mut self, interface: &InterfaceState) {
        let is_on_it = |address: &NetAddress| address.interface == interface.index;
        for (key, channel) in self.channels.iter_mut() {
            if channel.interfaces.contains(&interface.index) {
                channel.network.retain(|address| !is_on_it(address));
                channel.network.extend(interface.net_addresses());
                let network = Vec::from_iter(channel.network.iter().map(|address| address.ip));
                self.cm
                    .ids_of(key as u64)
                    .into_iter()
                    .for_each(|id| self.cm.set_network(id, &network));
            }
        }
    }

    /// Tells the ids that have `ip` as their source that it is gone.
    pub fn on_address_removed(&mut self, now: Duration, ip: IpAddr) {
        // librdmacm has no place for an id's events before it has accepted.
        let accepted = self.user_data.iter().filter(|(_, data)| data.token != 0);
        for id in Vec::from_iter(accepted.map(|(&id, _)| id)) {
            if let Ok(info) = self.cm.query(id)
                && info.source.is_some_and(|source| source.ip().to_canonical() == ip)
            {
                let event = Event { id, token: 0, body: EventBody::AddressChanged };
                self.post(now, info.owner as usize, event);
            }
        }
    }

    /// The port of a client's id, if that is a listener which has had a request.
    pub fn port_served_by(&self, client: usize, id: Id) -> Option<u16> {
        self.channel_of(client, id).ok()?;
        let info = self.cm.query(id).ok().filter(|info| info.dest.is_none())?;
        info.source.filter(|_| self.user_data[&id].taken > 0).map(|source| source.port())
    }

    /// The communication ID of the connection that has sent a MAD, and the client that still has its id.
    pub fn sender_of(&self, transmit: &Transmit) -> Option<(u32, Option<usize>)> {
        let (connection, owner) = self.cm.sender_of(transmit)?;
        Some((connection, owner.and_then(|key| Some(self.channels.get(key as usize)?.client))))
    }

    /// Carries out a client's call.
    pub fn call(
        &mut self,
        now: Duration,
        client: usize,
        request: Request,
    ) -> (Reply, Option<OwnedFd>) {
        let (mut subject, mut fd) = (None, None);
        let outcome = match request {
            Request::Open(network) => self.open(client, network).map(|(number, reader)| {
                fd = Some(reader);
                Answer::Number(number)
            }),
            Request::Close(channel) => self.own(client, channel).map(|key| {
                let writer = self.close(now, key).events.into_writer();
                self.lingering.keep(writer);
                Answer::Number(0)
            }),
            Request::NextEvent(channel) => self.own(client, channel).map(|key| {
                let event = self.next_event(key);
                subject = event.as_ref().map(|event| event.id);
                Answer::Event(event)
            }),
            Request::Create(channel, token, space, qp_type) => {
                self.own(client, channel).and_then(|key| {
                    let id = *subject.insert(self.cm.create(key as u64, space, qp_type)?);
                    self.user_data.insert(id, UserData::new(token));
                    Ok(Answer::Number(id.0))
                })
            }
            Request::On(id, action) => self.channel_of(client, id).and_then(|key| {
                subject = Some(id);
                self.act(now, client, key, id, action)
            }),
            Request::Listeners(port, None) => Ok(Answer::Number(self.cm.listeners(port) as u32)),
            Request::Listeners(port, Some(ip)) => {
                Ok(Answer::Number(self.cm.listens_at((ip, port).into(), Origin::Local).into()))
            }
            Request::Leave(number) => self.leave(client, number),
        };
        let view = subject.and_then(|id| Some((id, self.view(id)?)));
        (Reply { outcome, view, losses: Losses::default() }, fd)
    }

    fn view(&self, id: Id) -> Option<View> {
        let qp = [QpState::Init, QpState::Rtr, QpState::Rts]
            .map(|state| self.cm.qp_attributes(id, state).ok());
        Some(View { info: self.cm.query(id).ok()?, qp })
    }

    fn own(&self, client: usize, channel: ChannelId) -> Outcome<usize> {
        let key = channel.0 as usize;
        let owned = self.channels.get(key).is_some_and(|channel| channel.client == client);
        if owned { Ok(key) } else { Err(refusal(Errno::NOENT, "there is no such channel")) }
    }

    fn channel_of(&self, client: usize, id: Id) -> Outcome<usize> {
        let info = self.cm.query(id).ok().filter(|_| self.user_data.contains_key(&id));
        info.and_then(|info| self.own(client, ChannelId(info.owner as u32)).ok())
            .ok_or_else(|| Refused::UnknownId.into())
    }

    fn open(&mut self, client: usize, network: Vec<NetAddress>) -> Outcome<(u32, OwnedFd)> {
        let exhausted =
            |_| refusal(Errno::NFILE, "the daemon has no descriptor left for a channel");
        let events = EventQueue::for_another_process().map_err(exhausted)?;
        let reader = events.as_fd().try_clone_to_owned().map_err(exhausted)?;
        let interfaces = network.iter().map(|address| address.interface).collect();
        Ok((self.channels.insert(Channel { client, network, interfaces, events }) as u32, reader))
    }

    fn close(&mut self, now: Duration, key: usize) -> Channel {
        for id in self.cm.ids_of(key as u64) {
            self.forget(id);
        }
        self.cm.destroy_owner(now, key as u64);
        // Queue the remaining events now, so that none reaches the next channel with this key.
        self.queue_events(now);
        self.late_events.transfer(key, None, |_| true);
        self.channels.remove(key)
    }

    /// Closes the channels of a client that has ended.
    pub fn remove_client(&mut self, now: Duration, client: usize) {
        let keys: Vec<_> = self
            .channels
            .iter()
            .filter(|(_, channel)| channel.client == client)
            .map(|(key, _)| key)
            .collect();
        keys.into_iter().for_each(|key| drop(self.close(now, key)));
        self.late_events.remove_client(client);
    }

    /// Drops an id's memberships, address query and announcement, and returns its user data.
    fn forget(&mut self, id: Id) -> UserData {
        self.memberships.retain(|_, (member, _)| *member != id);
        self.queries.cancel(id);
        self.listeners.remove(&id);
        self.user_data.remove(&id).unwrap_or_default()
    }

    /// Queues an event on a channel: now, or under `--chaos` later.
    fn post(&mut self, now: Duration, key: usize, event: Event) {
        if let Some(channel) = self.channels.get(key)
            && let Some(event) = self.late_events.hold(now, (channel.client, key), event)
        {
            channel.events.push(event);
        }
    }

    /// Moves the protocol's events to their channels, and the late ones whose time has come.
    pub fn queue_events(&mut self, now: Duration) {
        while let Some(anyverbs_mad::Event { id, owner, kind }) = self.cm.poll_event() {
            self.post(now, owner as usize, Event { id, token: 0, body: EventBody::Cm(kind) });
        }
        while let Some((key, event)) = self.late_events.take(now) {
            self.channels[key].events.push(event);
        }
    }

    fn next_event(&mut self, key: usize) -> Option<Event> {
        loop {
            let event = self.channels[key].events.pop(|event| event)?;
            let data = match event.body {
                EventBody::Joined(_, number) => {
                    self.memberships.get_mut(number as usize).map(|(_, data)| data)
                }
                EventBody::Cm(EventKind::ConnectRequest { listener, .. })
                    if self.cm.dequeue_request(event.id).is_ok() =>
                {
                    self.user_data.insert(event.id, UserData::default());
                    self.user_data.get_mut(&listener)
                }
                _ => self.user_data.get_mut(&event.id),
            };
            if let Some(data) = data {
                data.taken = data.taken.wrapping_add(1);
                return Some(Event { token: data.token, ..event });
            }
        }
    }
}
