//! The virtual InfiniBand fabric, under the distribution's diagnostics and subnet manager.

mod command;
mod default_switch;
mod opensm;

use anyverbs_rig::{Cmd, Hosts, Link, Output, Outputs, Pair, Result, perftest};

use crate::support::{ANYVERBS, assert_passed, case};

const FAT_TREE: &str = include_str!("../../../../../tests/topologies/fat-tree-64.topo");
const CLUSTER: &str = include_str!("../../../../../tests/topologies/cluster.topo");

fn hosts() -> Result<Hosts> {
    Hosts::new(ANYVERBS, Link::SharedMemory)
}

/// Runs a tool on a node, and fails unless it succeeds.
fn tool(hosts: &Hosts, node: &str, line: &str) -> Result<Output> {
    hosts.server.on_node(node, Cmd::line(line)).run()
}

/// The value of a line such as `Lid:....2` or `Base lid: 2`.
#[track_caller]
fn field<'a>(output: &'a Output, name: &str) -> &'a str {
    let mut fields = output.stdout.lines().filter_map(|line| line.trim().split_once(':'));
    let found = fields.find(|field| field.0 == name);
    found.unwrap_or_else(|| panic!("no {name} in\n{output}")).1.trim_start_matches(['.', ' '])
}

fn lid_of(hosts: &Hosts, node: &str) -> Result<String> {
    Ok(field(&tool(hosts, node, "ibstat")?, "Base lid").into())
}

/// Starts `line` as a server on the first node, and as its client on the second.
fn start_between(hosts: &Hosts, [server, client]: [&str; 2], line: &str) -> Result<Pair> {
    let client = hosts.client.on_node(client, Cmd::line(line).arg(hosts.server.address()));
    Pair::start(&hosts.server.on_node(server, Cmd::line(line)), perftest::PORT, &client)
}

fn run_between(hosts: &Hosts, nodes: [&str; 2], line: &str) -> Result<Outputs> {
    start_between(hosts, nodes, line)?.finish()
}

/// Runs a case of a C program with its serving end on the first node.
fn case_passes_between(hosts: &Hosts, nodes: [&str; 2], program: &str, name: &str) -> Result<()> {
    let case = case(&hosts.stage, program, name)?;
    let server = hosts.server.on_node(nodes[0], case.clone().arg("serve"));
    let client = hosts.client.on_node(nodes[1], case.arg(hosts.server.address()));
    assert_passed(&Pair::run(&server, perftest::PORT, &client)?);
    Ok(())
}

/// A topology's records in any order, without what a subnet manager assigns.
fn wiring(topology: &str) -> Vec<Vec<String>> {
    let start = topology.find("vendid").expect("a topology has a node");
    let words = |record: &str| {
        let mut assigned = false;
        let mut kept = move |word: &&str| !std::mem::replace(&mut assigned, *word == "lid");
        record
            .split_whitespace()
            .filter(|word| kept(word) && *word != "Init")
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let mut records: Vec<_> = topology[start..].split("\n\n").map(words).collect();
    records.sort();
    records
}
