use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};

use pcap_file::pcap::PcapReader;

use super::congestion::{self, CLEAR};
use super::connection::{Arrival, Connection, Transport};
use super::credits::Credits;
use super::fragments::{FRAGMENT, Reassembly, may_be_bare};
use super::handshake::PrivateData;
use super::header::{Extensions, Flags, Header};
use super::message::{Action, Atomic, Cookie, Message, Operation, Origin, Stage, Status};
use super::{MAX_MESSAGE, Violation};

const IP: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 77, 0, 2));

fn header(sequence: u64, length: usize) -> Header {
    Header { sequence, length: length as u32, source: 4000, dest: 4001, ..Header::default() }
}

fn datagram(socket: u64, length: usize) -> Message {
    let origin = Some(Origin { socket, process: 1, zerocopy: None });
    Message { header: header(0, length), body: vec![0; length], origin, ..Message::default() }
}

fn carrying(action: Action, silent: bool) -> Message {
    let mut message = datagram(1, 0);
    message.operations[usize::from(matches!(action, Action::Atomic(_)))] = Some(Operation {
        action,
        cookie: Cookie(1),
        offset: 0,
        length: 8,
        vectors: 0,
        token: 0,
        notify: true,
        silent,
        fence: true,
    });
    message
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sent {
    Fragment(Header, usize),
    /// Its message's sequence, and its step.
    Operation(u64, usize),
}

/// A transport that takes as many fragments and operations as it has room for.
#[derive(Default)]
struct Pipe {
    room: usize,
    sent: VecDeque<Sent>,
}

impl Pipe {
    fn take(&mut self, sent: Sent) -> bool {
        self.room.checked_sub(1).map(|room| (self.room = room, self.sent.push_back(sent))).is_some()
    }
}

impl Transport for Pipe {
    fn data(&mut self, header: &Header, payload: &[u8], sent: &mut usize) -> bool {
        while self.take(Sent::Fragment(*header, FRAGMENT.min(payload.len() - *sent))) {
            *sent = payload.len().min(*sent + FRAGMENT);
            if *sent == payload.len() {
                return true;
            }
        }
        false
    }

    fn start(&mut self, message: &Message, step: usize) -> Stage {
        let taken = self.take(Sent::Operation(message.header.sequence, step));
        if taken { Stage::Posted } else { Stage::Waiting }
    }
}

/// What goes out, as words: `m` is a fragment of the map, and `o2` an operation of message 2.
/// After the number of a datagram's fragment, `a` asks for an acknowledgement and `r` is a resend.
fn transmit(connection: &mut Connection, room: usize) -> String {
    let mut pipe = Pipe { room, ..Pipe::default() };
    connection.transmit(&CLEAR, &mut pipe);
    let word = |sent: &Sent| match *sent {
        Sent::Operation(sequence, _) => format!("o{sequence}"),
        Sent::Fragment(Header { flags: Flags::CONGESTION_MAP, .. }, _) => "m".into(),
        Sent::Fragment(Header { sequence, flags, .. }, _) => {
            let mark = |flag, mark| if flags.contains(flag) { mark } else { "" };
            format!(
                "{sequence}{}{}",
                mark(Flags::ACK_REQUIRED, "a"),
                mark(Flags::RETRANSMITTED, "r")
            )
        }
    };
    pipe.sent.iter().map(word).collect::<Vec<_>>().join(" ")
}

fn queueing(messages: impl IntoIterator<Item = Message>) -> Connection {
    let mut connection = Connection::new(1);
    messages.into_iter().for_each(|message| _ = connection.send(message, false));
    connection
}

fn finished(connection: &mut Connection) -> Vec<(u64, Status)> {
    let all = std::iter::from_fn(|| connection.next_finished());
    all.map(|(message, status)| (message.header.sequence, status)).collect()
}

#[test]
fn a_header_has_the_internet_checksum_unless_that_is_zero() {
    let header = Header { flags: Flags::ACK_REQUIRED, ..header(1, 5) };
    let mut bytes = header.encode(true);
    assert_eq!(bytes[30..32], [0xDE, 0xB8]);
    assert_eq!(Header::decode(bytes, true), Ok(header));
    bytes[7] ^= 2;
    assert_eq!(Header::decode(bytes, true), Err(Violation::Checksum));
    assert_eq!(Header::decode(header.encode(false), true), Ok(header));
}

#[test]
fn a_cookie_travels_as_its_key_and_then_its_offset() {
    let extensions = Extensions { cookie: Some(Cookie(0x68_0000_0102)), ..Extensions::default() };
    let bytes = Header { extensions, ..header(1, 0) }.encode(false);
    assert_eq!(bytes[32..42], [3, 0, 0, 1, 2, 0, 0, 0, 0x68, 0]);
    assert_eq!(Header::decode(bytes, false).unwrap().extensions, extensions);
}

#[test]
fn any_bytes_decode_to_a_header_within_the_limit_or_to_a_violation() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let bytes = std::array::from_fn(|at| random.u8(..=if at == 16 { 0 } else { 20 }));
        match Header::decode(bytes, false) {
            Ok(header) => assert!(header.length as usize <= MAX_MESSAGE),
            Err(violation) => assert_eq!(violation, Violation::TooLong),
        }
    }
}

