//! Any bytes at all give a packet or a reason.

use anyverbs_wire::{Body, Flow, Header, Malformed, Psn, Qpn, Service, padding};
use proptest::collection::vec;
use proptest::prelude::*;

#[test]
fn each_kind_of_bad_packet_names_its_fault() {
    let packet =
        |opcode: u8, flags: u8, rest: &[u8]| [&[opcode, flags][..], &[0; 10], rest].concat();
    for (bytes, reason) in [
        (vec![4; 11], Malformed::Truncated),
        (packet(0x0A, 0, &[0; 15]), Malformed::Truncated),
        (packet(0x04, 0x30, &[0; 2]), Malformed::Truncated),
        (packet(0x15, 0, &[0; 32]), Malformed::Opcode(0x15)),
        (packet(0x2C, 0, &[0; 16]), Malformed::Opcode(0x2C)),
        (packet(0x60, 0, &[0; 16]), Malformed::Opcode(0x60)),
        (packet(0x04, 1, &[]), Malformed::Version(1)),
        (packet(0x11, 0, &[0x40, 0, 0, 0]), Malformed::Syndrome(0x40)),
        (packet(0x11, 0, &[0; 8]), Malformed::Payload),
    ] {
        assert_eq!(Header::decode(&bytes), Err(reason));
    }
}

#[test]
fn a_cnp_is_a_bth_with_becn_and_sixteen_reserved_bytes() {
    let bytes = [&[0x81, 0, 0xFF, 0xFF, 0x40, 0x01, 0x02, 0x03][..], &[0; 20]].concat();
    let header = Header::new(Service::Rc, Body::Cnp, Qpn::new(0x01_0203), Psn::new(0));
    assert_eq!(Header::decode(&bytes), Ok((header, &[][..])));
    assert_eq!(Header::decode(&bytes[..27]), Err(Malformed::Truncated));
    let mut encoded = [0xFF; Header::MAX_LEN];
    let length = header.encode(0, &mut encoded);
    assert_eq!(encoded[..length], bytes);
}

#[test]
fn the_commonest_headers_and_all_their_neighbours_decode_as_any_other() {
    fn check<const LENGTH: usize>(opcode: u8) {
        let mut common = [31; LENGTH];
        common[..4].copy_from_slice(&[opcode, 0, 0xFF, 0xFF]);
        assert!(Header::decode_common(common).is_some());
        for flipped in 0..8 * LENGTH {
            let mut bytes = common;
            bytes[flipped / 8] ^= 1 << (flipped % 8);
            if let Some(header) = Header::decode_common(bytes) {
                assert_eq!(Header::decode(&bytes), Ok((header, &[][..])));
            }
        }
    }
    check::<{ Header::SEND_LEN }>(0x04);
    check::<{ Header::WRITE_LEN }>(0x0A);
    check::<{ Header::ACK_LEN }>(0x11);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(20_000))]

    #[test]
    fn what_decodes_survives_a_round_trip(mut bytes in vec(any::<u8>(), 0..56)) {
        if let Some(flags) = bytes.get_mut(1) {
            *flags &= 0xF0;
        }
        if let Ok((header, payload)) = Header::decode(&bytes) {
            let mut headers = [0; Header::MAX_LEN];
            let pad = padding(payload.len());
            let length = header.encode(pad, &mut headers);
            let again = [&headers[..length], payload, &[0; 3][..pad]].concat();
            prop_assert_eq!(Header::decode(&again), Ok((header, payload)));
        }
    }

    #[test]
    fn any_ip_identification_is_recovered(id: u16, guess: u16, pattern in vec(any::<u8>(), 80), length in prop_oneof![16..600usize, 16..=65_507usize]) {
        let mut bytes = Vec::from_iter(pattern.into_iter().cycle().take(length));
        let flow = Flow {
            source: "10.0.0.1:50000".parse().unwrap(),
            dest: "10.0.0.2:4791".parse().unwrap(),
        };
        flow.set_icrc(id, &mut bytes);
        prop_assert!(flow.verify(guess, &bytes).is_ok());
    }
}
