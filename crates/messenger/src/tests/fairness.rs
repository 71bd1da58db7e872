//! Connections that are not read, beside one that is.

use super::*;

#[test]
fn a_thousand_unread_connections_do_not_block_another_and_lose_nothing() -> Result<()> {
    // Two sockets for each, which is more than the usual soft limit.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised)?;

    let options = Options { chunk_size: 1024, ..options(Setup::Tcp) };
    let (fixture, bytes) = (Fixture::new(&options)?, random_bytes(1 << 20));
    let mut unread = Vec::new();
    for _ in 0..1000 {
        let (mut client, server) = fixture.pair()?;
        unread.push((write_ahead(&mut client, &bytes)?, client, server));
    }
    let (client, server) = fixture.pair()?;
    for _ in 0..10 {
        for (count, client, _) in &mut unread {
            *count += write_ahead(client, &bytes[*count..])?;
        }
        assert_carries(&client, &server, 10_000)?;
    }
    let (sender, receiver) = (fixture.client.counters(), fixture.server.counters());
    assert!((1000..=1280).contains(&sender["inflight_tx_chunks"]), "{sender:?}");
    assert!((1000..=1344).contains(&receiver["rx_bufs_in_use"]), "{receiver:?}");
    assert_eq!(sender["tx_no_mem"], 0);

    unread.iter().for_each(|(_, client, _)| client.shutdown());
    let mut received = vec![Vec::new(); unread.len()];
    // Read all streams together, since each waits out an RNR timer of its own before its peer retries.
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
    fixture.assert_all_returned()
}

#[test]
fn short_messages_share_a_chunk_while_they_wait() -> Result<()> {
    let fixture = Fixture::new(&options(Setup::Tcp))?;
    let (mut client, mut server) = fixture.pair()?;
    let (sent, mut received) = (random_bytes(10_000), vec![0; 10_000]);
    sent.chunks(10).try_for_each(|piece| client.write_all(piece))?;
    wait_until("all has arrived", || Ok(fixture.server.counters()["rx_chunks"] == 1000))?;
    assert_eq!(fixture.server.counters()["rx_bufs_in_use"], 1);
    server.read_exact(&mut received)?;
    assert!(received == sent);
    Ok(())
}

#[test]
fn a_writer_waits_for_an_empty_pool_until_a_chunk_returns() -> Result<()> {
    let fixture = Fixture::new(&Options { send_chunks: 1, ..options(Setup::Tcp) })?;
    let ((mut hog, _unread), (client, server)) = (fixture.pair()?, fixture.pair()?);
    write_until_rnr(&fixture, &mut hog, &random_bytes(8 << 20))?;
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| assert_carries(&client, &server, 10));
        wait_until("both wait", || Ok(fixture.client.counters()["pending_sent_conns"] == 2))?;
        assert!(fixture.client.counters()["tx_no_mem"] >= 2);
        hog.abort();
        waiter.join().unwrap()
    })
}
