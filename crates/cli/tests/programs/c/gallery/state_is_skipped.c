/* A QP is taken from RESET straight to RTS.
 * Options: --explain
 * Says: modify_qp RESET->RTS on QP 0x* refused: * the order is RESET, INIT, RTR, RTS
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	for_a.qp_state = IBV_QPS_RTS;
	return ibv_modify_qp(a, &for_a, IBV_QP_STATE) != EINVAL;
}
