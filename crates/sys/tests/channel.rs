//! Rings and grants, with both ends in one process.

use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyverbs_sys::channel::{self, End, Inbound, Outbound};
use anyverbs_sys::memory::Region;
use anyverbs_sys::ring::{self, CAPACITY, Corrupt, MAX_PAYLOAD};

fn lane() -> (Outbound, Inbound, std::fs::File) {
    let file = channel::create().unwrap();
    let (out, _) = channel::open(file.as_fd(), End::First).unwrap();
    let (_, into) = channel::open(file.as_fd(), End::Second).unwrap();
    (out, into, file.into())
}

fn push(out: &mut Outbound, number: u32, length: usize, urgent: bool) -> bool {
    let head = |head: &mut [u8; 8]| {
        head[..4].copy_from_slice(&number.to_ne_bytes());
        4
    };
    let fill = |_, payload: &mut [u8]| {
        payload.fill(number as u8);
        Ok::<_, ()>(())
    };
    out.ring.push(7, urgent, || number.is_multiple_of(3), head, length, fill).unwrap()
}

#[test]
fn frames_of_every_size_cross_threads_whole_and_in_order() {
    let (mut out, mut into, _) = lane();
    let length =
        |n: u32| if n.is_multiple_of(50) { n as usize * 31 % MAX_PAYLOAD } else { n as usize % 70 };
    let producer = std::thread::spawn(move || {
        for n in 0..100_000 {
            out.ring.set_depth([0, 100_000, usize::MAX][n as usize / 5000 % 3]);
            while !push(&mut out, n, length(n), false) {
                std::thread::yield_now();
            }
        }
    });
    for n in 0..100_000u32 {
        let check = |tag, head: &[u8], payload: &[u8]| {
            assert_eq!((tag, head, payload.len()), (7, &n.to_ne_bytes()[..], length(n)));
            assert!(payload.iter().all(|&byte| byte == n as u8));
        };
        while into.ring.pop(check).unwrap().is_none() {
            std::thread::yield_now();
        }
        into.ring.release();
    }
    producer.join().unwrap();
}

#[test]
fn a_shallow_ring_leaves_most_of_its_pages_untouched() {
    let (mut out, mut into, file) = lane();
    out.ring.set_depth(128 << 10);
    for n in 0..1000 {
        assert!(push(&mut out, n, 16 << 10, false));
        into.ring.pop(|_, _, payload| assert_eq!(payload, [n as u8; 16 << 10])).unwrap().unwrap();
        into.ring.release();
    }
    let touched = file.metadata().unwrap().blocks() * 512;
    // Pages beside the 128 KiB: two that it shares, and the entries and the consumer's position.
    let allowed = (256 << 10).max((128 << 10) + 5 * rustix::param::page_size() as u64);
    assert!(touched < allowed, "{touched} bytes");
}

#[test]
fn a_ring_gives_back_its_whole_pages_and_nothing_beside_them() {
    let (mut out, mut into, file) = lane();
    let mut lap = |out: &mut Outbound| {
        for n in 0..(CAPACITY / MAX_PAYLOAD) as u32 {
            assert!(push(out, n, MAX_PAYLOAD, false));
            let check = |_, _: &[u8], payload: &[u8]| assert_eq!(payload, [n as u8; MAX_PAYLOAD]);
            into.ring.pop(check).unwrap().unwrap();
            into.ring.release();
        }
    };
    lap(&mut out);
    out.set_response_blocked(u16::MAX, true);
    let used = || file.metadata().unwrap().blocks() as usize * 512;
    let before = used();
    assert!(out.release_pages());
    assert!(before - used() >= CAPACITY - rustix::param::page_size(), "{before} to {}", used());
    lap(&mut out);
    assert!(into.is_response_blocked(u16::MAX));
}

#[test]
fn a_full_ring_still_takes_urgent_frames() {
    let (mut out, _into, _) = lane();
    while push(&mut out, 0, 0, false) {}
    assert!(push(&mut out, 0, 0, true));
}

#[test]
fn an_entry_with_an_impossible_length_is_reported() {
    let (_out, mut into, file) = lane();
    let junk = (u64::from(u32::MAX) << 32 | (ring::FRAMES as u64 - 1))
        .to_ne_bytes()
        .repeat(file.metadata().unwrap().len() as usize / 8);
    file.write_all_at(&junk, 0).unwrap();
    assert_eq!(into.ring.pop(|_, _, _| panic!("nothing is shown")), Err(Corrupt));
}

#[test]
fn a_grant_covers_its_range_while_it_stands_and_its_maker_lives() {
    let (mut out, mut into, _) = lane();
    let region = Region::allocate(64).unwrap();
    let mut write = |at, liveness| {
        out.grants.write(std::process::id(), (9, 7), at, b"twelve bytes", || liveness).is_ok()
    };
    assert!(!write(1000, 5));
    into.grants.grant((9, 7), 1000, &region, 5);
    assert_eq!([999, 1053, u64::MAX].map(|at| write(at, 5)), [false; 3]);
    assert!(!write(1000, 6));
    assert!(write(1052, 5));
    into.grants.revoke();
    assert!(!write(1000, 5));

    let mut bytes = [1; 64];
    region.read(0, &mut bytes).unwrap();
    assert_eq!(bytes[..], [&[0; 52][..], b"twelve bytes"].concat());
}
