//! Every operation moves exactly its bytes.

use anyverbs::*;

use crate::support::*;

const SIZES: [usize; 8] = [0, 1, 44, 45, 4096, 4097, 100_003, 9 << 20];

#[test]
fn sends_of_every_size_arrive_whole_on_rc_and_uc() -> Outcome {
    for kind in [QpType::Rc, QpType::Uc] {
        let (a, b) = pair(kind)?;
        for size in SIZES {
            b.qp.post_receive(7, b.pd.buffer(size + 5)?)?;
            a.run(Request::send_with_immediate(a.pd.buffer_from(&random_bytes(size))?, 9))?.ok()?;
            let received = b.next()?.ok()?;
            assert!(received.buffer[..] == random_bytes(size), "{kind:?}, {size} bytes");
            assert_eq!((received.id, received.immediate, received.is_receive), (7, Some(9), true));
        }
    }
    Ok(())
}

#[test]
fn writes_and_reads_reach_a_peer_that_never_polls() -> Outcome {
    let (a, b) = pair(QpType::Rc)?;
    for size in SIZES {
        let region = b.pd.share(size + 6, Access::WRITE | Access::READ)?;
        a.run(Request::write(a.pd.buffer_from(&random_bytes(size))?, region.remote().offset(3)))?
            .ok()?;
        let read = a.run(Request::read(a.pd.buffer(size + 6)?, region.remote()))?.ok()?;
        assert!(
            read.buffer[..] == [&[0; 3], &random_bytes(size)[..], &[0; 3]].concat(),
            "{size} bytes"
        );
    }
    Ok(())
}

#[test]
fn a_request_that_is_said_to_be_followed_leaves_also_if_it_is_not() -> Outcome {
    let (a, b) = pair(QpType::Rc)?;
    for id in 0..3 {
        b.qp.post_receive(id, b.pd.buffer(9000)?)?;
        a.qp.post(id, Request::send(a.pd.buffer_from(&random_bytes(9000))?).followed())?;
        assert!(b.next()?.ok()?.buffer[..] == random_bytes(9000));
    }
    Ok(())
}

#[test]
fn a_followed_request_leaves_before_its_queue_pair_is_dropped() -> Outcome {
    let (a, b) = pair(QpType::Uc)?;
    b.qp.post_receive(0, b.pd.buffer(9000)?)?;
    a.qp.post(0, Request::send(a.pd.buffer_from(&random_bytes(9000))?).followed())?;
    drop(a.qp);
    assert!(b.next()?.ok()?.buffer[..] == random_bytes(9000));
    Ok(())
}

#[test]
fn a_write_with_immediate_data_lands_and_then_completes_a_receive() -> Outcome {
    let (a, b) = pair(QpType::Rc)?;
    let (region, mut landed) = (b.pd.share(5000, Access::WRITE)?, vec![0; 5000]);
    b.qp.post_receive(7, b.pd.buffer(0)?)?;
    a.run(Request::write_with_immediate(
        a.pd.buffer_from(&random_bytes(5000))?,
        region.remote(),
        9,
    ))?
    .ok()?;
    let received = b.next()?.ok()?;
    region.read_at(0, &mut landed)?;
    assert_eq!((received.id, received.immediate, landed), (7, Some(9), random_bytes(5000)));
    Ok(())
}

#[test]
fn a_message_of_one_gibibyte_arrives_whole() -> Outcome {
    let (a, b) = pair(QpType::Rc)?;
    let mut buffer = a.pd.buffer(1 << 30)?;
    buffer
        .chunks_mut(8)
        .zip(0u64..)
        .for_each(|(word, index)| word.copy_from_slice(&index.to_ne_bytes()));
    b.qp.post_receive(0, b.pd.buffer(1 << 30)?)?;
    let sent = a.run(Request::send(buffer))?.ok()?;
    assert!(b.next()?.ok()?.buffer[..] == sent.buffer[..]);
    Ok(())
}

#[test]
fn a_datagram_can_be_answered_from_its_completion() -> Outcome {
    let (a, b) = pair(QpType::Ud)?;
    a.qp.post_receive(0, a.pd.buffer(140)?)?;
    b.qp.post_receive(0, b.pd.buffer(140)?)?;
    a.run(Request::send(a.pd.buffer_from(&random_bytes(100))?).to(b.qp.endpoint()))?.ok()?;
    let received = b.next()?.ok()?;
    b.run(Request::send(received.buffer).to(received.sender.ok_or("no sender")?))?.ok()?;
    assert_eq!(a.next()?.ok()?.buffer[..], random_bytes(100));
    Ok(())
}

#[test]
fn threads_that_share_a_queue_pair_each_get_a_different_old_value() -> Outcome {
    let (a, b) = pair(QpType::Rc)?;
    let region = b.pd.share(8, Access::ATOMIC)?;
    let add = || -> Outcome<Vec<u64>> {
        let (mut buffer, mut seen) = (a.pd.buffer(8)?, Vec::new());
        for _ in 0..2000 {
            buffer = a.run(Request::fetch_add(buffer, region.remote(), 1))?.ok()?.buffer;
            seen.push(u64::from_ne_bytes(buffer[..].try_into()?));
        }
        Ok(seen)
    };
    let seen = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(add)).map(|thread| thread.join().unwrap())
    });
    let mut seen = seen.into_iter().collect::<Outcome<Vec<_>>>()?.concat();
    seen.sort();
    assert!(seen.into_iter().eq(0..8000));
    Ok(())
}
