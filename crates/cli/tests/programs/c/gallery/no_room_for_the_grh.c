/* A UD receive is as long as the message, and no longer.
 * Options: --explain
 * Says: RECV wr_id 9 failed: the datagram and its 40 bytes of GRH are longer than the receive's 64 bytes*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_UD);
	expect(entry(mr, 0, 64));
	send_datagram(entry(mr, 64, 64), QKEY);
	EQUAL(ends_with(IBV_WC_SUCCESS), 0);
	return next_on(cq).status != IBV_WC_LOC_LEN_ERR;
}
