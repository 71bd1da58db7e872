//! What ThreadSanitizer and valgrind must be told, to see the device as they see an adapter.
//!
//! - They know neither futexes nor the atomics of uninstrumented code, so our own accesses are
//!   [hidden](RaceSuppression) from the race detectors.
//! - What a thread did before a call to the device happens before a later completion or event.
//! - DMA races with nothing, and what it moves counts as initialised.
//! - Memcheck takes a block for "possibly lost" if no pointer leads to its first byte. That is so for
//!   a `HashMap`'s, so what lives in a program for long is kept in B-trees.

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::arch::{self, client_request};

const NONE: u8 = 0;
const THREAD_SANITIZER: u8 = 1;
const MEMCHECK: u8 = 2;
const HELGRIND: u8 = 3;
const DRD: u8 = 4;

/// The checker that the process runs under. The static's address also names the device in annotations.
static CHECKER: AtomicU8 = AtomicU8::new(NONE);

// Client requests, from valgrind.h, memcheck.h, helgrind.h and drd.h.
const RUNNING_ON_VALGRIND: usize = 0x1001;
const MALLOCLIKE_BLOCK: usize = 0x1301;
const FREELIKE_BLOCK: usize = 0x1302;
const CHANGE_ERR_DISABLEMENT: usize = 0x1801;
const MAKE_MEM_DEFINED: usize = 0x4D43_0002;
const GET_VBITS: usize = 0x4D43_0008;
const MAKE_MEM_DEFINED_IF_ADDRESSABLE: usize = 0x4D43_000B;
const HAPPENS_BEFORE: usize = 0x4847_0121;
const HAPPENS_AFTER: usize = 0x4847_0122;
const HG_ARANGE_MAKE_UNTRACKED: usize = 0x4847_0127;
const DRD_START_SUPPRESSION: usize = 0x4452_0002;

/// Detects the checker. Until this has been called, the rest of the module does nothing.
pub fn detect() {
    if arch::weak_symbol!("__tsan_acquire") != 0 {
        CHECKER.store(THREAD_SANITIZER, Relaxed);
    } else if client_request([RUNNING_ON_VALGRIND]) != 0 {
        // Trying each tool's requests would make some other tools print warnings.
        // SAFETY: the name is a C string, and so is a value that is found.
        let preloaded = unsafe {
            libc::getenv(c"LD_PRELOAD".as_ptr()).as_ref().map_or(c"", |it| CStr::from_ptr(it))
        };
        let has = |tool| preloaded.to_string_lossy().contains(tool);
        let tools = [
            ("vgpreload_memcheck", MEMCHECK),
            ("vgpreload_helgrind", HELGRIND),
            ("vgpreload_drd", DRD),
        ];
        CHECKER.store(tools.into_iter().find(|it| has(it.0)).map_or(NONE, |it| it.1), Relaxed);
    }
}

/// Whether the process runs under a checker.
#[inline(always)]
pub fn is_present() -> bool {
    CHECKER.load(Relaxed) != NONE
}

/// Whether a checker follows every load and store. It cannot follow those of another process.
#[inline(always)]
pub fn tracks_all_accesses() -> bool {
    CHECKER.load(Relaxed) >= MEMCHECK
}

/// Calls one of ThreadSanitizer's functions, which take an address and perhaps a line number.
macro_rules! annotate {
    ($name:literal, $address:expr) => {{
        type Annotation = unsafe extern "C" fn(*const c_char, c_int);
        let (function, address) = (arch::weak_symbol!($name), $address);
        // SAFETY: the function can be called as this type, and does not write through the address.
        unsafe {
            std::mem::transmute::<usize, Option<Annotation>>(function).map(|it| it(address, 0));
        }
    }};
}

#[cold]
fn hide_thread(hides: bool) {
    match CHECKER.load(Relaxed) {
        // Despite their names, these cover reads too.
        THREAD_SANITIZER if hides => annotate!("AnnotateIgnoreWritesBegin", c"".as_ptr()),
        THREAD_SANITIZER => annotate!("AnnotateIgnoreWritesEnd", c"".as_ptr()),
        HELGRIND | DRD => {
            client_request([CHANGE_ERR_DISABLEMENT, if hides { 1 } else { usize::MAX }]);
        }
        _ => {}
    }
}

/// While this lives, no race is reported for the calling thread. Memory errors still are.
pub struct RaceSuppression {
    is_checked: bool,
    _stays_on_its_thread: PhantomData<*mut ()>,
}

