//! The formats against what Linux's Soft-RoCE put on the wire.

use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;

use anyverbs_wire::{Flow, Grh, Header, ICRC_LEN, Malformed, UDP_PORT, padding};
use pcap_file::pcap::PcapReader;

struct Captured {
    file: String,
    flow: Flow,
    id: u16,
    grh: [u8; Grh::LEN],
    packet: Vec<u8>,
}

fn roce_packet(file: &str, ethernet: &[u8]) -> Option<Captured> {
    let ip = &ethernet[14..];
    let number = |bytes: &[u8], at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
    let (header_length, id) = match number(ethernet, 12) {
        0x0800 if ip[9] == 17 => (20, number(ip, 4)),
        0x86DD if ip[6] == 17 => (40, 0),
        _ => return None,
    };
    let mut grh = [0; Grh::LEN];
    grh[Grh::LEN - header_length..].copy_from_slice(&ip[..header_length]);
    let route = Grh::decode(&grh).expect("an IP header is a routing header");
    let udp = &ip[header_length..][..route.length.into()];
    let flow = Flow {
        source: SocketAddr::new(route.source.ip(), number(udp, 0)),
        dest: SocketAddr::new(route.dest.ip(), number(udp, 2)),
    };
    let packet = udp[8..].to_vec();
    (flow.dest.port() == UDP_PORT).then(|| Captured { file: file.into(), flow, id, grh, packet })
}

fn captured() -> Vec<Captured> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/kernel-peer/captures");
    let mut all = Vec::new();
    for entry in folder.read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if !name.ends_with(".pcap") || name == "rds-tcp.pcap" {
            continue;
        }
        let before = all.len();
        let mut reader = PcapReader::new(File::open(folder.join(&name)).unwrap()).unwrap();
        while let Some(record) = reader.next_packet() {
            all.extend(roce_packet(&name, &record.unwrap().data));
        }
        assert!(all.len() > before, "{name} holds no RoCE packet");
    }
    assert!(all.iter().any(|c| c.flow.source.is_ipv6()));
    all
}

#[test]
fn every_packet_verifies_parses_and_encodes_to_the_same_bytes() {
    for Captured { file, flow, id, packet, .. } in captured() {
        let covered = flow.verify(0, &packet).expect(&file);
        let (header, payload) = Header::decode(covered).expect(&file);

        let mut headers = [0; Header::MAX_LEN];
        let pad = padding(payload.len());
        let length = header.encode(pad, &mut headers);
        let mut again = [&headers[..length], payload, &[0; 8][..pad + ICRC_LEN]].concat();
        flow.set_icrc(id, &mut again);
        assert_eq!(again, packet, "{file}: {header:?}");
    }
}

#[test]
fn a_changed_byte_or_port_fails_the_crc() {
    for Captured { file, mut flow, id, mut packet, .. } in captured() {
        packet[11] ^= 1;
        assert_eq!(flow.verify(id, &packet), Err(Malformed::Icrc), "{file}");
        packet[11] ^= 1;
        flow.source.set_port(flow.source.port() ^ 1);
        assert_eq!(flow.verify(id, &packet), Err(Malformed::Icrc), "{file}");
    }
}

#[test]
fn a_routing_header_encodes_as_the_kernel_wrote_it() {
    for Captured { file, flow, grh, .. } in captured() {
        let ours = Grh::decode(&grh).unwrap().encode();
        // The identification, and with it the checksum, is not among the fields.
        let differs = |at: &usize| flow.source.is_ipv4() && [24, 25, 30, 31].contains(at);
        assert!((0..Grh::LEN).filter(|at| !differs(at)).all(|at| ours[at] == grh[at]), "{file}");
        if flow.source.is_ipv4() {
            let sum: u32 =
                ours[20..].chunks(2).map(|w| u32::from(w[0]) << 8 | u32::from(w[1])).sum();
            assert_eq!(sum % 0xFFFF, 0, "{file}: checksum");
        }
    }
}
