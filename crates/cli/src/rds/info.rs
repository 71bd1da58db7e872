//! `anyverbs rds info`.

use std::io::{self, Write};
use std::net::SocketAddr;

use anyhow::Context;
use anyverbs_rds::internal::{Line, SocketInfo};

use crate::Fabric;

#[derive(clap::Args)]
pub struct Info {
    #[command(flatten)]
    fabric: Fabric,
}

/// Prints rows under a heading, each column as wide as its longest cell.
fn table<const N: usize>(
    out: &mut impl Write,
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = std::iter::once(heading.map(String::from)).chain(rows).collect();
    let widths: [_; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0));
    for row in &rows {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    writeln!(out)
}

macro_rules! cells {
    ($($cell:expr),*) => { [$($cell.to_string()),*] };
}

fn socket(it: &SocketInfo) -> [String; 8] {
    let address = |address: Option<SocketAddr>| address.map_or("-".into(), |it| it.to_string());
    let (pid, congested) =
        (it.pid.map_or("-".into(), |it| it.to_string()), if it.congested { "yes" } else { "no" });
    cells![
        address(it.bound),
        address(it.connected),
        pid,
        it.unacknowledged,
        it.send_limit,
        it.unread,
        it.receive_limit,
        congested
    ]
}

impl Info {
    pub fn print(self) -> anyhow::Result<()> {
        let name = &self.fabric.name;
        let line = Line::existing(name)?.with_context(|| {
            format!("RDS is not running in fabric \"{name}\"; it starts when a program there opens an RDS socket")
        })?;
        let (info, out) = (line.info()?, &mut io::BufWriter::new(io::stdout().lock()));
        let heading = [
            "socket",
            "connected",
            "pid",
            "unacked",
            "send-limit",
            "unread",
            "receive-limit",
            "congested",
        ];
        table(out, heading, info.sockets.iter().map(socket))?;
        let heading =
            ["connection", "peer", "transport", "tos", "state", "next-sent", "next-expected"];
        let rows = info.connections.iter().map(|it| {
            cells![
                it.local,
                it.peer,
                it.transport,
                it.tos,
                it.state,
                it.next_sent,
                it.next_expected
            ]
        });
        table(out, heading, rows)?;
        let rows = info
            .messages
            .iter()
            .map(|it| cells![it.local, it.peer, it.sequence, it.length, it.awaits]);
        table(out, ["message", "peer", "sequence", "bytes", "awaits"], rows)?;
        table(
            out,
            ["counter", "value"],
            info.counters.iter().map(|(name, value)| cells![name, value]),
        )?;
        Ok(out.flush()?)
    }
}
