/* A WRITE runs past the end of its region.
 * Options: --explain
 * Says: WRITE wr_id 7 failed: bytes 0x*f90..0x*010 end 16 past MR 0x* of pid *IBV_WC_REM_ACCESS_ERR)
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_RC);
	ask(IBV_WR_RDMA_WRITE, entry(mr, 0, 128), mr, PAGE - 112);
	return ends_with(IBV_WC_REM_ACCESS_ERR);
}
