//! Objects by id.

use std::marker::PhantomData;

use anyverbs_control::{EndpointId, Slot};
use anyverbs_transport::{PdId, limits};
use anyverbs_wire::Qpn;

use crate::error::Error;

pub trait Id: Copy {
    const NOUN: &str;
    const LIMIT: u32;
    fn new(key: usize) -> Self;
    fn key(self) -> usize;
}

macro_rules! id {
    ($name:ident, $noun:literal, $limit:expr) => {
        impl Id for $name {
            const NOUN: &str = $noun;
            const LIMIT: u32 = $limit;

            #[inline(always)]
            fn new(key: usize) -> Self {
                Self(key as u32)
            }

            #[inline(always)]
            fn key(self) -> usize {
                self.0 as usize
            }
        }
    };
    (pub $name:ident, $noun:literal, $limit:expr) => {
        #[doc = concat!("Names a ", $noun, ".")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name(pub u32);
        id!($name, $noun, $limit);
    };
}

id!(PdId, "protection domain", limits::OBJECTS);
id!(pub ContextId, "device context", limits::OBJECTS);
id!(pub CqId, "completion queue", limits::OBJECTS);
id!(pub SrqId, "shared receive queue", limits::OBJECTS);
id!(pub QpId, "queue pair", limits::QPS);

impl QpId {
    /// An endpoint's ids have its index from this bit on.
    const ENDPOINT_SHIFT: u32 = 16;

    pub(crate) fn first_of(endpoint: EndpointId) -> Self {
        Self(u32::from(endpoint.index()) << Self::ENDPOINT_SHIFT)
    }

    #[inline(always)]
    pub(crate) fn endpoint_index(self) -> u8 {
        (self.0 >> Self::ENDPOINT_SHIFT) as u8
    }
}

/// Not inlined, or the usual path of a lookup would prepare the error.
#[cold]
#[inline(never)]
fn unknown<I: Id>() -> Error {
    Error::Unknown(I::NOUN)
}

/// Objects, under ids that the table gives out.
pub struct Table<I, T> {
    /// Unlike a slab's entry, an `Option` of a box needs no tag beside it, which the data path would have to read.
    objects: Vec<Option<T>>,
    /// The positions without an object. The last is the next to be used.
    vacant: Vec<usize>,
    first: I,
}

impl<I: Id, T> Default for Table<I, T> {
    fn default() -> Self {
        Self::starting_at(I::new(0))
    }
}

impl<I: Id, T> Table<I, T> {
    pub fn starting_at(first: I) -> Self {
        Self { objects: Vec::new(), vacant: Vec::new(), first }
    }

    /// An id below the first wraps to a position beyond any object.
    #[inline(always)]
    fn position(&self, id: I) -> usize {
        (id.key() as u32).wrapping_sub(self.first.key() as u32) as usize
    }

    /// The id that the next object will get.
    pub fn next_id(&self) -> I {
        I::new(self.first.key() + self.vacant.last().copied().unwrap_or(self.objects.len()))
    }

    /// Adds an object, for which [`check_room`](Self::check_room) has found room.
    pub fn insert(&mut self, object: T) -> I {
        let id = self.next_id();
        match self.vacant.pop() {
            Some(position) => self.objects[position] = Some(object),
            None => self.objects.push(Some(object)),
        }
        // Removing an object must need no memory.
        self.vacant.reserve(self.objects.capacity() - self.vacant.len());
        id
    }

    #[inline(always)]
    pub fn find(&self, id: I) -> Option<&T> {
        self.objects.get(self.position(id))?.as_ref()
    }

    #[inline(always)]
    pub fn find_mut(&mut self, id: I) -> Option<&mut T> {
        self.at(self.position(id))
    }

    /// The object whose id is so much above the first.
    #[inline(always)]
    pub fn at(&mut self, position: usize) -> Option<&mut T> {
        self.objects.get_mut(position)?.as_mut()
    }

    #[inline(always)]
    pub fn get(&mut self, id: I) -> Result<&mut T, Error> {
        match self.find_mut(id) {
            Some(object) => Ok(object),
            None => Err(unknown::<I>()),
        }
    }

