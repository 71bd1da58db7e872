//! Every parser, on seeded damage to input that it accepts. Damage reaches further than noise does.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyverbs_device::{Faults, Limits, SpecError};
use anyverbs_mad::subnet::Subnet;
use anyverbs_mad::{Address, Class, Mad, MadLayer, Method, Origin, Registration, Rmpp, SendStatus};
use anyverbs_messenger::protocol::Record;
use anyverbs_rds::protocol::fragments::{Assembly, FRAGMENT};
use anyverbs_rds::protocol::handshake::{self, Greeting};
use anyverbs_rds::protocol::header::Header;
use anyverbs_sys::channel::{self, End};
use anyverbs_sys::ring::{MAX_PAYLOAD, SLOT_ROOM};
use anyverbs_wire::{Gid, Grh};
use fastrand::Rng;

/// Changes, drops or repeats a few bytes.
fn damage(rng: &mut Rng, sample: &[u8]) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..rng.u8(1..4) {
        let at = rng.usize(..bytes.len().max(1));
        let end = bytes.len().min(at + rng.usize(1..12));
        let put = match rng.u8(..8) {
            0 => Vec::new(),
            1 => bytes[at..end].repeat(rng.usize(2..6)),
            2 => vec![[0, 0xFF, b'9'][rng.usize(..3)]; end - at],
            kind => {
                let byte = [rng.u8(..), rng.u8(..8), sample[rng.usize(..sample.len())]];
                bytes.get_mut(at).into_iter().for_each(|it| *it = byte[usize::from(kind % 3)]);
                continue;
            }
        };
        bytes.splice(at..end, put);
    }
    bytes
}

/// Gives `accepts` damaged samples. It must take some and refuse some, or the test proves little.
fn survives(cases: u64, samples: &[&[u8]], mut accepts: impl FnMut(&[u8]) -> bool) {
    struct Shown<'a>(&'a [u8]);
    impl Drop for Shown<'_> {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("the input was \"{}\"", self.0.escape_ascii());
            }
        }
    }
    let mut rng =
        Rng::with_seed(std::env::var("PROPTEST_RNG_SEED").map_or(1, |it| it.parse().unwrap()));
    assert!(samples.iter().all(|sample| accepts(sample)), "a sound sample is refused");
    let mut taken = 0;
    for case in 0..cases {
        let bytes = damage(&mut rng, samples[case as usize % samples.len()]);
        taken += u64::from(accepts(Shown(&bytes).0));
    }
    assert!((1..cases).contains(&taken), "{taken} of {cases} are accepted");
}

#[test]
fn a_routing_header_that_decodes_keeps_its_addresses_when_encoded_again() {
    let samples = ["10.0.0.1", "fd00::1"].map(|ip| {
        let gid = Gid::from(ip.parse::<std::net::IpAddr>().unwrap());
        Grh { source: gid, dest: gid, hop_limit: 9, length: 100, ..Grh::default() }.encode()
    });
    survives(20_000, &[&samples[0], &samples[1]], |bytes| {
        let Some(grh) = bytes.first_chunk().and_then(Grh::decode) else { return false };
        let again = Grh::decode(&grh.encode()).unwrap();
        assert_eq!((again.source, again.dest), (grh.source, grh.dest));
        true
    });
}

#[test]
fn damaged_segments_leave_nothing_in_the_mad_layer() {
    const GET_TABLE: Method = Method(0x12);
    let segment = |kind, flags, number| {
        let mut mad = Mad::new(Class::ADMINISTRATION, 2, GET_TABLE, 0x11);
        mad.data[..12].copy_from_slice(&[1, kind, flags, 0, 0, 0, 0, number, 0, 0, 0, 70]);
        mad.encode()
    };
    // The first, a middle and the last of a message, and its abort.
    let samples = [segment(1, 3, 1), segment(1, 1, 2), segment(1, 5, 3), segment(4, 1, 0)];
    let (mut layer, mut now, mut messages) = (MadLayer::default(), Duration::ZERO, 0);
    let registration = Registration::new(Class::ADMINISTRATION, 2, &[GET_TABLE]);
    layer.register(Registration { rmpp: Rmpp::Layer, ..registration }).unwrap();
    let mut settle = |layer: &mut MadLayer, now| {
        layer.handle_timeout(now);
        while let Some(mad) = layer.poll_transmit() {
            layer.handle_completion(now, mad.wr_id, SendStatus::Sent).unwrap();
        }
        messages += std::iter::from_fn(|| layer.poll_event()).count();
    };
    survives(20_000, &samples.each_ref().map(|it| &it[..48]), |head| {
        let mut mad = head.to_vec();
        mad.resize(Mad::LEN, 0);
        now += Duration::from_millis(100);
        let peer = Address::new(Gid::default(), Gid::default());
        let taken = layer.handle_datagram(now, peer, Origin::Network, &mad).is_ok();
        settle(&mut layer, now);
        taken
    });
    settle(&mut layer, now + Duration::from_secs(60));
    assert_eq!((layer.unfinished_sends(), layer.poll_timeout()), (0, None));
    assert!(messages > 100, "only {messages} were delivered");
}

