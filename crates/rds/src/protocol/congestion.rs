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

/// The map as words, in each of which a port is its [`group`].
pub fn words(map: &Map) -> impl Iterator<Item = u64> {
    map.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes))
}

/// The bit that stands for a port, and for every 64th beside it, in a congestion notification.
pub fn group(port: u16) -> u64 {
    1 << (port % 64)
}
