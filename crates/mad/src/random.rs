//! Numbers that a peer cannot predict from those it has seen.

use std::hash::{DefaultHasher, Hash, Hasher};

/// SipHash of a secret and a counter. A small generator's output would reveal its state, and
/// whoever guesses a communication ID can end that connection.
pub(crate) struct Random {
    secret: u128,
    drawn: u64,
}

impl Random {
    pub fn new(secret: u128) -> Self {
        Self { secret, drawn: 0 }
    }

    pub fn u32(&mut self) -> u32 {
        self.drawn += 1;
        let mut hasher = DefaultHasher::new();
        (self.secret, self.drawn).hash(&mut hasher);
        hasher.finish() as u32
    }
}
