//! UDP port 4791, shared by all processes of the fabric.
//!
//! Each address has a group of sockets, one for each slot. The kernel picks among them by the top
//! byte of a packet's destination QP, so packets go straight to their process.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use anyverbs_control::{NetAddress, Refusal, Slot};
use anyverbs_sys::fork::PrivateFd;
use anyverbs_sys::seqpacket;
use anyverbs_sys::udp::{self, Sender};
use anyverbs_wire::UDP_PORT;

/// Where the destination QP's top byte lies in a RoCEv2 packet.
const STEERING_BYTE: u32 = 5;

pub(crate) struct SocketGroup {
    pub address: NetAddress,
    /// By slot. None is closed before all are, or their positions would shift.
    sockets: Vec<Rc<OwnedFd>>,
    /// The socket that QP1 sends from. The ICMP errors for what a socket of the group sent could reach
    /// any other socket of the group.
    pub sender: Sender,
    /// Without this lock, two daemons could both find the port free, and join each other's group.
    _lock: PrivateFd,
}

fn refusal(address: NetAddress, if_taken: Refusal) -> impl FnOnce(io::Error) -> Refusal {
    move |error| match error.kind() {
        io::ErrorKind::AddrInUse => if_taken,
        _ => Refusal::Port(address.ip, error.to_string()),
    }
}

impl SocketGroup {
    pub fn open(address: NetAddress) -> Result<Self, Refusal> {
        let name = format!("anyverbs-port/{}%{}", address.ip, address.interface);
        let lock = seqpacket::claim(name.as_bytes())
            .map_err(refusal(address, Refusal::OtherFabric(address.ip)))?;
        let sender = Sender::open(address.ip, address.interface).and_then(|sender| {
            udp::enable_error_queue(sender.as_fd(), address.ip).map(|()| sender)
        });
        let sender = sender.map_err(refusal(address, Refusal::PortTaken(address.ip)))?;
        let mut group = Self { address, sockets: Vec::new(), sender, _lock: lock };
        let first = udp::create_reuseport_group(group.endpoint(), STEERING_BYTE);
        group
            .sockets
            .push(Rc::new(first.map_err(refusal(address, Refusal::PortTaken(address.ip)))?));
        group.assign(Slot::DAEMON)?;
        Ok(group)
    }

    pub fn endpoint(&self) -> SocketAddr {
        udp::endpoint(self.address.ip, UDP_PORT, self.address.interface)
    }

    /// The socket that gets QP1's packets, and those too short to name a QP.
    pub fn own(&self) -> &OwnedFd {
        &self.sockets[0]
    }

    /// The socket of a slot, emptied of the packets for the slot's previous process.
    pub fn assign(&mut self, slot: Slot) -> Result<Rc<OwnedFd>, Refusal> {
        let failed = refusal(self.address, Refusal::PortTaken(self.address.ip));
        let mut grow = || {
            while self.sockets.len() <= slot.index() {
                let socket = udp::join_reuseport_group(self.endpoint())?;
                udp::reset_member(socket.as_fd(), false)?;
                self.sockets.push(Rc::new(socket));
            }
            udp::reset_member(self.sockets[slot.index()].as_fd(), true)
        };
        grow().map_err(failed)?;
        Ok(self.sockets[slot.index()].clone())
    }

    /// Shrinks the receive buffer of a slot's socket, now that no process reads it.
    pub fn release(&self, slot: Slot) {
        if let Some(socket) = self.sockets.get(slot.index()) {
            let _ = udp::reset_member(socket.as_fd(), false);
        }
    }
}
