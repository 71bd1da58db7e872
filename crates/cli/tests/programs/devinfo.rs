//! What `ibv_devinfo` learns about the device.

use anyverbs_rig::{Cmd, Hosts, Link, Result};

use crate::support::{ANYVERBS, port_mtu};

on_both_links! {
    shows_one_active_roce_port_with_the_address_of_the_host => check();
}

fn check(link: Link) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    let output = hosts.server.on_device(Cmd::line("ibv_devinfo -v")).run()?;
    let values = |name: &str| -> Vec<&str> {
        let fields = output.stdout.lines().filter_map(|line| line.trim().split_once(':'));
        fields.filter(|field| field.0 == name).map(|field| field.1.trim()).collect()
    };

    let gid = format!("::ffff:{}, RoCE v2", hosts.server.address());
    // After the size comes its code in `enum ibv_mtu`, where 256 is 1.
    let mtu = format!("{} ({})", port_mtu(link), port_mtu(link).ilog2() - 7);
    for (name, expected) in [
        ("hca_id", "anyverbs0"),
        ("phys_port_cnt", "1"),
        ("port", "1"),
        ("state", "PORT_ACTIVE (4)"),
        ("link_layer", "Ethernet"),
        ("active_mtu", &mtu),
        ("GID[  0]", &gid),
    ] {
        assert_eq!(values(name), [expected], "wrong {name}\n{output}");
    }
    assert_eq!(output.stderr, "", "it complained\n{output}");
    Ok(())
}
