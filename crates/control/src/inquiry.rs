//! Asking the running processes of a fabric about themselves, and giving them orders.
//!
//! An order goes through the daemon with a file for the reply and a bell to ring when that is
//! written, so that neither the daemon nor the process ever waits for the one who asks.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyverbs_sys::doorbell::Doorbell;
use anyverbs_transport::{Kind, State};
use anyverbs_wire::Qpn;
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};

use crate::{Connection, Identity, Slot, ToClient, ToDaemon, management};

/// Paths that can be cut at one time.
pub const MOST_CUTS: usize = 100;
/// Memory regions that one description lists. It counts them all.
pub const MOST_REGIONS: usize = 1000;
/// Room for a description with the most QPs.
const LONGEST_REPLY: u64 = 32 << 20;

/// The path between two addresses, in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut([IpAddr; 2]);

impl Cut {
    /// The path between `a` and `b`.
    pub fn between(a: IpAddr, b: IpAddr) -> Self {
        let (a, b) = (a.to_canonical(), b.to_canonical());
        Self([a.min(b), a.max(b)])
    }

    /// Its ends.
    pub fn ends(self) -> [IpAddr; 2] {
        self.0
    }
}

/// A change to the paths that are cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Surgery {
    /// Cuts one.
    Cut(Cut),
    /// Restores one, or all.
    Heal(Option<Cut>),
}

/// What a process is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Nothing: its reply shows that it has heard all that came before.
    Listen,
    /// Reply with a [`Description`].
    Describe,
    /// Reply with its contexts and their objects.
    Inventory,
    /// Bring its port up, or take it down.
    Port(bool),
    /// Put a QP into the error state.
    StopQp(Qpn),
    /// Fail as a whole.
    Fail,
    /// Panic in the device's thread, as a bug of ours would.
    Panic,
}

/// What became of an order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// It has been carried out.
    Done,
    /// The process has no such QP.
    NoSuchQp,
    /// The description that was asked for.
    Described(Box<Description>),
    /// The contexts that were asked for.
    Inventory(Vec<anyverbs_netlink::Context>),
}

/// A process's device at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Description {
    /// The address of its GID 0.
    pub address: Option<IpAddr>,
    /// Whether its port is up.
    pub active: bool,
    /// Its counts since it opened the device, in the order of [`Counter::all`](crate::Counter::all).
    pub counters: Vec<u64>,
    /// Its queue pairs.
    pub qps: Vec<QpDescription>,
    /// The first [`MOST_REGIONS`] of its memory regions.
    pub regions: Vec<RegionDescription>,
    /// The number of them all, and their bytes.
    pub registered: (u64, u64),
}

/// A queue pair at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QpDescription {
    /// Its number.
    pub number: Qpn,
    /// Its type.
    pub kind: Kind,
    /// Its state.
    pub state: State,
    /// Whom it is connected to.
    pub peer: Option<Peer>,
    /// Requests that have not completed.
    pub sends: u32,
    /// Receives in its own queue.
    pub receives: u32,
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// Its QP.
    pub number: Qpn,
    /// Its GID.
    pub address: IpAddr,
    /// On InfiniBand, its LID.
    pub lid: Option<u16>,
    /// Whether it is reached by shared memory.
    pub local: bool,
}

/// A memory region.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RegionDescription {
    /// The address by which requests name its first byte.
    pub start: u64,
    /// Its length.
    pub length: u64,
    /// Its `ibv_access_flags`.
    pub access: u32,
}

/// The processes of a fabric, and the paths that are cut in it.
pub type Roll = (Vec<(Slot, Identity)>, Vec<Cut>);

/// Carries out the last step of an order, with the descriptors that came with it.
pub fn reply(reply: &Reply, fds: Vec<OwnedFd>) -> Option<()> {
    let [file, bell] = <[OwnedFd; 2]>::try_from(fds).ok()?;
    File::from(file).write_all(&postcard::to_stdvec(reply).ok()?).ok()?;
    Doorbell::from(bell).ring();
    Some(())
}

impl Connection {
    /// Asks the daemon who is in the fabric.
    pub fn roll(&self) -> io::Result<Roll> {
        self.send(&ToDaemon::Roll, &[])?;
        match (self.receive()?.0, self.receive()?.0) {
            (ToClient::Roll(members), ToClient::Cuts(cuts)) => Ok((members, cuts)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Gives an order to each of `slots`, and returns the replies that come within `patience`.
    pub fn order(
        &self,
        slots: &[Slot],
        order: Order,
        patience: Duration,
    ) -> io::Result<Vec<Option<Reply>>> {
        let send = |&slot: &Slot| {
            let (file, bell) = (management::parcel(&[])?, Doorbell::new()?);
            self.send(&ToDaemon::Order(slot, order), &[file.as_fd(), bell.as_fd()])?;
            Ok((File::from(file), bell))
        };
        let sent = slots.iter().map(send).collect::<io::Result<Vec<_>>>()?;
        let deadline = Instant::now() + patience;
        let receive = |(mut file, bell): (File, Doorbell)| {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
            let rung = rustix::event::poll(&mut [PollFd::new(&bell, PollFlags::IN)], left.as_ref());
            let mut bytes = Vec::new();
            rung.ok().filter(|&ready| ready > 0)?;
            file.rewind().and_then(|()| file.take(LONGEST_REPLY).read_to_end(&mut bytes)).ok()?;
            postcard::from_bytes(&bytes).ok()
        };
        Ok(sent.into_iter().map(receive).collect())
    }
}
