/* A datagram is longer than the MTU.
 * Options: --explain
 * Says: SEND wr_id 7 failed: a datagram of 5000 bytes is longer than the MTU, 4096*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_UD);
	send_datagram(entry(region(5000, 0), 0, 5000), QKEY);
	return ends_with(IBV_WC_LOC_LEN_ERR);
}
