/* The timeout is left at 0, and the peer never gets ready.
 * Options: --explain
 * Says: stall: pid * has waiting QPs*
 * Says: QP 0x* gets no answer: its peer 0x* is still in RESET*With timeout 0 it waits for ever
 * Says: RC in RTS; requests outstanding: 1; receives posted: 0
 * Says: SEND wr_id 7 of 8 bytes
 * Says: sent * s ago: SEND, PSN 0xfffff0, 8 bytes
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	for_a.timeout = 0;
	EQUAL(bring_up(a, for_a, IBV_QPS_RTS), 0);
	send_bytes(entry(mr, 0, 8));
	return hang();
}
