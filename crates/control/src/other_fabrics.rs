//! Finding the other fabrics of this network namespace, to tell the user why a peer is out of reach.
//!
//! Another user's daemon would not talk to us, so all is read from the names of abstract sockets.
//! Anyone can take any name: what is found here goes into messages, and decides nothing.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use anyverbs_sys::fork::{PrivateFd, above_standard_streams};
use anyverbs_sys::seqpacket;
use rustix::fs::{Mode, OFlags};

use crate::FabricName;
use crate::fabric::DAEMON;

/// Each announced port costs its server a descriptor.
const MAX_ANNOUNCED: usize = 256;
/// The list of sockets can be long, and a program may fail to reach a peer in a tight loop.
const MAX_LOOKUPS_PER_SECOND: u64 = 8;

/// A port that each fabric has for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FabricPort {
    /// A port of the connection manager, in any port space.
    Cm(u16),
    /// An RDS port.
    Rds(u16),
}

impl FabricPort {
    /// The prefix is short because the longest fabric name must fit behind it.
    fn socket_prefix(self) -> String {
        match self {
            Self::Cm(port) => format!("anyverbs:c{port}"),
            Self::Rds(port) => format!("anyverbs:r{port}"),
        }
    }
}

/// Shows other fabrics that a port is in use in this one, until its last clone is dropped.
pub type Announcement = Rc<PrivateFd>;

/// A server's announcements.
#[derive(Debug)]
pub struct Announcer {
    fabric: FabricName,
    announced: HashMap<FabricPort, Weak<PrivateFd>>,
}

impl Announcer {
    /// For a server of this fabric.
    pub fn new(fabric: FabricName) -> Self {
        Self { fabric, announced: HashMap::new() }
    }

    /// Announces a port, if there is room for that.
    pub fn announce(&mut self, port: FabricPort) -> Option<Announcement> {
        if let Some(known) = self.announced.get(&port).and_then(Weak::upgrade) {
            return Some(known);
        }
        self.announced.retain(|_, socket| socket.strong_count() > 0);
        if self.announced.len() >= MAX_ANNOUNCED {
            return None;
        }
        let name = format!("{}/{}/{}", port.socket_prefix(), self.fabric.users(), self.fabric);
        let socket = Rc::new(seqpacket::claim(name.as_bytes()).ok()?);
        self.announced.insert(port, Rc::downgrade(&socket));
        Some(socket)
    }
}

/// A fabric's users and name, parsed from the name of one of its sockets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct FabricId {
    users: BTreeSet<u32>,
    name: String,
}

impl FabricId {
    /// Reads `PREFIX/USERS/NAME`.
    fn parse(socket: &str, prefix: &str) -> Option<Self> {
        let (users, name) = socket.strip_prefix(prefix)?.strip_prefix('/')?.split_once('/')?;
        let users = users.split(',').map(|user| user.parse().ok()).collect::<Option<_>>()?;
        Some(Self { users, name: name.into() })
    }
}

fn join<'a>(users: impl IntoIterator<Item = &'a u32>) -> String {
    users.into_iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

/// Another fabric than this process's. It is displayed as a noun phrase.
#[derive(Clone, Debug)]
pub struct OtherFabric {
    ours: FabricId,
    theirs: FabricId,
}

impl fmt::Display for OtherFabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ours, theirs } = self;
        if ours.users == theirs.users {
            return write!(f, "another fabric, {:?}", theirs.name);
        }
        let whose =
            if theirs.users.is_disjoint(&ours.users) { "another user's" } else { "another" };
        write!(f, "{whose} fabric, {:?} of uid {}", theirs.name, join(&theirs.users))
    }
}

impl OtherFabric {
    /// The advice on how a program of the other fabric and this program can reach each other.
    pub fn remedy(&self) -> String {
        let Self { ours, theirs } = self;
        let share = format!("`--share {}`", join(ours.users.union(&theirs.users)));
        match (ours.users == theirs.users, ours.name == theirs.name) {
            (true, _) => "run both with the same --fabric".into(),
            (false, true) => format!("run both with {share}"),
            (false, false) => format!("run both with {share} and the same --fabric"),
        }
    }
}

