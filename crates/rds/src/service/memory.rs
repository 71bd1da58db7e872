//! The memory of the processes that use RDMA: what they have registered, and their local ranges.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyverbs_sys::address_space::AddressSpace;
use anyverbs_sys::memory::Region;
use anyverbs_wire::limits;
use rustix::io::Errno;

use super::network::Network;
use crate::error::of_device;
use crate::protocol::message::Message;
use crate::{Error, Result};

const UNKNOWN: Error = Error::new(Errno::INVAL, "the cookie is not one of this socket's");

struct Registration {
    key: u32,
    socket: u64,
    region: Region,
    once: bool,
    /// The network whose device serves the memory to other hosts.
    network: Option<Rc<Network>>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.network.as_ref().inspect(|network| network.adapter.deregister(self.key));
    }
}

#[derive(Default)]
pub struct Memory {
    /// By the number of the process.
    pub spaces: HashMap<u32, Arc<AddressSpace>>,
    registered: HashMap<u32, Registration>,
}

impl Memory {
    /// Returns the key.
    pub fn register(
        &mut self,
        socket: u64,
        region: Region,
        once: bool,
        network: Option<Rc<Network>>,
    ) -> Result<u32> {
        if self.registered.len() == limits::RDS_COOKIES {
            return Err(Error::new(Errno::NOMEM, "the host has its limit of 262,144 cookies"));
        }
        loop {
            let key = match &network {
                Some(network) => network.adapter.register(region.clone()).map_err(of_device)?,
                None => (anyverbs_sys::random() as u32).max(1),
            };
            let registration = Registration {
                key,
                socket,
                region: region.clone(),
                once,
                network: network.clone(),
            };
            if let std::collections::hash_map::Entry::Vacant(free) = self.registered.entry(key) {
                return Ok(free.insert(registration).key);
            }
        }
    }

    pub fn check(&self, socket: u64, key: u32) -> Result<()> {
        self.registered.get(&key).filter(|it| it.socket == socket).map(drop).ok_or(UNKNOWN)
    }

    pub fn free(&mut self, socket: u64, key: u32) -> Result<()> {
        self.check(socket, key).map(|()| drop(self.registered.remove(&key)))
    }

    pub fn free_all(&mut self, socket: u64) {
        self.registered.retain(|_, it| it.socket != socket);
    }

    /// Frees a use-once key, when a datagram for its socket reports an RDMA transfer through it.
    pub fn on_used(&mut self, socket: u64, key: u32) {
        if self.registered.get(&key).is_some_and(|it| it.once && it.socket == socket) {
            self.registered.remove(&key);
        }
    }

    pub fn region(&self, key: u32) -> Option<&Region> {
        self.registered.get(&key).map(|it| &it.region)
    }

    /// Copies the bytes of an RDMA write from the sender's memory.
    pub fn gather(&self, message: &Message, step: usize, into: &mut [u8]) -> Option<()> {
        let space = self.spaces.get(&message.origin?.process)?;
        message
            .ranges(step)
            .try_for_each(|(loan, range)| space.read(loan, 0, into.get_mut(range)?).ok())
    }

    /// Copies the bytes of an RDMA read, or an atomic's old value, into the sender's memory.
    pub fn scatter(&self, message: &Message, step: usize, from: &[u8]) -> Option<()> {
        let space = self.spaces.get(&message.origin?.process)?;
        message
            .ranges(step)
            .try_for_each(|(loan, range)| space.write(loan, 0, from.get(range)?).ok())
    }

    /// Ends the loans of a finished message's local ranges, so that its sender can release the pages.
    pub fn end_loans(&self, message: &Message) {
        for (step, ..) in message.steps() {
            let space = message.origin.and_then(|origin| self.spaces.get(&origin.process));
            space.inspect(|space| message.ranges(step).for_each(|(loan, _)| space.end_loan(loan)));
        }
    }
}