    pub fn remove(&mut self, id: I) -> Result<T, Error> {
        let position = self.position(id);
        let object = self.objects.get_mut(position).and_then(Option::take);
        object.inspect(|_| self.vacant.push(position)).ok_or(Error::Unknown(I::NOUN))
    }

    /// Removes an object that no other uses.
    pub fn remove_unused(&mut self, id: I, users: impl Fn(&T) -> &Users) -> Result<T, Error> {
        if users(self.get(id)?).0 > 0 { Err(Error::Busy(I::NOUN)) } else { self.remove(id) }
    }

    pub(crate) fn len(&self) -> usize {
        self.objects.len() - self.vacant.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        (self.first.key()..)
            .zip(&self.objects)
            .filter_map(|(key, it)| Some((I::new(key), it.as_ref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (I, &mut T)> {
        (self.first.key()..)
            .zip(&mut self.objects)
            .filter_map(|(key, it)| Some((I::new(key), it.as_mut()?)))
    }

    /// Refuses one more object past the limit, which may have been lowered to `max`, or if there is
    /// no memory for it and the `bytes` that it owns.
    pub fn check_room(&self, max: u32, bytes: usize) -> Result<(), Error> {
        Error::check_room(I::NOUN, self.len(), max.min(I::LIMIT))?;
        Error::check_growth::<(usize, Option<T>)>(self.len(), self.objects.capacity(), bytes)
    }

    pub fn ids_where(&self, wanted: impl Fn(&T) -> bool) -> Vec<I> {
        self.iter().filter(|(_, object)| wanted(object)).map(|(id, _)| id).collect()
    }
}

/// One endpoint's share of the objects whose ids a [`Table`] of the whole device has given out.
pub struct SparseTable<I, T>(Vec<Option<Box<T>>>, PhantomData<I>);

impl<I, T> Default for SparseTable<I, T> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<I: Id, T> SparseTable<I, T> {
    /// Refuses the next id if there is no memory for it.
    pub fn check_room(&self) -> Result<(), Error> {
        Error::check_growth::<Box<T>>(self.0.len(), self.0.capacity(), size_of::<T>())
    }

    pub fn insert(&mut self, id: I, object: T) {
        self.0.resize_with(self.0.len().max(id.key() + 1), || None);
        self.0[id.key()] = Some(Box::new(object));
    }

    #[inline(always)]
    pub fn find(&self, id: I) -> Option<&T> {
        self.0.get(id.key())?.as_deref()
    }

    #[inline(always)]
    pub fn find_mut(&mut self, id: I) -> Option<&mut T> {
        self.0.get_mut(id.key())?.as_deref_mut()
    }

    #[inline(always)]
    pub fn get(&mut self, id: I) -> Result<&mut T, Error> {
        match self.find_mut(id) {
            Some(object) => Ok(object),
            None => Err(unknown::<I>()),
        }
    }

    pub fn take(&mut self, id: I) -> Option<T> {
        self.0.get_mut(id.key())?.take().map(|object| *object)
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        self.0.iter().enumerate().filter_map(|(key, it)| Some((I::new(key), it.as_deref()?)))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flatten().map(Box::as_mut)
    }
}

/// How many other objects refer to one.
#[derive(Debug, Default)]
pub struct Users(u32);

impl Users {
    pub fn get(&self) -> u32 {
        self.0
    }

    pub(crate) fn add(&mut self) {
        self.0 += 1;
    }

    pub(crate) fn remove(&mut self) {
        self.0 = self.0.saturating_sub(1);
    }
}

impl SrqId {
    /// The number by which XRC requests name the SRQ. Like a QP's, it has its process in the top byte.
    pub(crate) fn number(self, slot: Slot) -> u32 {
        slot.qp(self.0 as u16 + 1).get()
    }

    pub(crate) fn from_number(number: u32) -> Self {
        Self(u32::from(number as u16).wrapping_sub(1))
    }
}

/// The process that has the SRQ with this number.
#[inline]
pub(crate) fn slot_of_srq(number: u32) -> Slot {
    Slot::of(Qpn::new(number))
}
