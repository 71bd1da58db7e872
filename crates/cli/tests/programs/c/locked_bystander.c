/* A program with no RDMA locks all its memory, within the limit that most users have. */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>

int main(void)
{
	if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 8 << 20, 8 << 20 })) return perror("setrlimit"), 1;
	if (mlockall(MCL_CURRENT)) return perror("mlockall"), 1;
	return puts("passed") < 0;
}
