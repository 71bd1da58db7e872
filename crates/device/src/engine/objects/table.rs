//! Objects by id.

use std::marker::PhantomData;

use anyverbs_control::Slot;
use anyverbs_transport::{PdId, limits};
use anyverbs_wire::Qpn;
use slab::Slab;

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
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub u32);
        id!($name, $noun, $limit);
    };
}

id!(PdId, "protection domain", limits::OBJECTS);
id!(pub ContextId, "device context", limits::OBJECTS);
id!(pub CqId, "completion queue", limits::OBJECTS);
id!(pub SrqId, "shared receive queue", limits::OBJECTS);
id!(pub QpId, "queue pair", limits::QPS);

pub struct Table<I, T>(Slab<T>, PhantomData<I>);

impl<I, T> Default for Table<I, T> {
    fn default() -> Self {
        Self(Slab::new(), PhantomData)
    }
}

impl<I: Id, T> Table<I, T> {
    /// The id that the next object will get.
    pub fn next_id(&self) -> I {
        I::new(self.0.vacant_key())
    }

    /// Adds an object, for which [`check_room`](Self::check_room) has found room.
    pub fn insert(&mut self, object: T) -> I {
        I::new(self.0.insert(object))
    }

    #[inline(always)]
    pub fn find(&self, id: I) -> Option<&T> {
        self.0.get(id.key())
    }

    #[inline(always)]
    pub fn find_mut(&mut self, id: I) -> Option<&mut T> {
        self.0.get_mut(id.key())
    }

    #[inline(always)]
    pub fn get(&mut self, id: I) -> Result<&mut T, Error> {
        match self.0.get_mut(id.key()) {
            Some(object) => Ok(object),
            None => Err(Error::Unknown(I::NOUN)),
        }
    }

    pub fn remove(&mut self, id: I) -> Result<T, Error> {
        self.0.try_remove(id.key()).ok_or(Error::Unknown(I::NOUN))
    }

    /// Removes an object that no other uses.
    pub fn remove_unused(&mut self, id: I, users: impl Fn(&T) -> &Users) -> Result<T, Error> {
        if users(self.get(id)?).0 > 0 { Err(Error::Busy(I::NOUN)) } else { self.remove(id) }
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        self.0.iter().map(|(key, object)| (I::new(key), object))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (I, &mut T)> {
        self.0.iter_mut().map(|(key, object)| (I::new(key), object))
    }

    /// Refuses one more object past the limit, which may have been lowered to `max`, or if there is
    /// no memory for it and the `bytes` that it owns.
    pub fn check_room(&self, max: u32, bytes: usize) -> Result<(), Error> {
        Error::check_room(I::NOUN, self.len(), max.min(I::LIMIT))?;
        Error::check_growth::<(usize, T)>(self.len(), self.0.capacity(), bytes)
    }

    pub fn ids_where(&self, wanted: impl Fn(&T) -> bool) -> Vec<I> {
        self.iter().filter(|(_, object)| wanted(object)).map(|(id, _)| id).collect()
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
