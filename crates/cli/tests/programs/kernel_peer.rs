//! anyverbs against Linux's Soft-RoCE, which shares none of its code or its mistakes.

use anyverbs_rig::{Cmd, Lab, Loss, LossUnit, Outputs, Pair, Result, perftest};

use crate::support::{
    ANYVERBS, assert_passed, assert_perftest, assert_pingpong, assert_rping, case,
};

/// Small, because the guest's processor is emulated.
const COUNT: u64 = 200;
/// Where `rping` and `udaddy` listen.
const CM_PORT: u16 = 7174;

/// One of the two ends.
struct Side<'a> {
    run: Box<dyn Fn(Cmd) -> Cmd + 'a>,
    gid_index: u8,
    /// IPv4, then IPv6.
    addresses: [&'static str; 2],
}

/// One boot serves every case, with either side as the server, and the guest goes down with it.
fn either_way(lab: &Lab, check: impl Fn(&Side<'_>, &Side<'_>) -> Result<()>) -> Result<()> {
    let run = Box::new(|cmd| lab.host.on_device(cmd));
    let ours = Side { run, gid_index: 0, addresses: [lab.host.address(), "fd77::1"] };
    let run = Box::new(|cmd| lab.in_guest(cmd));
    let addresses = [Lab::GUEST_ADDRESS, "fd77::2"];
    let kernel = Side { run, gid_index: Lab::GUEST_GID_INDEX, addresses };
    check(&kernel, &ours)?;
    check(&ours, &kernel)
}

#[test]
fn soft_roce_and_anyverbs_complete_every_operation() -> Result<()> {
    either_way(&Lab::boot(ANYVERBS)?, |server, client| {
        let run = |program: &str, gid_option: &str| {
            let line = |side: &Side<'_>| {
                Cmd::line(&format!("{program} -n {COUNT} {gid_option} {}", side.gid_index))
            };
            let connecting = (client.run)(line(client).arg(server.addresses[0]));
            Pair::run(&(server.run)(line(server)), perftest::PORT, &connecting)
        };
        for (program, size) in [("rc", 4096), ("uc", 4096), ("ud", 1024)] {
            assert_pingpong(
                &run(&format!("ibv_{program}_pingpong -c -s {size}"), "-g")?,
                size,
                COUNT,
            );
        }
        for (program, size) in [("ib_write_bw", 65536), ("ib_read_bw", 65536), ("ib_atomic_bw", 8)]
        {
            // A guest that shares its core can be silent for longer than the default timeout.
            assert_perftest(&run(&format!("{program} -F -u 17"), "-x")?, &[size], COUNT);
        }
        Ok(())
    })
}

#[test]
fn linuxs_connection_manager_and_ours_connect_and_reject_also_under_loss() -> Result<()> {
    let lab = Lab::boot(ANYVERBS)?;
    let passes = |server: &Side<'_>, client: &Side<'_>, name| -> Result<()> {
        let case = case(&lab.stage, "connections", name)?;
        let connecting = (client.run)(case.clone().arg(server.addresses[0]));
        assert_passed(&Pair::run(&(server.run)(case.arg("serve")), perftest::PORT, &connecting)?);
        Ok(())
    };
    either_way(&lab, |server, client| {
        let run = |serving: &str, connecting: &str| -> Result<Outputs> {
            let server = (server.run)(Cmd::line(serving)).serve_rdma(CM_PORT)?;
            Pair { server, client: (client.run)(Cmd::line(connecting)).spawn()? }.finish()
        };
        for address in server.addresses {
            let rping = format!("rping -V -v -C 10 -S 3000 -a {address}");
            assert_rping(&run(&format!("{rping} -s"), &format!("{rping} -c"))?, 10);
        }
        let outputs = run("udaddy", &format!("udaddy -s {}", server.addresses[0]))?;
        assert!(outputs.client.contains("data transfers complete"), "{outputs}");
        passes(server, client, "rejections")
    })?;

    let counter = Loss::new(10, LossUnit::Packet).apply_to_guest(&lab)?;
    either_way(&lab, |server, client| passes(server, client, "a_hundred_at_once"))?;
    let dropped = counter.read()?;
    assert!(dropped.to_server > 0 && dropped.to_client > 0, "{dropped:?}");
    Ok(())
}
