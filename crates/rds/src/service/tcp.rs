//! The TCP transport: headers and payloads in one stream, acknowledged by TCP itself.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use super::Source;
use super::counters::{Counter, Counters};
use super::link::{Arriving, Broken, Ends, Key, Progress, STALL, sooner};
use crate::info::StreamInfo;
use crate::protocol::connection::Transport;
use crate::protocol::header::{Flags, Header};
use crate::protocol::message::{Message, Stage, Status};

pub const PORT: u16 = 16385;
const KEEPALIVE: Duration = Duration::from_secs(5);
const KEEPALIVE_PROBES: u32 = 5;
/// Pieces of the stream that one turn takes, so that other connections get theirs.
const BUDGET: u32 = 256;
/// No event tells of TCP's acknowledgements. They are looked for this soon, then ever more rarely.
const FIRST_LOOK: Duration = Duration::from_micros(20);
const RAREST_LOOK: Duration = Duration::from_millis(100);

pub fn listen(ip: IpAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind((ip, PORT))?;
    listener.set_nonblocking(true).map(|()| listener)
}

pub struct Wire {
    stream: BufReader<TcpStream>,
    up: bool,
    header: Vec<u8>,
    arriving: Arriving,
    written: u64,
    acknowledged: u64,
    /// Where in the stream each message ends that TCP has not acknowledged, and its sequence.
    ends: VecDeque<(u64, u64)>,
    look: Duration,
    /// The stream had no room for the last write.
    full: bool,
}

impl Wire {
    pub fn new(stream: TcpStream, index: usize, epoll: BorrowedFd<'_>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE)?;
        sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES)?;
        Source::Stream.watch(
            epoll,
            &stream,
            index as u64,
            EventFlags::IN | EventFlags::OUT | EventFlags::ET,
        )?;
        Ok(Self {
            stream: BufReader::with_capacity(128 << 10, stream),
            up: false,
            header: Vec::with_capacity(Header::LEN),
            arriving: Arriving::default(),
            written: 0,
            acknowledged: 0,
            ends: VecDeque::new(),
            look: FIRST_LOOK,
            full: false,
        })
    }

    /// The peer knows us by the address that we come from.
    pub fn connect(key: Key, index: usize, epoll: BorrowedFd<'_>) -> io::Result<Self> {
        let family = if key.local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(
            family,
            SocketType::STREAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?;
        net::bind(&socket, &SocketAddr::new(key.local, 0))?;
        match net::connect(&socket, &SocketAddr::new(key.peer, PORT)) {
            Ok(()) | Err(Errno::INPROGRESS) => Self::new(socket.into(), index, epoll),
            Err(errno) => Err(errno.into()),
        }
    }

    /// One that the peer has opened.
    pub fn accepted(self) -> Self {
        Self { up: true, ..self }
    }

    pub fn is_up(&self) -> bool {
        self.up
    }

    /// Ends the stream. What has arrived is still read, since its sender has forgotten it.
    pub fn hang_up(&self) {
        let _ = self.stream.get_ref().shutdown(Shutdown::Both);
    }

    pub fn advance(&mut self, ends: &mut Ends<'_>) -> Progress {
        if !self.up {
            let stream = self.stream.get_ref();
            stream.take_error()?.map_or(Ok(()), Err)?;
            if stream.peer_addr().is_err() {
                return Ok(None);
            }
            // Only the lower address's connection counts. This one has asked the peer for that.
            if ends.key.local > ends.key.peer {
                return Err(Broken(None));
            }
            self.up = true;
        }
        let received = self.receive(ends);
        let before = (self.written, self.acknowledged);
        if received.is_ok() {
            let mut writer = Writer { wire: self, counters: &ends.host.counters };
            ends.connection.transmit(ends.host.map(ends.key.local), &mut writer);
        }
        self.acknowledged =
            self.written.saturating_sub(anyverbs_sys::untaken(self.stream.get_ref().as_fd())?);
        while let Some(&(_, sequence)) =
            self.ends.front().filter(|(end, _)| *end <= self.acknowledged)
        {
            ends.connection.on_ack(sequence);
            self.ends.pop_front();
        }
        let moved = before != (self.written, self.acknowledged);
        self.look = if moved { FIRST_LOOK } else { RAREST_LOOK.min(self.look * 2) };
        Ok(sooner(received?, (!self.ends.is_empty()).then_some(self.look)))
    }

    fn receive(&mut self, ends: &mut Ends<'_>) -> Progress {
        for piece in 0..BUDGET {
            if !self.arriving.pass_on(ends) {
                return Ok(Some(STALL));
            }
            let bytes = match self.stream.fill_buf() {
                Ok([]) => return Err(Broken(None)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    if piece > 0 {
                        // The sender's limit counts what TCP has not acknowledged, so it must not delay.
                        sockopt::set_tcp_quickack(self.stream.get_ref(), true)
                            .map_err(io::Error::from)?;
                    }
                    return Ok(None);
                }
                bytes => bytes?,
            };
            ends.host.counters.add(Counter::TcpDataReadyCalls, (piece == 0).into());
            let used = if self.arriving.assembly.is_empty() {
                let used = bytes.len().min(Header::LEN - self.header.len());
                self.header.extend_from_slice(&bytes[..used]);
                if let Ok(header) = self.header[..].try_into() {
                    self.arriving.note_time();
                    self.arriving.assembly.begin(Header::decode(header, false)?);
                    self.header.clear();
                }
                used
            } else {
                let room = self.arriving.assembly.extend(bytes.len());
                room.copy_from_slice(&bytes[..room.len()]);
                room.len()
            };
            self.stream.consume(used);
        }
        Ok(Some(Duration::ZERO))
    }

    pub fn info(&self) -> Option<StreamInfo> {
        let (stream, assembly) = (self.stream.get_ref(), &self.arriving.assembly);
        let header = if assembly.is_empty() { Header::LEN - self.header.len() } else { 0 };
        Some(StreamInfo {
            ports: [stream.local_addr().ok()?.port(), stream.peer_addr().ok()?.port()],
            missing: [header as u64, assembly.missing() as u64],
            written: self.written,
            acknowledged: self.acknowledged,
        })
    }
}

