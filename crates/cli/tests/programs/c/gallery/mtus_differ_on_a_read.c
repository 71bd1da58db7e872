/* Each end takes its own path MTU, and the first request is a READ.
 * Options: --explain
 * Says: READ wr_id 7 failed: * set the same path_mtu at both ends, here 2048*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	for_a.path_mtu = IBV_MTU_2048, for_b.path_mtu = IBV_MTU_1024;
	join();
	ask(IBV_WR_RDMA_READ, entry(mr, 0, PAGE), region(PAGE, ALL), 0);
	return ends_with(IBV_WC_BAD_RESP_ERR);
}
