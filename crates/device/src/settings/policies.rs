//! Turning single policies off, so that the benchmark can show what each buys.

use std::str::FromStr;

/// A heuristic of [`engine::policy`](crate::engine::policy) without which the device is slower, and no
/// less correct.
#[derive(Clone, Copy, Debug, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Policy {
    Spin,
    EventSpin,
    EventBacklog,
    ReplySpin,
    Yield,
    Help,
    BacklogWakeup,
    Coalescing,
    CopyStrategy,
    DirectWrite,
    Mapping,
    Backoff,
    IdleSocket,
    AckDelay,
}

/// The policies that are on: by default, all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policies {
    off: u16,
}

impl Policies {
    /// All but the policy of this name, if there is one.
    pub(crate) fn all_but(name: &str) -> Option<Self> {
        Policy::from_str(name).ok().map(|policy| Self { off: 1 << policy as u16 })
    }

    /// No other copy strategy beats fast string stores, so trials would only cost time and the ring's pages.
    pub(crate) fn for_this_processor(self) -> Self {
        let is_settled = anyverbs_sys::memory::has_fast_strings();
        if is_settled { self.without(Policy::CopyStrategy) } else { self }
    }

    pub(crate) fn without(self, policy: Policy) -> Self {
        Self { off: self.off | 1 << policy as u16 }
    }

    #[inline(always)]
    pub(crate) fn has(self, policy: Policy) -> bool {
        self.off & 1 << policy as u16 == 0
    }
}
