/* What keeps one program's memory and connections from the others. */
#include "cm.h"

static void listens_on_every_address(void)
{
	listen_on("0.0.0.0", CM_PORT);
	int datagrams = socket(AF_RDS, SOCK_SEQPACKET, 0);
	CHECK(!bind(datagrams, address("127.0.0.1", 4000), sizeof(struct sockaddr_in)));
	puts("ready");
	pause();
}

/* Frees each key and QP number before it asks for the next. */
static void prints_its_numbers(void)
{
	char *memory = pages(PAGE);
	for (int i = 0; i < 250; i++) {
		struct ibv_mr *mr = MADE(ibv_reg_mr(pd, memory, PAGE, ALL));
		struct ibv_qp *qp = new_qp(IBV_QPT_RC);
		printf("%u %u\n", mr->rkey, qp->qp_num);
		CHECK(!ibv_dereg_mr(mr) && !ibv_destroy_qp(qp));
	}
}

/* Connects to the IPv4 address in PEER, and prints the immediate data of its first message. */
static void takes_one_message(void)
{
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	struct end peer = end_of(qp, NULL);
	CHECK(inet_pton(AF_INET, getenv("PEER"), &peer.gid.raw[12]));
	EQUAL(try_connect(qp, peer), 0);
	post_receive(qp, 0, NULL, 0);
	printf("%u ready\n", qp->qp_num);
	printf("got %u\n", ntohl(GOOD(next_on(cq)).imm_data));
	pause();
}

/* Forks a process that opens the device anew, and points the side channel at it. */
static pid_t neighbour(void (*body)(void))
{
	int sockets[2];
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
	pid_t child = fork();
	side_channel = sockets[!child];
	close(sockets[!!child]);
	if (child) return child;
	alarm(90);
	open_device();
	body();
	exit(0);
}

static void serves_a_page(void)
{
	connect_across(new_qp(IBV_QPT_RC), region(PAGE, ALL));
	meet();
}

/* Knows the number, the PSN and the key of a connection that is not its own. */
static void intrudes(void)
{
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	struct end victim = {0};
	swap(&victim, sizeof victim);
	struct ibv_qp_attr attributes = attributes_for(victim);
	attributes.timeout = 12;
	EQUAL(bring_up(qp, attributes, IBV_QPS_RTS), 0);
	struct ibv_sge ones = entry(region(PAGE, ALL), 0, 8);
	memset((void *)ones.addr, 1, 8);
	EQUAL(run(qp, request(IBV_WR_RDMA_WRITE, &ones, 1, victim)).status, IBV_WC_RETRY_EXC_ERR);
}

/* Overwrites its channels as a wild pointer would, and then stays alive and silent. Each line looks
 * like a frame of the ring's first lap, and one in 64 has a length that no frame has. */
static void scribbles(void)
{
	serves_a_page();
	FILE *maps = MADE(fopen("/proc/self/maps", "r"));
	for (char line[512]; fgets(line, sizeof line, maps);) {
		uint64_t *at, *end;
		if (!strstr(line, "anyverbs-channel") || sscanf(line, "%p-%p", &at, &end) != 2) continue;
		for (; at < end; at++) {
			uint64_t head = 12 + 4 * (random() % 12), length = random() % (random() % 64 ? 2000 : 1 << 30);
			*at = (uintptr_t)at % 64 ? (uint64_t)(random() & 0x1f) | (uint64_t)random() << 16
						 : length << 32 | head << 24 | (uint64_t)(random() % 64) << 16 | 1023;
		}
	}
	raise(SIGSTOP);
}

/* Connects to an honest process, lets `trouble` happen, and finds that connection as it was. */
static void stays_whole(void (*trouble)(struct end own))
{
	struct ibv_mr *guarded = region(PAGE, ALL), *scratch = region(2 * PAGE, ALL);
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	neighbour(serves_a_page);
	int to_honest = side_channel;
	struct end honest = connect_across(qp, guarded);

	trouble(end_of(qp, guarded));

	struct ibv_sge out = entry(scratch, 0, PAGE), back = entry(scratch, PAGE, PAGE);
	memset(scratch->addr, 7, PAGE);
	GOOD(run(qp, request(IBV_WR_RDMA_WRITE, &out, 1, honest)));
	GOOD(run(qp, request(IBV_WR_RDMA_READ, &back, 1, honest)));
	CHECK(all_bytes(scratch->addr, 2 * PAGE, 7) && all_bytes(guarded->addr, PAGE, 0));
	side_channel = to_honest;
	meet();
}

static void intrusion(struct end own)
{
	int status, intruder = neighbour(intrudes);
	swap(&own, sizeof own);
	CHECK(waitpid(intruder, &status, 0) == intruder && status == 0);
}

static void garbage(struct end own __attribute__((unused)))
{
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	int status, vandal = neighbour(scribbles);
	connect_across(qp, NULL);
	GOOD(run(qp, request(IBV_WR_RDMA_READ, NULL, 0, (struct end){0})));
	meet();
	CHECK(waitpid(vandal, &status, WUNTRACED) == vandal && WIFSTOPPED(status));
	/* A peer that is merely stopped would be waited for. */
	enum ibv_wc_status ended = run(qp, empty_send()).status;
	kill(vandal, SIGKILL);
	EQUAL(ended, IBV_WC_RETRY_EXC_ERR);
}

static void a_connected_qp_ignores_other_processes(void) { stays_whole(intrusion); }
static void garbage_in_a_ring_breaks_only_its_writers_connections(void) { stays_whole(garbage); }

MAIN(CASE(listens_on_every_address), CASE(prints_its_numbers), CASE(takes_one_message),
     CASE(a_connected_qp_ignores_other_processes), CASE(garbage_in_a_ring_breaks_only_its_writers_connections))
