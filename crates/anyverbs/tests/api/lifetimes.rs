//! Buffers come back, and what is dropped is gone.

use std::time::Duration;

use anyverbs::*;

use crate::support::*;

#[test]
fn a_refused_request_returns_its_buffer() -> Outcome {
    let (a, b) = pair(QpType::Uc)?;
    let at = b.pd.share(8, Access::READ)?.remote();
    let refused = a.qp.post(1, Request::read(a.pd.buffer_from(b"mine")?, at)).unwrap_err();
    assert_eq!(
        (&refused.buffer[..], refused.to_string()),
        (&b"mine"[..], "a QP of type UC cannot do this operation".into())
    );
    let foreign = a.qp.post_receive(1, b.pd.buffer(8)?).unwrap_err();
    assert_eq!(foreign.to_string(), "the buffer is of another protection domain");
    Ok(())
}

#[test]
fn a_flush_returns_every_buffer_in_order() -> Outcome {
    let (a, _b) = pair(QpType::Rc)?;
    for id in 1..=3 {
        a.qp.post(id, Request::send(a.pd.buffer(id as usize)?))?;
    }
    a.qp.flush()?;
    for id in 1..=3 {
        let done = a.next()?;
        assert_eq!(
            (done.id, done.buffer.len() as u64, done.failure.map(Failure::status)),
            (id, id, Some(Status::Flushed))
        );
    }
    Ok(())
}

#[test]
fn a_dropped_queue_pair_leaves_no_completion() -> Outcome {
    let (End { qp, cq, pd, .. }, _b) = pair(QpType::Rc)?;
    qp.post_receive(1, pd.buffer(8)?)?;
    qp.flush()?;
    drop(qp);
    assert!(cq.wait_timeout(Duration::ZERO)?.is_none());
    Ok(())
}

#[test]
fn a_dropped_region_refuses_writes_also_from_a_peer_that_stored_them_itself() -> Outcome {
    let (a, b) = pair(QpType::Rc)?;
    let region = b.pd.share(8, Access::WRITE)?;
    let at = region.remote();
    let start = std::time::Instant::now();
    while a.device.counters()?["direct_writes"] == 0 {
        assert!(start.elapsed() < TIMEOUT, "no WRITE was stored directly");
        a.run(Request::write(a.pd.buffer(8)?, at))?.ok()?;
        // Direct writes are for a peer whose thread has gone to sleep.
        b.device.next_event(Duration::from_millis(1));
    }
    drop(region);
    let failure = a.run(Request::write(a.pd.buffer(8)?, at))?.failure;
    assert_eq!(failure.map(Failure::status), Some(Status::RemoteAccess));
    let event = b.device.next_event(TIMEOUT).ok_or("no event")?;
    assert_eq!((event.kind, event.qp), (EventKind::QpAccess, Some(b.qp.endpoint().qp)));
    Ok(())
}

#[test]
fn a_closed_device_fails_its_peers_requests_at_once() -> Outcome {
    let (a, b) = pair(QpType::Rc)?;
    a.qp.post(1, Request::send(a.pd.buffer(8)?))?;
    drop(b);
    let failure = a.next()?.failure.ok_or("it succeeded")?;
    assert_eq!(
        (failure.status(), failure.to_string()),
        (Status::RetryExceeded, "the peer's process has ended".into())
    );
    Ok(())
}

#[test]
fn a_fabric_has_one_host() -> Outcome {
    let fabric = Fabric::private()?;
    assert!(Fabric::host(fabric.name()).is_err());
    let joined = Device::options().fabric(fabric.name()).open()?;
    drop(fabric);
    assert_eq!(joined.next_event(TIMEOUT).map(|event| event.kind), Some(EventKind::DeviceFatal));
    Ok(())
}

#[test]
fn lent_bytes_are_sent_during_the_loan_and_never_read_after_it() -> Outcome {
    let (a, b) = pair(QpType::Rc)?;
    let post = |loan: &Loan<'_>| -> Outcome {
        Ok(a.qp.post(0, Request::send_lent(a.pd.buffer(0)?, loan, 1..4))?)
    };
    b.qp.post_receive(0, b.pd.buffer(8)?)?;
    a.pd.lend(b"bytes", |loan| post(loan).and_then(|()| a.next()))??.ok()?;
    assert_eq!(&b.next()?.buffer[..], b"yte");

    // With no receive at the peer, it has to be sent again.
    a.pd.lend(b"bytes", post)??;
    assert_eq!(a.next()?.failure.map(Failure::status), Some(Status::LocalProtection));
    Ok(())
}