#[test]
fn rds_headers_round_trip_and_assemble_to_no_other_length_than_they_state() {
    let header =
        Header { length: 2 * FRAGMENT as u32 + 1, source: 1, dest: 2, ..Header::default() };
    let mut with_cookie = header.encode(false);
    with_cookie[32] = 3;
    let mut assembly = Assembly::default();
    survives(20_000, &[&header.encode(true), &with_cookie], |bytes| {
        let Some(Ok(header)) = bytes.first_chunk().map(|&it| Header::decode(it, true)) else {
            return false;
        };
        assert_eq!(Header::decode(header.encode(true), true), Ok(header));
        if assembly.fragment(header, FRAGMENT).is_err() {
            assembly.clear();
        } else if let Some((header, payload)) = assembly.whole() {
            assert_eq!(payload.len(), header.length as usize);
            assembly.clear();
        }
        true
    });
}

#[test]
fn an_rds_greeting_has_a_version_of_ours_or_is_refused() {
    for ip in ["10.0.0.1", "fd00::1"].map(|ip| ip.parse().unwrap()) {
        let sample = Greeting { version: handshake::VERSION, tos: 0, ack: 5, credits: 9 };
        survives(10_000, &[&sample.encode(ip, ip)], |bytes| {
            let Some(Greeting { version, .. }) = Greeting::decode(bytes, ip) else { return false };
            assert!([[3, 1], [4, 0], [4, 1]].contains(&version));
            true
        });
    }
}

#[test]
fn a_handshake_record_round_trips_and_none_of_its_starts_is_refused() {
    let sample = Record { qp: 17, psn: 0xA1_B2C3, peer_qp: 0, address: [10, 0, 0, 1].into() };
    survives(20_000, &[sample.encode().as_bytes()], |bytes| match Record::decode(bytes) {
        Ok(Some(record)) => {
            assert_eq!(Record::decode(record.encode().as_bytes()), Ok(Some(record)));
            assert_eq!(Record::decode(&bytes[..record.psn as usize % Record::LEN]), Ok(None));
            true
        }
        unfinished => {
            assert!(unfinished.is_err() || bytes.len() < Record::LEN);
            false
        }
    });
}

#[test]
fn a_topology_that_loads_shows_as_one_that_loads_to_the_same() {
    let show = |subnet: Subnet| {
        let mut text = String::new();
        subnet.write_topology(&mut text).map(|()| text).unwrap()
    };
    survives(2000, &[include_bytes!("../../../tests/topologies/cluster.topo")], |bytes| {
        let Ok(shown) = Subnet::load(&String::from_utf8_lossy(bytes)).map(show) else {
            return false;
        };
        assert_eq!(show(Subnet::load(&shown).unwrap()), shown);
        true
    });
}

#[test]
fn a_list_of_faults_or_limits_is_read_or_refused_in_three_harmless_lines() {
    fn reads<T: std::str::FromStr<Err = SpecError>>(bytes: &[u8]) -> bool {
        let Err(error) = String::from_utf8_lossy(bytes).parse::<T>() else { return true };
        assert_eq!(error.to_string().matches(char::is_control).collect::<String>(), "\n\n");
        false
    }
    let faults = ["drop=1.5%,reorder=50%", "delay=1s 200us", "rate=1.5Gbit/s,rate=1e3MB"];
    survives(20_000, &faults.map(str::as_bytes), reads::<Faults>);
    survives(5000, &[b"fail=ibv_reg_mr:3:ENOMEM,complete=7:REM_ACCESS_ERR"], reads::<Faults>);
    survives(10_000, &[b"max_cqe=4k, max_inline=0,memlock=6.5e1M"], reads::<Limits>);
}

#[test]
fn a_damaged_ring_gives_frames_within_the_limits_or_is_reported() {
    // The first frame's slot is found by its head, so that the test needs no layout.
    const HEAD: [u8; 8] = *b"the head";
    let file = File::from(channel::create().unwrap());
    let (mut out, _) = channel::open(file.as_fd(), End::First).unwrap();
    for length in [0, 40, 100, MAX_PAYLOAD] {
        let head = |head: &mut [u8; 8]| {
            *head = HEAD;
            HEAD.len()
        };
        assert_eq!(out.ring.push(1, false, false, head, length, |_, _| Ok::<_, ()>(())), Ok(true));
    }
    let mut whole = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut whole, 0).unwrap();
    let start = whole.as_chunks().0.iter().position(|word| *word == HEAD).unwrap() * 8 / 64 * 64;

    survives(3000, &[&whole[start..start + 4 * 64]], |slots| {
        file.write_all_at(slots, start as u64).unwrap();
        let (_, mut into) = channel::open(file.as_fd(), End::Second).unwrap();
        let check = |_, head: &[u8], payload: &[u8]| {
            assert!(head.len() <= SLOT_ROOM && payload.len() <= MAX_PAYLOAD);
            std::hint::black_box(payload.last().copied());
        };
        (0..4).all(|_| into.ring.pop(check).is_ok())
    });
}
