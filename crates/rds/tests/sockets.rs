//! The Rust API, on a private stack.

use std::io::ErrorKind;
use std::time::Duration;

use anyverbs_rds::{Cookie, Memory, Received, Request, Result, Socket, Stack, Status};

fn two() -> Result<[Socket; 2]> {
    let stack = Stack::private()?;
    Ok([stack.bind(([127, 0, 0, 1], 0).into())?, stack.bind(([127, 0, 0, 2], 0).into())?])
}

fn datagram(socket: &Socket) -> Result<Vec<u8>> {
    let mut buffer = vec![0; 1 << 20];
    match socket.receive(&mut buffer)? {
        Received::Datagram { length, .. } => Ok(buffer[..length].to_vec()),
        other => panic!("{other:?} is no datagram"),
    }
}

fn completion(socket: &Socket) -> Result<(u64, Status)> {
    match socket.receive(&mut [])? {
        Received::Completion { token, status, .. } => Ok((token, status)),
        other => panic!("{other:?} is no completion"),
    }
}

#[test]
fn datagrams_of_threads_that_share_a_socket_arrive_whole_and_each_threads_in_order() -> Result<()> {
    const EACH: usize = 300;
    let [from, to] = &two()?;
    let payload = |thread: u8, number: usize| vec![thread; 1 + number * 331];
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let send =
                move |number| from.send_to(&payload(thread, number), to.local_addr()).unwrap();
            scope.spawn(move || (0..EACH).for_each(send));
        }
        let mut next = [0; 3];
        (0..3 * EACH).try_for_each(|_| {
            let got = datagram(to)?;
            assert!(got == payload(got[0], next[usize::from(got[0])]));
            next[usize::from(got[0])] += 1;
            Ok(())
        })
    })
}

#[test]
fn a_request_lands_before_its_datagram_and_fails_once_the_registration_is_dropped() -> Result<()> {
    let ([user, owner], [local, remote]) = (two()?, [Memory::new(64)?, Memory::new(64)?]);
    let registration = owner.register(&remote)?;
    local.write_at(0, b"abcdef")?;
    let write = Request::write(&local, 1..4, registration.cookie(), 10).token(7);
    user.request(&write, Some(b"written"), owner.local_addr())?;
    user.send_to(b"after", owner.local_addr())?;
    assert_eq!([datagram(&owner)?, datagram(&owner)?], [&b"written"[..], b"after"]);
    let mut bytes = [0; 5];
    remote.read_at(9, &mut bytes)?;
    assert_eq!((&bytes, completion(&user)?), (b"\0bcd\0", (7, Status::Success)));

    drop(registration);
    user.request(&write, None, owner.local_addr())?;
    assert_eq!(completion(&user)?, (7, Status::RemoteError));
    Ok(())
}

#[test]
fn refusals_name_their_cause() -> Result<()> {
    let (stack, memory) = (Stack::private()?, Memory::new(2 << 20)?);
    let socket = stack.bind(([127, 0, 0, 1], 0).into())?;
    let own = socket.local_addr();
    let read = |range| socket.request(&Request::read(&memory, range, Cookie(1), 0), None, own);
    socket.set_timeout(Some(Duration::from_millis(1)))?;
    for (outcome, cause) in [
        (stack.bind(own).map(drop), "another RDS socket has the port"),
        (stack.bind(([0; 4], 0).into()).map(drop), "not to a wildcard"),
        (socket.send_to(&[], ([198, 18, 0, 1], 9).into()), "--net IFACE"),
        (socket.send_to(&vec![0; 2 << 20], own), "longer than 1 MiB"),
        (socket.register(&memory).map(drop), "at most 257 pages"),
        (read(0..0), "empty"),
        (read(0..2 << 20), "at most 1 MiB"),
        (read(2 << 20..3 << 20), "not within the memory"),
        (socket.receive(&mut []).map(drop), "in time"),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}

#[test]
fn a_sender_that_has_met_congestion_hears_of_its_end() -> Result<()> {
    let [from, to] = two()?;
    from.set_nonblocking(true)?;
    let send = || from.send_to(&[0; 1 << 16], to.local_addr());
    let sent = std::iter::repeat_with(send).take(1000).take_while(Result::is_ok).count();
    assert_eq!((sent, send().unwrap_err().kind()), (65, ErrorKind::WouldBlock));
    (0..sent).try_for_each(|_| datagram(&to).map(drop))?;
    from.set_nonblocking(false)?;
    assert_eq!(from.receive(&mut [])?, Received::Decongested);
    send()
}
