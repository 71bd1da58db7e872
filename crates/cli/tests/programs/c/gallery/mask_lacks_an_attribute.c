/* The mask for RTR lacks the RNR timer.
 * Options: --explain
 * Says: modify_qp INIT->RTR on QP 0x* refused: IBV_QP_MIN_RNR_TIMER is missing from the mask
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	EQUAL(bring_up(a, for_a, IBV_QPS_INIT), 0);
	for_a.qp_state = IBV_QPS_RTR;
	int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
	return ibv_modify_qp(a, &for_a, mask) != EINVAL;
}
