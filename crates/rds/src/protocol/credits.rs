//! Credits on the IB transport: each SEND needs one, and each posted receive makes one.

/// This many receives that the peer has not been told of are worth a SEND of their own.
const WORTH_TELLING: u32 = 16;

/// One end's account. Unless both ends offered credits, every SEND is allowed and none is granted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Credits {
    /// `None` if they are not in use.
    held: Option<u32>,
    ungranted: u32,
}

impl Credits {
    /// `initial` is what the peer offered while connecting.
    pub fn new(initial: u32) -> Self {
        Self { held: (initial > 0).then_some(initial), ungranted: 0 }
    }

    /// Pays for a SEND and returns what its header grants, or `None` if it has to wait.
    pub fn spend(&mut self) -> Option<u8> {
        let Some(held) = &mut self.held else { return Some(0) };
        let grant = self.ungranted.min(u8::MAX.into());
        // If both ends could spend their last credit on nothing, neither could ever grant again.
        if *held <= u32::from(grant == 0) {
            return None;
        }
        *held -= 1;
        self.ungranted -= grant;
        Some(grant as u8)
    }

    /// Whether the next SEND may have to wait, so that the peer must be woken for the last.
    pub fn are_low(&self) -> bool {
        self.held.is_some_and(|held| held <= 1)
    }

    /// A SEND has come with this grant, and its receive has been posted again.
    pub fn on_received(&mut self, grant: u8) {
        if let Some(held) = &mut self.held {
            *held = held.saturating_add(grant.into());
            self.ungranted = self.ungranted.saturating_add(1);
        }
    }

    pub fn are_owed(&self) -> bool {
        self.ungranted >= WORTH_TELLING
    }
}
