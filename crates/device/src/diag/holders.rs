//! Naming what keeps an object from being destroyed.

use anyverbs_transport::PdId;

use crate::engine::event::{Object, Snapshot};
use crate::engine::objects::table::{CqId, SrqId};

/// A message names this many.
const MAX_NAMED: usize = 4;

/// A phrase such as "QP 0x20c (as its send_cq), an SRQ and 7 more".
pub(crate) fn of(object: Object, endpoints: &[Snapshot<'_>]) -> String {
    let qps = || endpoints.iter().flat_map(|it| it.qps.iter()).map(|(_, qpc)| qpc.bindings());
    let srqs = || endpoints.iter().flat_map(|it| it.resources.srqs().iter()).map(|(_, srq)| srq);
    let mut holders = Vec::new();
    match object {
        Object::Pd(id) => {
            let (id, common) = (PdId(id), endpoints[0].resources.common().lock());
            holders.extend(qps().filter(|qp| qp.pd == id).map(|qp| format!("QP {}", qp.number)));
            let srqs =
                srqs().filter(|it| it.queue().pd() == id || it.xrc().is_some_and(|it| it.pd == id));
            holders.extend(srqs.map(|_| "an SRQ".into()));
            holders.extend(common.keys().of_domains(&[id]).into_iter().map(|key| {
                let noun = if common.keys().is_window(key) { "memory window" } else { "MR" };
                format!("{noun} {key:#x}")
            }));
            let handles = common.pds().find(id).map_or(0, |pd| pd.handles());
            holders.extend((0..handles).map(|_| "an address handle or parent domain".into()));
        }
        Object::Cq(id) => {
            let cq = Some(CqId(id));
            holders.extend(qps().filter_map(|qp| {
                let role = match (qp.send_cq == cq, qp.receive_cq == cq) {
                    (true, true) => "send_cq and recv_cq",
                    (true, false) => "send_cq",
                    (false, true) => "recv_cq",
                    (false, false) => return None,
                };
                Some(format!("QP {} (as its {role})", qp.number))
            }));
            let srqs = srqs().filter(|srq| srq.xrc().map(|it| it.cq) == cq);
            holders.extend(srqs.map(|_| "an XRC SRQ".into()));
        }
        Object::Srq(id) => {
            let users = qps().filter(|qp| qp.srq == Some(SrqId(id)));
            holders.extend(users.map(|qp| format!("QP {}", qp.number)));
        }
        Object::Mr(key) => {
            let windows = endpoints[0].resources.common().lock().keys().windows_of(key);
            holders.extend(windows.iter().map(|key| format!("memory window {key:#x}")));
        }
        Object::Qp(_) => {}
    }
    if holders.len() > MAX_NAMED + 1 {
        let more = holders.drain(MAX_NAMED..).count();
        holders.push(format!("{more} more"));
    }
    match holders.pop() {
        Some(last) if holders.is_empty() => last,
        Some(last) => format!("{} and {last}", holders.join(", ")),
        None => "an object that has just been destroyed".into(),
    }
}
