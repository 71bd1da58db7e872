//! `cargo xtask demo`: Debian's perftest between two processes of the calling user.

use std::net::{Ipv4Addr, TcpListener};
use std::process;

use anyhow::Result;
use anyverbs_rig::{Cmd, Pair};

use crate::{cargo, packages};

const PROGRAMS: [&str; 2] = ["ib_write_bw -F -n 50000", "ib_send_lat -F -s 8 -n 10000"];

pub fn run() -> Result<()> {
    packages::install(&["perftest"])?;
    let anyverbs = cargo::build_anyverbs()?;
    // A fabric and ports of its own keep the demo apart from whatever else the user runs.
    let fabric = format!("demo-{}", process::id());
    for program in PROGRAMS {
        println!("\n$ anyverbs run -- {program} &");
        println!("$ anyverbs run -- {program} 127.0.0.1");
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let server = Cmd::line(&format!("{program} -p {port}")).under(&anyverbs).fabric(&fabric);
        let client = server.clone().arg("127.0.0.1");
        print!("{}", Pair::run(&server, port, &client)?.client.stdout);
    }
    Ok(())
}
