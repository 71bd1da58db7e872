//! Requests for a port on which a server is about to listen.
//!
//! Programs tell their peer a port between `bind` and `listen`, or close a listener that has served
//! them and open the next while the peer is already connecting again. On hardware, finding the route
//! takes the peer long enough to hide both races. Here it takes no time, so such a request waits a
//! moment before it is rejected.

use std::collections::HashMap;
use std::time::Duration;

use anyverbs_mad::{Address, Belonging, Cm, Origin};

const GRACE: Duration = Duration::from_secs(1);
const MOST: usize = 64;

pub(crate) struct Latecomer {
    port: u16,
    pub address: Address,
    pub origin: Origin,
    pub mad: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Latecomers {
    /// The client that may be about to listen on each port, and until when.
    expected: HashMap<u16, (usize, Duration)>,
    held: Vec<Latecomer>,
}

impl Latecomers {
    pub fn expect(&mut self, now: Duration, client: usize, port: u16) {
        self.expected.insert(port, (client, now + GRACE));
    }

    /// A client that has ended will not listen.
    pub fn dismiss(&mut self, client: usize) {
        self.expected.retain(|_, (server, _)| *server != client);
    }

    /// Keeps a message if it is a request for an expected port, and says whether it did.
    pub fn hold(&mut self, address: Address, origin: Origin, mad: &[u8]) -> bool {
        if self.expected.is_empty() || self.held.len() >= MOST {
            return false;
        }
        let Some(Belonging::Request { to: port, .. }) = Belonging::of(mad) else { return false };
        let expected = self.expected.contains_key(&port);
        self.held.extend(expected.then(|| Latecomer { port, address, origin, mad: mad.into() }));
        expected
    }

    /// Those whose port has a listener now, or is not going to.
    pub fn release(&mut self, now: Duration, cm: &Cm) -> Vec<Latecomer> {
        self.expected.retain(|&port, (_, until)| now < *until && cm.listeners(port) == 0);
        self.held.extract_if(.., |it| !self.expected.contains_key(&it.port)).collect()
    }

    pub fn poll_timeout(&self) -> Option<Duration> {
        self.held.iter().filter_map(|it| Some(self.expected.get(&it.port)?.1)).min()
    }
}
