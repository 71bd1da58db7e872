/*
 * Makes many objects of one kind, uses each, and prints the seconds and bytes that one took.
 *
 *     scale qps|mrs|processes COUNT
 *     scale incast COUNT serve|ADDRESS
 */
#include "../../../cli/tests/programs/c/common.h"
#include <pthread.h>

enum { MAX_PROCESSES = 128, MESSAGE = 1 << 20, MESSAGES = 200, IN_FLIGHT = 8 };

static void report(double time, double bytes, int objects) { printf("seconds %.12f\nbytes %f\n", time / objects, bytes / objects); }

/* With the depths that perftest asks for. */
static struct ibv_qp *usual_qp(void)
{
	struct ibv_qp_init_attr spec = qp_spec(IBV_QPT_RC);
	spec.cap = (struct ibv_qp_cap){ 128, 512, 1, 1, 0 };
	return MADE(ibv_create_qp(pd, &spec));
}

static void send_word(struct ibv_qp *qp, struct ibv_sge word) { post(qp, request(IBV_WR_SEND, &word, 1, (struct end){0})); }

/* A message crosses between two new QPs. */
static void converse(struct ibv_sge word)
{
	struct ibv_qp *a = usual_qp(), *b = usual_qp();
	connect_both(a, b);
	post_receive(a, 0, &word, 1), post_receive(b, 0, &word, 1);
	send_word(a, word), send_word(b, word);
	for (int i = 0; i < 4; i++) GOOD(next_on(cq));
}

static void qps(int count)
{
	open_device();
	struct ibv_sge word = entry(region(PAGE, ALL), 0, 8);
	converse(word);
	double bytes = own_bytes(), start = seconds();
	for (int i = 0; i < count; i += 2) converse(word);
	report(seconds() - start, own_bytes() - bytes, count);
}

static void mrs(int count)
{
	open_device();
	struct ibv_qp *a = usual_qp(), *b = usual_qp();
	connect_both(a, b);
	struct ibv_sge word = entry(region(PAGE, ALL), 0, 8);
	char *memory = memset(pages(count * 64), 0, count * 64);
	double bytes = own_bytes(), start = seconds();
	for (int i = 0; i < count; i++)
		GOOD(run(a, request(IBV_WR_RDMA_WRITE, &word, 1, end_of(b, MADE(ibv_reg_mr(pd, memory + i * 64, 64, ALL))))));
	report(seconds() - start, own_bytes() - bytes, count);
}

static void await_children(void)
{
	for (int status; wait(&status) > 0;) EQUAL(status, 0);
}

/* Every process exchanges a message with every other. The figures are for one pair. */
static void processes(int count)
{
	struct {
		pthread_barrier_t barrier;
		struct end ends[MAX_PROCESSES][MAX_PROCESSES];
		_Atomic long bytes;
	} *all = mmap(NULL, sizeof *all, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_barrierattr_t shared;
	CHECK(count <= MAX_PROCESSES && all != MAP_FAILED && !pthread_barrierattr_init(&shared));
	CHECK(!pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED) && !pthread_barrier_init(&all->barrier, &shared, count));
	int rank = count - 1;
	while (rank && MADE(fork() + 1) > 1) rank--;
	open_device();
	struct ibv_sge word = entry(region(PAGE, ALL), 0, 8);
	struct ibv_qp *to[MAX_PROCESSES];
	memset(all->ends[rank], 0, sizeof *all->ends);
	for (int peer = 0; peer < count; peer++) CHECK(!((volatile struct end *)all->ends[peer])[rank].qp);
	pthread_barrier_wait(&all->barrier);

	double bytes = own_bytes(), start = seconds();
	for (int peer = 0; peer < count; peer++)
		if (peer != rank) all->ends[rank][peer] = end_of(to[peer] = usual_qp(), NULL);
	pthread_barrier_wait(&all->barrier);
	for (int peer = 0; peer < count; peer++) {
		if (peer == rank) continue;
		EQUAL(try_connect(to[peer], all->ends[peer][rank]), 0);
		post_receive(to[peer], 0, &word, 1);
	}
	pthread_barrier_wait(&all->barrier);
	for (int peer = 0; peer < count; peer++)
		if (peer != rank) send_word(to[peer], word);
	for (int i = 0; i < 2 * (count - 1); i++) GOOD(next_on(cq));
	all->bytes += own_bytes() - (long)bytes;
	pthread_barrier_wait(&all->barrier);
	if (rank) exit(0);
	report(seconds() - start, all->bytes, count * (count - 1) / 2);
	await_children();
}

/* Senders, each a process, WRITE to one receiver at once. A QP that fails ends the program. */
static void incast(int count, const char *role)
{
	find_peer(role);
	if (serving) {
		open_device();
		struct ibv_mr *mr = region(MESSAGE, ALL);
		for (int i = 0; i < count; i++) connect_across(usual_qp(), mr);
		return meet();
	}
	int connected[2], go[2];
	CHECK(!pipe(connected) && !pipe(go));
	for (int i = 0; i < count; i++) {
		if (MADE(fork() + 1) > 1) {
			EQUAL(read(connected[0], &(char){0}, 1), 1);
			continue;
		}
		open_device();
		struct ibv_sge message = entry(region(MESSAGE, ALL), 0, MESSAGE);
		struct ibv_qp *qp = usual_qp();
		struct end receiver = connect_across(qp, NULL);
		CHECK(write(connected[1], "", 1) == 1 && !close(go[1]) && !read(go[0], &(char){0}, 1));
		for (int sent = 0; sent < MESSAGES + IN_FLIGHT; sent++) {
			if (sent >= IN_FLIGHT) GOOD(next_on(cq));
			if (sent < MESSAGES) post(qp, request(IBV_WR_RDMA_WRITE, &message, 1, receiver));
		}
		exit(0);
	}
	double start = seconds();
	close(go[1]);
	await_children();
	printf("seconds %f\n", (seconds() - start) / count);
	meet();
}

int main(int argc, char **argv)
{
	CHECK(argc > 2);
	int count = atoi(argv[2]);
	if (!strcmp(argv[1], "qps")) qps(count);
	else if (!strcmp(argv[1], "mrs")) mrs(count);
	else if (!strcmp(argv[1], "processes")) processes(count);
	else incast(count, argv[3]);
}
