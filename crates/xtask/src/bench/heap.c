/* Times a loop of malloc and free, beside as many live blocks as the argument says.
 * On a device those are registered, and the loop's blocks lie between them. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { SLOTS = 256, TURNS = 100000, REPEATS = 1000, MOST = 1000 };

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv)
{
	int count = atoi(argv[1]), registers = argc > 2;
	struct ibv_device **list = registers ? ibv_get_device_list(NULL) : NULL;
	struct ibv_context *context = list && list[0] ? ibv_open_device(list[0]) : NULL;
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
	void *volatile gaps[MOST], *volatile slots[SLOTS] = { 0 };
	if (count > MOST || (registers && !pd)) return 1;
	for (int i = 0; i < count; i++) {
		void *volatile block = malloc(4096);
		gaps[i] = malloc(1024);
		if (registers && !ibv_reg_mr(pd, block, 4096, IBV_ACCESS_LOCAL_WRITE)) return 1;
	}
	for (int i = 0; i < count; i++) free(gaps[i]);

	/* The fastest repeat is the one that the machine has disturbed least. */
	double best = 1e9;
	for (int repeat = 0; repeat < REPEATS; repeat++) {
		unsigned random = 1;
		double start = now();
		for (int turn = 0; turn < TURNS; turn++) {
			random = random * 1664525 + 1013904223;
			free(slots[random >> 24]);
			slots[random >> 24] = malloc(16 + (random >> 8) % 1024);
		}
		double taken = now() - start;
		best = taken < best ? taken : best;
	}
	printf("seconds %.15f\n", best / TURNS);
}
