//! The records of the `RDS_INFO_*` options.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

use anyverbs_rds::Result;
use anyverbs_rds::internal::{
    Awaits, Info, MAX_MESSAGE, RINGS, ServiceConnection, State, Transport,
};
use anyverbs_wire::Gid;
use anyverbs_wire::limits;
use rustix::io::Errno;
use zerocopy::{Immutable, IntoBytes};

use crate::boundary::c_text;
use crate::sockets::refuse;

const CONNECTING: u8 = 2;
const CONNECTED: u8 = 4;

/// A buffer of records. The `RDS_INFO_*` options list IPv4 only, and the `RDS6_INFO_*` ones everything,
/// with addresses of 16 bytes.
struct Table {
    is_ipv6: bool,
    bytes: Vec<u8>,
}

impl Table {
    fn lists(&self, ip: IpAddr) -> bool {
        self.is_ipv6 || ip.is_ipv4()
    }

    fn put(&mut self, value: impl IntoBytes + Immutable) -> &mut Self {
        self.bytes.extend_from_slice(value.as_bytes());
        self
    }

    fn ip(&mut self, ip: IpAddr) -> &mut Self {
        let octets = if ip.is_unspecified() { [0; 16] } else { Gid::from(ip).0 };
        self.bytes.extend_from_slice(&octets[if self.is_ipv6 { 0 } else { 12 }..]);
        self
    }

    /// Two addresses, and then their ports.
    fn ends(&mut self, ends: [SocketAddr; 2]) -> &mut Self {
        self.ip(ends[0].ip()).ip(ends[1].ip()).put(ends.map(|end| end.port().to_be()))
    }

    /// Some IPv6 records lack the type of service.
    fn ipv4_only_tos(&mut self, tos: u8) {
        self.bytes.extend(Some(tos).filter(|_| !self.is_ipv6));
    }

    fn counters(&mut self, info: &Info) {
        for (name, value) in &info.counters {
            self.put(c_text::<32>(name)).put(*value);
        }
    }

    fn connections(&mut self, info: &Info) {
        for it in &info.connections {
            let flags = match it.state {
                _ if !self.lists(it.local) => continue,
                State::Down => 0,
                State::Connecting => CONNECTING,
                State::Up => CONNECTED,
            };
            self.put([it.next_sent, it.next_expected]).ip(it.local).ip(it.peer);
            self.put(c_text::<16>(&it.transport.to_string())).put(flags).ipv4_only_tos(it.tos);
        }
    }

    fn messages(&mut self, info: &Info, awaits: Awaits) {
        for it in &info.messages {
            if it.awaits == awaits && self.lists(it.local.ip()) {
                self.put(it.sequence).put(it.length).ends([it.local, it.peer]).put([0, it.tos]);
            }
        }
    }

    fn sockets(&mut self, info: &Info) {
        for it in &info.sockets {
            let ends = [it.bound, it.connected].map(|end| end.unwrap_or(([0; 4], 0).into()));
            if ends.iter().all(|end| self.lists(end.ip())) {
                self.put(it.send_limit as u32)
                    .ends(ends)
                    .put(it.receive_limit as u32)
                    .put(it.inode);
            }
        }
    }

    fn streams(&mut self, info: &Info) {
        for it in &info.connections {
            let Some(stream) = it.stream.filter(|_| self.lists(it.local)) else { continue };
            self.ip(it.local).put(stream.ports[0].to_be()).ip(it.peer).put(stream.ports[1].to_be());
            let positions =
                [stream.written, stream.written, stream.acknowledged].map(|at| at as u32);
            self.put(stream.missing).put(positions).ipv4_only_tos(it.tos);
        }
    }

    fn queue_pairs(&mut self, info: &Info) {
        for it in &info.connections {
            if it.transport == Transport::Ib && self.lists(it.local) {
                self.ip(it.local).ip(it.peer).put([it.local, it.peer].map(|ip| Gid::from(ip).0));
                let pages = MAX_MESSAGE / rustix::param::page_size();
                self.put(RINGS)
                    .put([1, limits::RDS_COOKIES as u32, pages as u32])
                    .put([it.tos, it.tos & 15, 0, 0])
                    .put(0u32);
            }
        }
    }
}

/// Returns the size of one record of this option, and the bytes of all records.
pub fn records(connection: &ServiceConnection, option: c_int) -> Result<(c_int, Vec<u8>)> {
    let (sizes, write): ([c_int; 2], fn(&mut Table, &Info)) = match option {
        10000 => ([40; 2], Table::counters),
        10001 | 10011 => ([42, 65], Table::connections),
        10003 | 10012 => ([26, 50], |table, info| table.messages(info, Awaits::Sending)),
        10004 | 10013 => ([26, 50], |table, info| table.messages(info, Awaits::Acknowledgement)),
        10005 | 10014 => ([26, 50], |table, info| table.messages(info, Awaits::Reading)),
        10006 | 10015 => ([28, 52], Table::sockets),
        10007 | 10016 => ([41, 64], Table::streams),
        10008 | 10017 => ([68, 92], Table::queue_pairs),
        _ => return refuse(Errno::NOPROTOOPT),
    };
    let mut table = Table { is_ipv6: option > 10010, bytes: Vec::new() };
    write(&mut table, &connection.info()?);
    Ok((sizes[usize::from(table.is_ipv6)], table.bytes))
}
