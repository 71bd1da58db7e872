//! What the device says on standard error, with repeats folded.
//!
//! It is one voice for the whole process, since the stream is.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyverbs_control::run_stats::{self, RunCounter};
use anyverbs_sys::lock::Lock;
use anyverbs_sys::trace::Backtrace;

use crate::{DebugOptions, Error, report};

/// Messages that differ only in their numbers are of one kind. This many of a kind are printed.
const SHOWN: usize = 3;
const MOST_KINDS: usize = 1000;

static EXPLAINS: AtomicBool = AtomicBool::new(false);
static CHECKS: AtomicBool = AtomicBool::new(false);
static KINDS: Lock<BTreeMap<String, Kind>> = Lock::new(BTreeMap::new());

#[derive(Default)]
struct Kind {
    shown: Vec<String>,
    folded: u64,
    /// The count of those that was last told, and the process that counts.
    told: u64,
    pid: u32,
}

impl Kind {
    fn tell_folded(&mut self) {
        if self.told < self.folded && self.pid == std::process::id() {
            self.told = self.folded;
            report(format_args!("({} more like this) {}", self.folded, self.shown[0]));
        }
    }
}

pub(crate) fn init(debug: &DebugOptions) {
    EXPLAINS.fetch_or(debug.explain, Relaxed);
    CHECKS.fetch_or(debug.check, Relaxed);
}

/// Whether a device has been opened with `--explain`.
#[inline]
pub fn explains() -> bool {
    EXPLAINS.load(Relaxed)
}

/// Whether one has been opened with `--check`.
pub fn checks() -> bool {
    CHECKS.load(Relaxed)
}

/// Whether a line is to be printed. One that is not is counted.
fn passes_rate_limit(line: &str) -> bool {
    // Another thread is speaking, or was when this process was forked.
    let Some(mut kinds) = crate::exit::try_lock_for_a_while(&KINDS) else { return true };
    let words = line.split(' ').filter(|word| !word.contains(|it: char| it.is_ascii_digit()));
    if kinds.len() >= MOST_KINDS {
        kinds.clear();
    }
    let kind = kinds.entry(words.collect()).or_default();
    if kind.pid != std::process::id() {
        *kind = Kind { pid: std::process::id(), ..Kind::default() };
    }
    let news = kind.shown.len() < SHOWN && !kind.shown.iter().any(|shown| shown == line);
    if news {
        kind.shown.push(line.into());
    } else {
        kind.folded += 1;
        if explains() && kind.folded >= (kind.told * 100).max(100) {
            kind.tell_folded();
        }
    }
    news
}

/// Prints a message, unless its first line repeats earlier ones.
pub fn warn(message: impl Display) {
    let message = message.to_string();
    if passes_rate_limit(message.lines().next().unwrap_or_default()) {
        report(message);
    }
}

/// Explains a refusal if that is wanted, or if its cure is not in the program's hands.
#[cold]
pub fn refused(call: impl FnOnce() -> Option<String>, error: &Error) {
    // A descriptor that does not block has no event yet. That is an answer, and no refusal.
    let empty = matches!(error, Error::Io(error) if error.kind() == std::io::ErrorKind::WouldBlock);
    match (explains() && !empty).then(call).flatten() {
        Some(call) => warn(format_args!("{call} refused: {error}")),
        None if error.should_report() => warn(error),
        None => {}
    }
}

/// Reports a misuse that `--check` has found, with the calls that are its `origin`.
pub(crate) fn finding(misuse: impl Display, origin: &str, trace: &Backtrace) {
    run_stats::add(RunCounter::Findings, 1);
    let line = format!("check: {misuse}");
    if passes_rate_limit(&line) {
        report(format_args!("{line}\n  {origin}:{trace}"));
    }
}

/// Reports that this thread's call waits for something that the program has forgotten.
pub fn hang(cause: impl Display) {
    if checks() { finding(cause, "called by", &Backtrace::capture()) } else { warn(cause) }
}

/// Tells how many repeats have been left out since that was last told.
pub(crate) fn conclude() {
    if let Some(mut kinds) = (explains() || checks()).then(|| KINDS.try_lock()).flatten() {
        kinds.values_mut().for_each(Kind::tell_folded);
    }
}
