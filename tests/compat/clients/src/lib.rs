//! What both programs share. The server is run with no argument, and the client with its address.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;

const PORT: u16 = 18515;

/// The length of the message that each end sends.
pub const LENGTH: usize = 1 << 20;

/// The TCP connection on which the ends find each other's queue pair.
pub struct Peer {
    stream: TcpStream,
    serving: bool,
}

impl Peer {
    pub fn find() -> Result<Self> {
        Ok(match std::env::args().nth(1) {
            Some(server) => Self { stream: TcpStream::connect((server, PORT))?, serving: false },
            None => {
                Self { stream: TcpListener::bind(("0.0.0.0", PORT))?.accept()?.0, serving: true }
            }
        })
    }

    fn swap<const N: usize>(&mut self, mut bytes: [u8; N]) -> Result<[u8; N]> {
        self.stream.write_all(&bytes)?;
        self.stream.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Gives our GID and QP number for the peer's.
    pub fn introduce(&mut self, gid: [u8; 16], qp: u32) -> Result<([u8; 16], u32)> {
        Ok((self.swap(gid)?, u32::from_be_bytes(self.swap(qp.to_be_bytes())?)))
    }

    /// Waits until the peer has come as far.
    pub fn meet(&mut self) -> Result<()> {
        self.swap([0]).map(drop)
    }

    /// What this end sends.
    pub fn message(&self) -> Vec<u8> {
        pattern(self.serving)
    }

    /// Checks what the peer sent.
    pub fn finish(mut self, received: &[u8]) -> Result<()> {
        anyhow::ensure!(received == pattern(!self.serving), "wrong bytes arrived");
        println!("passed");
        self.meet()
    }
}

fn pattern(of_server: bool) -> Vec<u8> {
    (0..LENGTH).map(|at| (at % 251 + usize::from(of_server)) as u8).collect()
}
