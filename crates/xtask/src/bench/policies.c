/*
 * Workloads for the policies that qperf does not show. The client prints the seconds of one operation.
 *
 *     policies WORKLOAD BYTES serve|ADDRESS
 */
#include "../../../cli/tests/programs/c/common.h"

#include <sys/epoll.h>

enum { DEPTH = 128, SIGNAL_EVERY = 16, LENGTH = 1 << 16, CONNECTIONS = 32 };

static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct end peer;
static struct ibv_sge payload;

static struct ibv_qp *qp_with_own_cq(void)
{
	cq = MADE(ibv_create_cq(context, DEPTH, NULL, NULL, 0));
	struct ibv_qp_init_attr spec = qp_spec(IBV_QPT_RC);
	spec.cap.max_send_wr = DEPTH;
	return MADE(ibv_create_qp(pd, &spec));
}

static void complete(void) { GOOD(next_on(qp->send_cq)); }

static void start(enum ibv_wr_opcode opcode, int flags)
{
	struct ibv_send_wr wr = request(opcode, &payload, 1, peer);
	wr.send_flags = flags;
	post(qp, wr);
}

/* Repeats a step of `operations` for half a second. */
static void measure(void (*step)(void), int operations)
{
	long steps = 0;
	double began = seconds();
	for (; steps % 16 || seconds() < began + 0.5; steps++) step();
	printf("seconds %.12f\n", (seconds() - began) / steps / operations);
}

static void read_once(void)
{
	start(IBV_WR_RDMA_READ, IBV_SEND_SIGNALED);
	complete();
}

/* One thread READs from a QP of its own process, whose CQ it never polls. */
static void own_read(void)
{
	if (serving) return;
	struct ibv_qp *responder = qp_with_own_cq();
	connect_both(qp = qp_with_own_cq(), responder);
	peer = end_of(responder, region(LENGTH, ALL));
	measure(read_once, 1);
}

static void write_some(void)
{
	for (int i = 1; i <= SIGNAL_EVERY; i++) start(IBV_WR_RDMA_WRITE, i == SIGNAL_EVERY ? IBV_SEND_SIGNALED : 0);
}

static void refill(void) { complete(), write_some(); }

/* A stream of WRITEs to a target that makes no call. */
static void stream(void)
{
	peer = connect_across(qp = qp_with_own_cq(), mr);
	if (serving) return;
	for (int i = 0; i < DEPTH / SIGNAL_EVERY; i++) write_some();
	measure(refill, SIGNAL_EVERY);
	for (int i = 0; i < DEPTH / SIGNAL_EVERY; i++) complete();
}

static void add_once(void)
{
	start(IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_SEND_SIGNALED);
	complete();
}

/* Atomics on a counter in a memfd, whose owner makes no call. */
static void atomics_in_a_file(void)
{
	int file = memfd_create("counter", 0);
	CHECK(!ftruncate(file, LENGTH));
	void *counter = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	peer = connect_across(qp = qp_with_own_cq(), MADE(ibv_reg_mr(pd, counter, LENGTH, ALL)));
	if (!serving) measure(add_once, 1);
}

static volatile uint64_t *mailbox;

/* WRITEs a number to the peer's mailbox, and waits for the completion. */
static void write_number(uint64_t number)
{
	*(uint64_t *)mr->addr = number;
	start(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED);
	complete();
}

static void call_and_watch(void)
{
	uint64_t call = *mailbox + 1;
	write_number(call);
	while (*mailbox != call) {}
}

/* Calls and their replies are WRITEs, for which each end watches its memory. The number 0 ends them. */
static void write_replies(void)
{
	struct ibv_mr *target = region(LENGTH, ALL);
	mailbox = target->addr;
	peer = connect_across(qp = qp_with_own_cq(), target);
	meet();
	if (!serving) return measure(call_and_watch, 2), write_number(0);
	for (uint64_t last = 0;; write_number(last)) {
		while (*mailbox == last) {}
		if (!(last = *mailbox)) return;
	}
}

static void call_and_read(void)
{
	meet();
	start(IBV_WR_SEND, IBV_SEND_SIGNALED);
	complete();
	meet();
	read_once();
}

