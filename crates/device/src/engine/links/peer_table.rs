//! The endpoints that we have channels to, by id, and the active set among them.

use anyverbs_control::{EndpointId, Slot};
use anyverbs_transport::limits;

use crate::engine::links::peer::Peer;

pub(super) struct PeerTable {
    /// The active peers come first.
    #[expect(clippy::vec_box, reason = "a peer is large, and changes its place with its activity")]
    peers: Vec<Box<Peer>>,
    active: usize,
    /// For each endpoint, one more than its place in `peers`, or 0.
    places: Box<[u16; EndpointId::COUNT]>,
}

impl PeerTable {
    pub fn new() -> Self {
        Self { peers: Vec::new(), active: 0, places: Box::new([0; _]) }
    }

    /// That of an endpoint without a channel wraps to a place beyond any.
    #[inline(always)]
    fn place(&self, id: EndpointId) -> usize {
        usize::from(self.places[id.position()]).wrapping_sub(1)
    }

    #[inline(always)]
    pub fn get(&self, id: EndpointId) -> Option<&Peer> {
        self.peers.get(self.place(id)).map(Box::as_ref)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: EndpointId) -> Option<&mut Peer> {
        let place = self.place(id);
        self.peers.get_mut(place).map(Box::as_mut)
    }

    pub fn of_process(&self, slot: Slot) -> impl Iterator<Item = &Peer> {
        (0..limits::ENDPOINTS as u8).filter_map(move |index| self.get(EndpointId::new(slot, index)))
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.peers.iter_mut().map(Box::as_mut)
    }

    #[inline(always)]
    pub fn active(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.peers[..self.active].iter_mut().map(Box::as_mut)
    }

    /// The active peer at a place, counted from 0.
    #[inline(always)]
    pub fn active_at(&mut self, place: usize) -> Option<&mut Peer> {
        if place < self.active { self.peers.get_mut(place).map(Box::as_mut) } else { None }
    }

    pub fn find_inactive(&self, wanted: impl Fn(&Peer) -> bool) -> Option<EndpointId> {
        self.peers[self.active..].iter().find(|peer| wanted(peer)).map(|peer| peer.id())
    }

    /// Adds a peer, which is not active yet.
    pub fn insert(&mut self, peer: Peer) {
        self.places[peer.id().position()] = self.peers.len() as u16 + 1;
        self.peers.push(Box::new(peer));
    }

    pub fn remove(&mut self, unwanted: impl Fn(EndpointId) -> bool) {
        while let Some(mut place) = self.peers.iter().position(|peer| unwanted(peer.id())) {
            if place < self.active {
                place = self.set_inactive(place);
            }
            self.swap(place, self.peers.len() - 1);
            if let Some(peer) = self.peers.pop() {
                self.places[peer.id().position()] = 0;
            }
        }
    }

    /// The peer must be in the table, and not active.
    pub fn set_active(&mut self, id: EndpointId) {
        self.swap(self.place(id), self.active);
        self.active += 1;
    }

    /// Takes the peers for which `leaves` returns true out of the active set, as long as more than `min` are
    /// in that.
    pub fn deactivate(&mut self, min: usize, mut leaves: impl FnMut(&mut Peer) -> bool) {
        for place in (0..self.active).rev() {
            if self.active > min && leaves(&mut self.peers[place]) {
                self.set_inactive(place);
            }
        }
    }

    /// Returns the peer's new place.
    fn set_inactive(&mut self, place: usize) -> usize {
        self.active -= 1;
        self.swap(place, self.active);
        self.active
    }

    fn swap(&mut self, a: usize, b: usize) {
        self.peers.swap(a, b);
        for place in [a, b] {
            self.places[self.peers[place].id().position()] = place as u16 + 1;
        }
    }
}
