//! Connections by this end's ID, and by what the peer calls them.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use super::{Connection, Envelope, Name};
use crate::format::CommId;
use crate::random::Random;
use crate::{Address, Dropped, Origin};

/// A name holds for one peer only. GUIDs and QP numbers are no secret, and a stranger must not
/// end a connection by naming them.
type Claim = (Origin, Address, Name);

struct Entry {
    connection: Connection,
    request: Option<Claim>,
    qp: Option<Claim>,
}

#[derive(Default)]
pub(super) struct Table {
    entries: HashMap<CommId, Box<Entry>>,
    claims: HashMap<Claim, CommId>,
}

impl Table {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn unused_id(&self, random: &mut Random) -> CommId {
        loop {
            let id = CommId(random.u32());
            if id != CommId::NONE && !self.entries.contains_key(&id) {
                return id;
            }
        }
    }

    pub fn insert(&mut self, id: CommId, connection: Connection) {
        self.entries.insert(id, Box::new(Entry { connection, request: None, qp: None }));
    }

    pub fn remove(&mut self, id: CommId) {
        self.release_names(id);
        self.entries.remove(&id);
    }

    /// The connection that a message is addressed to, if it came from that connection's peer.
    pub fn addressed(&self, envelope: Envelope, id: CommId) -> Result<&Connection, Dropped> {
        (self.entries.get(&id).map(|entry| &entry.connection))
            .filter(|connection| connection.address == envelope.address)
            .ok_or(Dropped::UnknownConnection)
    }

    /// The same, for a message that must also carry the peer's ID.
    pub fn between(
        &self,
        envelope: Envelope,
        id: CommId,
        sender: CommId,
    ) -> Result<&Connection, Dropped> {
        let connection = self.addressed(envelope, id)?;
        (connection.remote == sender).then_some(connection).ok_or(Dropped::UnknownConnection)
    }

    pub fn holder(&self, envelope: Envelope, name: Name) -> Option<CommId> {
        self.claims.get(&(envelope.origin, envelope.address, name)).copied()
    }

    /// Takes a name that has no holder.
    pub fn claim(&mut self, id: CommId, envelope: Envelope, name: Name) {
        let claim = (envelope.origin, envelope.address, name);
        self.claims.insert(claim, id);
        let entry = self.entry(id);
        match name {
            Name::Request(_) | Name::Lookup(_) => entry.request = Some(claim),
            Name::Qp { .. } => entry.qp = Some(claim),
        }
    }

    /// Whether the peer began it, and so may repeat its request.
    pub fn is_passive(&self, id: CommId) -> bool {
        self.entries[&id].request.is_some()
    }

    pub fn release_qp(&mut self, id: CommId) {
        if let Some(claim) = self.entry(id).qp.take() {
            self.claims.remove(&claim);
        }
    }

    pub fn release_names(&mut self, id: CommId) {
        self.release_qp(id);
        if let Some(claim) = self.entry(id).request.take() {
            self.claims.remove(&claim);
        }
    }

    fn entry(&mut self, id: CommId) -> &mut Entry {
        self.entries.get_mut(&id).expect("an ID from a peer is looked up before it is used")
    }
}

impl Index<CommId> for Table {
    type Output = Connection;

    fn index(&self, id: CommId) -> &Connection {
        &self.entries[&id].connection
    }
}

impl IndexMut<CommId> for Table {
    fn index_mut(&mut self, id: CommId) -> &mut Connection {
        &mut self.entry(id).connection
    }
}
