//! The slots of a shared-memory ring.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use anyverbs_sys::channel::{self, End};
use anyverbs_sys::ring::{ENTRY_CAPACITY, MAX_PAYLOAD};

const SLOT: usize = 64;
/// Enough for the longest payloads to wrap around the ring.
const SLOTS: usize = 128;
const LENGTHS: [usize; 4] = [0, 40, 100, MAX_PAYLOAD];

struct Channel {
    file: File,
    /// Where the first slot is in the file.
    start: u64,
    sample: Vec<u8>,
}

static CHANNEL: LazyLock<Channel> = LazyLock::new(|| {
    // The first frame's slot is found by its head, so that no layout is needed here.
    const HEAD: [u8; 8] = *b"the head";
    let file = File::from(channel::create().unwrap());
    let (mut out, _) = channel::open(file.as_fd(), End::First).unwrap();
    for length in LENGTHS {
        let head = |head: &mut [u8; 8]| {
            *head = HEAD;
            HEAD.len()
        };
        assert_eq!(
            out.ring.push(1, false, || false, head, length, |_, _| Ok::<_, ()>(())),
            Ok(true)
        );
    }
    let mut whole = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut whole, 0).unwrap();
    let word = whole.as_chunks().0.iter().position(|word| *word == HEAD).unwrap();
    let start = word * HEAD.len() / SLOT * SLOT;
    Channel { file, start: start as u64, sample: whole[start..][..LENGTHS.len() * SLOT].into() }
});

pub fn samples() -> Vec<Vec<u8>> {
    vec![CHANNEL.sample.clone()]
}

/// Whatever the ring holds, it yields frames within the limits or reports an error.
pub fn accepts(bytes: &[u8]) -> bool {
    let mut slots = bytes.to_vec();
    slots.resize(SLOTS * SLOT, 0);
    CHANNEL.file.write_all_at(&slots, CHANNEL.start).unwrap();
    let (_, mut into) = channel::open(CHANNEL.file.as_fd(), End::Second).unwrap();
    let check = |_, head: &[u8], payload: &[u8]| {
        assert!(head.len() <= ENTRY_CAPACITY && payload.len() <= MAX_PAYLOAD);
        std::hint::black_box(payload.last().copied());
    };
    (0..SLOTS).all(|_| into.ring.pop(check).is_ok())
}
