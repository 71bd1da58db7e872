/* The address is by LID alone, as on InfiniBand.
 * Options: --explain
 * Says: modify_qp INIT->RTR on QP 0x* refused: the address has no GID*set is_global*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
	for_a.ah_attr = (struct ibv_ah_attr){ .dlid = 1, .port_num = 1 };
	return bring_up(a, for_a, IBV_QPS_RTS) != EINVAL;
}
