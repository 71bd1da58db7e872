/*
 * Threads SEND 8-byte messages between QPs of one process. Prints the messages per second of all together.
 *
 *     threads own|shared CORE...
 *
 * There is a thread on each CORE. Either each has its own CQ and pair of QPs, or all share one.
 */
#include "../../../cli/tests/programs/c/common.h"
#include <pthread.h>

enum { MAX_THREADS = 2, BATCH = 16, ROUNDS = 50000 };

struct queues { struct ibv_cq *cq; struct ibv_qp *sender, *receiver; struct ibv_mr *mr; };
struct worker { pthread_t thread; int core; struct queues queues; };

static pthread_barrier_t start;

static struct queues new_queues(void)
{
	/* A thread may poll another's completions, so any of the outstanding ones may be in one queue. */
	enum { DEPTH = 2 * BATCH * MAX_THREADS };
	cq = MADE(ibv_create_cq(context, DEPTH, NULL, NULL, 0));
	struct ibv_qp_init_attr spec = qp_spec(IBV_QPT_RC);
	spec.cap = (struct ibv_qp_cap){ DEPTH, DEPTH, 1, 1, 0 };
	struct queues queues = { cq, MADE(ibv_create_qp(pd, &spec)), MADE(ibv_create_qp(pd, &spec)), region(PAGE, ALL) };
	connect_both(queues.sender, queues.receiver);
	memset(queues.mr->addr, 0x5a, 8);
	return queues;
}

static void *work(void *argument)
{
	struct worker *worker = argument;
	struct queues queues = worker->queues;
	cpu_set_t cores;
	CPU_ZERO(&cores);
	CPU_SET(worker->core, &cores);
	CHECK(!sched_setaffinity(0, sizeof cores, &cores));
	struct ibv_sge from = entry(queues.mr, 0, 8), to = entry(queues.mr, PAGE / 2, 8);
	struct ibv_send_wr send = request(IBV_WR_SEND, &from, 1, (struct end){0}), *bad;
	pthread_barrier_wait(&start);
	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < BATCH; i++) {
			post_receive(queues.receiver, 0, &to, 1);
			EQUAL(ibv_post_send(queues.sender, &send, &bad), 0);
		}
		struct ibv_wc done[2 * BATCH];
		for (int left = 2 * BATCH, count; left; left -= count) {
			CHECK((count = ibv_poll_cq(queues.cq, left, done)) >= 0);
			for (int i = 0; i < count; i++) EQUAL(done[i].status, IBV_WC_SUCCESS);
		}
	}
	return NULL;
}

int main(int argc, char **argv)
{
	int count = argc - 2;
	CHECK(count > 0 && count <= MAX_THREADS && !pthread_barrier_init(&start, NULL, count + 1));
	open_device();
	struct worker workers[MAX_THREADS];
	for (int i = 0; i < count; i++) {
		workers[i].core = atoi(argv[2 + i]);
		workers[i].queues = i && !strcmp(argv[1], "shared") ? workers[0].queues : new_queues();
		CHECK(!pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	}
	pthread_barrier_wait(&start);
	double began = seconds();
	for (int i = 0; i < count; i++) CHECK(!pthread_join(workers[i].thread, NULL));
	printf("rate %f\n", count * BATCH * ROUNDS / (seconds() - began));
	for (int i = 0; i < count; i++) CHECK(all_bytes(workers[i].queues.mr->addr + PAGE / 2, 8, 0x5a));
}
