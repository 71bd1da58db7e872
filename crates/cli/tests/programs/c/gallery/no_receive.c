/* No receive is posted, and the sender does not try again.
 * Options: --explain
 * Says: SEND wr_id 7 failed: its peer 0x* has no receive posted, and rnr_retry is 0*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	for_a.rnr_retry = 0;
	join();
	send_bytes(entry(mr, 0, 8));
	return ends_with(IBV_WC_RNR_RETRY_EXC_ERR);
}
