//! Loaded topologies, brought up by the real subnet manager.

use anyverbs_rig::{Cmd, Hosts, Result, SUBNET_UP, Subnet, perftest, wait_until};

use super::{
    CLUSTER, FAT_TREE, case_passes_between, field, hosts, lid_of, run_between, start_between, tool,
    wiring,
};
use crate::support::{assert_perftest, assert_pingpong};

/// On the first leaf, and on the last.
const SERVER: &str = "node1";
const CLIENT: &str = "node63";

/// A counter of data at a port, in bytes.
fn bytes(hosts: &Hosts, options: &str, name: &str) -> Result<u64> {
    Ok(4 * field(&tool(hosts, "node8", &format!("perfquery {options}"))?, name).parse::<u64>()?)
}

/// The port by which the client's leaf sends to the server.
fn uplink(hosts: &Hosts) -> Result<String> {
    let (from, to) = (lid_of(hosts, CLIENT)?, lid_of(hosts, SERVER)?);
    let trace = tool(hosts, CLIENT, &format!("ibtracert {from} {to}"))?;
    let hop = trace.stdout.lines().find(|line| line.contains("\"spine"));
    let port = hop.and_then(|line| line.strip_prefix('[')?.split_once(']'));
    Ok(port.unwrap_or_else(|| panic!("no spine in\n{trace}")).0.into())
}

#[test]
fn it_brings_up_a_fat_tree_that_the_diagnostics_then_find_as_it_was_loaded() -> Result<()> {
    let hosts = hosts()?;
    let _subnet = Subnet::up(&hosts, FAT_TREE)?;
    let before = tool(&hosts, CLIENT, "ibstat")?;
    assert_eq!([field(&before, "State"), field(&before, "Base lid")], ["Initializing", "0"]);
    assert_eq!(
        field(&tool(&hosts, CLIENT, "smpquery -D nodedesc 0,1,9")?, "Node Description"),
        "spine0"
    );

    let mut opensm = Subnet::manage(&hosts, "node0", "-R ftree")?;
    let (after, manager) = (tool(&hosts, CLIENT, "ibstat")?, lid_of(&hosts, "node0")?);
    assert_eq!([field(&after, "State"), field(&after, "SM lid")], ["Active", &manager]);
    assert_eq!(wiring(&tool(&hosts, CLIENT, "ibnetdiscover")?.stdout), wiring(FAT_TREE));
    for (line, text, times) in [
        ("sminfo", "sm guid 0x100001, activity count", 1),
        ("sminfo", "SMINFO_MASTER", 1),
        ("saquery", "NodeRecord dump", 76),
        ("iblinkinfo", "Active/  LinkUp", 2 * (64 + 32)),
        ("ibroute -D 0,1", "(Channel Adapter portguid", 64),
        ("smpquery -G nodedesc 0x100003", "node1", 1),
    ] {
        let output = tool(&hosts, CLIENT, line)?;
        assert_eq!(output.stdout.matches(text).count(), times, "{output}");
    }
    // The ftree engine gives no spine a route to another, and logs an error when asked for one.
    let log = opensm.output()?;
    assert!(log.contains("ftree tables configured") && !log.contains("ERR"), "{log}");
    let paths = tool(&hosts, CLIENT, "saquery -p")?.stdout.matches("PathRecord dump").count();
    assert_eq!(paths, 76 * 76 - 4 * 3);
    Ok(())
}

#[test]
fn data_crosses_the_tree_and_shows_in_the_counters_of_each_port_on_its_way() -> Result<()> {
    const MOVED: u64 = 2000 * 65536;
    let hosts = hosts()?;
    let _subnet = Subnet::up(&hosts, FAT_TREE)?;
    let _opensm = Subnet::manage(&hosts, "node0", "")?;
    assert_pingpong(&run_between(&hosts, [SERVER, CLIENT], "ibv_rc_pingpong -c -e")?, 4096, 1000);

    let [server, client] = [SERVER, CLIENT].map(|node| lid_of(&hosts, node).map(|lid| lid + " 1"));
    let (server, client, uplink) = (server?, client?, format!("-G 0x200007 {}", uplink(&hosts)?));
    for port in [&server, &client, &uplink] {
        assert!(bytes(&hosts, port, "PortXmitData")? >= 4096 * 1000);
        tool(&hosts, "node8", &format!("perfquery -R {port}"))?;
    }
    let outputs = run_between(&hosts, [SERVER, CLIENT], "ib_write_bw -F -n 2000")?;
    assert_perftest(&outputs, &[65536], 2000);
    for (port, name) in
        [(&client, "PortXmitData"), (&uplink, "PortXmitData"), (&server, "PortRcvData")]
    {
        for form in ["", "-x"] {
            // Headers add 0.6%.
            let counted = bytes(&hosts, &format!("{form} {port}"), name)?;
            assert!(
                (MOVED..MOVED + MOVED / 100).contains(&counted),
                "{name} of {port} is {counted}"
            );
        }
    }
    assert!(bytes(&hosts, &server, "PortXmitData")? < MOVED / 100);
    let sysfs =
        tool(&hosts, SERVER, "cat /sys/class/infiniband/anyverbs0/ports/1/counters/port_rcv_data")?;
    assert!(4 * sysfs.stdout.trim().parse::<u64>()? >= MOVED, "{sysfs}");
    Ok(())
}

