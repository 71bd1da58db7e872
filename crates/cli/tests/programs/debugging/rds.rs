//! RDS under `--pcap`, `--fault` and `anyverbs fault`, and when its address goes away.

use std::path::Path;

use anyverbs_rig::{Cmd, Host, Hosts, Link, Result, wait_until};

use super::captures::{decode, icrcs};
use super::has_line;
use crate::support::{ANYVERBS, ETHERNET, counter, started};

on_both_links! {
    each_end_records_what_its_sockets_send_and_receive => separate_files();
    datagrams_and_operations_outlast_a_bad_network => bad_network();
    a_socket_that_loses_everything_holds_up_no_other => total_loss();
    a_partition_holds_datagrams_until_it_heals => cut("ib", Cut::Partition);
    a_port_that_is_down_holds_datagrams_until_it_is_up => cut("ib", Cut::Port);
}

/// Takes an address with a port, a transport, and Python to run with that socket `s`.
const PRELUDE: &str = "
import os, socket, sys, time
s = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
s.setsockopt(socket.SOL_RDS, 8, {'ib': 0, 'tcp': 2}[sys.argv[3]])
s.bind((sys.argv[1], int(sys.argv[2])))
print('bound', flush=True)
exec(sys.argv[4])
";

const ECHO: &str = "
while True:
    data, sender = s.recvfrom(1 << 16)
    print('got', data[:16], flush=True)
    s.sendto(data.upper(), sender)
";

fn python(host: &Host, (ip, port): (&str, u16), transport: &str, script: &str) -> Cmd {
    let arguments = [PRELUDE, ip, &port.to_string(), transport, script];
    host.on_device(Cmd::line("/usr/bin/python3 -c").args(arguments))
}

/// The ports, length and payload of each SEND, as the dissector in the documentation reads them.
fn dissect(file: &Path) -> Result<Vec<String>> {
    let dissector = concat!("lua_script:", env!("CARGO_MANIFEST_DIR"), "/../../docs/rds.lua");
    let fields =
        "-T fields -E separator=/s -e rds.srcport -e rds.dstport -e rds.len -e rds.payload";
    let tshark = Cmd::line(&format!("tshark -Y rds {fields} -X")).args([dissector, "-r"]).arg(file);
    let start = |line: &str| line.chars().take(21).collect::<String>().trim().into();
    Ok(tshark.run()?.stdout.lines().map(start).collect())
}

/// Exchanges three datagrams with a server, each end with its own options.
fn exchange(hosts: &Hosts, [server, client]: [&str; 2]) -> Result<()> {
    let there = hosts.server.address();
    let _server =
        started(python(&hosts.server, (there, 4000), "ib", ECHO).options(server), "bound")?;
    let script = format!(
        "
for data in b'', b'hi', b'x' * 5000:
    s.sendto(data, ('{there}', 4000))
    assert s.recv(1 << 16, socket.MSG_PEEK) == s.recv(1 << 16) == data.upper()
"
    );
    python(&hosts.client, (hosts.client.address(), 5000), "ib", &script).options(client).run()?;
    Ok(())
}

#[test]
fn a_socket_is_reached_again_when_its_address_returns_after_another_took_its_place() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, ETHERNET)?;
    let (there, interface) = (hosts.server.address(), hosts.server.interface().unwrap());
    let _server = started(python(&hosts.server, (there, 4000), "ib", ECHO), "bound")?;
    hosts.server.namespace().ip(&format!("address del {there}/24 dev {interface}"))?;
    for address in ["198.19.0.1", there] {
        hosts.server.namespace().ip(&format!("address add {address}/24 dev {interface}"))?;
        let sockets = hosts.server.on_device(Cmd::line("ss -uan"));
        let listener = format!("{address}:4791");
        wait_until("the device has the address", || Ok(sockets.run()?.contains(&listener)))?;
    }
    let script = format!(
        "for _ in range(100): s.sendto(b'hi', ('{there}', 4000)); assert s.recv(9) == b'HI'"
    );
    python(&hosts.client, (hosts.client.address(), 5000), "ib", &script).run()?;
    Ok(())
}