fn may_look_up() -> bool {
    /// The second of the last lookup, times 256, plus the lookups within that second.
    static RECENT: AtomicU64 = AtomicU64::new(0);
    let second = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() << 8;
    let count = |recent: u64| match recent.wrapping_sub(second) {
        MAX_LOOKUPS_PER_SECOND => None,
        0..MAX_LOOKUPS_PER_SECOND => Some(recent + 1),
        _ => Some(second + 1),
    };
    RECENT.fetch_update(Relaxed, Relaxed, count).is_ok()
}

fn unix_sockets() -> Option<String> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = rustix::fs::open("/proc/thread-self/net/unix", flags, Mode::empty()).ok()?;
    let mut table = Vec::new();
    File::from(above_standard_streams(file)).read_to_end(&mut table).ok()?;
    Some(String::from_utf8_lossy(&table).into())
}

impl FabricName {
    fn others_in(&self, table: &str, prefix: &str) -> Vec<OtherFabric> {
        let own = String::from_utf8_lossy(&self.socket(DAEMON)).into_owned();
        let Some(ours) = FabricId::parse(&own, DAEMON.socket) else { return Vec::new() };
        let seen =
            table.lines().filter_map(|line| FabricId::parse(line.split_once(" @")?.1, prefix));
        let others: BTreeSet<_> = seen.filter(|theirs| *theirs != ours).collect();
        others.into_iter().map(|theirs| OtherFabric { ours: ours.clone(), theirs }).collect()
    }

    fn others_with(&self, prefix: &str) -> Option<Vec<OtherFabric>> {
        may_look_up().then(|| self.others_in(&unix_sockets().unwrap_or_default(), prefix))
    }

    /// The other fabrics that are running, or `None` if this process has asked too often of late.
    pub fn others(&self) -> Option<Vec<OtherFabric>> {
        self.others_with(DAEMON.socket)
    }

    /// Another fabric in which `port` is in use.
    pub fn other_with(&self, port: FabricPort) -> Option<OtherFabric> {
        self.others_with(&port.socket_prefix())?.into_iter().next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_names_what_differs() {
        let own = rustix::process::geteuid().as_raw();
        let (other, name) = (own + 1, FabricName::default());
        let message = |socket: String| {
            let line = format!("0000: 00000002 00000000 00010000 0005 01  4711 @{socket}\n");
            let found = name.others_in(&line.repeat(2), DAEMON.socket);
            found.iter().map(|it| format!("{it}; {}", it.remedy())).collect::<String>()
        };
        assert_eq!(
            message(format!("anyverbs/{own}/a @b/c")),
            "another fabric, \"a @b/c\"; run both with the same --fabric"
        );
        assert_eq!(
            message(format!("anyverbs/{other}/default")),
            format!(
                "another user's fabric, \"default\" of uid {other}; run both with `--share {own},{other}`"
            )
        );
        assert_eq!(
            message(format!("anyverbs/{own},{other}/x")),
            format!(
                "another fabric, \"x\" of uid {own},{other}; run both with `--share {own},{other}` and the same --fabric"
            )
        );
        for socket in [format!("anyverbs/{own}/default"), format!("anyverbs-rds/{other}/x")] {
            assert_eq!(message(socket), "");
        }
        assert_eq!(message("anyverbs/1;reboot/x".into()), "");
    }

    #[test]
    fn a_port_is_announced_until_its_last_user_ends() {
        let name = format!("{:064x}", anyverbs_sys::random());
        let (mut announcer, port) = (Announcer::new(name.parse().unwrap()), FabricPort::Cm(65535));
        let is_seen = |port: FabricPort| {
            let table = unix_sockets().unwrap();
            let found = FabricName::default().others_in(&table, &port.socket_prefix());
            found.iter().any(|other| other.theirs.name == name)
        };
        let (first, second) = (announcer.announce(port), announcer.announce(port));
        drop(first);
        assert!(is_seen(port) && !is_seen(FabricPort::Rds(65535)) && !is_seen(FabricPort::Cm(655)));
        drop(second);
        assert!(!is_seen(port));
    }
}
