//! A SEND in each direction with the `ibverbs` crate, which links libibverbs.

use anyhow::{Context, Result, ensure};
use clients::{LENGTH, Peer};
use ibverbs::{QueuePairEndpoint, ibv_qp_type, ibv_wc};
use ibverbs_sys::ibv_gid;

fn main() -> Result<()> {
    let context = ibverbs::devices()?.get(0).context("there is no device")?.open()?;
    let (cq, pd) = (context.create_cq(4, 0)?, context.alloc_pd()?);
    let qp = pd.create_qp(&cq, &cq, ibv_qp_type::IBV_QPT_RC).set_gid_index(0).build()?;

    let (mut peer, own) = (Peer::find()?, qp.endpoint());
    let gid = ibv_gid::from(own.gid.context("there is no GID")?);
    // SAFETY: every member of the union is plain bytes.
    let (raw, num) = peer.introduce(unsafe { gid.raw }, own.num)?;
    let mut qp =
        qp.handshake(QueuePairEndpoint { num, lid: 0, gid: Some(ibv_gid { raw }.into()) })?;

    let (mut outgoing, mut incoming) = (pd.allocate::<u8>(LENGTH)?, pd.allocate::<u8>(LENGTH)?);
    outgoing.copy_from_slice(&peer.message());
    // SAFETY: neither buffer is touched until both requests have completed.
    unsafe {
        qp.post_receive(&mut incoming, ..LENGTH, 1)?;
        peer.meet()?;
        qp.post_send(&mut outgoing, ..LENGTH, 2)?;
    }
    let mut completed = 0;
    while completed < 2 {
        for completion in cq.poll(&mut [ibv_wc::default()])? {
            ensure!(completion.is_valid(), "a request failed: {:?}", completion.error());
            completed += 1;
        }
    }
    peer.finish(&incoming)
}
