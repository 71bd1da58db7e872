//! The RDS service: what a kernel would own for the whole host. The service has the ports, and one
//! connection to each peer that all processes share. It is one thread, and a client of the daemon.

mod calls;
mod counters;
mod cuts;
mod delays;
mod host;
mod ib;
mod link;
mod local;
mod memory;
mod network;
mod report;
mod sockets;
mod tcp;
mod timer;

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyverbs_control::{Announcer, FabricName};
use anyverbs_device::{Config, Policies, Spinner};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;
use strum::VariantArray;

use self::calls::Client;
use self::cuts::CutState;
use self::delays::Delays;
use self::host::Host;
pub use self::ib::RINGS;
use self::link::{Key, Link, RETRY_DELAY, sooner};
use self::network::Network;
use self::timer::Timer;
use crate::Result;
use crate::error::{of_device, os};

/// How long the service stays after its last client, for the next client and for messages in flight.
const LINGER: Duration = Duration::from_secs(1);

/// The kind of a watched descriptor. An epoll event's data has the kind in its top byte, above an index.
#[derive(Clone, Copy, Debug, VariantArray)]
enum Source {
    Timer,
    Listener,
    Client,
    Socket,
    Stream,
    Cm,
    /// The index has the UDP socket's position in its upper half, and the network's in its lower.
    Packets,
    Completions,
    Streams,
    Daemon,
}

impl Source {
    const INDEX: u64 = u64::MAX >> 8;

    fn watch(
        self,
        epoll: BorrowedFd<'_>,
        fd: impl AsFd,
        index: u64,
        flags: EventFlags,
    ) -> io::Result<()> {
        Ok(epoll::add(epoll, fd, EventData::new_u64((self as u64) << 56 | index), flags)?)
    }
}

struct Service {
    epoll: OwnedFd,
    timer: Timer,
    announcer: Announcer,
    /// The fabric, and the `anyverbs` command to start its daemon with.
    config: Config,
    clients: HashMap<u32, Client>,
    last_process: u32,
    host: Host,
    /// The sockets whose notices wait for room.
    backlogged: HashSet<u64>,
    links: Slab<Link>,
    keys: HashMap<Key, usize>,
    networks: Vec<Rc<Network>>,
    generation: u32,
    delays: Delays,
    cut_state: CutState,
    spinner: Spinner,
}

/// Serves the clients that connect to `listener`, and returns after `LINGER` without any.
pub fn serve(listener: BorrowedFd<'_>, program: Option<PathBuf>) -> Result<()> {
    let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(os)?;
    Source::Listener.watch(epoll.as_fd(), listener, 0, EventFlags::IN | EventFlags::ET)?;
    let timer = Timer::new().map_err(os)?;
    Source::Timer.watch(epoll.as_fd(), &timer, 0, EventFlags::IN | EventFlags::ET)?;
    let (clients, host, backlogged, links, keys, networks) = Default::default();
    let generation = (anyverbs_sys::random() as u32).max(1);
    let fabric = FabricName::of_listener(listener)?;
    let mut service = Service {
        epoll,
        timer,
        announcer: Announcer::new(fabric.clone()),
        config: Config { fabric, program, ..Config::default() },
        clients,
        last_process: 0,
        host,
        backlogged,
        links,
        keys,
        networks,
        generation,
        delays: Delays::default(),
        cut_state: CutState::default(),
        spinner: Spinner::new(Policies::default()),
    };
    let (mut events, mut last_busy) = (Vec::with_capacity(64), Instant::now());
    let mut has_waited = false;
    loop {
        let idle = service.clients.is_empty() && service.host.sockets.is_empty();
        if idle && last_busy.elapsed() >= LINGER {
            return Ok(());
        }
        // A program that has just been woken may have replied already, and a delayed ACK can then travel with
        // that. Every second turn waits in any case, since that runs the devices' timers.
        has_waited = !(has_waited && service.is_on_network() && look(&service.epoll, &mut events)?);
        if has_waited {
            service.wait(&mut events, idle.then(|| last_busy + LINGER))?;
        }
        let mut now = service.on_events(listener, &mut events)?;
        last_busy = if idle { last_busy } else { now };
        service.process_dirty(now);
        service.advance_delays(now);
        service.advance_links(now);
        // A program that is woken may take our core. So what has come meanwhile is taken in first, and one
        // wake-up serves for both.
        if !service.host.dirty.is_empty()
            && service.is_on_network()
            && look(&service.epoll, &mut events)?
        {
            now = service.on_events(listener, &mut events)?;
            service.advance_links(now);
        }
        service.process_dirty(now);
    }
}

