//! anyverbs against Linux's Soft-RoCE, which shares none of its code or its mistakes.

use anyverbs_rig::{Cmd, Lab, Outputs, Pair, Result, perftest};

use crate::support::{ANYVERBS, assert_perftest, assert_pingpong};

/// Small, because the guest's processor is emulated.
const COUNT: u64 = 200;

#[derive(Clone, Copy, Debug)]
enum Client {
    Anyverbs,
    Kernel,
}

/// One test, so that one boot serves every case and the guest goes down with it.
#[test]
fn soft_roce_and_anyverbs_complete_every_operation_with_either_as_client() -> Result<()> {
    let lab = Lab::boot(ANYVERBS)?;
    for client in [Client::Anyverbs, Client::Kernel] {
        assert_pingpong(&run(&lab, client, "ibv_rc_pingpong -c", "-g")?, 4096, COUNT);
        for (program, size) in [("ib_write_bw", 65536), ("ib_read_bw", 65536), ("ib_atomic_bw", 8)]
        {
            assert_perftest(&run(&lab, client, &format!("{program} -F"), "-x")?, &[size], COUNT);
        }
    }
    Ok(())
}

/// Runs `program` at both ends. `gid_option` is how it is told which GID to use.
fn run(lab: &Lab, client: Client, program: &str, gid_option: &str) -> Result<Outputs> {
    let with_gid = |index: u8| Cmd::line(&format!("{program} -n {COUNT} {gid_option} {index}"));
    let ours = lab.host.on_device(with_gid(0));
    let kernel = lab.in_guest(with_gid(Lab::GUEST_GID_INDEX));
    match client {
        Client::Anyverbs => Pair::run(&kernel, perftest::PORT, &ours.arg(Lab::GUEST_ADDRESS)),
        Client::Kernel => Pair::run(&ours, perftest::PORT, &kernel.arg(lab.host.address())),
    }
}