/// The UDP payloads in the capture of Linux's RDS on Soft-RoCE.
fn captured() -> Vec<Vec<u8>> {
    let path =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/kernel-peer/captures/rds-rdma.pcap");
    let mut reader = PcapReader::new(std::fs::File::open(path).unwrap()).unwrap();
    let frames = std::iter::from_fn(|| Some(reader.next_packet()?.unwrap().data.to_vec()));
    frames.filter(|it| it[12..14] == [8, 0] && it[23] == 17).map(|it| it[42..].to_vec()).collect()
}

#[test]
fn linuxs_headers_and_private_data_decode_and_encode_to_the_same_bytes() {
    const SEND_FIRST_OR_ONLY: [u8; 2] = [0, 4];
    let (packets, mut lengths) = (captured(), Vec::new());
    for packet in packets.iter().filter(|packet| SEND_FIRST_OR_ONLY.contains(&packet[0])) {
        let bytes = *packet[12..].first_chunk().unwrap();
        let header = Header::decode(bytes, true).unwrap();
        // Linux leaves the checksum out of some.
        assert_eq!(header.encode(bytes[30..32] != [0, 0]), bytes);
        lengths.push(header.length);
    }
    lengths.sort_unstable();
    lengths.dedup();
    assert_eq!(lengths, [0, 32, 1000, 8192, 9000]);

    // After the BTH, the DETH, the MAD's header, the request's fields and those for IP.
    let request = packets.iter().find(|it| it[0] == 0x64 && it[36..38] == [0, 0x10]).unwrap();
    let private = &request[12 + 8 + 24 + 140 + 36..][..32];
    let greeting = PrivateData::decode(private, IP).unwrap();
    assert_eq!(
        greeting,
        PrivateData { version: [3, 1], tos: 0, ack: 0, credits: 0, takes_bare_fragments: false }
    );
    assert_eq!(greeting.encode(IP, [10, 77, 0, 3].into()), private);
}

#[test]
fn the_version_is_the_highest_that_both_have() {
    for (offered, minors, agreed) in [
        ([3, 1], 0, Some([3, 1])),
        ([3, 0], 3, None),
        ([0, 0], 0, Some([4, 0])),
        ([4, 2], 7, Some([4, 1])),
        ([4, 0], 1, Some([4, 0])),
        ([4, 2], 4, None),
        ([5, 0], 3, None),
    ] {
        let mut bytes = PrivateData {
            version: offered,
            tos: 0,
            ack: 0,
            credits: 0,
            takes_bare_fragments: false,
        }
        .encode(IP, IP);
        bytes[11] = minors;
        assert_eq!(PrivateData::decode(&bytes, IP).map(|it| it.version), agreed, "{offered:?}");
        assert_eq!(PrivateData::decode(&bytes[..31], IP), None);
    }
}