/// Takes the events that are ready now, and says whether there are any.
fn look(epoll: &OwnedFd, events: &mut Vec<epoll::Event>) -> Result<bool> {
    take_events(epoll, events, Some(&Timespec::default()))
}

fn take_events(
    epoll: &OwnedFd,
    events: &mut Vec<epoll::Event>,
    timeout: Option<&Timespec>,
) -> Result<bool> {
    match epoll::wait(epoll, rustix::buffer::spare_capacity(events), timeout) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(!events.is_empty()),
        Err(errno) => Err(os(errno)),
    }
}

impl Service {
    fn wait(&mut self, events: &mut Vec<epoll::Event>, exit_at: Option<Instant>) -> Result<()> {
        let mut devices = None;
        for network in &self.networks {
            let device = &network.adapter.device;
            let timeout = device.poll_timeout().map_err(of_device)?;
            if timeout == Some(Duration::ZERO) {
                device.drive(None).map_err(of_device)?;
            }
            devices = sooner(devices, timeout);
        }
        let now = Instant::now();
        let own = [
            exit_at,
            self.delays.poll_timeout(),
            devices.map(|timeout| now + timeout),
            (!self.host.dirty.is_empty()).then_some(now),
            (!self.backlogged.is_empty()).then(|| now + RETRY_DELAY),
        ];
        let deadline = self.links.iter().map(|(_, link)| link.due).chain(own).flatten().min();
        self.backlogged.drain().for_each(|id| self.host.mark_dirty(id));
        if let Some(deadline) = deadline.filter(|&it| it > now) {
            self.timer.arm(deadline, now).map_err(os)?;
        }
        if deadline.is_some_and(|it| it <= now) {
            look(&self.epoll, events)?;
        } else if !(self.is_on_network() && self.spin(events)?) {
            take_events(&self.epoll, events, None)?;
        }
        Ok(())
    }

    /// Between two programs of this host, messages do not pass through the service.
    fn is_on_network(&self) -> bool {
        !self.networks.is_empty()
    }

    /// Looks for events for a moment, as the device's thread does for packets, and says whether any came.
    fn spin(&mut self, events: &mut Vec<epoll::Event>) -> Result<bool> {
        let look = || Some(look(&self.epoll, events)).filter(|it| !matches!(it, Ok(false)));
        self.spinner.spin(look).unwrap_or(Ok(false))
    }

    /// Handles the events, and returns the time at which it began.
    fn on_events(
        &mut self,
        listener: BorrowedFd<'_>,
        events: &mut Vec<epoll::Event>,
    ) -> Result<Instant> {
        let now = Instant::now();
        events.drain(..).try_for_each(|event| self.on_event(listener, event.data.u64(), now))?;
        Ok(now)
    }

    fn on_event(&mut self, listener: BorrowedFd<'_>, data: u64, now: Instant) -> Result<()> {
        let index = data & Source::INDEX;
        let network = || self.networks[index as u32 as usize].clone();
        match Source::VARIANTS[(data >> 56) as usize] {
            Source::Timer => {}
            Source::Listener => self.on_listener(listener),
            Source::Client => self.on_client(index as u32, now),
            Source::Socket => self.close_if_abandoned(index, now),
            Source::Stream => {
                if let Some(link) = self.links.get_mut(index as usize) {
                    link.due = Some(now);
                }
            }
            Source::Cm => self.on_cm_event(&network(), now)?,
            Source::Packets => self.on_packets(&network(), (index >> 32) as usize, now)?,
            Source::Completions => self.on_completions(&network(), now),
            Source::Streams => self.on_streams(&network(), now),
            Source::Daemon => self.on_daemon(now),
        }
        Ok(())
    }

    fn process_dirty(&mut self, now: Instant) {
        while let Some(id) = self.host.dirty.pop() {
            self.process_socket(id, now);
        }
    }

    fn advance_links(&mut self, now: Instant) {
        for (index, link) in
            self.links.iter_mut().filter(|(_, link)| link.due.is_some_and(|due| due <= now))
        {
            link.advance(index, &mut self.host, self.epoll.as_fd(), now);
            for sender in link.senders_to_warn(now).iter().filter_map(|it| self.clients.get(it)) {
                sender.warn_unreachable(link.key.peer);
            }
        }
    }

    /// The index of a link, which is made if need be.
    fn link(&mut self, key: Key, network: Option<&Rc<Network>>, now: Instant) -> usize {
        let make = || {
            let mut link = Link::new(key, network.cloned(), self.generation, now);
            link.set_cut(self.cut_state.is_cut(key), &mut self.host, now);
            self.links.insert(link)
        };
        *self.keys.entry(key).or_insert_with(make)
    }
}
