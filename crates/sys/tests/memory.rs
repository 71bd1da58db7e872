//! The guarded routines.

#![allow(unsafe_code)]

use anyverbs_sys::fault_handler;
use anyverbs_sys::memory::{Fault, Region};
use rustix::mm::{MprotectFlags, mprotect};

#[test]
fn a_copy_of_any_length_moves_exactly_its_bytes() {
    let source: Vec<u8> = (0..1200u32).map(|n| (n % 251 + 1) as u8).collect();
    for (length, at) in (0..1100).flat_map(|length| [0, 3, 31].map(|at| (length, at))) {
        let region = Region::allocate(1200).unwrap();
        region.write(at as u64, &source[..length]).unwrap();
        let mut whole = [0xFF; 1200];
        region.read(0, &mut whole).unwrap();
        assert_eq!(whole[at..at + length], source[..length]);
        assert!(whole[..at].iter().chain(&whole[at + length..]).all(|&byte| byte == 0), "{length}");
    }
}

#[test]
fn no_offset_reaches_past_the_region() {
    let region = Region::allocate(64).unwrap();
    for offset in [57, 64, u64::MAX - 7, u64::MAX] {
        assert_eq!(region.write(offset, &[0; 8]), Err(Fault::Bounds));
    }
    assert_eq!(region.fetch_add(4, 1), Err(Fault::Alignment));
}

#[test]
fn protected_memory_gives_an_error_and_no_crash() {
    fault_handler::install();
    let region = Region::allocate(8192).unwrap();
    // SAFETY: the pages are the region's own, and nothing refers to them.
    unsafe { mprotect(region.address() as *mut _, 8192, MprotectFlags::READ).unwrap() };
    for length in [1, 4, 8, 20, 300, 8000] {
        assert_eq!(region.write(0, &vec![1; length]), Err(Fault::Unmapped));
    }
    assert_eq!(region.fetch_add(0, 1), Err(Fault::Unmapped));
    assert_eq!(region.compare_swap(0, 0, 1), Err(Fault::Unmapped));
    assert_eq!(region.read(0, &mut [0; 64]), Ok(()));
    assert_eq!(region.populate(false), Ok(()));
}
