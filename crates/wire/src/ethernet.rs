//! Whole Ethernet frames, for captures.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::{Flow, Gid, Grh, Header, ICRC_LEN, UDP_PORT, corrupt_icrc, padding};

const SOURCE_PORT: u16 = 49_152;

impl Grh {
    /// The two addresses, of one IP version. An InfiniBand port without a GID is `fe80::LID`.
    fn addresses(&self) -> [IpAddr; 2] {
        let lid = self.lid.map_or(0, |path| path.lid);
        let known = |gid: Gid, lid| {
            if gid == Gid::default() {
                IpAddr::from(Ipv6Addr::new(0xFE80, 0, 0, 0, 0, 0, 0, lid))
            } else {
                gid.ip()
            }
        };
        match [known(self.source, 0), known(self.dest, lid)] {
            [source, dest] if source.is_ipv4() == dest.is_ipv4() => [source, dest],
            mixed => mixed.map(|ip| match ip {
                IpAddr::V4(ip) => ip.to_ipv6_compatible().into(),
                IpAddr::V6(_) => ip,
            }),
        }
    }

    /// The Ethernet frame of one packet with this routing header. Its MAC addresses, source port and
    /// IPv4 ID are made up.
    pub fn encapsulate(&self, header: &Header, payload: &[u8], bad_icrc: bool) -> Vec<u8> {
        let [source, dest] = self.addresses();
        let (mut headers, pad) = ([0; Header::MAX_LEN], padding(payload.len()));
        let length = header.encode(pad, &mut headers);
        let mut packet =
            [&headers[..length], payload, &[0; 3 + ICRC_LEN][..pad + ICRC_LEN]].concat();
        let flow = Flow {
            source: SocketAddr::new(source, SOURCE_PORT),
            dest: SocketAddr::new(dest, UDP_PORT),
        };
        flow.set_icrc(0, &mut packet);
        if bad_icrc {
            corrupt_icrc(&mut packet);
        }

        let (source, dest, length) = (Gid::from(source), Gid::from(dest), 8 + packet.len() as u16);
        let hop_limit = if self.hop_limit == 0 { 64 } else { self.hop_limit };
        let ip = Grh { source, dest, length, hop_limit, lid: None, ..*self }.encode();
        let (kind, ip) =
            if flow.source.is_ipv4() { (0x0800, &ip[20..]) } else { (0x86DD, &ip[..]) };
        let mac = |gid: Gid| [2, 0, gid.0[12], gid.0[13], gid.0[14], gid.0[15]];
        let udp = [SOURCE_PORT, UDP_PORT, length, 0].map(u16::to_be_bytes).concat();
        [&mac(dest)[..], &mac(source), &u16::to_be_bytes(kind), ip, &udp, &packet].concat()
    }
}