fn assert_exchange(file: &Path) -> Result<()> {
    let packets = decode(file)?;
    assert_eq!(packets.iter().filter(|it| it.contains("RC Send Only")).count(), 8, "{packets:#?}");
    let expected = [
        "5000 4000 0",
        "4000 5000 0",
        "5000 4000 2 6869",
        "4000 5000 2 4849",
        "5000 4000 5000 787878",
        "5000 4000 5000 787878",
        "4000 5000 5000 585858",
        "4000 5000 5000 585858",
    ];
    assert_eq!(dissect(file)?, expected);
    Ok(())
}

fn separate_files(link: Link) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    let folder = hosts.stage.scratch()?;
    let files = ["server", "client"].map(|name| folder.join(name));
    let [server, client] = files.each_ref().map(|file| format!("--pcap {}", file.display()));
    exchange(&hosts, [&server, &client])?;
    let bytes = files.each_ref().map(|file| file.metadata().map(|it| it.len()).ok());
    assert_eq!(bytes[0], bytes[1]);
    assert_exchange(&files[usize::from(link == Link::SharedMemory)])
}

#[test]
fn a_datagram_within_one_command_is_recorded_once_whichever_way_it_takes() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let file = hosts.stage.scratch()?.join("both");
    let script =
        "s.sendto(b'hi', s.getsockname()); s.recv(9); s.sendto(b'', ('127.0.0.1', 0)); s.recv(9)";
    for way in ["", "--fault delay=1ms"] {
        let program = python(&hosts.server, ("127.0.0.1", 4000), "ib", script);
        program.options(&format!("--pcap {} {way}", file.display())).run()?;
        assert_eq!(dissect(&file)?, ["4000 4000 2 6869", "4000 0 0", "0 4000 0"]);
    }
    assert_eq!(icrcs(&file)?, (3, 3));
    Ok(())
}

fn info(host: &Host) -> Result<String> {
    Ok(host.tool("rds info").run()?.stdout)
}

fn bad_network(link: Link) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    let stress = |host: &Host, line: &str| {
        let command =
            Cmd::new(host.anyverbs()).args(["rds", "stress"]).args(line.split_whitespace());
        host.on_device(command)
    };
    let mut server = stress(&hosts.server, "").options("--fault drop=5% --seed 1").spawn()?;
    server.wait_for_text("serving on")?;
    let _keeps_the_counters =
        started(python(&hosts.client, ("127.0.0.9", 9), "ib", ECHO), "bound")?;
    let line = format!("-n 400 -s 9000 --rdma 3000 --atomics --every 8 {}", hosts.server.address());
    let faults = "drop=8%,corrupt=2%,duplicate=5%,reorder=5%,delay=200us";
    let options = format!("--summary --fault {faults} --seed 1");
    let output = stress(&hosts.client, &line).options(&options).run()?;
    assert!(output.contains("400 datagrams verified"), "{output}");
    for line in ["dropped_by_fault: *", "dropped_bad_icrc: *", "retries: *"] {
        assert!(has_line(&output.stderr, line), "no {line:?} in {output}");
    }
    let info = info(&hosts.client)?;
    let resets = info.lines().find_map(|line| line.strip_prefix("conn_reset "));
    assert!(resets.is_some_and(|count| count.trim() != "0"), "{info}");
    Ok(())
}

fn total_loss(link: Link) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    let (here, there) = (hosts.client.address(), hosts.server.address());
    let mut server = started(python(&hosts.server, (there, 4000), "ib", ECHO), "bound")?;
    let sender = |port, text: &str| {
        let script =
            format!("s.sendto(b'{text}', ('{there}', 4000)); print('sent', flush=True); s.recv(9)");
        python(&hosts.client, (here, port), "ib", &script)
    };
    let mut victim = sender(5000, "lost").options("--fault drop=100%").spawn()?;
    victim.wait_for_text("sent")?;
    sender(5001, "spared").options("--fault delay=5ms").run()?;
    let waiting = info(&hosts.client)?;
    assert!(has_line(&waiting, &format!("{here}:5000 *{there}:4000 *")), "{waiting}");
    victim.kill()?;
    sender(5000, "last").run()?;
    assert_eq!(server.output()?.stdout, "bound\ngot b'spared'\ngot b'last'\n");
    Ok(())
}

