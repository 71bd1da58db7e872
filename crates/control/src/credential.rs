//! Staying in a fabric after `setuid`.
//!
//! A server knows its clients by their user. So a process that could change its user keeps a spare
//! connection, on which it later hands the server one end of each new connection. Like an open
//! device file, that stays valid whoever holds it, and forked children have it too.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};

use anyverbs_sys::seqpacket::Socket;
use serde::Serialize;

use crate::users::own_user;
use crate::{Connection, FabricName, Server};

static HELD: Mutex<Vec<Weak<Credential>>> = Mutex::new(Vec::new());

/// While a credential exists, [`FabricName::reach`] finds the same server whichever user the process
/// becomes.
pub struct Credential {
    fabric: FabricName,
    server: &'static str,
    /// The process's user when it obtained the credential.
    user: u32,
    spare: Connection,
    /// The spare connection's inode. A raw system call can close the descriptor, and its number be used
    /// again.
    inode: u64,
    /// The encoded message that asks the server to take a socket as a client.
    adopt: Vec<u8>,
}

/// Gives up if the lock stays held, as it does in a child that was forked meanwhile.
fn with_held<T>(work: impl FnOnce(&mut Vec<Weak<Credential>>) -> T) -> Option<T> {
    let mut held = (0..1000).find_map(|attempt| {
        std::thread::sleep(std::time::Duration::from_micros(attempt));
        HELD.try_lock().ok()
    })?;
    Some(work(&mut held))
}

fn inode(connection: &Connection) -> io::Result<u64> {
    Ok(rustix::fs::fstat(connection)?.st_ino)
}

/// Makes a connection by way of an existing one. `adopt` has no answer.
fn connect_through(existing: &Connection, adopt: &[u8]) -> io::Result<Connection> {
    let (ours, theirs) = Socket::pair()?;
    existing.send_encoded(adopt, &[theirs.as_fd()])?;
    Ok(Connection::adopted(ours))
}

impl Credential {
    /// Obtains a credential through a connection to the server, unless this process cannot change its
    /// user.
    pub fn obtain(
        fabric: &FabricName,
        server: Server,
        connection: &Connection,
        adopt: &impl Serialize,
    ) -> io::Result<Option<Arc<Self>>> {
        if !anyverbs_sys::users::may_change() {
            return Ok(None);
        }
        let adopt = postcard::to_stdvec(adopt).map_err(io::Error::other)?;
        let spare = connect_through(connection, &adopt)?;
        spare.share_with_children();
        let (fabric, inode) = (fabric.clone(), inode(&spare)?);
        let credential =
            Arc::new(Self { fabric, server: server.socket, user: own_user(), spare, inode, adopt });
        with_held(|held| {
            held.retain(|other| other.strong_count() > 0);
            held.push(Arc::downgrade(&credential));
        });
        Ok(Some(credential))
    }

    /// Connects to a server that this process has known as another user, if that is still running.
    pub(crate) fn connect(fabric: &FabricName, server: Server) -> Option<Connection> {
        let held = with_held(|held| Vec::from_iter(held.iter().filter_map(Weak::upgrade)))?;
        held.iter()
            .filter(|it| {
                it.user != own_user() && it.server == server.socket && it.fabric == *fabric
            })
            .filter(|it| inode(&it.spare).is_ok_and(|inode| inode == it.inode))
            .find_map(|it| connect_through(&it.spare, &it.adopt).ok())
    }
}
