//! A process's contexts and their objects, as RDMA netlink reports them.

use std::collections::BTreeMap;

use anyverbs_netlink::{Context, Cq, Mr, Pd, Qp, Srq};

use crate::engine::endpoints::all::AllEndpoints;

pub(crate) fn inventory(all: &AllEndpoints<'_>) -> Vec<Context> {
    let snapshots = all.snapshots();
    let resources = snapshots[0].resources;
    let common = resources.common().lock();
    // Like a QP's number, each has the process in its top byte, and so is the fabric's only one.
    let number = |id: u32| u32::from(resources.counters().slot.0) << 24 | id;
    let mut contexts = BTreeMap::new();
    for (id, context) in common.contexts().iter() {
        let device = context.device().into();
        contexts.insert(id.0, Context { number: number(id.0), device, ..Context::default() });
    }
    for (id, pd) in common.pds().iter().filter(|it| it.1.xrcd().is_none()) {
        if let Some(context) = contexts.get_mut(&pd.context().0) {
            context.pds.push(Pd { number: number(id.0), users: pd.users() });
        }
    }
    for (id, cq) in snapshots.iter().flat_map(|it| it.resources.cqs().table().iter()) {
        if let Some(context) = contexts.get_mut(&cq.owner().context.0) {
            let (entries, users) = (cq.capacity(), common.cq_users(id));
            context.cqs.push(Cq { number: number(id.0), entries, users });
        }
    }
    for (id, srq) in snapshots.iter().flat_map(|it| it.resources.srqs().iter()) {
        if let Some(context) = contexts.get_mut(&srq.owner().context.0) {
            let (pd, cq) = (number(srq.queue().pd().0), srq.xrc().map(|it| number(it.cq.0)));
            context.srqs.push(Srq { number: number(id.0), pd, cq });
        }
    }
    for (position, pd, length) in common.keys().numbered_regions() {
        let context = common.pds().find(pd).map(|pd| pd.context().0);
        if let Some(context) = context.and_then(|it| contexts.get_mut(&it)) {
            context.mrs.push(Mr { number: number(position), length, pd: number(pd.0) });
        }
    }
    for (_, qpc) in snapshots.iter().flat_map(|it| it.qps.iter()) {
        let (qp, bindings, attributes) = (qpc.qp(), qpc.bindings(), qpc.qp().query());
        // An XRC receive QP is shown with its maker, for as long as that has a handle to it.
        let context = match bindings.xrcd {
            Some(_) => all.iter().find_map(|it| it.context_with_handle(bindings.number)),
            None => Some(bindings.owner.context),
        };
        if let Some(context) = context.and_then(|it| contexts.get_mut(&it.0)) {
            context.qps.push(Qp {
                number: qp.number().get(),
                qp_type: qp.qp_type() as u8,
                state: qp.state() as u8,
                port: attributes.port,
                dest: attributes.dest.get(),
                sq_psn: attributes.sq_psn.get(),
                rq_psn: attributes.rq_psn.get(),
                pd: bindings.xrcd.is_none().then(|| number(bindings.pd.0)),
            });
        }
    }
    contexts.into_values().collect()
}
