/* The program asks for more than its adapter will have.
 * Options: --explain --limit max_cqe=4096,memlock=64M
 * Says: create_cq refused: a completion queue's size must be from 1 to 4096, and is 5000
 * Says: reg_mr refused: it would lock 67112960 bytes of memory in all, and --limit memlock allows 67108864
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	CHECK(!ibv_create_cq(context, 5000, NULL, NULL, 0) && errno == EINVAL);
	CHECK(!ibv_reg_mr(pd, pages(64 << 20), 64 << 20, 0) && errno == ENOMEM);
	EQUAL(ibv_dereg_mr(mr), 0);
	return !ibv_reg_mr(pd, pages(64 << 20), 64 << 20, 0);
}
