/* A message is longer than its receive.
 * Options: --explain
 * Says: SEND wr_id 7 failed: its peer 0x* has posted a receive of only 16 bytes*
 * Says: RECV wr_id 9 failed: the message is longer than the receive's 16 bytes*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_RC);
	expect(entry(mr, 0, 16));
	send_bytes(entry(mr, 16, 100));
	return ends_with(IBV_WC_REM_INV_REQ_ERR);
}
