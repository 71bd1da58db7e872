/* The receiver is given its own PSN, in place of the sender's.
 * Options: --explain
 * Says: WRITE wr_id 7 failed: * its peer 0x* expects PSN 0x100 and gets 0x200; its rq_psn must equal*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	for_a.sq_psn = 0x200, for_b.rq_psn = 0x100;
	join();
	ask(IBV_WR_RDMA_WRITE, entry(mr, 0, 8), mr, 8);
	return ends_with(IBV_WC_RETRY_EXC_ERR);
}
