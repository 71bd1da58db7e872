/* A UC WRITE is not allowed. Nothing else would tell.
 * Options:
 * Says: a packet is dropped: QP 0x* denies the access: MR 0x* was registered without IBV_ACCESS_REMOTE_WRITE
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_UC);
	ask(IBV_WR_RDMA_WRITE, entry(mr, 0, 8), region(8, 0), 0);
	return hang();
}
