//! Formats and behaviour against what Linux 6.1 put on the wire.

use std::fs::File;

use anyverbs_wire::{Mtu, Psn, Qpn};
use pcap_file::pcap::PcapReader;

use super::world::*;
use crate::format::{Dreq, IpHeader, Message, Rep, Req, Rtu};
use crate::*;

const LINUX_CLIENT_GUID: u64 = 0x0077_00FF_FE00_0002;
const LINUX_SERVER_GUID: u64 = 0x0077_00FF_FE00_0003;
const NOW: std::time::Duration = std::time::Duration::ZERO;

fn captured(name: &str) -> Vec<Vec<u8>> {
    let path = format!("{}/../../tests/kernel-peer/captures/{name}", env!("CARGO_MANIFEST_DIR"));
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    let mut mads = Vec::new();
    while let Some(record) = reader.next_packet() {
        // After Ethernet, IPv4 and UDP: a UD SEND to QP 1, its Q_Key, the MAD and the ICRC.
        let frame = record.unwrap().data;
        if let Some(packet @ [0x64, _, _, _, _, 0, 0, 1, ..]) = frame.get(42..) {
            assert_eq!(packet[12..16], QP1_QKEY.to_be_bytes());
            mads.push(packet[20..packet.len() - 4].to_vec());
        }
    }
    mads
}

fn transaction(payload: &[u8]) -> u64 {
    Mad::decode(payload).unwrap().header.transaction
}

fn at_server() -> Address {
    Address::new(ip(SERVER_IP).into(), ip(CLIENT_IP).into())
}

fn rping(qpn: u32) -> Params {
    Params { responder_resources: 1, initiator_depth: 1, rnr_retry_count: 7, ..offer(qpn) }
}

#[test]
fn every_captured_message_parses_and_encodes_to_the_same_bytes() {
    for (name, count) in [("cm-reject.pcap", 2), ("cm-rping.pcap", 5), ("rds-rdma.pcap", 3)] {
        let mads = captured(name);
        assert_eq!(mads.len(), count, "{name}");
        for payload in mads {
            let message = message(&payload);
            assert_eq!(message.encode(transaction(&payload)).encode()[..], payload, "{message:?}");
            if let Message::Req(req) = message {
                let (header, data) = IpHeader::split(&req.private_data).unwrap();
                assert_eq!((header.source.ip(), header.dest), (ip(CLIENT_IP), ip(SERVER_IP)));
                assert_eq!(header.join(data), Ok(req.private_data));
            }
        }
    }
}

#[test]
fn with_no_listener_we_reject_byte_for_byte_as_linux_did() {
    let mads = captured("cm-reject.pcap");
    let mut cm = Cm::new(LINUX_SERVER_GUID, 1);
    let outcome = cm.handle_datagram(NOW, at_server(), Origin::Network, &mads[0]);
    assert_eq!(outcome, Err(Dropped::Rejected(RejectReason::NO_LISTENER)));
    assert_eq!(cm.poll_transmit().unwrap().payload[..], mads[1]);
}

