/* The peer is named by a number that no QP has.
 * Options: --explain
 * Says: SEND wr_id 7 failed: * its peer 0x* does not exist*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	for_a.dest_qp_num ^= 0x100;
	join();
	send_bytes(entry(mr, 0, 8));
	return ends_with(IBV_WC_RETRY_EXC_ERR);
}
