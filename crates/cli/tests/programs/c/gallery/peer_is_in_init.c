/* A message is sent before the peer is ready to receive.
 * Options: --explain
 * Says: SEND wr_id 7 failed: QP 0x* gets no answer: its peer 0x* is still in INIT*IBV_WC_RETRY_EXC_ERR)
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	EQUAL(bring_up(a, for_a, IBV_QPS_RTS), 0);
	EQUAL(bring_up(b, for_b, IBV_QPS_INIT), 0);
	send_bytes(entry(mr, 0, 8));
	return ends_with(IBV_WC_RETRY_EXC_ERR);
}
