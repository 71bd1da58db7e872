//! Addresses within an InfiniBand subnet.

/// The path to a peer in an InfiniBand subnet, seen from this port in both directions.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct LidPath {
    /// The peer's LID, or a multicast group's.
    pub lid: u16,
    /// The source path bits: which of this port's LIDs is meant, counted from its base LID.
    pub path_bits: u8,
    /// The service level.
    pub service_level: u8,
    /// Whether the packets have a global routing header too.
    pub global: bool,
}

impl LidPath {
    /// The LID that any port takes for its own. Directed routes use it.
    pub const PERMISSIVE: u16 = 0xFFFF;
    /// The first LID of a multicast group. Those of ports are below it, and above 0.
    pub const FIRST_MULTICAST: u16 = 0xC000;
    /// The length of [`encode`](Self::encode)'s bytes.
    pub const LEN: usize = 8;

    /// The form in which one process hands it to another.
    pub fn encode(self) -> [u8; Self::LEN] {
        let [high, low] = self.lid.to_be_bytes();
        [high, low, self.path_bits, self.service_level, self.global.into(), 0, 0, 0]
    }

    /// Decodes the bytes of [`encode`](Self::encode).
    pub fn decode([high, low, path_bits, service_level, global, ..]: [u8; Self::LEN]) -> Self {
        Self { lid: u16::from_be_bytes([high, low]), path_bits, service_level, global: global != 0 }
    }
}
