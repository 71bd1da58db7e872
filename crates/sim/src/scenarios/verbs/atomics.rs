//! A word that the atomics of all connections to a host share.
//!
//! Each atomic sets a bit of its own. So the word shows which have taken effect, and the value that one
//! returns shows which came before it. A second fetch-and-add would carry into a bit that none has.

use anyverbs_transport::{Access, Sge};
use anyverbs_wire::AtomicOp;

use crate::fabric::Fabric;
use crate::fabric::memory::Memory;

const OWNED_BITS: u64 = 0x5555_5555_5555_5555;

#[derive(Default)]
pub struct Counter {
    /// The word in use, and the next bit of it to give out.
    word: Option<(Sge, u64)>,
    /// For each atomic that has completed: its word, and that word's value before and after.
    history: Vec<(Sge, u64, u64)>,
}

fn bit_of(op: AtomicOp) -> u64 {
    match op {
        AtomicOp::FetchAdd(bit) => bit,
        AtomicOp::CompareSwap { compare, swap } => compare ^ swap,
    }
}

fn is_subset(part: u64, whole: u64) -> bool {
    part & !whole == 0
}

pub fn has_changed(memory: &Memory, word: Sge, op: AtomicOp) -> bool {
    assert!(is_subset(memory.word(word), OWNED_BITS), "an atomic takes effect twice");
    memory.word(word) & bit_of(op) != 0
}

/// Whether an atomic has changed its word, or has a comparison that fails.
pub fn may_have_executed(memory: &Memory, word: Sge, op: AtomicOp) -> bool {
    has_changed(memory, word, op)
        || matches!(op, AtomicOp::CompareSwap { compare, .. } if compare != memory.word(word))
}

impl Counter {
    pub fn next_atomic(&mut self, fabric: &mut Fabric, host: usize) -> (Sge, AtomicOp) {
        let rights = Access::LOCAL_WRITE | Access::REMOTE_ATOMIC;
        let (word, bit) = self.word.unwrap_or_else(|| (fabric.register(host, &[0; 8], rights), 1));
        self.word = bit.checked_mul(4).map(|next| (word, next));
        let compare = fabric.memory.word(word);
        let swap = AtomicOp::CompareSwap { compare, swap: compare | bit };
        (word, if fabric.rng.bool() { swap } else { AtomicOp::FetchAdd(bit) })
    }

    /// Checks the value that an atomic has returned.
    pub fn on_result(&mut self, memory: &Memory, word: Sge, op: AtomicOp, before: u64) {
        let changes = !matches!(op, AtomicOp::CompareSwap { compare, .. } if compare != before);
        assert_eq!(has_changed(memory, word, op), changes, "{op:?} has found {before:#x}");
        let was_there = is_subset(before, memory.word(word) & !bit_of(op));
        assert!(was_there, "{op:?} returns {before:#x}, which it cannot have found");
        let after = before | if changes { bit_of(op) } else { 0 };
        for &(_, others_before, others_after) in
            self.history.iter().filter(|it| it.0.address == word.address)
        {
            let is_ordered = is_subset(others_after, before) || is_subset(after, others_before);
            assert!(is_ordered, "{op:?} is neither before nor after another atomic");
        }
        self.history.push((word, before, after));
    }
}
