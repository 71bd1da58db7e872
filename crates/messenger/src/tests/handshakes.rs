//! Peers that get the handshake wrong. Each fails alone, and is told apart from the others.

use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyverbs_rig::Namespace;

use super::*;
use crate::protocol::Record;

/// A first record for a queue pair of no process.
const FIRST: Record = Record {
    qp: 0xfe_0011,
    psn: 7,
    peer_qp: 0,
    address: std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST),
};

fn connect_and_send(fixture: &Fixture, bytes: &[u8]) -> Result<TcpStream> {
    let mut socket = TcpStream::connect(fixture.listener.local_addr())?;
    socket.set_nodelay(true)?;
    bytes.chunks(7).for_each(|piece| drop(socket.write_all(piece)));
    Ok(socket)
}

/// Takes the listener's record, and gives the confirmation that it calls for.
fn confirmation(socket: &mut TcpStream) -> Result<Record> {
    let mut bytes = [0; Record::LEN];
    socket.read_exact(&mut bytes)?;
    let answer = Record::decode(&bytes)?.unwrap();
    assert_eq!(answer.peer_qp, FIRST.qp);
    Ok(Record { peer_qp: answer.qp, ..FIRST })
}

#[test]
fn a_bad_record_fails_its_own_connection_and_names_the_cause() -> Result<()> {
    // A record names an address, which must be nobody's.
    Namespace::new()?.enter(bad_records)?
}

fn bad_records() -> Result<()> {
    let fixture = Fixture::new(&options(Setup::Tcp))?;
    let elsewhere = Record { address: [10, 99, 0, 1].into(), ..FIRST }.encode();
    let (first, unasked) = (FIRST.encode(), Record { peer_qp: 5, ..FIRST }.encode());
    let cases = [
        ("", ErrorKind::UnexpectedEof, "hung up, with 0 of the 65 bytes of its first record"),
        (&first[..64], ErrorKind::UnexpectedEof, "hung up, with 64 of the 65 bytes"),
        (&first, ErrorKind::UnexpectedEof, "0 of the 65 bytes of its confirmation"),
        ("GET / HTTP/1.1\r\n", ErrorKind::InvalidData, "byte 0 is 'G', where a hex digit belongs"),
        ("0000\u{1b}", ErrorKind::InvalidData, "byte 4 is '\\x1b', where a colon belongs"),
        (&unasked, ErrorKind::InvalidData, "first record is for queue pair 0x5, not 0x0"),
        (&elsewhere, ErrorKind::NetworkUnreachable, "10.99.0.1 is on another host"),
    ];
    for (bytes, kind, text) in cases {
        let socket = connect_and_send(&fixture, bytes.as_bytes())?;
        let _ = socket.shutdown(std::net::Shutdown::Write);
        let accepted = fixture.listener.accept();
        let from = format!("cannot accept {}: ", socket.local_addr()?);
        assert!(accepted.as_ref().is_err_and(|error| error.to_string().starts_with(&from)));
        assert_fails(accepted, kind, text);
        fixture.assert_serving()?;
    }
    assert_eq!(fixture.server.counters()["handshake_errors"], cases.len() as u64);
    fixture.assert_all_returned()
}

#[test]
fn a_slow_peer_holds_up_nobody_and_may_still_finish() -> Result<()> {
    let (fixture, first) = (Fixture::new(&options(Setup::Tcp))?, FIRST.encode());
    let mut slow = connect_and_send(&fixture, &first.as_bytes()[..30])?;
    fixture.assert_serving()?;
    slow.write_all(&first.as_bytes()[30..])?;
    let confirmation = confirmation(&mut slow)?.encode();
    slow.write_all(confirmation.as_bytes())?;
    let mut stream = fixture.listener.accept()?;
    slow.write_all(confirmation.as_bytes())?;
    assert_fails(stream.read(&mut [0]), ErrorKind::InvalidData, "more on its TCP socket");
    Ok(())
}

#[test]
fn a_peer_that_is_too_slow_is_given_up_by_either_end() -> Result<()> {
    let fixture =
        Fixture::new(&Options { timeout: Duration::from_secs(2), ..options(Setup::Tcp) })?;
    let _slow = connect_and_send(&fixture, b"00")?;
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let connected = fixture.client.connect(silent.local_addr()?);
    assert_fails(connected, ErrorKind::TimedOut, "taken 2s, with 0 of the 65 bytes of its answer");
    assert_fails(
        fixture.listener.accept(),
        ErrorKind::TimedOut,
        "taken 2s, with 2 of the 65 bytes",
    );
    fixture.assert_serving()
}

#[test]
fn a_queue_pair_that_is_not_there_fails_the_first_write() -> Result<()> {
    let fixture = Fixture::new(&options(Setup::Tcp))?;
    let mut socket = connect_and_send(&fixture, FIRST.encode().as_bytes())?;
    let confirmation = confirmation(&mut socket)?.encode();
    socket.write_all(confirmation.as_bytes())?;
    let mut stream = fixture.listener.accept()?;
    stream.write_all(b"anyone?")?;
    assert_fails(stream.close(), ErrorKind::ConnectionReset, "GID 127.0.0.1 cannot be reached");
    fixture.assert_serving()
}

#[test]
fn unequal_chunk_sizes_are_named_at_both_ends() -> Result<()> {
    for setup in SETUPS {
        let fixture = Fixture::new(&options(setup))?;
        let larger = Messenger::new(
            &fixture.fabric.open()?,
            &Options { chunk_size: 32 << 10, ..options(setup) },
        )?;
        let (mut client, mut server) = fixture.pair_with(&larger)?;
        client.write_all(&random_bytes(32 << 10))?;
        assert_fails(server.read(&mut [0]), ErrorKind::InvalidData, "larger than this end's 16384");
        assert_fails(client.close(), ErrorKind::InvalidData, "smaller than this end's 32768");
        fixture.assert_serving()?;
        fixture.assert_all_returned()?;
    }
    Ok(())
}

#[test]
fn a_dropped_listener_frees_its_port_and_aborts_those_who_wait() -> Result<()> {
    // Elsewhere, a port that has been given up could be anyone's a moment later.
    Namespace::new()?.enter(dropped_listeners)?
}

fn dropped_listeners() -> Result<()> {
    for setup in SETUPS {
        let Fixture { server, client, listener, .. } = Fixture::new(&options(setup))?;
        let address = listener.local_addr();
        assert_fails(server.listen(address), ErrorKind::AddrInUse, "cannot listen on 127.0.0.1");
        let mut waiting = client.connect(address)?;
        drop(listener);
        assert_fails(waiting.read(&mut [0]), ErrorKind::ConnectionReset, "gone");
        assert_fails(client.connect(address), ErrorKind::ConnectionRefused, "cannot connect to");
        server.listen(address)?;
    }
    Ok(())
}
