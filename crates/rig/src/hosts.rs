//! Two hosts for the ends of a connection, and the link between them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::cmd::Cmd;
use crate::namespace::Namespace;
use crate::permit::CpuPermit;
use crate::stage::Stage;
use crate::veth::{self, Family};

/// What carries the traffic between two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Both ends share one namespace, which has only `lo`.
    SharedMemory,
    /// Each end has a namespace, and `--net` names the veth between them.
    Udp {
        /// The MTU of the veth.
        mtu: u32,
        /// The address families of the veth.
        family: Family,
    },
}

impl Link {
    /// UDP on a veth that has both IPv4 and IPv6.
    pub const fn udp(mtu: u32) -> Self {
        Self::Udp { mtu, family: Family::Dual }
    }
}

/// A host for a server and one for its client. Holds a [`CpuPermit`] for as long as it lives.
#[derive(Debug)]
pub struct Hosts {
    /// Where the server runs.
    pub server: Host,
    /// Where the client runs.
    pub client: Host,
    /// Holds the `anyverbs` binary, and any other program that `nobody` is to run.
    pub stage: Stage,
    _permit: CpuPermit,
}

/// One end of a link.
#[derive(Clone, Debug)]
pub struct Host {
    pub(crate) namespace: Arc<Namespace>,
    pub(crate) interface: Option<&'static str>,
    pub(crate) address: &'static str,
    pub(crate) anyverbs: PathBuf,
}

impl Hosts {
    /// Makes the namespaces for `link`, with the `anyverbs` binary at the given path.
    pub fn new(anyverbs: impl AsRef<Path>, link: Link) -> Result<Self> {
        let permit = CpuPermit::acquire()?;
        let stage = Stage::new()?;
        let anyverbs = stage.copy(anyverbs)?;
        let host = |interface, address| -> Result<Host> {
            let namespace = Arc::new(Namespace::new()?);
            Ok(Host { namespace, interface, address, anyverbs: anyverbs.clone() })
        };
        let (server, client) = match link {
            Link::SharedMemory => {
                let both = host(None, "127.0.0.1")?;
                (both.clone(), both)
            }
            Link::Udp { mtu, family } => {
                let server = host(Some(veth::INTERFACE), veth::IPV4[0])?;
                let client = host(Some(veth::INTERFACE), veth::IPV4[1])?;
                veth::join([server.namespace(), client.namespace()], mtu, family)?;
                (server, client)
            }
        };
        Ok(Self { server, client, stage, _permit: permit })
    }

    /// Limits the UDP link to `rate` each way, as `tc` writes it. What finds the queue full is dropped.
    pub fn shape(&self, rate: &str) -> Result<()> {
        for host in [&self.server, &self.client] {
            let interface = host.interface.context("only the UDP link can be shaped")?;
            let bucket = format!("tbf rate {rate} burst 32kb latency 50ms");
            host.plain(Cmd::line(&format!("tc qdisc add dev {interface} root {bucket}"))).run()?;
        }
        Ok(())
    }
}

impl Host {
    /// Makes `cmd` run here as `nobody` under `anyverbs run`, with `--net` if the link needs it.
    pub fn on_device(&self, cmd: Cmd) -> Cmd {
        let cmd = self.plain(cmd).as_nobody().under(&self.anyverbs);
        match self.interface {
            Some(interface) => cmd.net(interface),
            None => cmd,
        }
    }

    /// Makes `cmd` run here as root, without anyverbs.
    pub fn plain(&self, cmd: Cmd) -> Cmd {
        cmd.in_namespace(&self.namespace)
    }

    /// The IPv4 address at which the other end reaches this one. It is also that of GID 0,
    /// except with [`Family::Ipv6Only`], where it belongs to a second veth.
    pub fn address(&self) -> &'static str {
        self.address
    }

    /// The interface for `--net`; none on shared memory.
    pub fn interface(&self) -> Option<&'static str> {
        self.interface
    }

    /// This end's namespace.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// A copy of the `anyverbs` binary that `nobody` can run.
    pub fn anyverbs(&self) -> &Path {
        &self.anyverbs
    }

    /// A subcommand of `anyverbs`, here and as `nobody`, with `line` split at white space.
    pub fn tool(&self, line: &str) -> Cmd {
        self.plain(Cmd::new(&self.anyverbs).args(line.split_whitespace())).as_nobody()
    }
}

/// A counter of the host's default fabric, which must be running.
pub fn counter(host: &Host, name: &str) -> Result<u64> {
    Ok(host.tool("stat").run()?.word_after(name)?.parse()?)
}
