/* Each end takes its own path MTU.
 * Options: --explain
 * Says: SEND wr_id 7 failed: its peer 0x* of pid * has a path MTU of 1024 and gets packets of 2048 bytes*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	for_a.path_mtu = IBV_MTU_2048, for_b.path_mtu = IBV_MTU_1024;
	join();
	expect(entry(mr, 0, PAGE));
	send_bytes(entry(mr, 0, PAGE));
	return ends_with(IBV_WC_REM_INV_REQ_ERR);
}
