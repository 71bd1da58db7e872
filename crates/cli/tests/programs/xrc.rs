//! XRC domains and receive QPs that several processes share.

use anyverbs_rig::{Hosts, Loss, LossUnit, Result};

use crate::support::{ANYVERBS, ETHERNET, passes, passes_alone, passes_between};

on_both_links! {
    one_qp_delivers_into_the_srqs_of_three_processes => passes("xrc", "three_processes");
    an_srq_outside_the_domain_is_an_invalid_request => passes("xrc", "bad_srqs");
}

#[test]
fn every_byte_is_right_with_two_percent_lost_each_way() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, ETHERNET)?;
    let counter = Loss::new(2, LossUnit::Packet).apply(&hosts)?;
    passes_between(&hosts, "xrc", "three_processes")?;
    let dropped = counter.read()?;
    assert!(dropped.to_server > 0 && dropped.to_client > 0, "{dropped:?}");
    Ok(())
}

#[test]
fn the_end_of_the_process_that_made_a_qp_is_reported() -> Result<()> {
    let output = passes_alone("xrc", "maker_ends")?;
    assert!(output.stderr.contains("has ended with the process that made it"), "{output}");
    Ok(())
}

cases! {
    "xrc":
        a_files_domain_lasts_while_any_process_has_it_open
        a_domain_keeps_no_lock_on_its_file
        queues_that_xrc_lacks_are_refused
        a_qp_is_opened_changed_and_kept_by_another_process;
}
