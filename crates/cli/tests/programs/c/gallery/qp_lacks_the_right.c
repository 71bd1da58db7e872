/* The region allows a WRITE, and the QP does not.
 * Options: --explain
 * Says: WRITE wr_id 7 failed: its peer 0x* lacks IBV_ACCESS_REMOTE_WRITE in its qp_access_flags*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	for_b.qp_access_flags = 0;
	join();
	ask(IBV_WR_RDMA_WRITE, entry(mr, 0, 8), mr, 8);
	return ends_with(IBV_WC_REM_INV_REQ_ERR);
}
