/* A UC message is longer than its receive. Nothing else would tell.
 * Options:
 * Says: a packet is dropped: QP 0x* has posted a receive of only 64 bytes
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_UC);
	expect(entry(mr, 0, 64));
	send_bytes(entry(mr, 64, 65));
	return hang();
}
