//! The clock, the wire between the hosts, and the loop that runs a scenario on them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Arguments;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use anyverbs_transport::Packet;
use anyverbs_wire::{Flow, Grh, Header, ICRC_LEN, Qpn, UDP_PORT, padding};
use fastrand::Rng;

use crate::Report;
use crate::fault_model::{FaultModel, PacketFault};
use crate::memory::Memory;

const MAX_HOSTS: usize = 4;
/// A run that takes more steps, or more time after its faults have stopped, counts as hung.
const MAX_STEPS: u32 = 2_000_000;
const MAX_SETTLE_TIME: Duration = Duration::from_secs(900);

/// Programs on every host, and the model that watches them.
pub trait Scenario {
    /// Work begins and faults happen within this time.
    const SPAN: Duration;

    fn new(world: &mut World) -> Self;
    /// A packet with a valid ICRC has arrived at host `path[1]`. That host's progress pass follows soon.
    fn on_packet(&mut self, world: &mut World, path: [usize; 2], packet: &Packet<'_>);
    /// Runs a host's progress pass, which schedules the next with [`World::wake`].
    fn progress(&mut self, world: &mut World, host: usize);
    /// A host restarts and loses its state.
    fn restart(&mut self, world: &mut World, host: usize);
    /// Checks the final state, once no packet or wake-up is pending.
    fn finish(self, world: &mut World);
}

#[derive(Clone)]
struct Datagram {
    path: [usize; 2],
    bytes: Vec<u8>,
    unit: u32,
    corrupted: bool,
}

pub struct World {
    pub now: Duration,
    pub rng: Rng,
    pub hosts: usize,
    pub memory: Memory,
    pub fault_model: FaultModel,
    span: Duration,
    latency: Duration,
    /// Ordered by arrival time, and then in the order sent.
    in_flight: BTreeMap<(Duration, u64), Datagram>,
    enqueued: u64,
    wakeups: BTreeSet<(Duration, usize)>,
    fault_counts: [[u64; MAX_HOSTS]; MAX_HOSTS],
    last_qp: u32,
    digest: DefaultHasher,
    report: Report,
    trace: bool,
}

/// IPv6, on which the whole ICRC is checked.
pub fn address(host: usize) -> IpAddr {
    Ipv6Addr::new(0xFD00, 0, 0, 0, 0, 0, 0, 1 + host as u16).into()
}

pub fn host_of(ip: IpAddr) -> usize {
    (0..MAX_HOSTS).find(|&host| address(host) == ip).expect("a packet is for no host")
}

fn flow([from, to]: [usize; 2]) -> Flow {
    Flow { source: (address(from), 49152).into(), dest: (address(to), UDP_PORT).into() }
}

/// Pseudo-random bytes that `number` seeds.
pub fn pattern(number: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(number).fill(&mut bytes);
    bytes
}

pub fn run<S: Scenario>(seed: u64, trace: bool) -> Report {
    let mut world = World::new(seed, S::SPAN, trace);
    world.trace(format_args!("{} hosts, {:?}", world.hosts, world.fault_model));
    let mut scenario = S::new(&mut world);
    (0..world.hosts).for_each(|host| world.wake(host, Duration::ZERO));
    let mut restarts = BTreeSet::from_iter(world.fault_model.restarts.clone());

    for _ in 0..MAX_STEPS {
        let arrival = world.in_flight.keys().next().map(|key| key.0);
        let [restart, wakeup] = [&restarts, &world.wakeups].map(|due| due.first().map(|due| due.0));
        let Some(now) = [arrival, restart, wakeup].into_iter().flatten().min() else {
            scenario.finish(&mut world);
            return Report { digest: world.digest.finish(), ..world.report };
        };
        assert!(now < S::SPAN + MAX_SETTLE_TIME, "it goes on long after the faults have stopped");
        world.now = now;
        if arrival == Some(now) {
            world.deliver(&mut scenario);
        } else if restart == Some(now) {
            let (_, host) = restarts.pop_first().unwrap();
            world.count("restarts");
            world.trace(format_args!("host {host} restarts"));
            scenario.restart(&mut world, host);
            world.wake(host, now);
        } else {
            let (_, host) = world.wakeups.pop_first().unwrap();
            match world.fault_model.pause(now, host) {
                Some(end) => world.wake(host, end),
                None => scenario.progress(&mut world, host),
            }
        }
    }
    panic!("it never comes to rest");
}

impl World {
    fn new(seed: u64, span: Duration, trace: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let hosts = rng.usize(2..=MAX_HOSTS);
        Self {
            now: Duration::ZERO,
            hosts,
            memory: Memory::default(),
            fault_model: FaultModel::choose(&mut rng, hosts, span),
            span,
            latency: Duration::from_micros(rng.u64(1..100)),
            in_flight: BTreeMap::new(),
            enqueued: 0,
            wakeups: BTreeSet::new(),
            fault_counts: Default::default(),
            last_qp: 1,
            digest: DefaultHasher::new(),
            report: Report::default(),
            trace,
            rng,
        }
    }

