//! Keys as requests meet them, through the endpoints' caches.

use anyverbs_device::engine::endpoints::FIRST;
use anyverbs_device::{Error, EventKind, MwType};
use anyverbs_transport::{Access, Bind, Denial, Failure, Operation, QpType, Remote};
use anyverbs_wire::{Rkey, Trailer};

use super::testbed::*;

#[test]
fn a_window_allows_its_range_from_its_binding_until_either_end_invalidates_it() {
    for is_remote in [false, true] {
        let mut bed = Testbed::new(Link::Shm, 2);
        let ([a, b], pd) = (bed.pair(QpType::Rc), bed.hosts[1].pd);
        let memory = bed.register(1, &[0; 6], Access::LOCAL_WRITE | Access::BIND);
        let key = Rkey(bed.call(1, FIRST, |it| it.create_window(pd, MwType::Type2)).unwrap() ^ 1);
        let (region, address, access) = (memory.sge.key, START + 2, Access::REMOTE_WRITE);
        let (bind, none) = (Bind { key, region, address, length: 2, access }, bed.zeros(1, 0));
        assert_eq!(bed.execute(b, Operation::Bind(bind), &none), None);
        let (write, ones) =
            (Operation::Write(Remote { address, key }, None), bed.buffer(0, &[1; 2]));
        assert_eq!(bed.execute(a, write, &ones), None);
        assert_refused!(bed.deregister(1, region.0), Error::Busy(_));

        let twos = bed.buffer(0, &[2; 2]);
        let invalidation = if is_remote {
            bed.receive(b, 0, &bed.zeros(1, 2));
            bed.execute(a, Operation::Send(Trailer::Invalidate(key)), &twos)
        } else {
            bed.execute(b, Operation::Invalidate(key), &none)
        };
        assert_eq!(invalidation, None);
        assert_eq!(bed.execute(a, write, &twos), Some(Failure::RefusedAccess));
        assert_eq!(bed.events(1), [(EventKind::QpAccess, b.token)]);
        assert_eq!(memory.bytes(), [0, 0, 1, 1, 0, 0]);
        bed.deregister(1, region.0).unwrap();
    }
}

#[test]
fn a_region_that_is_registered_anew_has_its_new_memory_rights_and_domain_on_every_endpoint() {
    let options = Options { extra_cores: 1, ..Options::default() };
    let mut bed = Testbed::pair_with(Link::Shm, 1, options);
    let senders = [(); 2].map(|()| bed.pair(QpType::Rc)[0]);
    let (old, new, local) = (bed.buffer(1, &[1]), bed.buffer(1, &[2]), bed.zeros(0, 1));
    let (key, pd, context) = (old.sge.key.0, bed.hosts[1].pd, bed.hosts[1].context);
    let reregister = |bed: &Testbed, pd, access| {
        let memory = new.region.clone();
        bed.endpoints(1).change_key(key, |it| it.reregister(key, pd, memory, 8, access)).unwrap()
    };
    for qp in senders {
        assert_eq!((bed.execute(qp, old.read(), &local), local.bytes()), (None, vec![1]));
    }
    reregister(&bed, pd, Access::REMOTE_READ);
    let remote = Remote { address: 8, key: Rkey(key) };
    for qp in senders {
        let failure = bed.execute(qp, Operation::Read(remote), &local);
        assert_eq!((failure, local.bytes()), (None, vec![2]));
    }
    let refused = Some(Failure::RefusedAccess);
    assert_eq!(bed.execute(senders[0], Operation::Write(remote, None), &local), refused);

    let other = bed.call(1, FIRST, |it| it.alloc_pd(context)).unwrap();
    reregister(&bed, other, Access::REMOTE_READ);
    assert_eq!(bed.execute(senders[1], Operation::Read(remote), &local), refused);
    assert_refused!(bed.call(1, FIRST, |it| it.dealloc_pd(other)), Error::Busy(_));
    reregister(&bed, pd, Access::REMOTE_READ);
    bed.call(1, FIRST, |it| it.dealloc_pd(other)).unwrap();
}

#[test]
fn a_long_write_that_ends_outside_either_region_stores_nothing() {
    for link in LINKS {
        let mut bed = Testbed::new(link, 2);
        let [first, second] = [(); 2].map(|()| bed.pair(QpType::Rc)[0]);
        let (source, target) = (bed.buffer(0, &[1; 100_001]), bed.zeros(1, 100_000));
        assert_eq!(bed.execute(first, target.write(), &source), Some(Failure::RefusedAccess));

        let mut overlong = source.part(2, 99_999);
        overlong.sge.length += 1;
        let failure = bed.execute(second, target.write(), &overlong);
        assert_eq!(failure, Some(Failure::LocalMemory(Denial::Range)));
        assert!(!target.bytes().contains(&1));
    }
}

#[test]
fn only_an_on_demand_region_with_the_right_can_be_prefetched() {
    let bed = Testbed::new(Link::Shm, 1);
    let (pinned, pd) = (bed.zeros(0, 16), bed.hosts[0].pd);
    let part = bed.register(0, &[0; 16], Access::ON_DEMAND).part(4, 8);
    let range = |buffer: &Buffer, access| {
        let found = bed.with_first(0, |it| it.on_demand_range(pd, &buffer.sge, access));
        found.map(|it| (it.address(), it.length()))
    };
    assert_eq!(range(&part, Access::empty()), Ok((part.region.address(), 8)));
    assert_eq!(range(&part, Access::LOCAL_WRITE), Err(Denial::Rights));
    assert_eq!(range(&pinned, Access::empty()), Err(Denial::Rights));
}

#[test]
fn a_region_that_is_emptied_keeps_its_key_and_gives_no_access() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ([a, _], source, target) = (bed.pair(QpType::Rc), bed.zeros(0, 8), bed.zeros(1, 8));
    let (key, pd) = (source.sge.key.0, bed.hosts[0].pd);
    assert_eq!(bed.execute(a, target.write(), &source), None);
    bed.endpoints(0).change_key(key, |it| it.empty_region(pd, key)).unwrap();
    assert_eq!(bed.execute(a, target.write(), &source), Some(Failure::LocalMemory(Denial::Range)));
    bed.deregister(0, key).unwrap();
}
