/* The target is registered for writing, and is read.
 * Options: --explain
 * Says: READ wr_id 7 failed: MR 0x* of pid * was registered without IBV_ACCESS_REMOTE_READ*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_RC);
	ask(IBV_WR_RDMA_READ, entry(mr, 0, 8), region(8, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE), 0);
	return ends_with(IBV_WC_REM_ACCESS_ERR);
}
