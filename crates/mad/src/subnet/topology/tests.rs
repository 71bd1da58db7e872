use proptest::prelude::*;

use super::*;
use crate::subnet::node::Port;
use crate::subnet::{NameError, Subnet};

const CLUSTER: &str = include_str!("../../../../../tests/topologies/cluster.topo");
const WARNINGS: &str = "ibwarn: [77] _do_madrpc: recv failed: Connection timed out\n\
    src/query_smp.c:195; umad (DR path slid 0; dlid 0; 0,1,4 Attr 0x11:0) bad status 110\n";

fn shown(text: &str) -> String {
    let mut shown = String::new();
    Subnet::load(text).unwrap().write_topology(&mut shown).unwrap();
    shown
}

#[track_caller]
fn assert_refused(from: &str, to: &str, line: usize, cause: &str) {
    assert!(CLUSTER.contains(from));
    let error = read(&CLUSTER.replacen(from, to, 1)).unwrap_err();
    assert!(error.line == line && error.cause.contains(cause), "{error}");
}

#[test]
fn what_is_shown_is_what_was_loaded_but_for_lids_and_states() {
    let normalized = |text: &str| -> Vec<String> {
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        let kept = |word: &&str| word.parse::<u8>().is_err() && *word != "Init";
        lines.map(|line| line.split_whitespace().filter(kept).collect()).collect()
    };
    assert_eq!(normalized(&shown(CLUSTER)), normalized(CLUSTER));
    assert_eq!(read(&shown(CLUSTER)), read(CLUSTER));
}

#[test]
fn a_file_as_people_save_and_edit_it_reads_like_the_clean_one() {
    let each_line = |change: fn(&str) -> String| CLUSTER.lines().map(change).collect::<String>();
    for variant in [
        CLUSTER.replace('\n', "\r\n"),
        CLUSTER.replace('\n', "\r"),
        CLUSTER.replace('\t', "    "),
        CLUSTER.replace("\n\n", "\n"),
        CLUSTER.replace('=', " = "),
        CLUSTER.trim_end().into(),
        format!("$ sudo ibnetdiscover\n{WARNINGS}{CLUSTER}$ "),
        each_line(|line| format!("{line}\n{WARNINGS}")),
        CLUSTER.replace("[35]\t", "[35][ext 9]\t").replace("\nvendid", "Non-Chassis Nodes\nvendid"),
        each_line(|line| format!("  {line} \t\n\n# a \"note\"\n")),
        each_line(|line| format!("{line} # the \"old\" 1xSDR one\n")),
        each_line(|line| {
            format!("{line}{}\n", if line.starts_with('[') { " s=4 w=2 v=4" } else { "" })
        }),
    ] {
        assert_eq!(read(&variant), read(CLUSTER), "{variant}");
    }
}

#[test]
fn a_description_with_a_quote_and_control_characters_is_shown_as_it_loads() {
    let once = shown(&CLUSTER.replace("head HCA-1", "head\" #\0old"));
    assert_eq!(shown(&once), once);
}

#[test]
fn any_link_speed_loads_and_those_that_are_known_are_kept() {
    for rate in ["1xSDR", "8xDDR", "12xQDR", "4xFDR10", "4xFDR", "2xHDR", "4xNDR", "4xXDR"] {
        assert!(
            shown(&CLUSTER.replace("4xEDR", rate)).contains(&format!("mlx5_0\" lid 0 {rate} "))
        );
    }
    for unknown in ["4xGDR", "4x???", "??x???", "4xundefined (16)", ""] {
        assert_eq!(read(&CLUSTER.replace("4xEDR", unknown)), read(CLUSTER), "{unknown}");
    }
}

#[test]
fn a_dangling_link_is_refused_at_its_line() {
    assert_refused(
        "\"H-0002c90300aa0020\"[1]",
        "\"H-0002c90300aa0099\"[1]",
        25,
        "has no node \"H-0002c90300aa0099\"",
    );
    assert_refused(
        "\"H-0002c90300aa0020\"[1]",
        "\"H-0002c90300aa0020\"[3]",
        25,
        "ports 1 to 2, and no port 3",
    );
    assert_refused(
        "\"H-0002c90300aa0020\"[1]",
        "\"H-0002c90300aa0020\"[2]",
        25,
        "on line 46, lists no link at its port 2",
    );
    assert_refused("c0ffee\"[1]", "c0ffee\"[2]", 14, "dangling link: line 23 joins port 2");
    assert_refused("\"S-1c34da0300c0ffee\"[1]", "\"S-7cfe900300f21aa0\"[35]", 14, "to itself");
}

#[test]
fn a_repeated_guid_or_port_is_refused_with_both_lines() {
    assert_refused(
        "caguid=0x2c90300aa0020",
        "caguid=0x2c90300aa0010",
        45,
        "node GUID 0x0002c90300aa0010 is repeated; line 37",
    );
    assert_refused("2 \"H-0002c90300aa0020", "2 \"H-0002c90300aa0010", 46, "is repeated; line 38");
    assert_refused(
        "\n[1](2c90300aa0021)",
        "\n[1](2c90300aa0012)",
        47,
        "port GUID 0x0002c90300aa0012 is repeated; line 40",
    );
    assert_refused("[8]\t\"H", "[7]\t\"H", 25, "port 7 is repeated; line 24");
}