struct Writer<'a> {
    wire: &'a mut Wire,
    counters: &'a Counters,
}

impl Transport for Writer<'_> {
    fn data(&mut self, header: &Header, payload: &[u8], sent: &mut usize) -> bool {
        let head = Header { flags: header.flags - Flags::ACK_REQUIRED, ..*header }.encode(false);
        while *sent < Header::LEN + payload.len() {
            let rest =
                [&head[Header::LEN.min(*sent)..], &payload[sent.saturating_sub(Header::LEN)..]];
            let (stream, mut none) = (self.wire.stream.get_ref(), Default::default());
            match net::sendmsg(stream, &rest.map(IoSlice::new), &mut none, SendFlags::NOSIGNAL) {
                Ok(length) => {
                    let was_full = std::mem::take(&mut self.wire.full);
                    self.counters.add(Counter::TcpWriteSpaceCalls, was_full.into());
                    *sent += length;
                    self.wire.written += length as u64;
                }
                // A stream that has failed ends when it has been read dry.
                Err(errno) => {
                    self.wire.full = errno == Errno::AGAIN;
                    self.counters.add(Counter::TcpSndbufFull, self.wire.full.into());
                    return false;
                }
            }
        }
        self.wire.ends.push_back((self.wire.written, header.sequence));
        true
    }

    fn rdma(&mut self, _: &Message) -> Stage {
        Stage::Ended(Status::OtherError)
    }

    fn atomic(&mut self, _: &Message) -> Stage {
        Stage::Ended(Status::OtherError)
    }
}
