//! Every limit of the device. Past one, the answer is an immediate error.

/// The longest message, in bytes.
pub const MESSAGE: u32 = 1 << 30;
/// Requests in one send or receive queue.
pub const QUEUE_DEPTH: u32 = 1 << 16;
/// Receives in one shared receive queue.
pub const SHARED_QUEUE_DEPTH: u32 = 1 << 20;
/// Scatter-gather entries in one request.
pub const SGES: u32 = 32;
/// Bytes of inline data in one request.
pub const INLINE: u32 = 1024;
/// READs and atomics outstanding on one QP, in each direction.
pub const READS: u8 = 128;
/// Entries in one completion queue.
pub const COMPLETIONS: u32 = (1 << 24) - 1;
/// Queue pairs in one process. A QP number has 16 bits for them.
pub const QPS: u32 = 65_000;
/// Memory regions and windows in one process, together.
pub const KEYS: u32 = 1 << 20;
/// Protection domains, completion queues, shared receive queues or address handles in one process.
pub const OBJECTS: u32 = 1 << 20;
/// Processes in one fabric. A QP number has a byte for them, less the daemon's and multicast's.
pub const PROCESSES: u8 = 254;
/// Entries in a port's GID table.
pub const GIDS: usize = 64;
/// The smallest ACK timeout code in force, 17 ms. A software peer can be off its core for that long.
pub const MIN_TIMEOUT: u8 = 12;
/// Multicast groups that one process has joined.
pub const GROUPS: u32 = 512;
/// Queue pairs of one process in one multicast group.
pub const GROUP_MEMBERS: u32 = 1024;
/// Bytes of device memory in one process.
pub const DEVICE_MEMORY: u64 = 256 << 10;
