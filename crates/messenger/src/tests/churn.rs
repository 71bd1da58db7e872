//! Connections that end with sends in flight must return all their chunks.

use std::env;

use anyverbs_rig::Cmd;

use super::*;

const BATCH: usize = 100;

/// Makes this test program the peer that is killed, given a fabric and a listener's address.
const VICTIM: &str = "MESSENGER_TEST_VICTIM";

/// Pools in which each stream of a batch gets a short burst of sends, and soon has no room to receive.
fn small(setup: Setup) -> Options {
    Options { chunk_size: 256, send_chunks: 2000, receive_chunks: 500, ..options(setup) }
}

/// Writes on streams whose peers do not read, until each has been held back in turn, twice.
fn load(streams: &mut [Stream]) -> Result<()> {
    let bytes = random_bytes(64 << 10);
    for _ in 0..2 {
        streams.iter_mut().try_for_each(|stream| write_ahead(stream, &bytes).map(drop))?;
    }
    Ok(())
}

/// The client's streams and the server's, every one of which has sends that cannot complete.
fn loaded_batch(fixture: &Fixture) -> Result<[Vec<Stream>; 2]> {
    let pairs = (0..BATCH).map(|_| fixture.pair()).collect::<Result<(Vec<_>, Vec<_>)>>()?;
    let mut sides = [pairs.0, pairs.1];
    wait_until("all have sends in flight", || {
        sides.iter_mut().try_for_each(|streams| load(streams))?;
        Ok([&fixture.client, &fixture.server]
            .iter()
            .all(|it| it.counters()["inflight_tx_chunks"] >= BATCH as u64))
    })?;
    Ok(sides)
}

fn churn(setup: Setup, connections: usize) -> Result<()> {
    let fixture = Fixture::new(&small(setup))?;
    for _ in 0..connections / BATCH {
        let [clients, servers] = loaded_batch(&fixture)?;
        for (way, (client, server)) in clients.into_iter().zip(servers).enumerate() {
            let (first, second) = if way % 2 == 0 { (client, server) } else { (server, client) };
            match way / 2 % 4 {
                0 => drop((first, second)),
                1 => [first, second].into_iter().for_each(Stream::abort),
                2 => {
                    first.abort();
                    drop(second);
                }
                _ => {
                    drop(first);
                    second.abort();
                }
            }
        }
    }
    fixture.assert_all_returned()?;
    for counters in [fixture.client.counters(), fixture.server.counters()] {
        assert_eq!(counters["created_queue_pair"], connections as u64);
        assert!(counters["tx_wr_flush_errors"] >= connections as u64 / 4, "{counters:?}");
    }
    fixture.assert_serving()
}

#[test]
fn ten_thousand_connections_end_with_sends_in_flight_and_leave_nothing() -> Result<()> {
    churn(Setup::Tcp, 10_000)
}

#[test]
fn so_do_a_thousand_of_the_connection_manager() -> Result<()> {
    churn(Setup::ConnectionManager, 1000)
}

#[test]
fn so_do_ten_thousand_whose_process_is_killed() -> Result<()> {
    if let Ok(peer) = env::var(VICTIM) {
        return be_the_victim(&peer);
    }
    const EACH: usize = 4 * BATCH;
    let fixture = Fixture::new(&small(Setup::Tcp))?;
    let victim = Cmd::new(env::current_exe()?)
        .args(["whose_process_is_killed", "--nocapture"])
        .env(VICTIM, format!("{} {}", fixture.fabric.name(), fixture.listener.local_addr()));
    for _ in 0..10_000 / EACH {
        let mut process = victim.spawn()?;
        process.wait_for_text("loaded")?;
        let mut streams =
            (0..EACH).map(|_| fixture.listener.accept()).collect::<Result<Vec<_>, _>>()?;
        wait_until("all have sends in flight", || {
            load(&mut streams)?;
            Ok(fixture.server.counters()["inflight_tx_chunks"] >= EACH as u64)
        })?;
        process.kill()?;
        for mut stream in streams {
            assert_fails(
                stream.read_to_end(&mut Vec::new()),
                ErrorKind::ConnectionReset,
                "the peer",
            );
        }
    }
    assert!(fixture.server.counters()["tx_total_wc_errors"] >= 5000);
    fixture.assert_all_returned()?;
    fixture.assert_serving()
}

fn be_the_victim(peer: &str) -> Result<()> {
    let (fabric, address) = peer.split_once(' ').unwrap();
    let device = anyverbs::Device::options().fabric(fabric).open()?;
    let messenger = Messenger::new(&device, &small(Setup::Tcp))?;
    let mut streams =
        (0..4 * BATCH).map(|_| messenger.connect(address)).collect::<Result<Vec<_>, _>>()?;
    load(&mut streams)?;
    println!("loaded");
    std::thread::sleep(WAIT_TIMEOUT);
    anyhow::bail!("nobody has killed this process")
}

#[test]
fn without_waiting_for_the_beacon_the_same_check_finds_chunks_lost() -> Result<()> {
    let fixture = Fixture::new(&small(Setup::Tcp))?;
    let [clients, servers] = loaded_batch(&fixture)?;
    for client in clients {
        let mut dispatcher = fixture.client.0.driver.lock();
        // What an abort does, and then at once what the beacon's completion should lead to.
        dispatcher.fail(client.key, crate::protocol::StreamError::Stopped);
        dispatcher.destroy(client.key);
    }
    drop(servers);
    assert!(leaks(&fixture.client)?.contains(&"inflight_tx_chunks"));
    assert_eq!(leaks(&fixture.server)?, [""; 0]);
    Ok(())
}
