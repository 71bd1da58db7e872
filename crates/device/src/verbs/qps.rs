//! Queue pairs.

use anyverbs_control::Slot;
use anyverbs_transport::{
    Attributes, Capacity, Changes, Domain, Kind, PostError, Qp, Request, Sge, State, limits,
};
use anyverbs_wire::Qpn;

use crate::engine::{Engine, transmit};
use crate::objects::{QpHost, Queued, Resources, Ties};
use crate::{CqId, Device, Error, Owner, QpId, SrqId};

/// What a queue pair is to be.
#[derive(Clone, Copy, Debug)]
pub struct QpSpec {
    /// Where its events go.
    pub owner: Owner,
    /// Its type.
    pub kind: Kind,
    /// Its protection domain; for the responding end of XRC, its XRC domain.
    pub domain: Domain,
    /// Where its requests complete.
    pub send_cq: Option<CqId>,
    /// Where its receives complete.
    pub receive_cq: Option<CqId>,
    /// The shared queue that it takes its receives from.
    pub srq: Option<SrqId>,
    /// The least sizes of its queues.
    pub capacity: Capacity,
    /// Whether every request gives a completion.
    pub signal_all: bool,
}

/// A queue pair at one moment.
#[derive(Clone, Copy, Debug)]
pub struct QpReport {
    /// Its state.
    pub state: State,
    /// Its attributes.
    pub attributes: Attributes,
    /// Whether it is in SQD with requests still under way.
    pub draining: bool,
}

/// Adds requests to one send queue. They leave together, when the last has been added.
pub struct Poster<'a> {
    qp: &'a mut Qp,
    host: QpHost<'a>,
}

impl Poster<'_> {
    /// Adds a request.
    #[inline(always)]
    pub fn post(&mut self, request: &Request<'_>) -> Result<(), PostError> {
        self.qp.post_send(request, &mut self.host)
    }

    /// Whether `request` could be added, after `before` others that could.
    pub fn check(&self, request: &Request<'_>, before: u32) -> Result<(), PostError> {
        self.qp.check_send(request, before)
    }
}

impl QpSpec {
    /// Checks the sizes, and returns those that the queues will have.
    fn true_capacity(&self) -> Result<Capacity, Error> {
        let (sends, receives) =
            (self.kind != Kind::XrcReceive, matches!(self.kind, Kind::Rc | Kind::Uc | Kind::Ud));
        if (sends && self.send_cq.is_none()) || (receives && self.receive_cq.is_none()) {
            return Err(Error::Invalid("a QP needs completion queues"));
        }
        let (wanted, mut capacity) = (self.capacity, Capacity::default());
        let size = |what, size, most| Error::check_size(what, size, 0, most).map(|()| size);
        if sends {
            capacity.sends = size("a send queue's size", wanted.sends, limits::QUEUE_DEPTH)?;
            capacity.send_sges =
                size("the number of scatter-gather entries", wanted.send_sges, limits::SGES)?
                    .max(1);
            // An atomic write is inline data.
            capacity.inline =
                size("the length of inline data", wanted.inline, limits::INLINE)?.max(8);
        }
        if receives && self.srq.is_none() {
            capacity.receives =
                size("a receive queue's size", wanted.receives, limits::QUEUE_DEPTH)?;
            capacity.receive_sges =
                size("the number of scatter-gather entries", wanted.receive_sges, limits::SGES)?
                    .max(1);
        }
        Ok(capacity)
    }
}

/// Takes a QP's completions out of its queues, as adapters do when it is reset or destroyed.
fn purge(resources: &mut Resources, ties: &Ties) {
    for cq in [ties.send_cq, ties.receive_cq].into_iter().flatten() {
        if let Some(cq) = resources.cqs.find_mut(cq) {
            cq.entries.retain(|entry| entry.qp != ties.id);
        }
    }
}