/* The target polls for a SEND, and then waits on TCP while it is READ from. */
static void polling_stops(void)
{
	peer = connect_across(qp = qp_with_own_cq(), mr);
	if (!serving) return measure(call_and_read, 1), (void)shutdown(side_channel, SHUT_WR);
	for (char byte; recv(side_channel, &byte, 1, MSG_PEEK) == 1; meet()) {
		post_receive(qp, 0, &payload, 1);
		meet();
		complete();
	}
}

static void read_and_sleep(void)
{
	start(IBV_WR_RDMA_READ, IBV_SEND_SIGNALED);
	struct ibv_wc done;
	while (!ibv_poll_cq(cq, 1, &done)) {
		EQUAL(ibv_get_cq_event(cq->channel, &cq, &(void *){ 0 }), 0);
		ibv_ack_cq_events(cq, 1);
		EQUAL(ibv_req_notify_cq(cq, 0), 0);
	}
	GOOD(done);
}

/* READs whose completions are awaited on a completion channel. */
static void events(void)
{
	cq = MADE(ibv_create_cq(context, DEPTH, NULL, MADE(ibv_create_comp_channel(context)), 0));
	peer = connect_across(qp = new_qp(IBV_QPT_RC), mr);
	EQUAL(ibv_req_notify_cq(cq, 0), 0);
	if (!serving) measure(read_and_sleep, 1);
}

static int epoll;

/* Serves one event, or leaves once the client has gone. */
static void echo(void)
{
	static struct epoll_event ready[CONNECTIONS];
	static int next, count;
	struct ibv_wc done;
	if (next == count) next = 0, count = epoll_wait(epoll, ready, CONNECTIONS, -1);
	CHECK(count > 0);
	if (!(qp = ready[next++].data.ptr)) exit(0);
	EQUAL(ibv_get_cq_event(qp->recv_cq->channel, &cq, &(void *){ 0 }), 0);
	ibv_ack_cq_events(cq, 1);
	EQUAL(ibv_req_notify_cq(cq, 0), 0);
	while (ibv_poll_cq(cq, 1, &done) == 1) {
		if (done.status || done.opcode != IBV_WC_RECV) continue;
		/* The receive's id counts the connection's messages. */
		post_receive(qp, ++done.wr_id, &payload, 1);
		start(IBV_WR_SEND, done.wr_id % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED);
	}
}

/* Each end has an event loop, and each connection a CQ and a channel. One message goes to and fro on each. */
static void event_loop(void)
{
	struct ibv_qp *all[CONNECTIONS];
	epoll = epoll_create1(0);
	for (int i = 0; i < CONNECTIONS; i++) {
		cq = MADE(ibv_create_cq(context, DEPTH, NULL, MADE(ibv_create_comp_channel(context)), 0));
		connect_across(all[i] = new_qp(IBV_QPT_RC), mr);
		post_receive(all[i], 0, &payload, 1);
		EQUAL(ibv_req_notify_cq(cq, 0), 0);
		CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, cq->channel->fd, &(struct epoll_event){ EPOLLIN, { .ptr = all[i] } }));
	}
	meet();
	if (serving) CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, side_channel, &(struct epoll_event){ .events = EPOLLIN }));
	while (serving) echo();
	for (int i = 0; i < CONNECTIONS; i++) qp = all[i], start(IBV_WR_SEND, 0);
	measure(echo, 1);
}

int main(int argc, char **argv)
{
	CHECK(argc == 4);
	open_device();
	find_peer(argv[3]);
	payload = entry(mr = region(LENGTH, ALL), 0, atoi(argv[2]));
	if (!strcmp(argv[1], "own_read")) own_read();
	else if (!strcmp(argv[1], "stream")) stream();
	else if (!strcmp(argv[1], "polling_stops")) polling_stops();
	else if (!strcmp(argv[1], "atomics_in_a_file")) atomics_in_a_file();
	else if (!strcmp(argv[1], "write_replies")) write_replies();
	else if (!strcmp(argv[1], "events")) events();
	else if (!strcmp(argv[1], "event_loop")) event_loop();
	else FAIL("there is no workload %s\n", argv[1]);
	/* The server stays until the client has gone. */
	if (serving) EQUAL(recv(side_channel, &(char){0}, 1, 0), 0);
}
