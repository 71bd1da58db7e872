//! Access control. The programs run as `nobody`, so the test itself, as root, is another user.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;

use anyverbs_control::{Connection, FabricName, ToClient, ToDaemon, VERSION};
use anyverbs_rig::{Cmd, Hosts, Link, Result, wait_until};
use anyverbs_sys::seqpacket::{self, Socket};
use anyverbs_wire::{Body, Flow, Header, Position, Psn, Qpn, Service, Trailer, UDP_PORT};

use crate::support::{ANYVERBS, ETHERNET, case, counter, roce_packet, started, watching};

const NOBODY: u32 = 65534;
const NOBODYS_DAEMON: &[u8] = b"anyverbs/65534/default";

cases! {
    "security": a_connected_qp_ignores_other_processes garbage_in_a_ring_breaks_only_its_writers_connections;
}

fn listener(hosts: &Hosts) -> Result<Cmd> {
    case(&hosts.stage, "security", "listens_on_every_address")
}

fn accept(listener: &impl AsFd) -> Result<Socket> {
    let mut caller = None;
    wait_until("a program calls", || {
        caller = Socket::accept(listener.as_fd()).ok();
        Ok(caller.is_some())
    })?;
    Ok(caller.unwrap())
}

/// The other end closes the socket without having sent a byte or a descriptor.
pub fn assert_hangs_up(socket: &Socket) -> Result<()> {
    wait_until("it hangs up", || match socket.receive(&mut [0; 4096]) {
        Ok(message) => panic!("it has sent {message:?}"),
        Err(error) => Ok(error.kind() != ErrorKind::WouldBlock),
    })
}

#[test]
fn without_net_wildcard_listeners_and_rds_open_no_port() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, ETHERNET)?;
    let program = hosts.server.plain(listener(&hosts)?).as_nobody().under(hosts.server.anyverbs());
    let _running = started(program, "ready")?;
    assert_eq!(hosts.server.plain(Cmd::line("ss -Hlntuw")).run()?.stdout, "");
    Ok(())
}

#[test]
fn no_server_of_a_fabric_answers_another_user() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let _running = started(hosts.server.on_device(listener(&hosts)?), "ready")?;
    let sockets = hosts.server.plain(Cmd::line("ss -Hlx")).run()?.stdout;
    let words = sockets.lines().filter(|it| it.contains("LISTEN")).flat_map(str::split_whitespace);
    let names: Vec<_> = words.filter_map(|it| it.strip_prefix('@')).collect();
    assert_eq!(names.len(), 2, "the daemon and RDS should listen\n{sockets}");
    for name in names {
        let socket = hosts.server.namespace().enter(|| Socket::connect(name.as_bytes()))??;
        // The server may have hung up already.
        let _ = socket.send(&postcard::to_stdvec(&ToDaemon::Hello(VERSION))?, &[]);
        assert_hangs_up(&socket)?;
    }
    hosts.server.on_device(Cmd::new("ibv_devinfo")).run().map(drop)
}

#[test]
fn another_user_who_poses_as_the_daemon_is_told_nothing_and_holds_no_one_up() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let (namespace, devinfo) =
        (hosts.server.namespace(), hosts.server.on_device(Cmd::new("ibv_devinfo")));
    let impostor = namespace.enter(|| seqpacket::listen(NOBODYS_DAEMON))??;
    let output = devinfo.output()?;
    assert!(!output.succeeded() && output.contains("belongs to another user"), "{output}");
    assert_hangs_up(&accept(&impostor)?)?;

    while Socket::accept(impostor.as_fd()).is_ok() {}
    rustix::net::listen(&impostor, 0)?;
    let _fills_the_queue = namespace.enter(|| Socket::connect(NOBODYS_DAEMON))??;
    let output = devinfo.output()?;
    assert!(!output.succeeded() && output.contains("takes no connections"), "{output}");

    devinfo.fabric("elsewhere").run().map(drop)
}