#[test]
fn what_is_no_topology_is_refused_with_the_form_that_was_expected() {
    assert_refused("Switch\t36", "Switch\t255", 10, "1 to 254 ports");
    assert_refused("Ca\t1", "Ca\t10", 31, "at most 9 ports");
    assert_refused("devid=0xcb20", "devid=0xcb200", 7, "16 bits");
    assert_refused("[3]\t", "[37]\t", 13, "no port 37");
    assert_refused("Switch\t41", "# Switch\t41", 22, "no Switch or Ca line above");
    assert_refused("Switch\t41", "Swtich\t41", 21, "expected Switch, Ca or Rt");
    assert_refused("[3]\t\"", "[3]\t", 13, "expected a link");
    assert_refused(
        "Ca\t1",
        "Ca\t: 0xb8599f0300d4e5f6 ports 1",
        31,
        "expected Ca, its number of ports",
    );
    assert!(read("# nothing\n").unwrap_err().cause.contains("no Switch or Ca line"));
    let huge: String = (1..2000).map(|it| format!("Switch 254 \"S-{it:x}\"\n")).collect();
    assert_eq!(read(&huge).unwrap_err().line, limits::TOPOLOGY_PORTS / 254 + 1);
}

#[test]
fn a_node_is_found_by_description_or_by_a_guid_in_any_spelling() {
    let mut subnet = Subnet::load(CLUSTER).unwrap();
    let guids =
        ["0x2c90300a1b2c0", "H-0002c90300a1b2c0", "0002c90300a1b2c0", "0002:c903:00a1:b2c2"];
    for name in guids.into_iter().chain(["head HCA-1"]) {
        assert_eq!(subnet.adapter_port(name, None), Ok(PortId { node: 5, number: 2 }), "{name}");
    }
    assert_eq!(
        subnet.adapter("head"),
        Err(NameError::Unknown("head".into(), "\"head HCA-1\"".into()))
    );
    let hints = subnet.adapter("MT4099").unwrap_err().to_string();
    assert_eq!(hints.matches("ConnectX3").count(), 1, "{hints}");
    let twins = subnet.adapter("MT4099 ConnectX3 Mellanox Technologies").unwrap_err().to_string();
    assert!(twins.ends_with("0x0002c90300aa0010, 0x0002c90300aa0020"), "{twins}");
    assert!(matches!(subnet.adapter("S-1c34da0300c0ffee"), Err(NameError::NotAnAdapter(_))));
    assert_eq!(
        subnet.cabled_port("head HCA-1", 1),
        Err(NameError::NoCable("head HCA-1".into(), 1))
    );
}

