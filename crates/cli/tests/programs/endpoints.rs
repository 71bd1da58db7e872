//! A process with several endpoints behaves as one device.

use anyverbs_rig::{Link, Result};

use crate::support::{passes, survives_its_peer};

cases! {
    "endpoints":
        new_queues_get_a_new_endpoint_unless_their_thread_domain_has_one
        a_qp_completes_to_cqs_of_two_endpoints
        a_cq_that_overflows_stops_the_qps_of_other_endpoints
        a_queue_keeps_its_arming_and_its_receives_when_it_moves
        a_cq_can_be_polled_while_it_moves
        keys_and_windows_change_for_every_endpoint
        threads_share_a_region_whose_pages_are_released
        multicast_reaches_every_endpoint;
}

#[test]
fn every_endpoint_reaches_every_endpoint_of_another_process() -> Result<()> {
    passes(Link::SharedMemory, "endpoints", "all_to_all")
}

#[test]
fn a_killed_peer_fails_the_qps_of_every_endpoint() -> Result<()> {
    survives_its_peer(Link::SharedMemory, "endpoints")
}
