/* The program is right, and its network is not.
 * Options: --explain --fault drop=100%
 * Says: SEND wr_id 7 failed: QP 0x* gets no answer from its peer 0x*: --fault loses or delays its packets*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_RC);
	send_bytes(entry(mr, 0, 8));
	return ends_with(IBV_WC_RETRY_EXC_ERR);
}
