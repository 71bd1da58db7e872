//! Big-endian bit fields, so that a layout is written once and serves both directions.

use std::ops::Range;

use anyverbs_wire::{Gid, Mtu, Psn, Qpn};

use super::{Class, CommId, Malformed, Method, RejectReason, Subject, Timeout};

/// The position of a field, in bits from the most significant bit of the first byte.
#[derive(Clone, Copy)]
pub(crate) struct BitRange {
    start: usize,
    width: usize,
}

/// `width` bits that start `skip` bits below the top of `byte`.
pub(crate) const fn bits(byte: usize, skip: usize, width: usize) -> BitRange {
    BitRange { start: byte * 8 + skip, width }
}

/// `count` whole bytes from `byte` on.
pub(crate) const fn bytes(byte: usize, count: usize) -> BitRange {
    bits(byte, 0, count * 8)
}

// Bit ranges are constants, so inlining makes each access a load or a store.
impl BitRange {
    #[inline(always)]
    fn span(self) -> Range<usize> {
        self.start / 8..(self.start + self.width).div_ceil(8)
    }

    #[inline(always)]
    fn bits_after(self) -> usize {
        self.span().end * 8 - self.start - self.width
    }

    /// The largest value that the field holds.
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }

    #[inline(always)]
    pub fn get(self, data: &[u8]) -> u64 {
        let word = data[self.span()].iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
        word >> self.bits_after() & self.mask()
    }

    /// The field must still be zero.
    #[inline(always)]
    pub fn put(self, data: &mut [u8], value: u64) {
        let word = (value & self.mask()) << self.bits_after();
        for (byte, part) in data[self.span()].iter_mut().rev().zip(word.to_le_bytes()) {
            *byte |= part;
        }
    }
}

pub(super) trait Field: Sized {
    fn read(data: &[u8], range: BitRange) -> Result<Self, Malformed>;
    fn write(&self, data: &mut [u8], range: BitRange);
}

impl<const N: usize> Field for [u8; N] {
    fn read(data: &[u8], range: BitRange) -> Result<Self, Malformed> {
        let mut field = [0; N];
        field.copy_from_slice(&data[range.span()]);
        Ok(field)
    }

    fn write(&self, data: &mut [u8], range: BitRange) {
        data[range.span()].copy_from_slice(self);
    }
}

impl Field for Gid {
    fn read(data: &[u8], range: BitRange) -> Result<Self, Malformed> {
        Field::read(data, range).map(Self)
    }

    fn write(&self, data: &mut [u8], range: BitRange) {
        self.0.write(data, range);
    }
}

macro_rules! numbers {
    ($($type:ty: |$number:ident| $read:expr, |$value:ident| $write:expr;)*) => {$(
        impl Field for $type {
            #[inline(always)]
            fn read(data: &[u8], range: BitRange) -> Result<Self, Malformed> {
                let $number = range.get(data);
                $read
            }

            #[inline(always)]
            fn write(&self, data: &mut [u8], range: BitRange) {
                let $value = *self;
                range.put(data, $write);
            }
        }
    )*};
}

numbers! {
    bool: |n| Ok(n != 0), |v| v.into();
    u8: |n| Ok(n as u8), |v| v.into();
    u16: |n| Ok(n as u16), |v| v.into();
    u32: |n| Ok(n as u32), |v| v.into();
    u64: |n| Ok(n), |v| v;
    Qpn: |n| Ok(Qpn::new(n as u32)), |v| v.get().into();
    Psn: |n| Ok(Psn::new(n as u32)), |v| v.get().into();
    Mtu: |n| Mtu::from_code(n as u8).ok_or(Malformed::Mtu(n as u8)), |v| v.code().into();
    Class: |n| Ok(Class(n as u8)), |v| v.0.into();
    Method: |n| Ok(Method(n as u8)), |v| v.0.into();
    CommId: |n| Ok(CommId(n as u32)), |v| v.0.into();
    RejectReason: |n| Ok(RejectReason(n as u16)), |v| v.0.into();
    Timeout: |n| Ok(Timeout::saturating(n as u8)), |v| v.code().into();
    Subject: |n| Subject::from_code(n as u8).ok_or(Malformed::Subject), |v| v as u64;
}

/// Declares a struct with the bit range of each field. The caller checks the length, once.
macro_rules! layout {
    ($(#[$doc:meta])* $vis:vis struct $name:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty = $range:expr,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        $vis struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $name {
            #[allow(dead_code, reason = "some attributes are only ever written")]
            pub(crate) fn read(data: &[u8]) -> Result<Self, Malformed> {
                Ok(Self { $($field: Field::read(data, $range)?,)* })
            }

            pub(crate) fn write(&self, zeroed: &mut [u8]) {
                $(self.$field.write(zeroed, $range);)*
            }
        }
    };
}
pub(super) use layout;