#[test]
fn the_library_is_never_loaded_from_where_another_user_could_replace_it() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let make = |name: &str, owner, mode| -> Result<_> {
        let folder = hosts.stage.path().join(name);
        fs::create_dir(&folder)?;
        chown(&folder, Some(owner), None)?;
        fs::set_permissions(&folder, Permissions::from_mode(mode))?;
        Ok(folder)
    };
    let library = |temporary: &Path| -> Result<String> {
        let show = Cmd::line("printenv LD_PRELOAD").env("TMPDIR", temporary);
        Ok(hosts.server.on_device(show).run()?.stdout.trim_end().into())
    };

    let sticky = make("sticky", 0, 0o1777)?;
    let path = library(&sticky)?;
    assert!(Path::new(&path).starts_with(&sticky), "{path}");
    let bytes = fs::read(&path)?;
    let (last, start) = bytes.split_last().expect("the library is not empty");
    for damaged in [start.to_vec(), [start, &[!last]].concat(), [&bytes[..], &[0]].concat()] {
        fs::write(&path, damaged)?;
        assert!(library(&sticky)? == path && fs::read(&path)? == bytes, "the damage has stayed");
    }

    let [taken, loose, linked] = ["taken", "loose", "linked"].map(|name| make(name, 0, 0o1777));
    make("taken/anyverbs-65534", 1, 0o777)?;
    make("loose/anyverbs-65534", NOBODY, 0o777)?;
    symlink(sticky.join("anyverbs-65534"), hosts.stage.path().join("linked/anyverbs-65534"))?;
    // In these, another user could rename our folder, or one above it.
    let (open, foreign) = (make("open", 0, 0o777), make("foreign", 1, 0o1777));
    for folder in [taken, loose, linked, open, foreign, make("open/own", NOBODY, 0o700)] {
        let (path, folder) = (library(folder.as_ref().unwrap())?, folder?);
        assert!(!Path::new(&path).starts_with(hosts.stage.path()), "{path} with TMPDIR={folder:?}");
    }
    Ok(())
}

#[test]
fn keys_and_qp_numbers_differ_from_run_to_run_and_are_not_soon_used_again() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let program = hosts.server.on_device(case(&hosts.stage, "security", "prints_its_numbers")?);
    let (mut first_keys, mut first_qps) = (BTreeSet::new(), BTreeSet::new());
    for _ in 0..4 {
        let printed = program.run()?.stdout;
        let numbers: Vec<u32> =
            printed.split_whitespace().map_while(|it| it.parse().ok()).collect();
        let (keys, qps): (Vec<_>, Vec<_>) = numbers.chunks(2).map(|it| (it[0], it[1])).unzip();
        assert_eq!([&keys, &qps].map(|all| BTreeSet::from_iter(all).len()), [250; 2]);
        let steps = BTreeSet::from_iter(keys.windows(2).map(|it| it[1].wrapping_sub(it[0])));
        assert!(steps.len() > 200, "one key tells the next: {keys:x?}");
        first_keys.insert(keys[0]);
        // The top byte is the process's slot.
        first_qps.insert(qps[0] as u16);
    }
    assert!(first_keys.len() > 2 && first_qps.len() > 2, "{first_keys:x?} {first_qps:x?}");
    Ok(())
}

