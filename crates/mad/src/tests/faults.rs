//! Loss, duplicates, reordering and slow programs.

use std::collections::HashMap;
use std::time::Duration;

use super::world::*;
use crate::format::Message;
use crate::*;

/// Sixteen tries of the response timeout and a round trip.
fn announced() -> Duration {
    16 * (Timeout::saturating(20).duration() + 2 * Timeout::saturating(18).duration())
}

#[test]
fn an_unanswered_req_is_resent_early_and_given_up_no_sooner_than_announced() {
    let mut world = World::new();
    world.lose = |_| true;
    let client = world.dial(1);
    world.expect(CLIENT, client, EventKind::Unreachable(Failure::TimedOut));
    assert_eq!(world.now, announced());
    let times: Vec<_> = world.sent.iter().take(5).map(|(time, _)| time.as_millis()).collect();
    assert_eq!(times, [0, 100, 300, 700, 1500]);
    assert!(world.sent.iter().all(|(_, sent)| sent.payload == world.sent[0].1.payload));
    world.finish();
}

#[test]
fn an_unanswered_rep_ends_in_unreachable() {
    let mut world = World::new();
    world.listen();
    world.dial(1);
    let (server, _) = world.request();
    world.lose = |_| true;
    world.accept(server, 2);
    world.expect(SERVER, server, EventKind::Unreachable(Failure::TimedOut));
    assert_eq!(world.now, announced());
    world.finish();
}

#[test]
fn mras_let_either_program_take_longer_than_the_timeout() {
    let mut world = World::new();
    world.listen();
    let client = world.dial(1);
    let (server, _) = world.request();
    world.wait(3 * announced());
    world.accept(server, 2);
    world.response(CLIENT, client);
    world.wait(3 * announced());
    world.confirm(client);
    world.expect(SERVER, server, EventKind::Established);
    world.finish();
}

#[test]
fn a_lost_rtu_is_made_up_for_by_a_resend_by_data_or_by_a_dreq() {
    let without_rtu = || {
        let mut world = World::new();
        world.listen();
        let (client, server) = world.offer_and_accept(1, 2);
        world.lose = |m| matches!(m, Message::Rtu(_));
        world.confirm(client);
        world.expect_no_event(SERVER);
        world.lose = |_| false;
        (world, client, server)
    };

    let (mut world, _, server) = without_rtu();
    world.expect(SERVER, server, EventKind::Established);
    assert_eq!(world.now, ms(100));

    let (mut world, _, server) = without_rtu();
    world.hosts[SERVER].notify_established(server).unwrap();
    world.expect(SERVER, server, EventKind::Established);
    assert_eq!(world.hosts[SERVER].notify_established(server).unwrap_err().errno(), libc::EISCONN);
    assert!(!world.step(), "the REP is still being resent");

    let (mut world, client, server) = without_rtu();
    world.disconnect(CLIENT, client);
    world.expect(SERVER, server, EventKind::Established);
    world.expect(SERVER, server, EventKind::Disconnected(None));
}

#[test]
fn a_lost_rej_is_repeated_without_asking_the_program_again() {
    let mut world = World::new();
    world.listen();
    let client = world.dial(1);
    let (server, _) = world.request();
    let reason = RejectReason::APPLICATION;
    world.lose = |m| matches!(m, Message::Rej(_));
    world.hosts[SERVER].reject(world.now, server, reason, b"no").unwrap();
    world.destroy(SERVER, server);
    world.wait(ms(7000));
    world.lose = |_| false;
    world.expect(CLIENT, client, EventKind::Rejected { reason, private_data: padded(b"no", 148) });
    world.expect_no_event(SERVER);
    world.finish();
}

#[test]
fn replaying_a_whole_connection_changes_nothing_while_it_lasts_or_in_time_wait() {
    let mut world = World::new();
    world.listen();
    let (client, server) = world.establish(1, 2);
    let replay = |world: &mut World| {
        for (_, sent) in world.sent.clone() {
            assert!(world.deliver(&sent).is_err());
        }
        world.expect_no_event(CLIENT);
        world.expect_no_event(SERVER);
    };
    replay(&mut world);
    world.disconnect(CLIENT, client);
    world.expect(SERVER, server, EventKind::Disconnected(None));
    world.disconnect(SERVER, server);
    world.expect(CLIENT, client, EventKind::Disconnected(None));
    replay(&mut world);
    let stale = |m: &Message| matches!(m, Message::Rej(rej) if rej.reason == RejectReason::STALE);
    assert_eq!(world.all_sent(stale).len(), 1);
    world.finish();
}

/// Runs programs that accept everything; a client disconnects as soon as it is established. Returns
/// the event codes of each id, and when the last connection came up.
fn churn(world: &mut World) -> ([HashMap<Id, Vec<u32>>; 2], Duration) {
    let (mut seen, mut last_up) = (<[HashMap<Id, Vec<u32>>; 2]>::default(), ms(0));
    world.settle();
    loop {
        let next = [CLIENT, SERVER].into_iter().find(|&host| !world.events[host].is_empty());
        let Some(host) = next else {
            world.settle();
            if world.events.iter().all(|events| events.is_empty()) && !world.step() {
                return (seen, last_up);
            }
            continue;
        };
        let Event { id, kind, .. } = world.events[host].pop_front().unwrap();
        seen[host].entry(id).or_default().push(kind.code());
        match kind {
            EventKind::ConnectRequest { params, .. } => world.accept(id, params.qpn.get()),
            EventKind::ConnectResponse(_) => {
                world.confirm(id);
                world.disconnect(CLIENT, id);
            }
            EventKind::Established => last_up = world.now,
            EventKind::Disconnected(None) => world.disconnect(host, id),
            EventKind::TimeWaitExit => {}
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn on_a_bad_link_a_hundred_connections_come_up_and_go_down_exactly_once_each() {
    for (loss, within) in [(0.1, ms(7000)), (0.3, ms(40_000))] {
        for seed in 0..20 {
            let mut world = World::seeded(seed);
            world.faults = Faults { loss, duplication: 0.1, delay_ms: 150 };
            world.listen();
            for qpn in 0..100 {
                world.dial(qpn);
            }
            let ([clients, servers], last_up) = churn(&mut world);
            assert_eq!((clients.len(), servers.len()), (100, 100), "seed {seed}");
            assert!(clients.values().all(|codes| codes == &[5, 10, 15]), "seed {seed}");
            assert!(servers.values().all(|codes| codes == &[4, 9, 10, 15]), "seed {seed}");
            assert!(last_up < within, "seed {seed}: {last_up:?}");
            world.finish();
        }
    }
}