impl Device {
    /// Makes a queue pair, and returns it with its number and the true sizes of its queues.
    pub fn create_qp(&self, spec: &QpSpec) -> Result<(QpId, Qpn, Capacity), Error> {
        let capacity = spec.true_capacity()?;
        let &QpSpec { owner, kind, domain, send_cq, receive_cq, srq, signal_all, .. } = spec;
        let mut held = self.hold_working()?;
        let Engine { qps, resources, schedule, .. } = &mut *held;
        if srq.and_then(|id| resources.srqs.find(id)).is_some_and(|srq| srq.xrc.is_some()) {
            return Err(Error::Invalid("an XRC shared receive queue is not attached to QPs"));
        }
        qps.table.next_id()?;
        resources.count_users([Some(domain), None], [send_cq, receive_cq], srq, true)?;
        schedule.reserve(qps.table.len() + 1);
        let queued = qps.insert(|id, number| Queued {
            qp: Qp::new(
                number,
                kind,
                domain,
                &capacity,
                srq.is_some(),
                signal_all,
                self.port().mtu(),
            ),
            ties: Ties { id, number, owner, domain, send_cq, receive_cq, srq, xrc: None },
            lists: Default::default(),
        })?;
        Ok((queued.ties.id, queued.ties.number, capacity))
    }

    /// Sets attributes and changes state, or refuses and changes nothing.
    pub fn modify_qp(&self, id: QpId, changes: &Changes) -> Result<State, Error> {
        let closing = matches!(changes.state, Some(State::Reset | State::Error));
        let mut held = if closing { self.hold()? } else { self.hold_working()? };
        held.pay_acks();
        let Engine { qps, resources, links, schedule, attention, .. } = &mut *held;
        let queued = qps.table.get(id)?;
        if let Some(route) = changes.route {
            let (mtu, most) =
                (changes.mtu.unwrap_or(queued.qp.attributes().mtu), self.port().mtu());
            if route.dest.ip().is_multicast() {
                return Err(Error::Invalid("a connection cannot lead to a multicast group"));
            }
            if !route.local && mtu > most {
                return Err(Error::PathMtu(mtu.bytes(), most.bytes()));
            }
        }
        let (qp, mut host) = queued.with(resources);
        qp.modify(changes, &mut host)?;
        resources.grants_stale = true;
        if changes.route.is_some_and(|route| route.local) {
            links.shm.reach(Slot::of(queued.qp.attributes().dest));
        }
        if changes.state == Some(State::Reset) {
            purge(resources, &queued.ties);
        }
        transmit(queued, resources, links, schedule);
        if queued.qp.is_timed() || changes.state == Some(State::Rts) {
            attention.on_post();
        }
        Ok(queued.qp.state())
    }

    /// A queue pair's state and attributes.
    pub fn query_qp(&self, id: QpId) -> Result<QpReport, Error> {
        let mut engine = self.hold()?;
        let qp = &engine.qps.table.get(id)?.qp;
        Ok(QpReport { state: qp.state(), attributes: qp.query(), draining: qp.is_draining() })
    }

    /// Destroys a queue pair. Its work ends without completions, and its queued events go too.
    pub fn destroy_qp(&self, id: QpId) -> Result<(), Error> {
        let mut engine = self.hold()?;
        if !engine.qps.groups.of(id).is_empty() {
            return Err(Error::Busy("QP, which is attached to a multicast group,"));
        }
        engine.pay_acks();
        let queued = engine.qps.remove(id)?;
        engine.schedule.forget(&queued);
        let (resources, ties) = (&mut engine.resources, &queued.ties);
        resources.grants_stale = true;
        purge(resources, ties);
        ties.owner.withdraw(&resources.sessions);
        resources.count_users(
            [Some(ties.domain), None],
            [ties.send_cq, ties.receive_cq],
            ties.srq,
            false,
        )
    }

    /// Lets `post` add requests, and sends those that it did add, however it ends.
    #[inline(always)]
    pub fn post_sends(
        &self,
        id: QpId,
        post: impl FnOnce(&mut Poster<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut held = self.hold()?;
        let Engine { qps, resources, links, schedule, attention, .. } = &mut *held;
        let queued = qps.table.get(id)?;
        let (qp, host) = queued.with(resources);
        let posted = post(&mut Poster { qp, host });
        transmit(queued, resources, links, schedule);
        attention.on_post();
        // A program that posts much and polls little need not leave its ACKs to the thread.
        if attention.is_pass_due() {
            held.program_pass();
        }
        posted
    }

    /// Posts receives until one is refused.
    #[inline(always)]
    pub fn post_receives<'a>(
        &self,
        id: QpId,
        receives: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), Error> {
        let mut held = self.hold()?;
        let Engine { qps, resources, .. } = &mut *held;
        let (qp, mut host) = qps.table.get(id)?.with(resources);
        receives.into_iter().try_for_each(|(id, sges)| qp.post_receive(id, sges, &mut host))?;
        Ok(())
    }
}
