/* The remote key is used as it came over the wire.
 * Options: --explain
 * Says: WRITE wr_id 7 failed: rkey 0x* names no MR of pid *
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_RC);
	struct ibv_mr told = { .addr = mr->addr, .rkey = htonl(mr->rkey) };
	ask(IBV_WR_RDMA_WRITE, entry(mr, 0, 8), &told, 8);
	return ends_with(IBV_WC_REM_ACCESS_ERR);
}