    pub fn trace(&self, what: Arguments<'_>) {
        if self.trace {
            println!("{:>12.6} {what}", self.now.as_secs_f64());
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.report.counts.entry(what).or_default() += 1;
    }

    pub fn one_in(&mut self, times: u32) -> bool {
        self.rng.u32(..times) == 0
    }

    /// A random time within the next `1 / parts` of the span.
    pub fn random_time(&mut self, parts: u32) -> Duration {
        self.now + (self.span / parts).mul_f64(self.rng.f64())
    }

    pub fn two_hosts(&mut self) -> [usize; 2] {
        let first = self.rng.usize(..self.hosts);
        [first, (first + self.rng.usize(1..self.hosts)) % self.hosts]
    }

    pub fn new_qp_number(&mut self) -> Qpn {
        self.last_qp += 1;
        Qpn::new(self.last_qp)
    }

    /// Schedules a progress pass of `host` at the time `at`, unless that is `None`.
    pub fn wake(&mut self, host: usize, at: impl Into<Option<Duration>>) {
        self.wakeups.extend(at.into().map(|at| (at.max(self.now), host)));
    }

    /// How many packets between two hosts have had a fault or been held by a pause so far.
    pub fn faults_between(&self, [a, b]: [usize; 2]) -> u64 {
        self.fault_counts[a][b] + self.fault_counts[b][a]
    }

    /// Sends a packet, or a frame of packets of `unit` bytes each.
    pub fn send(&mut self, path: [usize; 2], header: Header, payload: &[u8], unit: u32) {
        let (mut head, pad) = ([0; Header::MAX_LEN], padding(payload.len()));
        let length = header.encode(pad, &mut head);
        let mut bytes = [&head[..length], payload, &[0; 8][..pad + ICRC_LEN]].concat();
        flow(path).set_icrc(0, &mut bytes);
        (self.now, path, bytes.last_chunk::<ICRC_LEN>()).hash(&mut self.digest);

        let fault = self.fault_model.next_fault(&mut self.rng, self.now, path);
        let Header { dest, psn, body, .. } = header;
        let (psn, length, faults) = (psn.get(), payload.len(), fault.as_slice());
        self.trace(format_args!("{path:?} QP {dest} PSN {psn} {body:?} +{length} {faults:?}"));
        self.count("packets");
        let (mut datagram, due) = (Datagram { path, bytes, unit, corrupted: false }, self.latency);
        let Some(fault) = fault else { return self.enqueue(self.now + due, datagram) };

        self.count(fault.name());
        self.fault_counts[path[0]][path[1]] += 1;
        let parts = [20, 200, 2000][self.rng.usize(..3)];
        let late = self.random_time(parts) + due;
        match fault {
            PacketFault::Loss | PacketFault::Burst | PacketFault::Partition => {}
            PacketFault::Reordering => self.enqueue(late, datagram),
            PacketFault::Duplication => {
                self.enqueue(self.now + due, datagram.clone());
                self.enqueue(late, datagram);
            }
            PacketFault::Corruption => {
                // The ICRC leaves out the fifth byte, which routers may change.
                let at = Some(self.rng.usize(..datagram.bytes.len())).filter(|&at| at != 4);
                match at {
                    Some(at) if self.one_in(4) => datagram.bytes.truncate(at),
                    _ => datagram.bytes[at.unwrap_or(0)] ^= self.rng.u8(1..),
                }
                self.enqueue(self.now + due, Datagram { corrupted: true, ..datagram });
            }
        }
    }

    fn enqueue(&mut self, arrival: Duration, datagram: Datagram) {
        self.enqueued += 1;
        self.in_flight.insert((arrival, self.enqueued), datagram);
    }

    fn deliver(&mut self, scenario: &mut impl Scenario) {
        let (_, datagram) = self.in_flight.pop_first().unwrap();
        let path @ [from, to] = datagram.path;
        if let Some(end) = self.fault_model.pause(self.now, to) {
            self.count("packets held by pauses");
            self.fault_counts[from][to] += 1;
            return self.enqueue(end, datagram);
        }
        let verified = flow(path).verify(0, &datagram.bytes);
        assert_eq!(verified.is_err(), datagram.corrupted, "the ICRC misjudges a packet");
        let Ok(covered) = verified else { return };
        let (header, payload) = Header::decode(covered).expect("a packet of ours is malformed");
        let grh = Grh { source: address(from).into(), dest: address(to).into(), ..Grh::default() };
        scenario.on_packet(
            self,
            path,
            &Packet { header, payload, unit: datagram.unit, grh: Some(&grh) },
        );
        // A host often receives several packets before it answers any.
        let lag = Duration::from_micros([0, 0, 3, 30][self.rng.usize(..4)]);
        self.wake(to, self.now + lag);
    }
}
