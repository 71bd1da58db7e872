/* The GID index is one that another machine had.
 * Options: --explain
 * Says: create_ah refused: the port has no GID at index 40; use one from 0 to *
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_UD);
	for_a.ah_attr.grh.sgid_index = 40;
	return ibv_create_ah(pd, &for_a.ah_attr) != NULL;
}
