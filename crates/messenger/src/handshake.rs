//! Connection setup, by Ceph's three records over TCP or by the connection manager. Every call here blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyverbs::{ConnectError, ConnectRequest, Connection, Endpoint, QueuePair};
use rustix::net::sockopt;

use crate::Setup;
use crate::link::{Channel, Link, Queues};
use crate::protocol::Record;

/// The records carry no MTU, and this is the one that Ceph assumes.
const MTU: u32 = 1024;

/// An incoming connection, before its handshake.
pub(crate) enum Incoming {
    Tcp(TcpStream),
    Cm(ConnectRequest),
}

pub(crate) fn connect(
    queues: &Queues,
    setup: Setup,
    to: SocketAddr,
    timeout: Duration,
) -> io::Result<Link> {
    if setup == Setup::ConnectionManager {
        let qp = queues.create_qp(None)?;
        return run_cm(timeout, move || Connection::connect(qp, to, &[]));
    }
    let start = Instant::now();
    let exchange = Exchange::new(TcpStream::connect_timeout(&to, timeout)?, start, timeout)?;
    let qp = exchange.create_qp(queues)?;
    exchange.send(&qp, 0)?;
    let peer = exchange.receive("answer", qp.endpoint().qp)?;
    connect_qp(&qp, &peer)?;
    exchange.send(&qp, peer.qp)?;
    exchange.finish(qp, &peer)
}

pub(crate) fn accept(queues: &Queues, incoming: Incoming, timeout: Duration) -> io::Result<Link> {
    let exchange = match incoming {
        Incoming::Tcp(socket) => Exchange::new(socket, Instant::now(), timeout)?,
        Incoming::Cm(request) => {
            let qp = queues.create_qp(None)?;
            return run_cm(timeout, move || request.accept(qp, &[]));
        }
    };
    let peer = exchange.receive("first record", 0)?;
    let qp = exchange.create_qp(queues)?;
    connect_qp(&qp, &peer)?;
    exchange.send(&qp, peer.qp)?;
    exchange.receive("confirmation", qp.endpoint().qp)?;
    exchange.finish(qp, &peer)
}

fn connect_qp(qp: &QueuePair, peer: &Record) -> io::Result<()> {
    let &Record { address, psn, .. } = peer;
    Ok(qp.connect(&Endpoint { address, qp: peer.qp, psn, mtu: MTU, qkey: 0 })?)
}

/// The connection manager's own timeout is over a minute, so `make` runs on a thread that can be abandoned.
fn run_cm(
    timeout: Duration,
    make: impl FnOnce() -> Result<Connection, ConnectError> + Send + 'static,
) -> io::Result<Link> {
    let (sender, made) = mpsc::channel();
    thread::Builder::new().name("messenger-cm".into()).spawn(move || drop(sender.send(make())))?;
    let late = |_| {
        let text = format!("the peer's connection manager has not answered in {timeout:?}");
        io::Error::new(ErrorKind::TimedOut, text)
    };
    let connection = made.recv_timeout(timeout).map_err(late)?.map_err(|error| match error {
        ConnectError::Local(error) => error.into(),
        ConnectError::Rejected { .. } => io::Error::new(ErrorKind::ConnectionRefused, error),
        _ => io::Error::new(ErrorKind::HostUnreachable, error),
    })?;
    let (local, peer) = (connection.local_addr(), connection.peer_addr());
    Ok(Link { channel: Channel::Cm(connection), local, peer, peer_gid: peer.ip() })
}

/// An exchange of records on a TCP socket, all within one timeout.
struct Exchange {
    socket: TcpStream,
    local: SocketAddr,
    peer: SocketAddr,
    start: Instant,
    timeout: Duration,
}

impl Exchange {
    fn new(socket: TcpStream, start: Instant, timeout: Duration) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self { local: socket.local_addr()?, peer: socket.peer_addr()?, socket, start, timeout })
    }

    fn create_qp(&self, queues: &Queues) -> io::Result<QueuePair> {
        queues.create_qp(Some(self.local.ip().to_canonical()))
    }

    /// Sends a record in one write, since Ceph takes it with one `read`.
    fn send(&self, qp: &QueuePair, peer_qp: u32) -> io::Result<()> {
        let Endpoint { address, qp, psn, .. } = qp.endpoint();
        (&self.socket).write_all(Record { qp, psn, peer_qp, address }.encode().as_bytes())
    }

    /// Receives a record, which must name `own_qp` as its peer.
    fn receive(&self, what: &str, own_qp: u32) -> io::Result<Record> {
        let (mut bytes, mut length) = ([0; Record::LEN], 0);
        let record = loop {
            let decoded = Record::decode(&bytes[..length]);
            if let Some(record) =
                decoded.map_err(|it| io::Error::new(ErrorKind::InvalidData, it))?
            {
                break record;
            }
            let truncated = |kind, how: &str| {
                let whole = Record::LEN;
                let text = format!("{how}, with {length} of the {whole} bytes of its {what} sent");
                Err(io::Error::new(kind, text))
            };
            let left = self.timeout.saturating_sub(self.start.elapsed());
            if left.is_zero() {
                return truncated(
                    ErrorKind::TimedOut,
                    &format!("the peer has taken {:?}", self.timeout),
                );
            }
            self.socket.set_read_timeout(Some(left))?;
            match (&self.socket).read(&mut bytes[length..]).map_err(|error| (error.kind(), error)) {
                Ok(0) | Err((ErrorKind::ConnectionReset, _)) => {
                    return truncated(ErrorKind::UnexpectedEof, "the peer has hung up");
                }
                Ok(count) => length += count,
                Err((ErrorKind::WouldBlock | ErrorKind::Interrupted, _)) => {}
                Err((_, error)) => return Err(error),
            }
        };
        if record.peer_qp != own_qp {
            let named = record.peer_qp;
            let text = format!("the peer's {what} is for queue pair {named:#x}, not {own_qp:#x}");
            return Err(io::Error::new(ErrorKind::InvalidData, text));
        }
        Ok(record)
    }

    fn finish(self, qp: QueuePair, peer: &Record) -> io::Result<Link> {
        // Nothing else would tell an idle reader that the peer's host has gone.
        let period = Duration::from_secs((self.timeout.as_secs() / 4).max(1));
        sockopt::set_tcp_keepidle(&self.socket, period)?;
        sockopt::set_tcp_keepintvl(&self.socket, period)?;
        sockopt::set_tcp_keepcnt(&self.socket, 4)?;
        sockopt::set_socket_keepalive(&self.socket, true)?;
        self.socket.set_nonblocking(true)?;
        let channel = Channel::Tcp(qp, self.socket);
        Ok(Link { channel, local: self.local, peer: self.peer, peer_gid: peer.address })
    }
}
