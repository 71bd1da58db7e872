//! The ring, its flags, the grant table, the event queue and the lock under loom, which tries every order and every
//! stale value that the memory model allows. They are the product's own files, on models of what
//! they stand on.

#![allow(unsafe_code, dead_code)]

#[path = "loom/event_socket.rs"]
mod event_socket;
#[path = "../src/events.rs"]
mod events;
#[path = "../src/flags.rs"]
mod flags;
#[path = "loom/grant.rs"]
mod grant;
#[path = "../src/lock.rs"]
mod lock;
#[path = "../src/ring.rs"]
mod ring;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use loom::thread;

use crate::channel::{Lane, LaneRef};
use crate::mapping::CachePadded;
use crate::ring::{Consumer, Entry, Producer, Ring};

mod primitives {
    use std::cell::UnsafeCell;
    use std::sync::atomic::Ordering::Relaxed;

    use loom::sync::Condvar;
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
    pub use loom::sync::{Mutex, MutexGuard};

    pub const RING_ENTRIES: u32 = 2;
    pub const RING_BYTES: u32 = 256;
    pub const GRANT_ENTRIES: usize = 2;
    pub const SPINS: u32 = 1;

    macro_rules! unless_modelled {
        ($($item:tt)*) => {};
    }
    pub(crate) use unless_modelled;

    /// Each cache line has a cell, on which loom sees the race if there is one.
    #[repr(C, align(8))]
    pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>, Vec<loom::cell::UnsafeCell<()>>);

    impl<const N: usize> Default for Bytes<N> {
        fn default() -> Self {
            Self([0; N].into(), (0..N.div_ceil(64)).map(|_| Default::default()).collect())
        }
    }

    impl<const N: usize> Bytes<N> {
        fn touch(
            &self,
            start: usize,
            length: usize,
            line: fn(&loom::cell::UnsafeCell<()>),
        ) -> *mut [u8] {
            self.1[start / 64..(start + length).div_ceil(64)].iter().for_each(line);
            std::ptr::slice_from_raw_parts_mut(
                self.0.get().cast::<u8>().wrapping_add(start),
                length,
            )
        }

        pub fn to_read(&self, start: usize, length: usize) -> *const [u8] {
            self.touch(start, length, |line| line.with(drop))
        }

        pub fn to_write(&self, start: usize, length: usize) -> *mut [u8] {
            self.touch(start, length, |line| line.with_mut(drop))
        }
    }

    loom::lazy_static! {
        pub static ref FUTEX: (Mutex<()>, Condvar) = Default::default();
    }

    pub fn sleep(word: &AtomicU32, seen: u32) {
        let queue = FUTEX.0.lock().unwrap();
        if word.load(Relaxed) == seen {
            drop(FUTEX.1.wait(queue));
        }
    }

    pub fn wake(_: &AtomicU32) {
        let _queue = FUTEX.0.lock().unwrap();
        FUTEX.1.notify_one();
    }
}

mod arch {
    loom::thread_local!(static OWN: Box<u64> = Box::new(0));

    pub fn thread() -> usize {
        OWN.with(|own| std::ptr::from_ref(&**own) as usize)
    }

    pub fn prefetch<T>(_: *const T) {}
    pub fn prefetch_for_writing<T>(_: *const T) {}
    pub fn end_stream() {}

    pub fn stream(to: &mut [u8], from: &[u8]) {
        to.copy_from_slice(from);
    }
}

mod fork {
    pub struct PrivateFd;
}

mod mapping {
    #[derive(Default)]
    pub struct CachePadded<T>(pub T);
}

mod channel {
    pub struct Lane {
        pub flags: crate::flags::Flags,
        pub ring: crate::ring::Ring,
    }

    pub type LaneRef = std::sync::Arc<Lane>;
}

fn lane() -> (Producer, Consumer, LaneRef) {
    let entries =
        std::array::from_fn(|_| Entry { word: Default::default(), body: Default::default() });
    let (sleep, waker_cpu, wants_room, polling, unwatched) = Default::default();
    let lane = Arc::new(Lane {
        flags: flags::Flags { sleep, waker_cpu, wants_room, polling, unwatched },
        ring: Ring { bytes: Default::default(), entries, consumed: CachePadded::default() },
    });
    (Producer::new(lane.clone()), Consumer::new(lane.clone()), lane)
}

fn push(out: &mut Producer, length: usize) -> bool {
    let fill = |_, payload: &mut [u8]| {
        payload.fill(length as u8);
        Ok::<_, ()>(())
    };
    out.push(0, false, || false, |_: &mut [u8; 0]| 0, length, fill).unwrap()
}

fn pop(into: &mut Consumer, length: usize) -> bool {
    let popped = into.pop(|_, _, payload| assert_eq!(payload, vec![length as u8; length]));
    popped.unwrap().inspect(|_| into.release()).is_some()
}

fn model(preemptions: usize, run: impl Fn() + Copy + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    // A ring is aligned to a page, which takes more stack than loom gives by itself.
    builder.check(move || {
        thread::Builder::new().stack_size(1 << 16).spawn(run).unwrap().join().unwrap()
    });
}

#[test]
fn frames_cross_whole_while_entries_and_bytes_are_used_again() {
    // One in its entry, two that fill most of the bytes, and one that has to wrap.
    const LENGTHS: [usize; 4] = [64, 8, 128, 100];
    for depth in [128, 256] {
        model(3, move || {
            let (mut out, mut into, _) = lane();
            out.set_depth(depth);
            let producer = thread::spawn(move || {
                for length in LENGTHS {
                    while !push(&mut out, length) {
                        thread::yield_now();
                    }
                }
            });
            for length in LENGTHS {
                while !pop(&mut into, length) {
                    thread::yield_now();
                }
            }
            producer.join().unwrap();
        });
    }
}

#[test]
fn a_receiver_that_arms_is_rung_or_finds_the_frame_by_its_second_poll() {
    static SECOND_POLL_WAS_NEEDED: AtomicBool = AtomicBool::new(false);
    model(5, || {
        let (mut out, mut into, lane) = lane();
        let theirs = lane.clone();
        let sender = thread::spawn(move || {
            assert!(push(&mut out, 1));
            (theirs.flags.take_armed(), out)
        });
        assert!(lane.flags.set_sleep(flags::Sleep::Armed));
        let found = pop(&mut into, 1);
        // The short sleep, during which the sender's stores arrive.
        let (rung, mut out) = sender.join().unwrap();
        SECOND_POLL_WAS_NEEDED.fetch_or(!rung && !found, Relaxed);
        assert!(found || pop(&mut into, 1));

        // The long sleep. An arming is answered once, and so the next frame ends it.
        let next = thread::spawn(move || push(&mut out, 2) && lane.flags.take_armed());
        assert_eq!(next.join().unwrap(), !rung);
    });
    assert!(SECOND_POLL_WAS_NEEDED.load(Relaxed));
}

#[test]
fn the_lock_has_one_holder_at_a_time_and_leaves_no_sleeper_behind() {
    model(2, || {
        let _ = &*primitives::FUTEX;
        let lock = Arc::new(lock::Lock::default());
        let add = |lock: Arc<lock::Lock<loom::cell::Cell<u32>>>| {
            move || {
                let count = lock.lock().unwrap();
                count.set(count.get() + 1);
            }
        };
        let others = [(); 2].map(|()| thread::spawn(add(lock.clone())));
        add(lock.clone())();
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(lock.lock().unwrap().get(), 3);
    });
}
