/* Both ends wait for the other to begin.
 * Options: --explain
 * Says: stall: pid * has waiting QPs*
 * Says: QP 0x* waits for a message
 * Says: RC in RTS; requests outstanding: 0; receives posted: 1
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_RC);
	expect(entry(mr, 0, 8));
	return hang();
}