#[test]
fn masked_atomics_keep_to_their_fields() {
    let add = |add, no_carry| Atomic::MaskedFetchAdd { add, no_carry };
    assert_eq!(add(1, 0x8000_0000).apply(0x1_FFFF_FFFF), 0x1_0000_0000);
    let mut random = fastrand::Rng::with_seed(2);
    for [old, more] in std::iter::repeat_with(|| [random.u64(..), random.u64(..)]).take(1000) {
        let bytes =
            std::array::from_fn(|at| old.to_le_bytes()[at].wrapping_add(more.to_le_bytes()[at]));
        assert_eq!(add(more, 0x8080_8080_8080_8080).apply(old), u64::from_le_bytes(bytes));
    }
    let swap = Atomic::MaskedCompareSwap {
        compare: 0x99,
        swap: 0xAAAA,
        compare_mask: 0xF,
        swap_mask: 0xF00,
    };
    assert_eq!([swap.apply(0x1239), swap.apply(0x1238)], [0x1A39, 0x1238]);
}

#[test]
fn a_port_is_one_bit_of_the_map() {
    let mut map = CLEAR;
    assert!(congestion::set(&mut map, 4001, true) && !congestion::set(&mut map, 4001, true));
    assert_eq!(map[500], 2);
    assert_eq!(congestion::words(&map).nth(4001 / 64), Some(congestion::group(4001)));
    assert!(congestion::set(&mut map, 4001, false) && map == CLEAR);
}

#[test]
fn all_but_the_last_fragment_are_full_and_of_one_message() {
    let (mut assembly, first) = (Reassembly::default(), header(1, FRAGMENT + 2));
    assembly.fragment(first, FRAGMENT).unwrap().fill(1);
    assert_eq!(assembly.fragment(header(2, FRAGMENT + 2), 2), Err(Violation::Interleaved));
    assert_eq!(assembly.fragment(first, 1), Err(Violation::Truncated));
    assert_eq!(assembly.whole(), None);
    assembly.fragment(first, 2).unwrap().fill(2);
    assert_eq!(assembly.whole().unwrap().1[FRAGMENT - 1..], [1, 2, 2]);
}

#[test]
fn the_last_credit_is_kept_for_a_send_that_grants_some() {
    let mut credits = Credits::new(2);
    assert_eq!([credits.spend(), credits.spend()], [Some(0), None]);
    (0..300).for_each(|_| credits.on_received(0));
    assert!(credits.needs_update() && credits.are_low());
    assert_eq!([credits.spend(), credits.spend()], [Some(255), None]);
    credits.on_received(1);
    assert_eq!(credits.spend(), Some(46));

    let mut unused = Credits::new(0);
    (0..300).for_each(|_| unused.on_received(0));
    assert_eq!((unused.spend(), unused.needs_update()), (Some(0), false));
}

#[test]
fn the_map_comes_first_and_every_eighth_message_asks_for_an_acknowledgement() {
    let mut connection = queueing((0..9).map(|_| datagram(1, 0)));
    connection.send(datagram(1, 0), true);
    assert_eq!(transmit(&mut connection, 99), "m m 1 2 3 4 5 6 7 8a 9 10a");
}

#[test]
fn a_new_map_overtakes_the_queue_but_cuts_into_nothing() {
    let mut connection = queueing([datagram(1, 2 * FRAGMENT), datagram(1, 1)]);
    assert_eq!(transmit(&mut connection, 1), "m");
    connection.on_map_changed();
    assert_eq!(transmit(&mut connection, 4), "m m m 1");
    connection.on_map_changed();
    assert_eq!(transmit(&mut connection, 99), "1 m m 2");
}

