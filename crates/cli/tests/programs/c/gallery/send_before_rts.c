/* A request is posted to a QP that is only in RTR.
 * Options: --explain
 * Says: post_send of wr_id 7 on QP 0x* refused: a QP in state RTR does not take this request
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	EQUAL(bring_up(a, for_a, IBV_QPS_RTR), 0);
	struct ibv_send_wr *bad, wr = { .wr_id = 7, .opcode = IBV_WR_SEND };
	return ibv_post_send(a, &wr, &bad) != EINVAL;
}
