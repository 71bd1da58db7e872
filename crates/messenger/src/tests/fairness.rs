//! Connections that are not read, beside one that is.

use super::*;

#[test]
fn a_thousand_unread_connections_leave_another_its_way_and_lose_nothing() -> Result<()> {
    // Two sockets for each, which is more than the usual soft limit.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised)?;

    let options = Options { chunk_size: 1024, ..options(Setup::Tcp) };
    let (ends, bytes) = (Ends::new(&options)?, noise(1 << 20));
    let mut unread = Vec::new();
    for _ in 0..1000 {
        let (mut client, server) = ends.pair()?;
        unread.push((write_ahead(&mut client, &bytes)?, client, server));
    }
    let (client, server) = ends.pair()?;
    for _ in 0..10 {
        for (count, client, _) in &mut unread {
            *count += write_ahead(client, &bytes[*count..])?;
        }
        assert_carries(&client, &server, 10_000)?;
    }
    let (sender, receiver) = (ends.client.counters(), ends.server.counters());
    assert!((1000..=1280).contains(&sender["inflight_tx_chunks"]), "{sender:?}");
    assert!((1000..=1344).contains(&receiver["rx_bufs_in_use"]), "{receiver:?}");
    assert_eq!(sender["tx_no_mem"], 0);

    unread.iter().for_each(|(_, client, _)| client.shutdown());
    let mut received = vec![Vec::new(); unread.len()];
    // Side by side, since each has a wait of its own before its peer tries again.
    wait_until("all have ended", || {
        let mut ended = true;
        for ((.., server), received) in unread.iter_mut().zip(&mut received) {
            server.set_nonblocking(true);
            ended &= server.read_to_end(received).is_ok();
        }
        Ok(ended)
    })?;
    assert!(unread.iter().zip(received).all(|((count, ..), received)| received == bytes[..*count]));
    drop((unread, client, server));
    ends.assert_all_returned()
}

#[test]
fn short_messages_share_a_chunk_while_they_wait() -> Result<()> {
    let ends = Ends::new(&options(Setup::Tcp))?;
    let (mut client, mut server) = ends.pair()?;
    let (sent, mut received) = (noise(10_000), vec![0; 10_000]);
    sent.chunks(10).try_for_each(|piece| client.write_all(piece))?;
    wait_until("all has arrived", || Ok(ends.server.counters()["rx_chunks"] == 1000))?;
    assert_eq!(ends.server.counters()["rx_bufs_in_use"], 1);
    server.read_exact(&mut received)?;
    assert!(received == sent);
    Ok(())
}

#[test]
fn a_writer_waits_for_an_empty_pool_until_a_chunk_returns() -> Result<()> {
    let ends = Ends::new(&Options { send_chunks: 1, ..options(Setup::Tcp) })?;
    let ((mut hog, _unread), (client, server)) = (ends.pair()?, ends.pair()?);
    clog(&ends, &mut hog, &noise(8 << 20))?;
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| assert_carries(&client, &server, 10));
        wait_until("both wait", || Ok(ends.client.counters()["pending_sent_conns"] == 2))?;
        assert!(ends.client.counters()["tx_no_mem"] >= 2);
        hog.abort();
        waiter.join().unwrap()
    })
}
