//! What a stream promises its reader and its writer.

use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::*;

fn read_all(mut stream: &Stream) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).map(|_| bytes)
}

fn polled(fd: impl AsFd, wanted: PollFlags, within: Duration) -> Result<PollFlags> {
    let mut fds = [PollFd::new(&fd, wanted)];
    poll(&mut fds, Some(&within.try_into()?))?;
    Ok(fds[0].revents())
}

#[test]
fn bytes_cross_both_ways_at_once_in_pieces_of_any_size() -> Result<()> {
    let tiny =
        Options { chunk_size: 1000, send_chunks: 1, receive_chunks: 1, ..options(Setup::Tcp) };
    for (options, length) in
        [(options(SETUPS[0]), 8 << 20), (options(SETUPS[1]), 8 << 20), (tiny, 200_000)]
    {
        let (fixture, sent) = (Fixture::new(&options)?, random_bytes(length));
        let (client, server) = fixture.pair()?;
        assert_eq!(
            (client.peer_addr(), client.local_addr()),
            (server.local_addr(), server.peer_addr())
        );
        let piece = || 1 + fastrand::usize(..1 << fastrand::u8(..18));
        thread::scope(|scope| {
            for mut stream in [&client, &server] {
                let (mut rest, mut expected) = (&sent[..], &sent[..]);
                scope.spawn(move || {
                    while !rest.is_empty() {
                        rest = &rest[stream.write(&rest[..piece().min(rest.len())]).unwrap()..];
                    }
                    stream.shutdown();
                });
                scope.spawn(move || {
                    let mut buffer = vec![0; 1 << 17];
                    while let count @ 1.. = stream.read(&mut buffer[..piece()]).unwrap() {
                        assert!(expected.split_off(..count) == Some(&buffer[..count]));
                    }
                    assert!(expected.is_empty());
                });
            }
        });
        client.close().and(server.close())?;
        fixture.assert_all_returned()?;
        let counters = fixture.server.counters();
        let seen =
            ["tx_bytes", "rx_bytes", "rx_fin", "created_queue_pair"].map(|name| counters[name]);
        assert_eq!(seen, [length as u64, length as u64, 1, 1]);
    }
    Ok(())
}

#[test]
fn a_long_write_leaves_nothing_in_the_callers_bytes_when_it_returns_or_fails() -> Result<()> {
    let (fixture, sent) = (Fixture::new(&options(Setup::Tcp))?, random_bytes(6 << 20));
    let (mut client, mut server) = fixture.pair()?;
    client.set_timeout(None);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for part in sent.chunks(3 << 20) {
                let mut bytes = part.to_vec();
                client.write_all(&bytes)?;
                bytes.fill(0);
            }
            (0..100).try_for_each(|_| client.write_all(&sent))
        });
        let mut received = vec![0; sent.len()];
        server.read_exact(&mut received)?;
        assert!(received == sent);
        server.abort();
        assert!(writer.join().unwrap().is_err());
        Ok(())
    })
}

#[test]
fn a_half_closed_stream_still_reads() -> Result<()> {
    for setup in SETUPS {
        let fixture = Fixture::new(&options(setup))?;
        let (mut client, server) = fixture.pair()?;
        assert_eq!(client.write(b"")?, 0);
        client.write_all(b"ask")?;
        client.shutdown();
        assert_fails(client.write(b"more"), ErrorKind::BrokenPipe, "shut down");
        assert_eq!((read_all(&server)?, read_all(&server)?), (b"ask".into(), Vec::new()));
        assert_carries(&server, &client, 3 << 20)?;
        drop(server);
        assert_eq!(read_all(&client)?, b"");
    }
    Ok(())
}

#[test]
fn a_close_and_a_drop_deliver_what_the_peer_had_no_room_for() -> Result<()> {
    let bytes = random_bytes(8 << 20);
    for (setup, waits) in SETUPS.into_iter().flat_map(|setup| [(setup, true), (setup, false)]) {
        let fixture = Fixture::new(&options(setup))?;
        let (mut client, server) = fixture.pair()?;
        let count = write_until_rnr(&fixture, &mut client, &bytes)?;
        assert!(fixture.client.counters()["inflight_tx_chunks"] > 0);
        // The messenger and its device go too, as when a program returns from `main`.
        let messenger = fixture.client;
        let closing = thread::spawn(move || {
            drop(messenger);
            if waits { client.close() } else { Ok(()) }
        });
        assert!(read_all(&server)? == bytes[..count]);
        closing.join().unwrap()?;
    }
    Ok(())
}

#[test]
fn a_drop_that_cannot_deliver_in_time_is_an_error_to_the_peer() -> Result<()> {
    let fixture =
        Fixture::new(&Options { linger: Duration::from_millis(10), ..options(Setup::Tcp) })?;
    let (mut client, server) = fixture.pair()?;
    write_until_rnr(&fixture, &mut client, &random_bytes(8 << 20))?;
    drop(client);
    assert_eq!(leaks(&fixture.client)?, [""; 0]);
    assert_fails(read_all(&server), ErrorKind::ConnectionReset, "gone without closing");
    Ok(())
}

