/* No receive is posted, and the sender tries for ever.
 * Options:
 * Says: QP 0x* waits: its peer 0x* has no receive posted
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_RC);
	send_bytes(entry(mr, 0, 8));
	return hang();
}