#[test]
fn a_drawing_has_each_link_once_and_descriptions_as_text() {
    let mut drawing = String::new();
    let subnet = Subnet::load(&CLUSTER.replace("head HCA", "a\\N&lt;")).unwrap();
    subnet.write_dot(&mut drawing).unwrap();
    assert_eq!(drawing.matches(" -- ").count(), 7);
    assert!(drawing.contains(r#"label="gpu \"a\" #1 mlx5_0\nlid 0""#), "{drawing}");
    assert!(drawing.contains(r#"label="a\\N&amp;lt;-1\nlid 0""#), "{drawing}");
}

/// Each link once from each end: the port, the peer's description and the rate.
fn links(text: &str) -> Vec<String> {
    let network = read(text).unwrap();
    let of = |node: &Node| -> Vec<_> {
        let link = |(number, port, peer): (u8, &Port, PortId)| {
            let other = &network.nodes[peer.node].description;
            format!("{}[{number}] {other}[{}] {}", node.description, peer.number, port.rate)
        };
        node.cables().map(link).collect()
    };
    network.nodes.iter().flat_map(of).collect()
}

#[test]
fn what_the_first_release_showed_loads_whole() {
    const SAVED: &str = include_str!("../../../../../tests/topologies/shown-by-0.1.0.topo");
    let without_state = |text: &str| -> Vec<String> {
        let words: Vec<_> = text.split_whitespace().collect();
        let kept =
            |pair: &&[&str]| pair[0] != "lid" && !["Init", "Active", "Pulled"].contains(&pair[1]);
        words.windows(2).filter(kept).map(|pair| pair[1].into()).collect()
    };
    assert_eq!(without_state(&shown(SAVED)), without_state(SAVED));
    assert_eq!(links(SAVED).len(), 14);
}

#[test]
fn a_report_of_ports_gives_the_same_nodes_and_links() {
    // `ibnetdiscover -p` printed it for the subnet of the file above, less its pulled cable.
    const REPORT: &str = include_str!("../../../../../tests/topologies/cluster.ports");
    let (mut expected, mut found) = (links(CLUSTER), links(&format!("{WARNINGS}{REPORT}")));
    expected.retain(|link| !link.ends_with("NDR"));
    expected.sort();
    found.sort();
    assert_eq!(found, expected);

    let nodes = read(REPORT).unwrap().nodes;
    let node = |guid| nodes.iter().find(|it| it.guid == guid).map(|it| (it.kind, it.port_count()));
    assert_eq!(nodes.len(), 6);
    assert_eq!(node(0x1c34_da03_00c0_ffee), Some((NodeType::Switch, 41)));
    assert_eq!(node(0x0002_c903_00aa_0010), Some((NodeType::Adapter, 2)));
    assert_eq!(node(0x0002_c903_00aa_0020), Some((NodeType::Router, 1)));

    let error = read(REPORT.split_once('\n').unwrap().1).unwrap_err();
    assert!(error.cause.contains("no line for port 1 of 0x0002c90300aa0021"), "{error}");
    let error = read(&REPORT[..60]).unwrap_err();
    assert!(error.line == 1 && error.cause.contains("a whole line"), "{error}");
}

#[test]
fn a_link_has_the_best_rate_that_both_ends_enable() {
    let file = |all, one, other| {
        format!("{all}\nHca 1 \"a\"\n[1] \"b\"[1]{one}\n\nHca 1 \"b\"\n[1] \"a\"{other}")
    };
    for (all, one, other, rate) in [
        ("", "", "", "4xEDR"),
        ("", " 4xDDR", "", "4xDDR"),
        ("", "\tw=1", "", "1xEDR"),
        ("", " w=11 s=7", " w=3 s=3", "4xDDR"),
        ("", " s=0 w=16", " # e=4", "2xHDR"),
        ("", " v=4 # \"w=1\" was=here", "", "4xEDR"),
        ("width=8\nspeed=1", "", "", "12xSDR"),
        ("width=11\nextspeed=1", " w=1", "", "1xFDR"),
    ] {
        assert_eq!(links(&file(all, one, other))[0], format!("a[1] b[1] {rate}"));
    }
    assert!(read(&file("", " w=1", " w=2")).unwrap_err().cause.contains("in common"));
    assert_eq!(read(&file("", " w=32", "")).unwrap_err().line, 3);
}

#[test]
fn guids_count_up_from_where_ibsim_is_told_to_start() {
    let nodes = "Switch8 \"S-1\"\nHca 2 \"H-1\"\nHca 1 \"H-2\"\nSwitch 0x10 \"S-2\"\nhcaguids+256\nCa 1 \"H-3\"";
    let network =
        read(&format!("switchguids=0x500\nhcaguids=0x9000\ndevid=23108\n{nodes}")).unwrap();
    let guids: Vec<_> = network.nodes.iter().map(|node| node.guid).collect();
    assert_eq!(guids, [0x500, 0x9000, 0x9003, 0x501, 0x9100]);
    assert_eq!((network.nodes[0].device, network.nodes[3].port_count()), (23108, 16));
    assert_eq!(read(nodes).unwrap().nodes.len(), 5);
}

#[test]
fn modules_are_joined_by_aliases_full_names_and_commands() {
    let rack = "Switch 4 \"leaf\"\n[1] \"node\"\n@[4] \"up\"\n\nHca 2 \"node\"\n[1] \"leaf\"\n";
    let spine = "Switch 2 \"spine\"\n[1] \"a@up\"\n[2] \"b@up\"\ndo Verbose 1\ndo Link \"a#node\"[2] \"b#leaf\"[2]";
    let text = format!("module=\"a\"\n{rack}module=\"b\"\n{rack}module=\"\"\n{spine}");
    let found = links(&text);
    for link in
        ["a#leaf[1] a#node[1]", "b#leaf[4] spine[2]", "spine[1] a#leaf[4]", "b#leaf[2] a#node[2]"]
    {
        assert!(found.contains(&format!("{link} 4xEDR")), "{found:?}");
    }
    assert_eq!(found.len(), 10);
    assert!(read(&text.replace("b@up", "a@up")).unwrap_err().cause.contains("another link"));
    assert!(read(&text.replace("Verbose 1", "Unlink \"spine\"")).is_err());
}

#[test]
fn a_description_without_quotes_counts_behind_a_guid() {
    let text =
        "Switch 24 \"S-005442ba00003080\" # Edge 3 enhanced port 0 lid 6 lmc 0\nCa 1 \"a\" # to do";
    let nodes = read(text).unwrap().nodes;
    assert_eq!([&nodes[0].description, &nodes[1].description], ["Edge 3", "a"]);
    assert!(nodes[0].tables.info.enhanced_port_0);
}

proptest! {
    #[test]
    fn a_damaged_file_is_loaded_or_refused(at in 0..CLUSTER.len(), cut in 0..40usize, put in "[]\\[()\"#=x0-9é\n ]{0,4}") {
        let text = [&CLUSTER[..at], &put, CLUSTER.get(at + cut..).unwrap_or("")].concat();
        match Subnet::load(&text) {
            Ok(subnet) => subnet.write_topology(&mut String::new()).unwrap(),
            Err(error) => prop_assert!((1..=text.lines().count()).contains(&error.line)),
        }
    }
}
