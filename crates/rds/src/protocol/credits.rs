//! Credits on the IB transport: each SEND needs one, and each posted receive makes one.

/// This many receives that have not been advertised to the peer justify a SEND of their own.
const GRANT_THRESHOLD: u32 = 16;

/// One end's credits. Unless both ends offered credits, every SEND is allowed and none is granted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Credits {
    /// The SENDs that we may still post, or `None` if credits are not in use.
    send_credits: Option<u32>,
    ungranted: u32,
}

impl Credits {
    /// `initial` is what the peer offered while connecting.
    pub fn new(initial: u32) -> Self {
        Self { send_credits: (initial > 0).then_some(initial), ungranted: 0 }
    }

    /// Spends a credit on a SEND and returns the credits that its header grants, or `None` if it has to wait.
    pub fn spend(&mut self) -> Option<u8> {
        let Some(send_credits) = &mut self.send_credits else { return Some(0) };
        let grant = self.ungranted.min(u8::MAX.into());
        // The last credit is kept for a SEND that grants some, or both ends could run out and deadlock.
        if *send_credits <= u32::from(grant == 0) {
            return None;
        }
        *send_credits -= 1;
        self.ungranted -= grant;
        Some(grant as u8)
    }

    /// Whether the next SEND may have to wait, so that the one before it must wake the peer.
    pub fn are_low(&self) -> bool {
        self.send_credits.is_some_and(|send_credits| send_credits <= 1)
    }

    /// A SEND has come with this grant, and its receive has been posted again.
    pub fn on_received(&mut self, grant: u8) {
        if let Some(send_credits) = &mut self.send_credits {
            *send_credits = send_credits.saturating_add(grant.into());
            self.ungranted = self.ungranted.saturating_add(1);
        }
    }

    pub fn needs_update(&self) -> bool {
        self.ungranted >= GRANT_THRESHOLD
    }
}
