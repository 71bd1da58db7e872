//! Disconnecting, destroying ids, and reconnecting with the same QP.

use super::world::*;
use crate::format::Message;
use crate::*;

const DISCONNECTED: EventKind = EventKind::Disconnected(None);

fn established() -> (World, Id, Id) {
    let mut world = World::new();
    world.listen();
    let (client, server) = world.establish(1, 2);
    (world, client, server)
}

#[test]
fn the_drep_waits_for_the_program_and_time_wait_lasts_one_ack_timeout() {
    let (mut world, client, server) = established();
    world.disconnect(CLIENT, client);
    world.expect(SERVER, server, DISCONNECTED);
    world.wait(ms(1000));
    world.expect_no_event(CLIENT);
    world.disconnect(SERVER, server);
    world.expect(CLIENT, client, DISCONNECTED);
    world.disconnect(CLIENT, client);
    world.expect(CLIENT, client, EventKind::TimeWaitExit);
    world.expect(SERVER, server, EventKind::TimeWaitExit);
    assert_eq!(world.now, ms(1000) + Timeout::saturating(19).duration());
    world.finish();
}

#[test]
fn crossing_dreqs_are_both_answered_and_give_one_event_each() {
    let (mut world, client, server) = established();
    world.disconnect(CLIENT, client);
    world.disconnect(SERVER, server);
    for kind in [DISCONNECTED, EventKind::TimeWaitExit] {
        world.expect(CLIENT, client, kind.clone());
        world.expect(SERVER, server, kind);
    }
    assert_eq!(world.all_sent(|m| matches!(m, Message::Drep(_))).len(), 2);
    world.finish();
}

#[test]
fn a_dreq_is_answered_even_when_the_connection_is_forgotten() {
    let (mut world, client, server) = established();
    world.lose = |m| matches!(m, Message::Drep(_));
    world.disconnect(CLIENT, client);
    world.expect(SERVER, server, DISCONNECTED);
    world.destroy(SERVER, server);
    world.wait(ms(5000));
    assert_eq!(world.hosts[SERVER].resource_counts().connections, 0);
    world.lose = |_| false;
    world.expect(CLIENT, client, DISCONNECTED);
}

#[test]
fn an_unanswered_dreq_still_ends_in_disconnected() {
    let (mut world, client, _) = established();
    world.lose = |_| true;
    world.disconnect(CLIENT, client);
    let event = world.event(CLIENT).kind;
    assert_eq!((event.code(), event.status()), (10, -libc::ETIMEDOUT));
    world.finish();
}

#[test]
fn a_dead_owner_disconnects_its_peer_despite_loss_and_frees_its_port() {
    let (mut world, client, _) = established();
    world.lose = |_| true;
    world.hosts[SERVER].destroy_owner(world.now, SERVER_OWNER);
    world.listen();
    world.wait(ms(500));
    world.lose = |_| false;
    world.expect(CLIENT, client, DISCONNECTED);
    world.finish();
}

#[test]
fn an_id_destroyed_during_set_up_rejects_its_peer() {
    let mut world = World::new();
    world.listen();
    let application = || rejected(RejectReason::APPLICATION);

    let client = world.dial(1);
    let (server, _) = world.request();
    world.destroy(SERVER, server);
    world.expect(CLIENT, client, application());

    let (client, server) = world.offer_and_accept(1, 2);
    world.destroy(SERVER, server);
    world.expect(CLIENT, client, application());
    assert_eq!(world.hosts[CLIENT].accept(world.now, client, None), Err(Refused::WrongState));

    let (client, server) = world.offer_and_accept(1, 2);
    world.destroy(CLIENT, client);
    world.expect(SERVER, server, application());
    assert_eq!(world.now, ms(0));
    world.finish();
}

#[test]
fn a_request_withdrawn_before_it_is_accepted_gives_no_event_but_fails_the_accept() {
    let mut world = World::new();
    world.listen();
    let client = world.dial(1);
    let (server, _) = world.request();
    world.destroy(CLIENT, client);
    world.expect_no_event(SERVER);
    let outcome = world.hosts[SERVER].accept(world.now, server, Some(&offer(2)));
    assert_eq!(outcome, Err(Refused::WrongState));
    world.finish();
}

#[test]
fn a_rep_for_a_request_that_is_gone_is_rejected() {
    for (delay, reason) in [(0, RejectReason::TIMEOUT), (60, RejectReason::BAD_COMMUNICATION_ID)] {
        let mut world = World::new();
        world.listen();
        let client = world.dial(1);
        let (server, _) = world.request();
        world.lose = |_| true;
        world.destroy(CLIENT, client);
        world.wait(ms(delay * 1000));
        world.lose = |_| false;
        world.accept(server, 2);
        world.expect(SERVER, server, rejected(reason));
        world.finish();
    }
}

#[test]
fn a_req_for_a_qp_that_is_still_connected_is_stale_and_the_next_one_succeeds() {
    let (mut world, old_client, old_server) = established();
    let client = world.dial(1);
    world.expect(CLIENT, old_client, DISCONNECTED);
    world.expect(CLIENT, client, rejected(RejectReason::STALE));
    world.disconnect(CLIENT, old_client);
    world.expect(SERVER, old_server, DISCONNECTED);

    let (_, stale) = world.all_sent(|m| matches!(m, Message::Req(_))).pop().unwrap();
    assert_eq!(world.deliver(&stale), Err(Dropped::Duplicate));
    world.establish(1, 2);
    assert_eq!(world.now, ms(0));
    world.finish();
}

#[test]
fn a_rep_for_a_qp_that_is_still_connected_is_stale() {
    let (mut world, _, old_server) = established();
    let client = world.dial(3);
    let (server, _) = world.request();
    world.accept(server, 2);
    world.expect(CLIENT, client, rejected(RejectReason::STALE));
    world.expect(SERVER, old_server, DISCONNECTED);
    world.expect(SERVER, server, rejected(RejectReason::STALE));
    world.finish();
}

#[test]
fn the_same_qps_reconnect_at_once_after_a_disconnect() {
    let (mut world, client, server) = established();
    world.destroy(CLIENT, client);
    world.expect(SERVER, server, DISCONNECTED);
    world.establish(1, 2);
    assert_eq!(world.now, ms(0));
    world.finish();
}

#[test]
fn a_new_req_replaces_an_unfinished_one_for_the_same_qp() {
    let mut world = World::new();
    world.listen();
    let (client, old_server) = world.offer_and_accept(1, 2);
    world.lose = |m| matches!(m, Message::Rej(_));
    world.destroy(CLIENT, client);
    world.dial(1);
    world.expect(SERVER, old_server, rejected(RejectReason::STALE));
    world.request();
    world.finish();
}
