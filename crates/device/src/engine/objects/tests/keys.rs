use std::collections::BTreeSet;

use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, Bind, Denial, MemoryRange, PdId};
use anyverbs_wire::{Lkey, Qpn, Rkey};

use crate::engine::objects::keys::{Keys, MwType};
use crate::engine::objects::violation::AccessViolation;
use crate::error::Error;
use crate::settings::limits::Limits;

const PD: PdId = PdId(1);
const OTHER_PD: PdId = PdId(2);
const QP: Qpn = Qpn::new(5);
const OTHER_QP: Qpn = Qpn::new(6);
const READ: Access = Access::REMOTE_READ;
const WRITE: Access = Access::REMOTE_WRITE;

fn memory(length: usize) -> Region {
    Region::allocate(length).unwrap()
}

/// A region of the addresses 0x100 to 0x200.
fn register(keys: &mut Keys, access: Access) -> u32 {
    keys.register(PD, memory(0x100), 0x100, access).unwrap()
}

fn range(key: u32, address: u64, length: u32, access: Access) -> MemoryRange {
    MemoryRange { pd: PD, key, address, length, access }
}

/// The offset of a range in the memory of its key.
fn offset(keys: &Keys, range: MemoryRange, qp: Qpn) -> Result<u64, Denial> {
    keys.resolve(range, qp).map(|(_, offset)| offset)
}

/// A window, and what binds it to the addresses 0x110 to 0x120 of a new region.
fn window(keys: &mut Keys, kind: MwType) -> Bind {
    let region = Lkey(register(keys, Access::BIND | Access::LOCAL_WRITE));
    let key = Rkey(keys.create_window(PD, kind).unwrap());
    Bind { key, region, address: 0x110, length: 0x10, access: READ }
}

#[test]
fn a_key_allows_only_its_domain_its_rights_and_its_range() {
    let keys = &mut Keys::new(1);
    let key = register(keys, READ);
    let read = |address, length| offset(keys, range(key, address, length, READ), QP);
    assert_eq!([read(0x100, 0x100), read(0x1FF, 1)], [Ok(0), Ok(0xFF)]);
    assert_eq!([read(0xFF, 1), read(0x200, 1), read(0x101, 0x100)], [Err(Denial::Range); 3]);
    assert!(read(0, 0).is_ok());
    let whole = range(key, 0x100, 0x100, READ);
    assert_eq!(offset(keys, MemoryRange { pd: OTHER_PD, ..whole }, QP), Err(Denial::Domain));
    assert_eq!(offset(keys, MemoryRange { access: WRITE, ..whole }, QP), Err(Denial::Rights));
    for bit in 0..32 {
        let key = key ^ 1 << bit;
        assert_eq!(offset(keys, MemoryRange { key, ..whole }, QP), Err(Denial::Key));
    }
}

#[test]
fn keys_are_spread_out_and_a_removed_one_names_nothing() {
    let keys = &mut Keys::new(1);
    let mut given = BTreeSet::new();
    for _ in 0..1000 {
        let key = register(keys, READ);
        assert!((1..15).contains(&(key >> 28)));
        assert!(keys.remove(key).is_ok() && keys.remove(key).is_err() && given.insert(key));
    }
    assert!(BTreeSet::from_iter(given.iter().map(|key| key >> 28)).len() == 14);
}

#[test]
fn the_flush_key_allows_a_read_of_eight_bytes_and_nothing_else() {
    let keys = &Keys::new(1);
    let access = |address, length, access| offset(keys, range(0xFF, address, length, access), QP);
    assert_eq!([access(0, 8, READ), access(4, 1, READ)], [Ok(0), Ok(4)]);
    assert_eq!(
        [access(1, 8, READ), access(0, 8, WRITE)],
        [Err(Denial::Range), Err(Denial::Rights)]
    );
}

#[test]
fn a_peer_may_change_only_memory_that_its_owner_may_write() {
    let keys = &mut Keys::new(1);
    let read_only =
        Bind { region: Lkey(register(keys, Access::BIND)), ..window(keys, MwType::Type1) };
    for access in [WRITE, Access::REMOTE_ATOMIC] {
        assert!(Keys::check_region(&memory(8), 0, access).is_err());
        assert!(Keys::check_region(&memory(8), 0, access | Access::LOCAL_WRITE).is_ok());
        assert_eq!(keys.bind(PD, QP, &Bind { access, ..read_only }), Err(Denial::Rights));
    }
    assert_eq!(keys.bind(PD, QP, &read_only), Ok(()));
}

#[test]
fn a_window_is_bound_only_within_a_region_of_its_domain_that_allows_it() {
    let keys = &mut Keys::new(1);
    let (bind, plain) = (window(keys, MwType::Type2), register(keys, READ));
    assert_eq!(keys.bind(OTHER_PD, QP, &bind), Err(Denial::Domain));
    for (wrong, denial) in [
        (Bind { key: Rkey(plain), ..bind }, Denial::Key),
        (Bind { region: Lkey(plain), ..bind }, Denial::Rights),
        (Bind { region: Lkey(bind.key.0), ..bind }, Denial::Key),
        (Bind { address: 0xFF, ..bind }, Denial::Range),
        (Bind { address: 0x1F1, ..bind }, Denial::Range),
        (Bind { length: 0, ..bind }, Denial::Window),
    ] {
        assert_eq!(keys.bind(PD, QP, &wrong), Err(denial));
    }
    let zero_based = Bind { access: READ | Access::ZERO_BASED, ..bind };
    assert_eq!(keys.bind(PD, QP, &zero_based), Ok(()));
    assert_eq!(offset(keys, range(bind.key.0, 4, 12, READ), QP), Ok(4));
    assert_eq!(keys.bind(PD, QP, &bind), Err(Denial::Window));
    let first_type = Bind { key: window(keys, MwType::Type1).key, ..zero_based };
    assert_eq!(keys.bind(PD, QP, &first_type), Err(Denial::Window));
}

