/* A datagram has the wrong Q_Key. Nothing else would tell.
 * Options:
 * Says: a packet from QP 0x* is dropped: QP 0x* has Q_Key 0x1234, and the datagram has 0x1111*
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_UD);
	expect(entry(mr, 0, PAGE));
	send_datagram(entry(mr, 0, 8), 0x1111);
	return hang();
}
