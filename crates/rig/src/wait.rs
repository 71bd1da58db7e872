//! Waiting for conditions that offer nothing to block on.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// The timeout of any one wait. It is there to end a hang, not to judge speed.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

const INTERVAL: Duration = Duration::from_millis(5);

/// Polls `condition` until it holds, fails, or the timeout, [`WAIT_TIMEOUT`], expires.
///
/// `what` completes the sentence "timed out waiting until ...".
pub fn wait_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition()? {
        ensure!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(INTERVAL);
    }
    Ok(())
}
