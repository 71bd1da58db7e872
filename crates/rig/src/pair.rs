//! A server and its client, watched together so that a failure shows both ends.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::cmd::Cmd;
use crate::process::{Output, Process, any_ends};
use crate::wait::WAIT_TIMEOUT;

/// How long one end may keep running after the other has failed. It often waits for ever, but if it
/// notices the failure, its error message is worth having.
const FAILURE_GRACE: Duration = Duration::from_secs(2);

/// Two running ends.
#[derive(Debug)]
pub struct Pair {
    /// The end that listens.
    pub server: Process,
    /// The end that connects.
    pub client: Process,
}

/// What both ends printed. `Display` shows all of it.
#[derive(Clone, Debug)]
pub struct Outputs {
    /// From the end that listened.
    pub server: Output,
    /// From the end that connected.
    pub client: Output,
}

impl Pair {
    /// Starts `server`, waits until TCP `port` listens, and starts `client`.
    pub fn start(server: &Cmd, port: u16, client: &Cmd) -> Result<Self> {
        Ok(Self { server: server.serve(port)?, client: client.spawn()? })
    }

    /// [`start`](Self::start), then [`finish`](Self::finish).
    pub fn run(server: &Cmd, port: u16, client: &Cmd) -> Result<Outputs> {
        Self::start(server, port, client)?.finish()
    }

    /// Waits for both ends, and fails unless both end with status 0.
    pub fn finish(mut self) -> Result<Outputs> {
        let mut deadline = Instant::now() + WAIT_TIMEOUT;
        let mut problem = "timed out";
        loop {
            let mut running = Vec::new();
            for end in [&mut self.server, &mut self.client] {
                match end.status()? {
                    None => running.push(&*end),
                    Some(status) if status.success() => {}
                    Some(_) => {
                        problem = "failed";
                        deadline = deadline.min(Instant::now() + FAILURE_GRACE);
                    }
                }
            }
            if running.is_empty() || !any_ends(&running, deadline)? {
                break;
            }
        }
        let outputs = self.outputs()?;
        let succeeded = outputs.server.succeeded() && outputs.client.succeeded();
        ensure!(succeeded, "a pair {problem}\n{outputs}");
        Ok(outputs)
    }

    /// For a server that never exits: waits for the client, which must end with status 0, and then
    /// stops the server.
    pub fn finish_client(mut self) -> Result<Outputs> {
        let ended = any_ends(&[&self.client], Instant::now() + WAIT_TIMEOUT)?;
        let problem = if ended { "failed" } else { "timed out" };
        let outputs = self.outputs()?;
        ensure!(outputs.client.succeeded(), "a client {problem}\n{outputs}");
        Ok(outputs)
    }

    fn outputs(&mut self) -> Result<Outputs> {
        Ok(Outputs { server: self.server.output()?, client: self.client.output()? })
    }
}

impl fmt::Display for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "server {}\nclient {}", self.server, self.client)
    }
}