impl RaceSuppression {
    /// Suppresses race reports for our own bookkeeping, and for our own threads.
    #[inline(always)]
    pub fn begin() -> Self {
        let is_checked = is_present();
        if is_checked {
            hide_thread(true);
        }
        Self { is_checked, _stays_on_its_thread: PhantomData }
    }

    /// Suppresses race reports during a call from the program. What the thread has done so far happens
    /// before each later [`acquire`].
    #[inline(always)]
    pub fn begin_call() -> Self {
        let hidden = Self::begin();
        if hidden.is_checked {
            release();
        }
        hidden
    }
}

impl Drop for RaceSuppression {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_checked {
            hide_thread(false);
        }
    }
}

#[cold]
fn release() {
    match CHECKER.load(Relaxed) {
        THREAD_SANITIZER => annotate!("__tsan_release", CHECKER.as_ptr().cast()),
        HELGRIND | DRD => _ = client_request([HAPPENS_BEFORE, CHECKER.as_ptr().addr()]),
        _ => {}
    }
}

/// The program has been given a completion, an event or a message. Any earlier call may have caused
/// that, through a peer if not directly, so all are ordered before it, as ThreadSanitizer orders sockets.
#[inline(always)]
pub fn acquire() {
    #[cold]
    fn annotate_acquire(checker: u8) {
        match checker {
            THREAD_SANITIZER => annotate!("__tsan_acquire", CHECKER.as_ptr().cast()),
            HELGRIND | DRD => _ = client_request([HAPPENS_AFTER, CHECKER.as_ptr().addr()]),
            _ => {}
        }
    }
    match CHECKER.load(Relaxed) {
        NONE => {}
        checker => annotate_acquire(checker),
    }
}

/// Has helgrind and DRD report no race on some bytes, until those are freed.
pub fn ignore_races(bytes: Range<usize>) {
    match CHECKER.load(Relaxed) {
        HELGRIND => _ = client_request([HG_ARANGE_MAKE_UNTRACKED, bytes.start, bytes.len()]),
        DRD => _ = client_request([DRD_START_SUPPRESSION, bytes.start, bytes.len()]),
        _ => {}
    }
}

/// As [`ignore_races`], but also for ThreadSanitizer, which goes on ignoring the bytes after they are
/// freed.
pub fn allow_races(bytes: Range<usize>) {
    type Annotation = unsafe extern "C" fn(*const c_char, c_int, usize, usize, *const c_char);
    ignore_races(bytes.clone());
    let (function, name) = (arch::weak_symbol!("AnnotateBenignRaceSized"), c"anyverbs".as_ptr());
    // SAFETY: the function has this type, and only notes the range.
    unsafe {
        if let Some(annotate) = std::mem::transmute::<usize, Option<Annotation>>(function) {
            annotate(name, 0, bytes.start, bytes.len(), name);
        }
    }
}

/// The program is given a pointer to these bytes, which end a heap block. Memcheck is to look for
/// leaks as if they were the whole block.
pub fn on_handed_out(bytes: Range<usize>) {
    if is_memcheck() {
        client_request([MALLOCLIKE_BLOCK, bytes.start, bytes.len()]);
        client_request([MAKE_MEM_DEFINED, bytes.start, bytes.len()]);
    }
}

/// The program has given back what [`on_handed_out`] was told of. We may go on using it.
pub fn on_taken_back(bytes: Range<usize>) {
    if is_memcheck() {
        client_request([FREELIKE_BLOCK, bytes.start]);
        client_request([MAKE_MEM_DEFINED, bytes.start, bytes.len()]);
    }
}

/// Whether the process runs under memcheck.
#[inline]
pub fn is_memcheck() -> bool {
    CHECKER.load(Relaxed) == MEMCHECK
}

/// The word at any address, if memcheck knows it to be readable and initialised.
pub fn read_if_defined(address: usize) -> Option<usize> {
    const SUCCESS: usize = 1;
    let (mut undefined, mut word) = (usize::MAX, 0usize);
    let bits = (&raw mut undefined).expose_provenance();
    let is_known = is_memcheck() && client_request([GET_VBITS, address, bits, 8]) == SUCCESS;
    let from = std::ptr::with_exposed_provenance(address);
    // SAFETY: memcheck vouches for the address, and the routine is guarded against a fault.
    (is_known && undefined == 0 && unsafe { arch::copy((&raw mut word).cast(), from, 8) })
        .then_some(word)
}

/// Has memcheck take some bytes for initialised.
#[inline]
pub fn make_defined(bytes: *const [u8]) {
    if is_memcheck() {
        client_request([MAKE_MEM_DEFINED_IF_ADDRESSABLE, bytes.expose_provenance(), bytes.len()]);
    }
}
