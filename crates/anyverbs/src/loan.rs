//! A caller's own bytes, registered for the length of one call.

#![allow(unsafe_code, reason = "the borrow lasts longer than the key leads to it")]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, Sge, limits};
use anyverbs_wire::Lkey;

use crate::domain::Registered;
use crate::{Error, ProtectionDomain, Result};

/// Bytes that [`ProtectionDomain::lend`] has registered, for [`Request::send_lent`](crate::Request::send_lent).
#[derive(Debug)]
pub struct Loan<'a>(Arc<Registered>, PhantomData<&'a [u8]>);

/// A range of a loan. Keys are reused, so this holds the loan's MR to keep its key reserved.
#[derive(Debug)]
pub(crate) struct Lent {
    pub sge: Sge,
    pub key: Arc<Registered>,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // If no request holds the MR, dropping the loan deregisters it. Otherwise empty it, so that the key
        // reaches no memory. The device refuses either only where it will never run again.
        if Arc::get_mut(&mut self.0).is_none() {
            let _ = self.0.pd.core().empty_region(self.0.pd.0.id, self.0.key);
        }
    }
}

impl Loan<'_> {
    /// The maximum length of a loan: 1 GiB.
    pub const LONGEST: usize = limits::MESSAGE as usize;

    pub(crate) fn part(&self, range: Range<usize>) -> Lent {
        let Registered { memory, key, .. } = &*self.0;
        let within = range.start <= range.end && range.end as u64 <= memory.length();
        assert!(within, "{range:?} is not within the loan");
        let sge = Sge {
            address: memory.address() + range.start as u64,
            length: range.len() as u32,
            key: Lkey(*key),
        };
        Lent { sge, key: self.0.clone() }
    }
}

impl ProtectionDomain {
    /// Lets `sender` send up to 1 GiB of `bytes` from where they are, with no copy into a buffer. `sender`
    /// has to wait for the completions: a request that still needs the bytes after `sender` has returned
    /// fails, and stops its queue pair.
    pub fn lend<T>(&self, bytes: &[u8], sender: impl FnOnce(&Loan<'_>) -> T) -> Result<T> {
        // SAFETY: the key has no right to write, and leads nowhere once the `Loan` is dropped.
        let memory = unsafe { Region::lent(bytes.as_ptr().cast_mut(), bytes.len()) };
        let memory = memory.filter(|it| it.length() <= Loan::LONGEST as u64);
        let memory = memory.ok_or_else(|| Error::invalid("a loan is of at most 1 GiB"))?;
        Ok(sender(&Loan(self.register_as(memory, Access::ON_DEMAND)?.into(), PhantomData)))
    }
}
