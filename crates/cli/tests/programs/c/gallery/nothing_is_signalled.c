/* No request is signalled, so none is ever freed.
 * Options:
 * Says: the send queue is full of unsignalled requests*at least one in every 64
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_RC);
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_RDMA_WRITE };
	for (int i = 0; i < 64; i++) post(a, wr);
	for (int i = 0; i < 1000; i++) EQUAL(ibv_post_send(a, &wr, &bad), ENOMEM);
	return hang();
}
