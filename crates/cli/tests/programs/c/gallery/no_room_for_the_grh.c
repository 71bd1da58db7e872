/* A UD receive is as long as the message, and no longer. Nothing else would tell.
 * Options:
 * Says: a packet from QP 0x* is dropped: QP 0x* has posted a receive of only 64 bytes, too few for the datagram and its 40 bytes of GRH
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_UD);
	expect(entry(mr, 0, 64));
	send_datagram(entry(mr, 64, 64), QKEY);
	return hang();
}
