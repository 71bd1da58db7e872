use anyverbs_transport::{PdId, Qp, QpCap, QpType};
use anyverbs_wire::{Mtu, Qpn};

use crate::engine::objects::async_events::Owner;
use crate::engine::objects::qps::{Bindings, QpContext, Qps};
use crate::engine::objects::table::{ContextId, QpId};
use crate::engine::objects::tests::counters;
use crate::engine::schedule::{List, Schedule};

fn context(id: QpId) -> QpContext {
    let (number, pd, owner) = (Qpn::new(id.0), PdId(0), Owner { context: ContextId(0), token: 0 });
    let qp = Qp::new(number, QpType::Rc, pd, &QpCap::default(), false, false, Mtu::B1024);
    let (send_cq, receive_cq, srq, xrc, xrcd) = Default::default();
    QpContext::new(qp, Bindings { id, number, owner, pd, send_cq, receive_cq, srq, xrc, xrcd })
}

#[test]
fn a_qp_is_on_each_list_once_in_the_order_of_its_coming_until_it_is_forgotten() {
    let (mut qps, mut schedule) = (Qps::new(counters().endpoint), Schedule::default());
    let [a, b, c] = [(); 3].map(|()| qps.insert_unnumbered(context));
    for _ in 0..2 {
        for id in [c, a, c, b, a] {
            schedule.add(List::Timed, qps.get(id).unwrap());
            schedule.add(List::Ready, qps.get(id).unwrap());
        }
        schedule.forget(qps.get(b).unwrap());
        let timed = (0..9).map_while(|_| Some(schedule.take(List::Timed, &mut qps)?.bindings().id));
        assert_eq!(Vec::from_iter(timed), [c, a]);
        let ready = (0..9).map_while(|_| Some(schedule.take(List::Ready, &mut qps)?.bindings().id));
        assert_eq!(Vec::from_iter(ready), [c, a]);
    }
}