#[test]
fn an_abort_is_an_error_after_the_data_that_had_arrived() -> Result<()> {
    for setup in SETUPS {
        let fixture = Fixture::new(&options(setup))?;
        let (client, server) = fixture.pair()?;
        (&client).write_all(b"last words")?;
        wait_until("they arrive", || Ok(fixture.server.counters()["rx_bytes"] == 10))?;
        client.abort();
        let mut bytes = Vec::new();
        assert_fails((&server).read_to_end(&mut bytes), ErrorKind::ConnectionReset, "gone");
        assert_eq!(bytes, b"last words");
        assert_fails((&server).write(b"?"), ErrorKind::ConnectionReset, "gone");
        assert_fails(server.close(), ErrorKind::ConnectionReset, "gone");
    }
    Ok(())
}

#[test]
fn writing_to_a_peer_that_has_closed_fails() -> Result<()> {
    for setup in SETUPS {
        let fixture = Fixture::new(&options(setup))?;
        let (client, server) = fixture.pair()?;
        server.close()?;
        let endless = std::io::copy(&mut std::io::repeat(0), &mut &client);
        assert_fails(endless, ErrorKind::BrokenPipe, "the peer has closed");
        assert_eq!(read_all(&client)?, b"");
    }
    Ok(())
}

#[test]
fn the_descriptors_say_when_a_call_would_not_wait() -> Result<()> {
    let (both, now) = (PollFlags::IN | PollFlags::OUT, Duration::ZERO);
    let mut fixture = Fixture::new(&options(Setup::Tcp))?;
    fixture.listener.set_nonblocking(true);
    assert_fails(fixture.listener.accept(), ErrorKind::WouldBlock, "");
    let mut client = fixture.client.connect(fixture.listener.local_addr())?;
    assert_eq!(polled(&fixture.listener, PollFlags::IN, WAIT_TIMEOUT)?, PollFlags::IN);
    let mut server = fixture.listener.accept()?;
    assert!(polled(&fixture.listener, PollFlags::IN, now)?.is_empty());

    server.set_timeout(Some(Duration::from_millis(1)));
    assert_fails((&server).read(&mut [0]), ErrorKind::TimedOut, "");
    server.set_nonblocking(true);
    assert_fails((&server).read(&mut [0]), ErrorKind::WouldBlock, "");
    assert_eq!(polled(server.descriptor()?, both, now)?, PollFlags::OUT);

    client.descriptor()?;
    let mut left = write_until_rnr(&fixture, &mut client, &random_bytes(8 << 20))?;
    assert!(polled(client.descriptor()?, both, now)?.is_empty());
    while left > 0 {
        assert_eq!(polled(server.descriptor()?, PollFlags::IN, WAIT_TIMEOUT)?, PollFlags::IN);
        left -= (&server).read(&mut [0; 10_000])?;
    }
    assert_eq!(polled(server.descriptor()?, both, now)?, PollFlags::OUT);
    assert_eq!(polled(client.descriptor()?, both, WAIT_TIMEOUT)?, PollFlags::OUT);

    client.abort();
    wait_until("it hangs up", || {
        Ok(polled(server.descriptor()?, both, now)? == both | PollFlags::HUP)
    })
}

#[test]
fn a_failed_device_fails_its_streams() -> Result<()> {
    let fabric = Fabric::private()?;
    let device = anyverbs::Device::options().fabric(fabric.name()).open()?;
    let messenger = Messenger::new(&device, &options(Setup::Tcp))?;
    let listener = messenger.listen("127.0.0.1:0")?;
    let (client, server) = (messenger.connect(listener.local_addr())?, listener.accept()?);
    drop(fabric);
    for stream in [client, server] {
        assert_fails(read_all(&stream), ErrorKind::ConnectionAborted, "daemon has ended");
    }
    Ok(())
}

#[tokio::test]
async fn tasks_echo_through_one_thread() -> Result<()> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let (fixture, sent) =
        (Fixture::new(&options(Setup::ConnectionManager))?, random_bytes(5 << 20));
    let client = fixture.client.connect_async(fixture.listener.local_addr()).await?;
    let (mut from, mut to) = tokio::io::split(fixture.listener.accept_async().await?);
    let echo = tokio::spawn(async move {
        tokio::io::copy(&mut from, &mut to).await?;
        from.unsplit(to).close_async().await
    });
    let ((mut from, mut to), mut received) = (tokio::io::split(client), Vec::new());
    let write = async {
        to.write_all(&sent).await?;
        to.shutdown().await
    };
    tokio::try_join!(write, from.read_to_end(&mut received))?;
    assert!(received == sent);
    Ok(echo.await??)
}

#[test]
fn options_out_of_range_are_refused_by_name() -> Result<()> {
    let made = Messenger::new(
        &Fabric::private()?.open()?,
        &Options { chunk_size: 0, ..Options::default() },
    );
    assert_fails(made, ErrorKind::InvalidInput, "chunk_size must be from 1 to 16777216, not 0");
    assert_eq!(Options::default().ack_timeout(), 18);
    Ok(())
}

#[test]
fn every_counter_of_cephs_is_there_under_its_name() -> Result<()> {
    let names = "polling inflight_tx_chunks rx_bufs_in_use rx_bufs_total tx_total_wc \
        tx_total_wc_errors tx_retry_errors tx_wr_flush_errors rx_total_wc rx_total_wc_errors rx_fin \
        total_async_events async_last_wqe_events handshake_errors created_queue_pair \
        active_queue_pair tx_no_mem tx_parital_mem tx_failed_post tx_chunks tx_bytes rx_chunks \
        rx_bytes pending_sent_conns";
    let counters = Messenger::new(&Fabric::private()?.open()?, &Options::default())?.counters();
    for name in names.split(' ') {
        assert!(counters.contains_key(name), "{name}");
    }
    Ok(())
}
