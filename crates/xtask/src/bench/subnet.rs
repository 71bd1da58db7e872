//! What a large InfiniBand fabric costs: opensm's time on it, beside that on ibsim, and memory.

use std::fmt::Write;
use std::time::Instant;

use anyhow::{Context, Result};
use anyverbs_rig::{Cmd, Hosts, SUBNET_UP, Subnet, memory};

pub const PACKAGES: &[&str] = &["ibsim-utils", "infiniband-diags", "opensm"];

const LEAVES: u32 = 40;
const ADAPTERS_PER_LEAF: u32 = 25;
const SPINES: u32 = 20;

const ROUTING: &str = "-R ftree";

/// A two-level fat tree of 1,000 adapters, in the form that ibsim reads too.
fn fat_tree() -> Result<String> {
    let leaf = |number: u32| 0x20_0000 + number;
    let spine = |number: u32| 0x21_0000 + number;
    let adapter = |leaf: u32, port: u32| 0x10_0000 + 2 * (leaf * ADAPTERS_PER_LEAF + port - 1);
    let mut text = String::new();
    let mut node = |kind: &str, guid: u32, name: String, links: Vec<(char, u32, u32)>| {
        let (key, letter) = if kind == "Ca" { ("caguid", 'H') } else { ("switchguid", 'S') };
        let ports = links.len();
        writeln!(text, "\n{key}={guid:#x}\n{kind} {ports} \"{letter}-{guid:016x}\" # \"{name}\"")?;
        (1..).zip(links).try_for_each(|(port, (letter, peer, peer_port))| {
            writeln!(text, "[{port}] \"{letter}-{peer:016x}\"[{peer_port}]")
        })
    };
    for at in 0..LEAVES {
        for port in 1..=ADAPTERS_PER_LEAF {
            let name = format!("node{}", at * ADAPTERS_PER_LEAF + port - 1);
            node("Ca", adapter(at, port), name, vec![('S', leaf(at), port)])?;
        }
        let down = (1..=ADAPTERS_PER_LEAF).map(|port| ('H', adapter(at, port), 1));
        let up = (0..SPINES).map(|number| ('S', spine(number), at + 1));
        node("Switch", leaf(at), format!("leaf{at}"), down.chain(up).collect())?;
    }
    for at in 0..SPINES {
        let down = (0..LEAVES).map(|number| ('S', leaf(number), ADAPTERS_PER_LEAF + at + 1));
        node("Switch", spine(at), format!("spine{at}"), down.collect())?;
    }
    Ok(text)
}

fn seconds_to_bring_up(opensm: &Cmd) -> Result<f64> {
    let start = Instant::now();
    let mut opensm = opensm.spawn()?;
    opensm.wait_for_text(SUBNET_UP)?;
    let seconds = start.elapsed().as_secs_f64();
    opensm.kill()?;
    Ok(seconds)
}

/// The seconds from opensm's start until it has brought the tree up: on anyverbs, and on ibsim.
pub fn bring_up(hosts: &Hosts) -> Result<(f64, f64)> {
    let (host, subnet) = (&hosts.server, Subnet::up(hosts, fat_tree()?)?);
    let ours = seconds_to_bring_up(&host.on_node("node0", Subnet::opensm(hosts, "", ROUTING)?))?;

    let ibsim = Cmd::line("stdbuf -oL ibsim -s -n -N 4096 -S 256 -P 16384").arg(&subnet.file);
    let mut ibsim = host.plain(ibsim).as_nobody().spawn()?;
    ibsim.wait_for_text("simulator ready")?;
    // `ibsim-run` attaches opensm to the first node of the file, which is `node0` too.
    let opensm = host.plain(Subnet::opensm(hosts, "ibsim-run", ROUTING)?).as_nobody();
    Ok((ours, seconds_to_bring_up(&opensm)?))
}

/// The daemon's peak resident set, once the tree is up and has been discovered.
pub fn daemon_bytes(hosts: &Hosts) -> Result<f64> {
    let _subnet = Subnet::up(hosts, fat_tree()?)?;
    let opensm = Subnet::manage(hosts, "node0", ROUTING)?;
    for tool in ["ibnetdiscover", "saquery"] {
        hosts.server.on_node("node999", Cmd::new(tool)).run()?;
    }
    // With opensm gone, only the daemon is left.
    drop(opensm);
    let peaks = hosts.server.namespace().processes()?.into_iter().filter_map(memory::peak);
    Ok(peaks.max().context("the daemon has ended")? as f64)
}
