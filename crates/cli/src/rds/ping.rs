//! `anyverbs rds ping`.

use std::ffi::c_int;
use std::io::{ErrorKind, Write, stdout};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::Local;

#[derive(clap::Args)]
pub struct Ping {
    #[command(flatten)]
    local: Local,

    /// Stop after this many pings
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Leave this long between two pings
    #[arg(long, short, value_name = "SECONDS", default_value = "1", value_parser = crate::seconds)]
    interval: Duration,

    /// Give a ping up after this long
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = crate::seconds)]
    timeout: Duration,

    /// The host's address
    host: IpAddr,
}

impl Ping {
    /// The status is 1 if a ping went unanswered.
    pub fn run(self) -> anyhow::Result<c_int> {
        let (host, mut status) = (self.host, 0);
        let open = || {
            let (_, socket) = self.local.open(Some(host), 0)?;
            socket.set_timeout(Some(self.timeout.max(Duration::from_micros(1))))?;
            anyhow::Ok(socket)
        };
        let mut socket = open()?;
        for number in 1..=self.count.unwrap_or(u64::MAX) {
            std::thread::sleep(if number > 1 { self.interval } else { Duration::ZERO });
            let start = Instant::now();
            socket.send_to(&[], (host, 0).into())?;
            match socket.receive(&mut []) {
                Ok(_) => {
                    writeln!(stdout(), "{number}: {host} answered in {:.1?}", start.elapsed())?
                }
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    writeln!(
                        stdout(),
                        "{number}: no answer from {host}, whose RDS may not be running"
                    )?;
                    // Replies carry no sequence number, so reopen the socket: a late reply must find
                    // its port closed.
                    (socket, status) = (open()?, 1);
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(status)
    }
}