#[test]
fn a_connected_qp_ignores_other_addresses_and_takes_a_cnp_from_its_peer() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, ETHERNET)?;
    let peer: Ipv4Addr = hosts.client.address().parse()?;
    let stranger = Ipv4Addr::from_bits(peer.to_bits() ^ 0x40);
    let interface = hosts.client.interface().unwrap();
    hosts.client.namespace().ip(&format!("address add {stranger}/24 dev {interface}"))?;
    let program =
        case(&hosts.stage, "security", "takes_one_message")?.env("PEER", peer.to_string());
    let mut program = started(hosts.server.on_device(program), "ready")?;
    let qp = Qpn::new(program.output()?.stdout.split(' ').next().unwrap().parse()?);

    let message = |immediate| Body::Send(Position::ONLY, Trailer::Immediate(immediate));
    let send = |from: Ipv4Addr, body| -> Result<()> {
        let socket = hosts.client.namespace().enter(|| UdpSocket::bind((from, 0)))??;
        let dest = (hosts.server.address().parse::<IpAddr>()?, UDP_PORT).into();
        let flow = Flow { source: socket.local_addr()?, dest };
        let header = Header::new(Service::Rc, body, qp, Psn::new(0xFF_FFF0));
        Ok(socket.send_to(&roce_packet(&flow, header, &[]), dest).map(drop)?)
    };
    send(stranger, message(1))?;
    wait_until("it is dropped", || Ok(counter(&hosts.server, "dropped_wrong_source")? == 1))?;
    send(peer, Body::Cnp)?;
    wait_until("it is counted", || Ok(counter(&hosts.server, "cnps_received")? == 1))?;
    send(peer, message(2))?;
    program.wait_for_text("got 2")
}

/// A program that is root, as the test is, on a host that has only `lo`.
fn as_root(hosts: &Hosts, program: &str) -> Cmd {
    hosts.server.plain(Cmd::new(program)).under(ANYVERBS)
}

#[test]
fn two_versions_say_why_they_cannot_share_a_fabric_and_work_in_two() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let newer = hosts.server.namespace().enter(|| FabricName::default().listen())??;
    let mut program = as_root(&hosts, "ibv_devinfo").spawn()?;
    program.wait_for("it has ended", |output| {
        if let Ok(caller) = Socket::accept(newer.as_fd()).and_then(Connection::new) {
            assert_eq!(caller.receive::<ToDaemon>()?.0, ToDaemon::Hello(VERSION));
            caller.send(&ToClient::Hello(VERSION + 1), &[])?;
        }
        Ok(output.status.is_some())
    })?;
    let output = program.wait()?;
    assert!(!output.succeeded() && output.contains("another version of anyverbs"), "{output}");
    as_root(&hosts, "ibv_devinfo").fabric("older").run().map(drop)
}

#[test]
fn no_request_stops_the_daemon_or_fails_its_other_clients() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let mut bystander = watching(as_root(&hosts, "ibv_asyncwatch"))?;
    let answers = hosts.server.namespace().enter(|| -> Result<usize> {
        let (mut rng, mut answers) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..60 {
            let (connection, _) = FabricName::default().connect(None)?;
            let sent = (0..50).try_for_each(|_| connection.send(&any_request(&mut rng), &[]));
            // A second `Hello` is a protocol error, so this ends the connection.
            let _ = sent.and_then(|()| connection.send(&ToDaemon::Hello(VERSION), &[]));
            answers += std::iter::from_fn(|| connection.receive::<ToClient>().ok()).count();
        }
        Ok(answers)
    })??;
    assert!(answers > 1000, "only {answers} requests were answered");
    let output = bystander.output()?;
    assert!(output.status.is_none() && !output.contains("IBV_EVENT"), "{output}");
    as_root(&hosts, "ibv_devinfo").run().map(drop)
}

/// Random bytes that decode. Most are small, as the tags of variants and the first ids are.
fn any_request(rng: &mut fastrand::Rng) -> ToDaemon {
    let mut bytes = [0; 96];
    loop {
        rng.fill(&mut bytes);
        bytes.iter_mut().for_each(|byte| *byte >>= [7, 6, 4, 0][usize::from(*byte % 4)]);
        let request = match rng.u8(..100) {
            0 => postcard::from_bytes(&bytes),
            1..60 => postcard::from_bytes(&bytes).map(ToDaemon::Cm),
            _ => postcard::from_bytes(&bytes).map(ToDaemon::Manage),
        };
        // An admin command may legitimately tell another process to fail.
        if let Some(request) = request.ok().filter(|it| !matches!(it, ToDaemon::Admin(..))) {
            return request;
        }
    }
}