#[test]
fn as_a_server_we_answer_a_linux_client_as_linux_did() {
    let mads = captured("cm-rping.pcap");
    let mut cm = Cm::new(LINUX_SERVER_GUID, 1);
    let listener = cm.create(0, PortSpace::Tcp, QpType::Rc).unwrap();
    cm.bind(listener, socket("0.0.0.0:7174")).unwrap();
    cm.listen(listener, 3, vec![ip(SERVER_IP)]).unwrap();
    cm.handle_datagram(NOW, at_server(), Origin::Network, &mads[0]).unwrap();
    let Event { id, kind, .. } = cm.poll_event().unwrap();
    let params = Params { retry_count: 7, private_data: vec![0; 56], ..rping(0x1E) };
    assert_eq!(kind, EventKind::ConnectRequest { listener, params });
    assert_eq!(cm.query(id).unwrap().dest, Some(socket("10.77.0.2:56835")));

    let rtr = cm.qp_attributes(id, QpState::Rtr).unwrap();
    let rts = cm.qp_attributes(id, QpState::Rts).unwrap();
    assert_eq!((rtr.dest_qpn, rtr.path.unwrap().mtu), (Some(Qpn::new(0x1E)), Mtu::B1024));
    assert_eq!((rts.sq_psn, rts.ack_timeout.unwrap().code()), (Some(Psn::new(0xB37A35)), 19));

    cm.accept(NOW, id, Some(&rping(0x1E))).unwrap();
    let ours = cm.poll_transmit().unwrap().payload;
    let (Message::Rep(rep), Message::Rep(linux)) = (message(&ours), message(&mads[1])) else {
        panic!("not a REP");
    };
    assert_eq!(rep, Rep { sender: rep.sender, psn: rtr.rq_psn.unwrap(), ..linux });
    assert_eq!(ours[..24], mads[1][..24]);

    // The rest of the capture, with our ID in the place of the Linux server's.
    let with_our_id = |payload: &[u8], at: usize| {
        [&payload[..at], &rep.sender.0.to_be_bytes(), &payload[at + 4..]].concat()
    };
    for (payload, kind) in [(2, EventKind::Established), (3, EventKind::Disconnected(None))] {
        let payload = with_our_id(&mads[payload], 28);
        cm.handle_datagram(NOW, at_server(), Origin::Network, &payload).unwrap();
        assert_eq!(cm.poll_event().unwrap().kind, kind);
    }
    cm.disconnect(NOW, id).unwrap();
    assert_eq!(cm.poll_transmit().unwrap().payload[..], with_our_id(&mads[4], 24));
}

#[test]
fn as_a_client_we_speak_to_a_linux_server_as_linux_did() {
    let mads: Vec<_> = captured("cm-rping.pcap").iter().map(|payload| message(payload)).collect();
    let [Message::Req(req), Message::Rep(rep), Message::Rtu(rtu), Message::Dreq(dreq), _] =
        <[Message; 5]>::try_from(mads).unwrap()
    else {
        panic!("not a whole connection");
    };
    let mut cm = Cm::new(LINUX_CLIENT_GUID, 1);
    let id = cm.create(0, PortSpace::Tcp, QpType::Rc).unwrap();
    cm.resolve_address(id, socket("10.77.0.2:56835"), socket(SERVICE), Mtu::B1024).unwrap();
    cm.resolve_route(id).unwrap();
    cm.connect(NOW, id, &Params { retry_count: 7, ..rping(0x1E) }).unwrap();
    let first = cm.poll_transmit().unwrap().payload;
    let Message::Req(ours) = message(&first) else { panic!("not a REQ") };
    let Req { sender, psn, flow_label, .. } = ours;
    assert_eq!(ours, Req { sender, psn, flow_label, ..req });

    let rep = Message::Rep(Rep { receiver: sender, ..rep }).encode(transaction(&first)).encode();
    cm.handle_datagram(NOW, at_server().reversed(), Origin::Network, &rep).unwrap();
    let params = Params { private_data: vec![0; 196], ..rping(0x1E) };
    let last = std::iter::from_fn(|| cm.poll_event()).last().unwrap();
    assert_eq!(last.kind, EventKind::ConnectResponse(params));
    assert_eq!(cm.qp_attributes(id, QpState::Rtr).unwrap().rq_psn, Some(psn));
    assert_eq!(cm.qp_attributes(id, QpState::Rts).unwrap().sq_psn, Some(Psn::new(0x63DD30)));

    cm.accept(NOW, id, None).unwrap();
    cm.disconnect(NOW, id).unwrap();
    for linux in [Message::Rtu(Rtu { sender, ..rtu }), Message::Dreq(Dreq { sender, ..dreq })] {
        assert_eq!(cm.poll_transmit().unwrap().payload, linux.encode(transaction(&first)).encode());
    }
}
