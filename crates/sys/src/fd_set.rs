//! A set of descriptor numbers that hooks can consult: it takes no lock and never allocates.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

/// A bitmap of the numbers below the kernel's default ceiling, `fs.nr_open`.
pub struct FdSet {
    words: [AtomicU64; (1 << 20) / 64],
    /// No word from this one on has ever had a member.
    words_in_use: AtomicUsize,
}

fn position(fd: RawFd) -> (usize, u64) {
    (fd as usize / 64, 1 << (fd as usize % 64))
}

impl FdSet {
    /// An empty set.
    #[expect(clippy::new_without_default, reason = "it is too large for anything but a static")]
    pub const fn new() -> Self {
        Self { words: [const { AtomicU64::new(0) }; _], words_in_use: AtomicUsize::new(0) }
    }

    /// Whether a number is a member.
    #[inline]
    pub fn contains(&self, fd: RawFd) -> bool {
        let (index, bit) = position(fd);
        self.words.get(index).is_some_and(|word| word.load(SeqCst) & bit != 0)
    }

    /// Whether it has ever had a member.
    #[inline]
    pub fn was_used(&self) -> bool {
        self.words_in_use.load(SeqCst) > 0
    }

    /// Adds a number. Returns false if that is beyond the set's range.
    pub fn insert(&self, fd: RawFd) -> bool {
        let (index, bit) = position(fd);
        let Some(word) = self.words.get(index) else { return false };
        self.words_in_use.fetch_max(index + 1, SeqCst);
        word.fetch_or(bit, SeqCst);
        true
    }

    /// Removes a number, and says whether it was a member.
    pub fn remove(&self, fd: RawFd) -> bool {
        let (index, bit) = position(fd);
        self.words.get(index).is_some_and(|word| word.fetch_and(!bit, SeqCst) & bit != 0)
    }

    /// The members, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = RawFd> {
        (0..).zip(&self.words[..self.words_in_use.load(SeqCst)]).flat_map(|(index, word)| {
            let bits = word.load(SeqCst);
            (0..64).filter(move |bit| bits >> bit & 1 != 0).map(move |bit| index * 64 + bit)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_come_back_in_order_and_numbers_out_of_range_are_none() {
        static SET: FdSet = FdSet::new();
        assert!(!SET.was_used());
        assert!([70_000, 0, 63, 64].into_iter().all(|fd| SET.insert(fd)));
        for fd in [-1, 1 << 20] {
            assert!(!SET.insert(fd) && !SET.contains(fd) && !SET.remove(fd));
        }
        assert!(SET.remove(63) && !SET.remove(63));
        assert_eq!(Vec::from_iter(SET.iter()), [0, 64, 70_000]);
    }
}
