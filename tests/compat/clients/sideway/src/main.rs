//! A SEND in each direction with the `sideway` crate, which finds libibverbs' functions by `dlsym`.

use anyhow::{Context, Result, ensure};
use clients::{LENGTH, Peer};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::{AddressHandleAttribute, Gid};
use sideway::ibverbs::completion::GenericCompletionQueue;
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::queue_pair::{
    PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SendOperationFlags,
    SetScatterGatherEntry, WorkRequestFlags,
};

fn main() -> Result<()> {
    let devices = DeviceList::new()?;
    let context = devices.get(0).context("there is no device")?.open()?;
    let pd = context.alloc_pd()?;
    let cq = GenericCompletionQueue::from(context.create_cq_builder().setup_cqe(4).build_ex()?);
    let mut qp = pd
        .create_qp_builder()
        .setup_send_cq(cq.clone())
        .setup_recv_cq(cq.clone())
        .setup_send_ops_flags(SendOperationFlags::Send)
        .build_ex()?;

    let mut peer = Peer::find()?;
    let (raw, number) = peer.introduce(context.query_gid(1, 0)?.raw, qp.qp_number())?;
    let mut way = AddressHandleAttribute::new();
    way.setup_port(1).setup_grh_src_gid_index(0).setup_grh_dest_gid(&Gid { raw });
    qp.modify(
        QueuePairAttribute::new()
            .setup_state(QueuePairState::Init)
            .setup_pkey_index(0)
            .setup_port(1)
            .setup_access_flags(AccessFlags::LocalWrite),
    )?;
    qp.modify(
        QueuePairAttribute::new()
            .setup_state(QueuePairState::ReadyToReceive)
            .setup_address_vector(&way)
            .setup_path_mtu(context.query_port(1)?.active_mtu())
            .setup_dest_qp_num(number)
            .setup_rq_psn(0)
            .setup_max_dest_read_atomic(0)
            .setup_min_rnr_timer(12),
    )?;
    qp.modify(
        QueuePairAttribute::new()
            .setup_state(QueuePairState::ReadyToSend)
            .setup_sq_psn(0)
            .setup_timeout(16)
            .setup_retry_cnt(7)
            .setup_rnr_retry(7)
            .setup_max_read_atomic(0),
    )?;

    let mut buffer = [peer.message(), vec![0; LENGTH]].concat();
    let (start, length) = (buffer.as_mut_ptr() as u64, LENGTH as u32);
    // SAFETY: the buffer outlives its region, and is not touched until both requests have completed.
    let _region = unsafe {
        let region = pd.reg_mr(start as usize, buffer.len(), AccessFlags::LocalWrite)?;
        let mut receives = qp.start_post_recv();
        receives.construct_wr(1).setup_sge(region.lkey(), start + LENGTH as u64, length);
        receives.post()?;
        peer.meet()?;
        let mut sends = qp.start_post_send();
        let send = sends.construct_wr(2, WorkRequestFlags::Signaled).setup_send();
        send.setup_sge(region.lkey(), start, length);
        sends.post()?;
        region
    };
    let mut completed = 0;
    while completed < 2 {
        // An empty queue is an error here.
        for completion in cq.start_poll().into_iter().flatten() {
            ensure!(completion.status() == 0, "a request failed with {}", completion.status());
            completed += 1;
        }
    }
    peer.finish(&buffer[LENGTH..])
}