#[test]
fn what_is_not_acknowledged_is_sent_again_after_a_reset() {
    let mut connection = queueing([0, 0, 2 * FRAGMENT, 0].map(|length| datagram(1, length)));
    assert_eq!(transmit(&mut connection, 5), "m m 1 2 3");
    // This ACK is for an earlier start of the stack.
    connection.on_ack(3);
    connection.on_ack(1);
    connection.on_reset();
    assert_eq!(finished(&mut connection), [(1, Status::Success)]);
    assert_eq!(transmit(&mut connection, 99), "m m 2ar 3ar 3ar 4");
}

#[test]
fn a_cancelled_message_that_is_half_sent_is_reported_at_once_and_still_finished() {
    let mut connection = queueing([datagram(1, 2 * FRAGMENT), datagram(2, 0), datagram(1, 0)]);
    assert_eq!(transmit(&mut connection, 3), "m m 1");
    connection.cancel(1, Some(9));
    assert_eq!(finished(&mut connection), []);
    connection.cancel(1, Some(4001));
    assert_eq!(finished(&mut connection), [(1, Status::Cancelled), (3, Status::Cancelled)]);
    assert_eq!(transmit(&mut connection, 99), "1 2");
}

#[test]
fn a_fenced_read_holds_its_datagram_back_and_success_waits_for_that_too() {
    let mut connection = queueing([carrying(Action::Read, false), carrying(Action::Write, true)]);
    assert_eq!(transmit(&mut connection, 99), "m m o1");
    connection.on_operation(1, 0, Status::Success);
    assert_eq!(transmit(&mut connection, 99), "1a o2");
    connection.on_operation(2, 0, Status::Success);
    assert_eq!(finished(&mut connection), [(2, Status::Success)]);
    connection.on_ack(1);
    assert_eq!(finished(&mut connection), [(1, Status::Success)]);
}

#[test]
fn a_reset_drops_only_the_operations_whose_outcome_is_unknown() {
    let add = || carrying(Action::Atomic(Atomic::FetchAdd(1)), false);
    let mut connection = queueing([add(), add(), add()]);
    assert_eq!(transmit(&mut connection, 6), "m m o1 1a o2 2a");
    connection.on_operation(1, 1, Status::Success);
    connection.on_reset();
    assert_eq!(finished(&mut connection), [(2, Status::Dropped)]);
    assert_eq!(transmit(&mut connection, 99), "m m 1ar o3 3a");
}

#[test]
fn only_a_resent_message_can_be_a_duplicate_and_a_ping_is_answered_once() {
    let mut connection = Connection::new(1);
    let ping = Header { dest: 0, ..header(7, 0) };
    let again = Header { flags: Flags::RETRANSMITTED, ..ping };
    [ping, again].iter().for_each(|header| connection.on_message(header));
    assert_eq!(connection.classify(&again), Arrival::Duplicate);
    assert_eq!(connection.classify(&header(1, 0)), Arrival::Datagram);
    let pongs: Vec<_> = connection.messages().map(|(it, _)| it.header).collect();
    assert_eq!(pongs, [Header { sequence: 1, dest: 4000, ..Header::default() }]);
}

#[test]
fn a_peer_that_has_restarted_is_not_sent_its_predecessors_messages_again() {
    let probe = |sequence, generation| Header {
        sequence,
        source: 1,
        flags: Flags::RETRANSMITTED,
        extensions: Extensions { generation: Some(generation), ..Extensions::default() },
        ..Header::default()
    };
    let mut connection = queueing([datagram(1, 0)]);
    assert_eq!(transmit(&mut connection, 99), "m m 1");
    connection.on_message(&probe(5, 77));
    connection.on_reset();
    connection.on_message(&probe(1, 78));
    assert_eq!((finished(&mut connection), connection.ack()), (vec![(1, Status::Dropped)], 1));
}

