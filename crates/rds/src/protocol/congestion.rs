//! The map of an address's congested ports: port p is bit p % 8 of byte p / 8.

/// The length of a map on the wire.
pub const LEN: usize = 8192;

pub type Map = [u8; LEN];

/// A map in which no port is congested.
pub static CLEAR: Map = [0; LEN];

/// Sets or clears a port's bit, and says whether that is a change.
pub fn set(map: &mut Map, port: u16, congested: bool) -> bool {
    let (byte, bit) = (&mut map[usize::from(port / 8)], 1 << (port % 8));
    let changes = (*byte & bit != 0) != congested;
    *byte ^= if changes { bit } else { 0 };
    changes
}

/// The map as 64-bit words. A port's bit within its word is its [`group`].
pub fn words(map: &Map) -> impl Iterator<Item = u64> {
    map.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes))
}

/// The bit for a port in a congestion notification. Ports that are equal modulo 64 share it.
pub fn group(port: u16) -> u64 {
    1 << (port % 64)
}
