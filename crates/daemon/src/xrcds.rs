//! The fabric's XRC domains, and which processes have each open.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use anyverbs_control::Slot;
use anyverbs_control::xrcd::{Name, Refusal, Request, XrcdId};
use anyverbs_transport::limits;

/// A domain that has a name. An anonymous one is private to its creator, and needs no entry.
struct Xrcd {
    id: XrcdId,
    name: Name,
    _file: OwnedFd,
    /// How often each process has it open.
    references: HashMap<Slot, u64>,
}

#[derive(Default)]
pub(crate) struct Xrcds {
    named: Vec<Xrcd>,
    last_id: u64,
}

impl Xrcds {
    pub fn call(
        &mut self,
        from: Slot,
        request: Request,
        file: Option<OwnedFd>,
    ) -> Result<XrcdId, Refusal> {
        let (name, create, exclusive) = match request {
            Request::Open { name: Some(name), create, exclusive } => (name, create, exclusive),
            Request::Open { name: None, .. } => return Ok(self.new_id()),
            Request::Close(id) => {
                self.release(from, |xrcd, references| references - u64::from(xrcd == id));
                return Ok(id);
            }
        };
        match self.named.iter_mut().find(|xrcd| xrcd.name == name) {
            Some(_) if exclusive => Err(Refusal::Exists),
            Some(xrcd) => {
                *xrcd.references.entry(from).or_default() += 1;
                Ok(xrcd.id)
            }
            None if create => {
                // The file is missing if there was no descriptor for it.
                let file =
                    file.filter(|_| self.named.len() < limits::XRC_DOMAINS).ok_or(Refusal::Full)?;
                let id = self.new_id();
                self.named.push(Xrcd { id, name, _file: file, references: [(from, 1)].into() });
                Ok(id)
            }
            None => Err(Refusal::Missing),
        }
    }

    /// Drops all references of a process that has ended.
    pub fn release_slot(&mut self, slot: Slot) {
        self.release(slot, |_, _| 0);
    }

    /// Lowers a process's references to each domain to what is `left`. A domain ends with its last
    /// reference.
    fn release(&mut self, slot: Slot, left: impl Fn(XrcdId, u64) -> u64) {
        self.named.retain_mut(|Xrcd { id, references, .. }| {
            if let Some(left @ 1..) = references.remove(&slot).map(|count| left(*id, count)) {
                references.insert(slot, left);
            }
            !references.is_empty()
        });
    }

    fn new_id(&mut self) -> XrcdId {
        self.last_id += 1;
        XrcdId(self.last_id)
    }
}