#[test]
fn it_routes_round_a_pulled_uplink_and_a_running_transfer_finishes() -> Result<()> {
    let hosts = hosts()?;
    let _subnet = Subnet::up(&hosts, FAT_TREE)?;
    // With periodic sweeps off, opensm can learn of the change only from the trap.
    let mut opensm = Subnet::manage(&hosts, "node0", "--sweep 0")?;
    let first = uplink(&hosts)?;
    let sent_by = |port: &str| bytes(&hosts, &format!("-x -G 0x200007 {port}"), "PortXmitData");

    // The QP's retries last for 8 s, in case the machine is busy.
    let pair = start_between(&hosts, [SERVER, CLIENT], "ib_write_bw -F -u 18 -D 5 -f 0")?;
    wait_until("the transfer runs", || Ok(sent_by(&first)? > 10 << 20))?;
    hosts.server.fabric(&format!("link leaf7:{first} down")).run()?;
    opensm.wait_for("it has routed anew", |log| Ok(log.stdout.matches(SUBNET_UP).count() > 1))?;
    let outputs = pair.finish()?;
    assert_eq!(perftest::rows(&outputs.client.stdout).len(), 1, "{outputs}");
    assert!(opensm.output()?.contains("num:128 (Link state change)"));
    let second = uplink(&hosts)?;
    assert!(second != first && sent_by(&second)? > 1 << 20, "port {second} took nothing over");
    Ok(())
}

#[test]
fn with_no_manager_to_mend_it_a_broken_route_carries_nothing() -> Result<()> {
    let hosts = hosts()?;
    let _subnet = Subnet::up(&hosts, FAT_TREE)?;
    Subnet::manage(&hosts, "node0", "")?.kill()?;
    hosts.server.fabric(&format!("link leaf7:{} down", uplink(&hosts)?)).run()?;
    let pair = start_between(&hosts, [SERVER, CLIENT], "ibv_rc_pingpong -e")?;
    let client = pair.client.wait()?;
    assert!(client.contains("transport retry counter exceeded"), "{client}");
    drop(pair.server);
    // Within one leaf, the tables still hold.
    assert_pingpong(&run_between(&hosts, ["node62", CLIENT], "ibv_rc_pingpong -e")?, 4096, 1000);
    Ok(())
}

#[test]
fn a_mixed_cluster_keeps_its_speeds_and_works_with_qos_and_several_lids() -> Result<()> {
    const GPU: &str = "0xb8599f0300d4e5f6";
    let hosts = hosts()?;
    let _subnet = Subnet::up(&hosts, CLUSTER)?;
    let mut opensm = Subnet::manage(&hosts, "head HCA-1", "--qos --lmc 2")?;
    let found = tool(&hosts, GPU, "ibnetdiscover")?.stdout.replace("lmc 2", "lmc 0");
    assert_eq!(wiring(&found), wiring(CLUSTER));
    assert_eq!(field(&tool(&hosts, GPU, "ibstat")?, "LMC"), "2");

    let outputs = run_between(&hosts, [GPU, "0x2c90300aa0020"], "ibv_rc_pingpong -c -e")?;
    assert_pingpong(&outputs, 4096, 1000);
    let log = opensm.output()?;
    assert!(!log.contains("ERR"), "{log}");
    Ok(())
}

#[test]
fn a_group_that_is_joined_through_the_administrator_crosses_the_tree() -> Result<()> {
    let hosts = hosts()?;
    let _subnet = Subnet::up(&hosts, FAT_TREE)?;
    let _opensm = Subnet::manage(&hosts, "node0", "")?;
    case_passes_between(&hosts, [SERVER, CLIENT], "umad", "joined_group")
}

#[test]
fn a_second_manager_stands_by() -> Result<()> {
    let hosts = hosts()?;
    let _subnet = Subnet::up(&hosts, FAT_TREE)?;
    let second = hosts.server.on_node(CLIENT, Subnet::opensm(&hosts, "", "")?);
    let _first = Subnet::manage(&hosts, "node0", "--priority 9")?;
    let mut second = second.spawn()?;
    second.wait_for_text("Entering STANDBY state")?;
    let asked = Cmd::new("sminfo").arg(lid_of(&hosts, CLIENT)?);
    assert!(hosts.server.on_node(SERVER, asked).run()?.contains("SMINFO_STANDBY"));
    Ok(())
}
