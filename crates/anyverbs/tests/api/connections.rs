//! Listening, connecting and accepting.

use anyverbs::*;

use crate::support::*;

fn listening() -> Outcome<(Listener, End, End)> {
    let fabric = Fabric::private()?;
    let (server, client) =
        (End::new(fabric.open()?, QpType::Rc)?, End::new(fabric.open()?, QpType::Rc)?);
    Ok((Listener::bind(&server.device, "127.0.0.1:0".parse()?)?, server, client))
}

#[test]
fn private_data_and_messages_cross_and_a_dropped_end_disconnects() -> Outcome {
    let (listener, server, client) = listening()?;
    let address = listener.local_addr();
    assert!(listener.try_request()?.is_none());
    let calling = std::thread::spawn(move || -> Outcome {
        let connection = Connection::connect(client.qp, address, b"ask")?;
        assert!(!connection.is_closed()?);
        assert_eq!(
            (&connection.private_data()[..7], connection.peer_addr()),
            (&b"answer\0"[..], address)
        );
        connection.post(0, Request::send(client.pd.buffer_from(b"data")?))?;
        Ok(client.cq.wait()?.ok().map(drop)?)
    });
    let request = listener.request()?;
    assert_eq!(request.private_data(), [&b"ask"[..], &[0; 53]].concat());
    for id in [1, 2] {
        server.qp.post_receive(id, server.pd.buffer(8)?)?;
    }
    let connection = request.accept(server.qp, b"answer")?;
    assert_eq!(&server.cq.wait()?.ok()?.buffer[..], b"data");
    connection.closed()?;
    assert!(connection.is_closed()?);
    assert_eq!(server.cq.wait()?.failure.map(Failure::status), Some(Status::Flushed));
    calling.join().unwrap()
}

#[test]
fn a_rejection_carries_its_reason_and_data() -> Outcome {
    let (listener, server, client) = listening()?;
    let address = listener.local_addr();
    let calling = std::thread::spawn(move || Connection::connect(client.qp, address, b""));
    listener.request()?.reject(b"no")?;
    let refused = calling.join().unwrap();
    assert!(
        matches!(refused, Err(ConnectError::Rejected { reason: 28, private_data, .. }) if private_data.starts_with(b"no\0"))
    );

    drop(listener);
    let refused = Connection::connect(server.qp, address, b"").unwrap_err();
    assert_eq!(
        refused.to_string(),
        "the peer rejected the connection: nobody listens on that port"
    );
    Ok(())
}

#[test]
fn a_taken_port_oversize_data_and_another_host_are_refused_with_their_causes() -> Outcome {
    let (listener, server, client) = listening()?;
    let taken = Listener::bind(&client.device, listener.local_addr()).unwrap_err();
    assert_eq!(std::io::Error::from(taken).kind(), std::io::ErrorKind::AddrInUse);
    let oversize = Connection::connect(client.qp, listener.local_addr(), &[0; 57]).unwrap_err();
    assert_eq!(
        oversize.to_string(),
        "57 bytes of private data exceed the 56 that the message has room for"
    );
    let far = Connection::connect(server.qp, "198.51.100.7:1".parse()?, b"").unwrap_err();
    assert!(far.to_string().contains("--net"), "{far}");
    Ok(())
}

#[tokio::test]
async fn both_ends_run_on_one_tokio_thread() -> Outcome {
    let (listener, server, client) = listening()?;
    let address = listener.local_addr();
    let serving = tokio::spawn(async move {
        server.qp.post_receive(0, server.pd.buffer(8)?)?;
        let connection = listener.request_async().await?.accept_async(server.qp, b"").await?;
        let received = server.cq.wait_async().await?.ok()?;
        connection.closed_async().await?;
        Outcome::Ok(received.buffer.to_vec())
    });
    let connection = Connection::connect_async(client.qp, address, b"").await?;
    connection.post(0, Request::send(client.pd.buffer_from(b"data")?))?;
    client.cq.wait_async().await?.ok()?;
    connection.disconnect()?;
    assert_eq!(serving.await??, b"data");
    Ok(())
}
