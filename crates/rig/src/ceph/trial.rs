//! The life of a cluster: data in and out, a crash, recovery and an orderly end.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::Cluster;
use crate::{Hosts, wait_until};

/// What to put a cluster through.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    /// Whether a manager runs too, which takes the package `ceph-mgr`.
    pub manager: bool,
    /// The size of the object that is stored and read back.
    pub mebibytes: usize,
    /// How long `rados bench` writes.
    pub bench_seconds: u32,
}

impl Trial {
    /// Runs it with the daemons on the server's host and every client on the other, and prints
    /// each step that has held.
    pub fn run(&self, hosts: &Hosts) -> Result<()> {
        let start = Instant::now();
        let say = |step: &str| println!("{:6.1} s  {step}", start.elapsed().as_secs_f64());
        let mut cluster = Cluster::with_monitor(hosts)?;
        self.steps(&mut cluster, &say).map_err(|error| cluster.explain(error))
    }

    fn steps(&self, cluster: &mut Cluster, say: &dyn Fn(&str)) -> Result<()> {
        say("the monitor listens");
        if self.manager {
            cluster.make_folder("mgr.x")?;
            cluster.start("mgr.x")?;
        }
        cluster.add_osd()?;
        cluster.add_osd()?;
        cluster.wait_for_osds(2)?;
        say("two OSDs are up");
        if self.manager {
            wait_until("the manager is active", || {
                Ok(cluster.ask("mgr stat")?["available"] == true)
            })?;
            say("the manager is active");
        }

        let mut object = vec![0; self.mebibytes << 20];
        fastrand::fill(&mut object);
        cluster.client("ceph osd pool create test 8 8").run()?;
        cluster.put(&object)?;
        cluster.expect(&object)?;
        say(&format!("rados put and get of {} MiB return the same bytes", self.mebibytes));
        for osd in ["osd.0", "osd.1"] {
            let chunks = cluster.counter(osd, "rx_total_wc")?;
            let least = object.len() / super::CHUNK_SIZE;
            ensure!(chunks >= least as u64, "{osd} has had only {chunks} RDMA receives");
            say(&format!("{osd} has had {chunks} RDMA receives"));
        }
        say(&format!("rados bench writes {} MiB/s", cluster.bench(self.bench_seconds)?));

        cluster.take("osd.1")?.kill()?;
        // Over RDMA, Ceph takes no refused connection for a death, and heartbeats need two witnesses.
        cluster.client("ceph osd down 1 --definitely-dead").run()?;
        cluster.wait_for_osds(1)?;
        object.reverse();
        cluster.put(&object)?;
        say("osd.1 is killed, and osd.0 alone takes new contents");
        cluster.start("osd.1")?;
        cluster.wait_for_recovery()?;
        cluster.stop("osd.0")?;
        cluster.expect(&object)?;
        say("osd.1 has rejoined, and alone returns the new contents");

        cluster.stop("osd.1")?;
        if self.manager {
            cluster.stop("mgr.x")?;
        }
        cluster.stop("mon.a")?;
        say("every daemon has exited with status 0");
        Ok(())
    }
}

impl Cluster<'_> {
    fn wait_for_osds(&self, up: u64) -> Result<()> {
        wait_until(&format!("{up} of the OSDs are up"), || {
            Ok(self.ask("osd stat")?["num_up_osds"] == up)
        })
    }

    /// Waits until both OSDs hold the object.
    fn wait_for_recovery(&self) -> Result<()> {
        self.wait_for_osds(2)?;
        let map = self.ask("osd map test object")?;
        let group = map["pgid"].as_str().context("the object is in no placement group")?;
        wait_until("the object has two copies", || {
            Ok(self.ask(&format!("pg {group} query"))?["state"] == "active+clean")
        })
    }

    fn put(&self, object: &[u8]) -> Result<()> {
        let file = self.folder.join("sent");
        fs::write(&file, object)?;
        self.client("rados -p test put object").arg(file).run().map(drop)
    }

    fn expect(&self, object: &[u8]) -> Result<()> {
        let file = self.folder.join("received");
        self.client("rados -p test get object").arg(&file).run()?;
        ensure!(fs::read(&file)? == object, "rados get has returned other bytes than were put");
        Ok(fs::remove_file(file)?)
    }

    /// The MiB/s that `rados bench` reports. It writes at most 1 GiB, since the OSDs store in memory.
    fn bench(&self, seconds: u32) -> Result<f64> {
        let line = format!("rados -p test bench {seconds} write -t 4 --max-objects 256");
        let output = self.client(&line).run()?;
        let figure = |line: &str| line.strip_prefix("Bandwidth (MB/sec):")?.trim().parse().ok();
        let figure = output.stdout.lines().find_map(figure).filter(|&figure| figure > 0.0);
        figure.with_context(|| format!("rados bench has written nothing\n{output}"))
    }
}
