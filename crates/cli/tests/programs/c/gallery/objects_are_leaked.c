/* Nothing is destroyed.
 * Options: --check
 * Says: warning: leak: 1 PD is left at exit
 * Says: warning: leak: 1 QP is left at exit
 * Says: #* main at *objects_are_leaked.c:*
 * Status: 0
 */
#include "gallery.h"

int main(void)
{
	prepare(IBV_QPT_RC);
}