#[test]
fn a_window_gives_peers_its_own_range_and_rights_and_type_2_only_through_its_qp() {
    for (kind, other_qp) in [(MwType::Type1, Ok(0)), (MwType::Type2, Err(Denial::Domain))] {
        let keys = &mut Keys::new(1);
        let bind = window(keys, kind);
        let whole = range(bind.key.0, 0x110, 0x10, READ);
        assert_eq!(offset(keys, whole, QP), Err(Denial::Key));
        keys.bind(PD, QP, &bind).unwrap();
        assert_eq!([QP, OTHER_QP].map(|qp| offset(keys, whole, qp)), [Ok(0), other_qp]);
        for (wrong, denial) in [
            (MemoryRange { length: 0x11, ..whole }, Denial::Range),
            (MemoryRange { access: WRITE, ..whole }, Denial::Rights),
            (MemoryRange { access: Access::empty(), ..whole }, Denial::Key),
        ] {
            assert_eq!(offset(keys, wrong, QP), Err(denial));
        }
    }
}

#[test]
fn a_region_is_busy_until_its_last_window_is_invalidated_unbound_or_removed() {
    let keys = &mut Keys::new(1);
    let binds = [MwType::Type2, MwType::Type1, MwType::Type1].map(|kind| window(keys, kind));
    let region = binds[0].region;
    let [second_type, unbound, removed] = binds.map(|it| Bind { region, ..it });
    [second_type, unbound, removed].iter().for_each(|it| keys.bind(PD, QP, it).unwrap());
    assert_eq!(keys.of_domains(&[PD])[..3], binds.map(|it| it.key.0));
    assert_eq!(keys.of_domains(&[OTHER_PD]), [0; 0]);

    assert_eq!(keys.invalidate(OTHER_PD, QP, second_type.key), Err(Denial::Domain));
    assert_eq!(keys.invalidate(PD, OTHER_QP, second_type.key), Err(Denial::Domain));
    assert_eq!(keys.invalidate(PD, QP, Rkey(second_type.key.0 ^ 1)), Err(Denial::Key));
    assert_eq!(keys.invalidate(PD, QP, unbound.key), Err(Denial::Window));
    assert_eq!(keys.invalidate(PD, QP, Rkey(region.0)), Err(Denial::Window));
    keys.invalidate(PD, QP, second_type.key).unwrap();
    keys.bind(PD, QP, &Bind { length: 0, ..unbound }).unwrap();
    for key in [second_type.key, unbound.key] {
        assert_eq!(offset(keys, range(key.0, 0x110, 1, READ), QP), Err(Denial::Key));
    }
    assert!(matches!(keys.remove(region.0), Err(Error::Busy(_))));
    keys.remove(removed.key.0).unwrap();
    keys.remove(region.0).unwrap();
}

#[test]
fn memlock_counts_whole_pages_while_they_are_registered_and_none_on_demand() {
    let (keys, pages) = (&mut Keys::new(1), memory(4 * 4096));
    let limits = &Limits { memlock: 3 * 4096, ..Limits::default() };
    let fits = |keys: &mut Keys, offset, length, access, old| {
        keys.check_limits(limits, &pages.part(offset, length).unwrap(), access, old).is_ok()
    };
    let key = keys.register(PD, pages.part(4095, 2).unwrap(), 0, READ).unwrap();
    assert!(fits(keys, 0, 4096, READ, None) && !fits(keys, 1, 4096, READ, None));
    assert!(fits(keys, 0, 4 * 4096, Access::ON_DEMAND, None));
    assert!(fits(keys, 0, 3 * 4096, READ, Some(key)));
    keys.reregister(key, PD, pages.part(0, 1).unwrap(), 0, READ).unwrap();
    assert!(fits(keys, 1, 4096, READ, None) && !fits(keys, 0, 3 * 4096, READ, None));
    keys.remove(key).unwrap();
    assert!(fits(keys, 0, 3 * 4096, READ, None));
}

#[test]
fn a_violation_says_on_which_side_of_its_region_a_range_lies() {
    let keys = &mut Keys::new(1);
    let key = register(keys, READ);
    let sentence = |address, denial| {
        let violation = AccessViolation::new(range(key, address, 0x10, WRITE), denial, keys);
        violation.in_process(None).to_string().replace(&format!("{key:#x}"), "K")
    };
    for (address, start) in [
        (0xF0, "bytes 0xf0..0x100 lie outside"),
        (0xFD, "bytes 0xfd..0x10d start 3 before"),
        (0x1F2, "bytes 0x1f2..0x202 end 2 past"),
        (0x200, "bytes 0x200..0x210 lie outside"),
    ] {
        assert_eq!(
            sentence(address, Denial::Range),
            format!("{start} MR K, which is 0x100..0x200")
        );
    }
    assert_eq!(sentence(0, Denial::Rights), "MR K was registered without IBV_ACCESS_REMOTE_WRITE");
}

#[test]
fn the_table_does_not_grow_while_regions_come_and_go() {
    let keys = &mut Keys::new(1);
    for _ in 0..1000 {
        let key = register(keys, READ);
        let (position, ..) = keys.numbered_regions().next().unwrap();
        assert!(position < 300);
        keys.remove(key).unwrap();
    }
}

#[test]
fn a_vacant_entry_of_a_cache_has_no_key_of_its_position() {
    let positions = Keys::new(7).positions();
    for position in [0, 1, 2, 0xF_FFFF] {
        assert_ne!(positions.of(positions.vacant(position).key()), position);
    }
}
