//! Looking into what goes wrong: explanations, stall reports, the sanitizer and failing calls.
//!
//! The [`Witness`] is always there, and is reached only on the paths of errors. The [`Probe`] is
//! there when asked for, and costs the data path one untaken branch otherwise.

mod connections;
mod drop_record;
mod drops;
mod failures;
mod leaks;
mod sanitizer;
mod stalls;
mod unreachable;
mod violation;

use anyverbs_control::run_stats;
use anyverbs_transport::{Qp, Request, Status};
use strum::VariantArray;

use crate::objects::{Bindings, Resources};
use crate::{DebugOptions, Error, Verb};
pub(crate) use connections::explain_event;
pub(crate) use drop_record::Witness;
pub(crate) use drops::on_drop;
pub(crate) use leaks::Object;
pub(crate) use sanitizer::Sanitizer;
pub(crate) use stalls::{Stall, Watchdog};

pub(crate) struct Probe {
    /// The calls of each verb so far, and those that are to fail.
    calls: [u64; Verb::VARIANTS.len()],
    failing_calls: Vec<(Verb, u64, Option<i32>)>,
    requests: u64,
    failing_requests: Vec<(u64, Status)>,
    pub sanitizer: Option<Sanitizer>,
    /// Polls that are still to bring the tally up to date. Later the thread alone does.
    pub prompt_tallies: u32,
}

impl Probe {
    pub fn new(DebugOptions { check, faults, .. }: &DebugOptions) -> Option<Box<Self>> {
        let wanted = *check
            || !faults.calls.is_empty()
            || !faults.requests.is_empty()
            || run_stats::is_enabled();
        wanted.then(|| {
            Box::new(Self {
                calls: [0; _],
                failing_calls: faults.calls.clone(),
                requests: 0,
                failing_requests: faults.requests.clone(),
                sanitizer: check.then(Sanitizer::default),
                prompt_tallies: 1000,
            })
        })
    }

    /// Counts a call, and fails it if it is one of those chosen.
    #[cold]
    pub fn on_call(&mut self, verb: Verb) -> Result<(), Error> {
        let count = &mut self.calls[verb as usize];
        *count += 1;
        match self.failing_calls.iter().find(|&&(which, nth, _)| (which, nth) == (verb, *count)) {
            Some(&(_, nth, Some(errno))) => Err(Error::Injected(verb, nth, errno)),
            Some((_, nth, None)) => panic!("--fault has chosen call {nth} of {verb:?} to panic"),
            None => Ok(()),
        }
    }
}

impl Resources {
    /// A request has been posted, and has not left yet.
    #[cold]
    pub fn on_posted(&mut self, qp: &mut Qp, bindings: &Bindings, request: &Request<'_>) {
        let Some(probe) = &mut self.probe else { return };
        probe.requests += 1;
        if let Some(&(_, status)) = probe.failing_requests.iter().find(|it| it.0 == probe.requests)
        {
            qp.inject_error(status);
        }
        self.sanitize(|sanitizer, resources| sanitizer.on_send(resources, qp, bindings, request));
    }

    /// Lets the sanitizer, if there is one, look at all else.
    #[inline(always)]
    pub fn sanitize(&mut self, look: impl FnOnce(&mut Sanitizer, &Self)) {
        if self.probe.is_some() {
            self.lend_sanitizer(look);
        }
    }

    #[cold]
    fn lend_sanitizer(&mut self, look: impl FnOnce(&mut Sanitizer, &Self)) {
        let mut probe = self.probe.take();
        if let Some(sanitizer) = probe.as_mut().and_then(|probe| probe.sanitizer.as_mut()) {
            look(sanitizer, self);
        }
        self.probe = probe;
    }
}
