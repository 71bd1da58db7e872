//! A message that was delivered succeeds at its sender, however its receiver then ends.

use crate::support::passes;

on_both_links! {
    after_a_polled_send => passes("owed_acks", "polled_sends");
    after_a_watched_write => passes("owed_acks", "watched_writes");
    after_a_watched_atomic => passes("owed_acks", "watched_atomics");
    after_sends_on_more_qps_than_there_are_records => passes("owed_acks", "many_qps");
}