#[test]
fn a_delayed_datagram_leaves_when_its_socket_is_closed() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let mut server = started(python(&hosts.server, ("127.0.0.1", 4000), "ib", ECHO), "bound")?;
    let script = "
for data in b'cancelled', b'kept':
    s.sendto(data, ('127.0.0.1', 4000))
    if data == b'cancelled':
        s.setsockopt(socket.SOL_RDS, 1, bytes([2, 0, 15, 160, 127, 0, 0, 1]) + bytes(8))
";
    python(&hosts.client, ("127.0.0.1", 0), "ib", script).options("--fault delay=60s").run()?;
    server.wait_for_text("kept")?;
    assert_eq!(server.output()?.stdout, "bound\ngot b'kept'\n");
    Ok(())
}

#[derive(Clone, Copy)]
enum Cut {
    Partition,
    Port,
}

#[test]
fn a_partition_holds_datagrams_over_tcp_too() -> Result<()> {
    cut(ETHERNET, "tcp", Cut::Partition)
}

fn cut(link: Link, transport: &str, kind: Cut) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    let [here, there] = match link {
        Link::SharedMemory => ["127.0.0.2", "127.0.0.3"],
        Link::Udp { .. } => [hosts.client.address(), hosts.server.address()],
    };
    let [cut, restore] = match kind {
        Cut::Partition => [format!("partition {here} {there}"), "heal".into()],
        Cut::Port => ["down", "up"].map(|state| format!("port {state} --device {here}")),
    };
    let inject = |line| hosts.client.tool(&format!("fault {line}")).run();
    let mut server = started(python(&hosts.server, (there, 4000), transport, ECHO), "bound")?;
    let is_cut = hosts.stage.scratch()?.join("cut");
    let script = format!(
        "
s.sendto(b'before', ('{there}', 4000))
print(s.recv(9), flush=True)
while not os.path.exists({is_cut:?}): time.sleep(0.005)
for data in b'one', b'two': s.sendto(data, ('{there}', 4000))
print('sent', flush=True)
assert [s.recv(9), s.recv(9)] == [b'ONE', b'TWO']
"
    );
    let mut client = python(&hosts.client, (here, 5000), transport, &script).spawn()?;
    client.wait_for_text("BEFORE")?;
    inject(cut)?;
    std::fs::write(&is_cut, "")?;
    client.wait_for_text("sent")?;
    if link != Link::SharedMemory && transport == "ib" {
        wait_until("a packet is cut off", || Ok(counter(&hosts.client, "dropped_path_down")? > 0))?;
    }
    // Another path is open, and its round trip gives the service time to deliver what it should not.
    let other = "s.sendto(b'', ('127.0.0.4', 0)); s.recv(1)";
    python(&hosts.client, ("127.0.0.4", 0), "ib", other).run()?;
    let waiting = info(&hosts.client)?;
    let is_waiting = |line: &&str| has_line(line, &format!("{here}:5000 *{there}:4000 * 3 *"));
    assert_eq!(waiting.lines().filter(is_waiting).count(), 2, "{waiting}");
    assert_eq!(server.output()?.stdout, "bound\ngot b'before'\n");
    inject(restore)?;
    let output = client.wait()?;
    assert!(output.succeeded(), "{output}");
    Ok(())
}

#[test]
fn a_port_that_went_down_before_rds_started_holds_its_datagrams() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    hosts.server.tool("fault port down").run()?;
    let script = "s.sendto(b'hi', s.getsockname()); print('sent', flush=True); s.recv(9)";
    let mut program = python(&hosts.server, ("127.0.0.1", 4000), "ib", script).spawn()?;
    let waiting = program.wait_for_text("sent").and_then(|()| info(&hosts.server));
    hosts.server.tool("fault port up").run()?;
    let waiting = waiting?;
    assert!(has_line(&waiting, "127.0.0.1:4000 *127.0.0.1:4000 * 2 *send*"), "{waiting}");
    assert!(program.wait()?.succeeded());
    Ok(())
}
