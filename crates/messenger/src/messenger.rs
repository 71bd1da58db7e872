//! The messenger, and how long its thread lives.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyverbs::Device;

use crate::counters::Counter;
use crate::driver::Driver;
use crate::link::{Link, Queues};
use crate::{Listener, Options, Stream, handshake};

/// The pools, the shared receive queue and the dispatcher that streams share. Clones share them too.
///
/// Listeners and streams keep it alive. Dropping the last of all these waits until the streams that
/// were dropped have delivered their data, for at most [`Options::linger`].
#[derive(Clone, Debug)]
pub struct Messenger(pub(crate) Arc<Running>);

#[derive(Debug)]
pub(crate) struct Running {
    pub driver: Arc<Driver>,
    pub queues: Queues,
    pub options: Options,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.driver.stop();
        // The messenger's thread gets here if a waker that it has called held the last stream, and
        // cannot join itself.
        if let Some(own) =
            self.thread.take().filter(|it| it.thread().id() != thread::current().id())
        {
            let _ = own.join();
        }
    }
}

impl Messenger {
    /// Starts a messenger. From now on it takes the device's asynchronous events.
    pub fn new(device: &Device, options: &Options) -> io::Result<Self> {
        options.check()?;
        let queues = Queues::new(device, options)?;
        let driver = Arc::new(Driver::new(&queues, options)?);
        let its_driver = driver.clone();
        let thread =
            thread::Builder::new().name("messenger".into()).spawn(move || its_driver.run())?;
        Ok(Self(Arc::new(Running {
            driver,
            queues,
            options: options.clone(),
            thread: Some(thread),
        })))
    }

    /// Listens on an address of this host or a wildcard. Port 0 picks a free one.
    pub fn listen(&self, address: impl ToSocketAddrs) -> io::Result<Listener> {
        first_of(address, |address| {
            Listener::bind(self, address)
                .map_err(|error| with_address("cannot listen on", address, error))
        })
    }

    /// Connects to a listener, or to a Ceph daemon.
    pub fn connect(&self, address: impl ToSocketAddrs) -> io::Result<Stream> {
        let Running { queues, options, .. } = &*self.0;
        first_of(address, |address| {
            let link = handshake::connect(queues, options.setup, address, options.timeout);
            self.clone()
                .adopt(link)
                .map_err(|error| with_address("cannot connect to", address, error))
        })
    }

    /// Turns the outcome of a handshake into a stream, or counts its error.
    pub(crate) fn adopt(self, link: io::Result<Link>) -> io::Result<Stream> {
        let mut dispatcher = self.0.driver.lock();
        let added = link.and_then(|link| Ok(([link.local, link.peer], dispatcher.add(link)?)));
        dispatcher.counters.add(Counter::HandshakeErrors, added.is_err().into());
        drop(dispatcher);
        added.map(|(addresses, key)| Stream::new(self, key, addresses))
    }

    /// The performance counters, under the names that Ceph gives them.
    pub fn counters(&self) -> BTreeMap<&'static str, u64> {
        let mut counters = self.0.driver.lock().counters();
        counters.insert("polling", self.0.driver.is_polling().into());
        counters
    }
}

/// Tries each address until one works, as the standard library's sockets do.
fn first_of<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut last = Err(io::Error::new(io::ErrorKind::InvalidInput, "the name has no address"));
    for address in addresses.to_socket_addrs()? {
        last = attempt(address);
        if last.is_ok() {
            break;
        }
    }
    last
}

pub(crate) fn with_address(what: &str, address: SocketAddr, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{what} {address}: {error}"))
}
