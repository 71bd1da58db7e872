//! The timeouts that the connection manager announces or applies.

use std::time::Duration;

use anyverbs_wire::limits;

use crate::{Path, RetryPolicy, Timeout};

/// How long either end may take to answer. This and the next three values are those that Linux announces.
pub(super) const CM_RESPONSE_TIMEOUT: Timeout = Timeout::saturating(20);

/// How often either end may resend.
pub(super) const MAX_CM_RETRIES: u8 = 15;

/// The time that an MRA asks for.
pub(super) const MRA_SERVICE_TIMEOUT: Timeout = Timeout::saturating(24);

/// How long a QP of this device may take to acknowledge.
pub(super) const ACK_DELAY: Timeout = Timeout::saturating(15);

/// How long a final REJ or SIDR_REP is kept in case it was lost: three retries of a Linux peer.
pub(super) const REPLY_RETENTION: Duration = Duration::from_secs(20);

/// Duplicates do no harm, so a lost message is resent long before the announced response timeout.
const MIN_RESEND_INTERVAL: Duration = Duration::from_millis(100);
const MAX_RESEND_INTERVAL: Duration = Duration::from_millis(3200);

/// The total time to wait for a peer with this response timeout and retry count.
pub(super) fn total_timeout(response: Timeout, max_cm_retries: u8, path: &Path) -> Duration {
    let each = response.duration() + 2 * path.packet_lifetime.duration();
    limits::CM_WAIT.min(each * (u32::from(max_cm_retries) + 1))
}

pub(super) fn retry_policy(now: Duration, total_timeout: Duration) -> RetryPolicy {
    RetryPolicy::backing_off(MIN_RESEND_INTERVAL, MAX_RESEND_INTERVAL, now + total_timeout)
}

pub(super) fn request_retry_policy(now: Duration, path: &Path) -> RetryPolicy {
    retry_policy(now, total_timeout(CM_RESPONSE_TIMEOUT, MAX_CM_RETRIES, path))
}

/// The round trip, plus the remote QP's ACK delay.
pub(super) fn ack_timeout(path: &Path, ack_delay: Timeout) -> Timeout {
    path.packet_lifetime.doubled().plus(ack_delay)
}
