//! Objects that the program never destroys.

use std::collections::{BTreeMap, HashMap};

use anyverbs_control::run_stats::{self, RunCounter};
use anyverbs_sys::trace::Backtrace;

use crate::objects::Resources;

/// A report names this many places.
const MAX_ORIGINS: usize = 8;

/// An object, by its id or key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "UPPERCASE")]
pub(crate) enum Object {
    Qp(u32),
    Srq(u32),
    Cq(u32),
    Mr(u32),
    Pd(u32),
}

/// The calls that made each live object.
#[derive(Default)]
pub(super) struct Origins(BTreeMap<Object, Backtrace>);

impl Resources {
    pub fn on_made(&mut self, object: Object) {
        run_stats::add(RunCounter::QpsCreated, matches!(object, Object::Qp(_)).into());
        run_stats::add(RunCounter::RegionsRegistered, matches!(object, Object::Mr(_)).into());
        self.sanitize(|sanitizer, _| _ = sanitizer.origins.0.insert(object, Backtrace::capture()));
    }

    pub fn on_destroyed(&mut self, object: Object) {
        self.sanitize(|sanitizer, _| {
            sanitizer.origins.0.remove(&object);
            sanitizer.forget(object);
        });
    }

    /// Warns of the live objects that are `leaked`, once each.
    pub fn warn_of_leaks(&mut self, when: &str, leaked: impl Fn(&Object) -> bool) {
        self.sanitize(|sanitizer, _| {
            let (mut places, mut counts) = (Vec::new(), HashMap::<_, u64>::new());
            let all = std::mem::take(&mut sanitizer.origins.0).into_iter();
            let (lost, kept) = all.partition(|(object, _)| leaked(object));
            sanitizer.origins.0 = kept;
            for (object, trace) in lost {
                let range: (&str, _) = (object.into(), trace);
                *counts.entry(range.clone()).or_insert_with(|| (places.push(range), 0).1) += 1;
            }
            run_stats::add(RunCounter::Leaks, counts.values().sum());
            for range @ (noun, trace) in places.iter().take(MAX_ORIGINS) {
                let count = counts[range];
                let are = if count == 1 { " is" } else { "s are" };
                crate::report(format_args!(
                    "warning: leak: {count} {noun}{are} left {when}\n  made by:{trace}"
                ));
            }
            if places.len() > MAX_ORIGINS {
                crate::report(format_args!(
                    "warning: leak: so are objects from {} more places",
                    places.len() - MAX_ORIGINS
                ));
            }
        });
    }
}