/// A sender and a receiver, between which any step may come next and the pipe may break.
#[test]
fn resets_at_any_moment_lose_repeat_and_reorder_nothing() {
    const MESSAGES: u64 = 200;
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let messages: Vec<_> = (0..MESSAGES)
            .map(|_| match random.u8(..5) {
                0 => carrying(Action::Atomic(Atomic::FetchAdd(1)), random.bool()),
                1 => carrying(Action::Read, random.bool()),
                _ => datagram(1, random.usize(..3 * FRAGMENT)),
            })
            .collect();
        let (mut sender, mut receiver) = (queueing(messages.clone()), Connection::new(2));
        let (mut pipe, mut assembly, mut completions) =
            <(Pipe, Reassembly, VecDeque<_>)>::default();
        let (mut delivered, mut executed, mut ended) = (Vec::new(), Vec::new(), Vec::new());
        while sender.messages().len() > 0 {
            match random.u8(..100) {
                0 => {
                    sender.on_reset();
                    (pipe, assembly, completions) = Default::default();
                }
                1 => sender.on_map_changed(),
                2..10 => sender.on_ack(receiver.ack()),
                10..30 => {
                    pipe.room = random.usize(..8);
                    sender.transmit(&CLEAR, &mut pipe);
                }
                30..50 => {
                    if let Some((sequence, step)) = completions.pop_front() {
                        sender.on_operation(sequence, step, Status::Success);
                    }
                }
                _ => match pipe.sent.pop_front() {
                    None => {}
                    Some(Sent::Operation(sequence, step)) => {
                        executed.push(sequence);
                        completions.push_back((sequence, step));
                    }
                    Some(Sent::Fragment(header, length)) => {
                        assembly.fragment(header, length).unwrap();
                        if assembly.whole().is_some() {
                            let new = receiver.classify(&header) == Arrival::Datagram;
                            delivered.extend(new.then_some(header.sequence));
                            receiver.on_message(&header);
                            assembly.clear();
                        }
                    }
                },
            }
            ended.extend(finished(&mut sender));
        }
        assert!([&delivered, &executed].iter().all(|it| it.is_sorted_by(|a, b| a < b)), "{seed}");
        ended.sort_by_key(|&(sequence, _)| sequence);
        assert!(ended.iter().map(|&(sequence, _)| sequence).eq(1..=MESSAGES), "{seed}");
        for (message, (sequence, status)) in messages.iter().zip(ended) {
            let operates = message.steps().next().is_some();
            let happened = (delivered.contains(&sequence), executed.contains(&sequence));
            match status {
                Status::Success => {
                    assert_eq!(happened, (message.has_datagram(), operates), "{seed}")
                }
                _ => assert_eq!((status, operates), (Status::Dropped, true), "{seed}"),
            }
        }
    }
}

#[test]
fn bare_fragments_are_offered_in_the_padding_and_taken_only_within_a_message() {
    for takes_bare_fragments in [false, true] {
        let own = PrivateData { version: [4, 1], tos: 0, ack: 0, credits: 0, takes_bare_fragments };
        let bytes = own.encode(IP, IP);
        assert_eq!(PrivateData::decode(&bytes, IP), Some(own));
        assert_eq!(bytes[28..] != [0; 4], takes_bare_fragments);
    }
    let (mut assembly, first) = (Reassembly::default(), header(1, 3 * FRAGMENT));
    let bare = |length| [0, 1, 2].map(|it| may_be_bare(it * FRAGMENT, length));
    assert_eq!(
        [3 * FRAGMENT, 3 * FRAGMENT - 1].map(bare),
        [[false, true, true], [false, true, false]]
    );
    assert!(!assembly.is_bare(FRAGMENT));
    assembly.fragment(first, FRAGMENT).unwrap();
    assert_eq!([0, 1, Header::LEN].map(|it| assembly.is_bare(FRAGMENT + it)), [true, false, false]);
    assembly.extend(FRAGMENT);
    assert!(assembly.is_bare(FRAGMENT));
    assembly.extend(FRAGMENT);
    assert!(assembly.whole().is_some() && !assembly.is_bare(FRAGMENT));

    // With its header, this last fragment is as long as a bare one.
    assembly.clear();
    assembly.fragment(header(2, 2 * FRAGMENT - Header::LEN), FRAGMENT).unwrap();
    assert!(!assembly.is_bare(FRAGMENT));
}
