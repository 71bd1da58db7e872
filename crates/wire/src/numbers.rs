//! The protocol's numbers, each a type of its own.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::{Add, AddAssign};

pub(crate) const MASK_24: u32 = 0xFF_FFFF;

/// A packet sequence number: 24 bits that wrap, so it has distances but no order.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(from = "u32")]
pub struct Psn(u32);

impl Psn {
    /// Half the number space. A PSN at most this far behind another lies in its past.
    pub const HALF: u32 = 1 << 23;

    /// Keeps the low 24 bits, as adapters do.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// The number itself.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// How many steps forward lead from `earlier` to this PSN.
    #[inline]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK_24
    }

    /// Whether this PSN lies in the half of the space behind `other`.
    #[inline]
    pub const fn precedes(self, other: Self) -> bool {
        other.since(self).wrapping_sub(1) < Self::HALF
    }

    /// The PSN one step back.
    #[inline]
    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }
}

impl From<u32> for Psn {
    fn from(value: u32) -> Self {
        Self::new(value)
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    #[inline]
    fn add(self, steps: u32) -> Self {
        Self::new(self.0.wrapping_add(steps))
    }
}

impl AddAssign<u32> for Psn {
    #[inline]
    fn add_assign(&mut self, steps: u32) {
        *self = *self + steps;
    }
}

/// A queue pair number: 24 bits.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
#[serde(from = "u32")]
pub struct Qpn(u32);

impl Qpn {
    /// The general services QP, which carries management datagrams.
    pub const GENERAL_SERVICES: Self = Self(1);
    /// The destination of every multicast datagram.
    pub const MULTICAST: Self = Self(MASK_24);

    /// Keeps the low 24 bits.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// The number itself.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl From<u32> for Qpn {
    fn from(value: u32) -> Self {
        Self::new(value)
    }
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// The key under which a program names its own registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Lkey(pub u32);

/// The key under which a peer names registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rkey(pub u32);

/// A port's address. On RoCEv2 it is an IPv6 address, or an IPv4 one as `::ffff:a.b.c.d`.
#[derive(
    Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IP address that this GID stands for.
    #[inline]
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    #[inline]
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(v4) => Self(v4.to_ipv6_mapped().octets()),
            IpAddr::V6(v6) => Self(v6.octets()),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

/// The most payload that one packet carries.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
#[repr(u32)]
pub enum Mtu {
    /// 256 bytes.
    B256 = 256,
    /// 512 bytes.
    B512 = 512,
    /// 1,024 bytes.
    #[default]
    B1024 = 1024,
    /// 2,048 bytes.
    B2048 = 2048,
    /// 4,096 bytes.
    B4096 = 4096,
}

impl Mtu {
    /// Reads the code, 1 to 5, that verbs and management datagrams use.
    #[inline]
    pub const fn from_code(code: u8) -> Option<Self> {
        match code {
            1 => Some(Self::B256),
            2 => Some(Self::B512),
            3 => Some(Self::B1024),
            4 => Some(Self::B2048),
            5 => Some(Self::B4096),
            _ => None,
        }
    }

    /// The code, 1 to 5.
    #[inline]
    pub const fn code(self) -> u8 {
        self.bytes().trailing_zeros() as u8 - 7
    }

    /// The size in bytes.
    #[inline]
    pub const fn bytes(self) -> u32 {
        self as u32
    }

    /// How many packets, and so PSNs, a message takes. An empty one takes one.
    #[inline]
    pub const fn packets(self, length: u32) -> u32 {
        if length <= self.bytes() { 1 } else { ((length - 1) >> self.bytes().trailing_zeros()) + 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_past_is_the_half_behind_also_across_the_wrap() {
        let now = Psn::new(2);
        assert!(Psn::new(0xFF_FFFF).precedes(now));
        assert!(!now.precedes(now));
        assert!((now + Psn::HALF).precedes(now));
        assert!(!(now + (Psn::HALF - 1)).precedes(now));
        assert_eq!(now.since(Psn::new(0xFF_FFFE)), 4);
    }

    #[test]
    fn a_message_takes_a_psn_for_each_started_mtu_and_at_least_one() {
        let counts = [0, 1, 1024, 1025, 1 << 30].map(|length| Mtu::B1024.packets(length));
        assert_eq!(counts, [1, 1, 1, 2, 1 << 20]);
    }
}
