//! What the diagnostics do around a verb, outside the endpoints' locks.

use anyverbs_sys::unwind::is_called_from;
use anyverbs_transport::{PdId, QpAttr};

use crate::diag::probes::Step;
use crate::diag::{holders, memlock, probes};
use crate::engine::endpoint::verbs::qps::QpSpec;
use crate::engine::endpoints::FIRST;
use crate::engine::event::Object;
use crate::engine::objects::qp_numbers::QpNumbers;
use crate::error::Error;
use crate::logging;
use crate::shell::device::Device;
use crate::shell::foreign_qp;

/// librdmacm has a PD of its own for each device, which it tries to free with the last id on that.
fn is_librdmacms(object: Object) -> bool {
    matches!(object, Object::Pd(_)) && is_called_from("librdmacm")
}

impl Device {
    pub(super) fn on_new_pd(&self, pd: PdId) {
        if logging::checks() && is_librdmacms(Object::Pd(pd.0)) {
            let _ = self.tell(|it| it.exempt(Object::Pd(pd.0)));
        }
    }

    /// Adds to a refusal to destroy `object` what still uses that.
    pub(super) fn name_holders(&self, object: Object, error: Error) -> Error {
        match error {
            Error::Busy(_) if logging::explains() && is_librdmacms(object) => {
                Error::Expected(error.into())
            }
            Error::Busy(noun) if logging::explains() => {
                let holders = self
                    .endpoints_for(None)
                    .and_then(|it| it.call_all(|all| Ok(holders::of(object, &all.snapshots()))));
                holders.map_or(error, |holders| Error::Held(noun, holders))
            }
            _ => error,
        }
    }

    /// Reports the peer that a QP has been given, if that is not in this fabric. That happens without
    /// `--explain` too: the program is not at fault, and would only see a timeout.
    pub(super) fn check_peer(&self, attr: &QpAttr) {
        if let (Some(route), Some(qp)) = (&attr.route, attr.dest)
            && QpNumbers::is_foreign(&self.counters().stats_page, route, qp)
        {
            foreign_qp::report(self.fabric(), self.port().is_infiniband(), qp);
        }
    }

    pub(super) fn on_keys_changed(&self) {
        if (logging::checks() || logging::explains())
            && let Ok(bytes) =
                self.call(FIRST, |it| Ok(it.snapshot().resources.common().lock().keys().locked()))
        {
            memlock::on_change(self.position(), bytes);
        }
    }

    pub(super) fn on_step(&self, step: Step) {
        if logging::explains() {
            probes::on_step(self.position(), step);
        }
    }

    pub(super) fn excuse_probe(&self, spec: &QpSpec, error: Error) -> Error {
        let is_probe = || logging::explains() && probes::is_probe(self.position(), spec.send_cq);
        if matches!(error, Error::Size(..)) && is_probe() {
            Error::Expected(error.into())
        } else {
            error
        }
    }
}
