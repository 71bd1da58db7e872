//! A process's sockets and its connection to the daemon, as a script can watch and break them.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyverbs_control::{NetAddress, Slot, ToDaemon};
use anyverbs_device::engine::endpoint::EndpointParts;
use anyverbs_device::engine::platform::{Network, NetworkPort, Platform};
use anyverbs_sys::fork::PrivateFd;
use anyverbs_sys::udp::{Batch, IpFields, MAX_RUN, MAX_SEGMENTS, Run};
use rustix::io::Errno;

#[derive(Default)]
pub struct Os {
    pub is_daemon_full: bool,
    /// What the daemon has taken.
    pub told: Vec<ToDaemon>,
    pub cannot_map: bool,
    pub send_error: Option<Errno>,
    /// A run of several packets gives `EIO`.
    pub cannot_segment: bool,
    /// A call sends no more than its first run.
    pub sends_singly: bool,
    /// Each call to send, whether it has failed or not, with its number of packets.
    pub sends: Vec<(IpFields, usize)>,
    /// What the packets that arrive have in their IP header.
    pub arriving: IpFields,
    /// The groups that have a listener.
    pub groups: Vec<SocketAddr>,
    /// The packets that have been sent to any group, and those that wait at any group's listener, each with
    /// its source.
    pub to_groups: VecDeque<(SocketAddr, Vec<u8>)>,
    pub from_groups: VecDeque<(SocketAddr, Vec<u8>)>,
    /// The listener of the host's own address is closed.
    pub is_closed: bool,
    /// No other process can map this one's memory.
    pub has_private_memory: bool,
    /// For how long the program's threads have been taken off their cores. The clock stands still meanwhile.
    pub slept: Duration,
}

struct Kernel(Arc<dyn Platform>, Arc<Mutex<Os>>);

struct Sockets {
    inner: Box<dyn Network>,
    os: Arc<Mutex<Os>>,
    packet: Vec<u8>,
    /// Those that have come with new addresses. The first address has none.
    descriptors: Vec<Arc<PrivateFd>>,
}

pub fn wrap(parts: EndpointParts, os: &Arc<Mutex<Os>>) -> EndpointParts {
    let (packet, descriptors) = Default::default();
    let sockets = Sockets { inner: parts.port.network, os: os.clone(), packet, descriptors };
    EndpointParts {
        platform: Arc::new(Kernel(parts.platform, os.clone())),
        port: NetworkPort { network: Box::new(sockets), ..parts.port },
        ..parts
    }
}

impl Platform for Kernel {
    fn now(&self) -> Duration {
        self.0.now()
    }

    fn current_cpu(&self) -> u32 {
        self.0.current_cpu()
    }

    fn tell_daemon(&self, message: &ToDaemon) -> bool {
        let os = &mut *self.1.lock().unwrap();
        let is_taken = !os.is_daemon_full && self.0.tell_daemon(message);
        os.told.extend(is_taken.then(|| message.clone()));
        is_taken
    }

    fn is_private_memory(&self, _: u64) -> bool {
        self.1.lock().unwrap().has_private_memory
    }

    fn sleep(&self, time: Duration) {
        self.1.lock().unwrap().slept += time;
    }
}

impl Network for Sockets {
    fn receive_buffer(&self) -> usize {
        self.inner.receive_buffer()
    }

    fn sender(&self, address: usize, peer: Slot) -> (usize, SocketAddr) {
        self.inner.sender(address, peer)
    }

    fn send(
        &mut self,
        sender: usize,
        dest: SocketAddr,
        ip_fields: IpFields,
        bytes: &[u8],
        runs: &[Run],
    ) -> io::Result<usize> {
        let os = &mut *self.os.lock().unwrap();
        let packets = |run: &Run| run.length.div_ceil(run.segment);
        let fits = |run: &Run| packets(run) <= MAX_SEGMENTS && run.length <= MAX_RUN;
        assert!(runs.iter().all(fits), "Linux refuses such a run");
        assert!(runs.len() <= MAX_SEGMENTS, "the sender has room for no more runs");
        os.sends.push((ip_fields, runs.iter().map(packets).sum()));
        if let Some(errno) = os.send_error {
            return Err(errno.into());
        }
        let most = if os.sends_singly { 1 } else { runs.len() };
        let takes = |run: &&Run| !os.cannot_segment || run.length == run.segment;
        match runs.iter().take_while(takes).take(most).count() {
            0 => Err(Errno::IO.into()),
            _ if dest.ip().is_multicast() => {
                let (source, run) = (self.inner.sender(0, Slot::DAEMON).1, runs[0]);
                let packets = bytes[..run.length].chunks(run.segment);
                os.to_groups.extend(packets.map(|it| (source, it.into())));
                Ok(1)
            }
            count => self.inner.send(sender, dest, ip_fields, bytes, &runs[..count]),
        }
    }

    fn receive(&mut self, listener: usize) -> Option<Batch<'_>> {
        let os = &mut *self.os.lock().unwrap();
        if listener == 0 {
            let mut batch = self.inner.receive(0)?;
            batch.ip_fields = os.arriving;
            return Some(batch);
        }
        let source;
        (source, self.packet) = os.from_groups.pop_front()?;
        Some(Batch::new(source, os.arriving, &self.packet, self.packet.len()))
    }

    fn set_address(&mut self, _: usize, _: NetAddress, listener: OwnedFd) -> io::Result<()> {
        PrivateFd::copy_of(listener.as_fd()).map(|it| self.descriptors.push(it.into()))
    }

    fn descriptors(&self) -> &[Arc<PrivateFd>] {
        &self.descriptors
    }

    fn join(&mut self, group: SocketAddr, _: u32) -> io::Result<()> {
        self.os.lock().unwrap().groups.push(group);
        Ok(())
    }

    fn close(&mut self, listener: usize) {
        let os = &mut *self.os.lock().unwrap();
        match listener {
            0 => os.is_closed = true,
            _ => drop(os.groups.remove(listener - 1)),
        }
    }
}
