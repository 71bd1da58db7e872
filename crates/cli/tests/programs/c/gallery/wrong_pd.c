/* The buffer is registered in another domain than the QP.
 * Options: --explain
 * Says: SEND wr_id 7 failed: MR 0x* belongs to another protection domain than the QP*IBV_WC_LOC_PROT_ERR)
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	connected(IBV_QPT_RC);
	send_bytes(entry(MADE(ibv_reg_mr(ibv_alloc_pd(context), pages(8), 8, 0)), 0, 8));
	return ends_with(IBV_WC_LOC_PROT_ERR);
}
