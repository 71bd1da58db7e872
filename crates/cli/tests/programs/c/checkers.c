/* Programs for sanitizers and valgrind: correct ones, whose threads are ordered by the device alone,
 * and ones with a bug of their own. */
#include "rds.h"
#include <pthread.h>
#include <rdma/rdma_cma.h>

enum { ROUNDS = 12, LENGTH = 3000, CM_PORT = 7174 };

static pthread_t start(void *(*body)(void *), void *argument)
{
	pthread_t thread;
	EQUAL(pthread_create(&thread, NULL, body, argument), 0);
	return thread;
}

static void join(pthread_t thread) { EQUAL(pthread_join(thread, NULL), 0); }

static struct ibv_mr *unwritten_region(void) { return MADE(ibv_reg_mr(pd, MADE(malloc(LENGTH)), LENGTH, ALL)); }

static void free_region(struct ibv_mr *mr)
{
	void *bytes = mr->addr;
	EQUAL(ibv_dereg_mr(mr), 0);
	free(bytes);
}

/* Allocated by the thread that posts, and freed by the one that polls. */
struct work { struct ibv_mr *mr; char mark; };

static uint64_t new_work(char mark)
{
	struct work *work = MADE(malloc(sizeof *work));
	*work = (struct work){ unwritten_region(), mark };
	return (uintptr_t)work;
}

static void *complete_work(void *queue)
{
	struct ibv_cq *woken = queue;
	struct ibv_wc wc;
	void *unused;
	for (int left = 2 * ROUNDS; left;) {
		EQUAL(ibv_get_cq_event(woken->channel, &woken, &unused), 0);
		ibv_ack_cq_events(woken, 1);
		EQUAL(ibv_req_notify_cq(woken, 0), 0);
		for (; ibv_poll_cq(woken, 1, &wc) == 1; left--) {
			struct work *work = (void *)GOOD(wc).wr_id;
			EQUAL(*(char *)work->mr->addr, work->mark);
			free_region(work->mr), free(work);
		}
	}
	return NULL;
}

/* All of each message but its first byte has never been written, like the padding of a structure. */
static void send_between_threads(void)
{
	struct ibv_comp_channel *events = MADE(ibv_create_comp_channel(context));
	struct ibv_qp_init_attr spec = qp_spec(IBV_QPT_RC);
	spec.send_cq = spec.recv_cq = MADE(ibv_create_cq(context, 2 * ROUNDS, NULL, events, 0));
	struct ibv_qp *qp = MADE(ibv_create_qp(pd, &spec));
	EQUAL(ibv_req_notify_cq(qp->send_cq, 0), 0);
	pthread_t completer = start(complete_work, qp->send_cq);
	connect_across(qp, NULL);
	for (int round = 0; round < ROUNDS; round++) {
		struct work *in = (void *)new_work(round), *out = (void *)new_work(round);
		struct ibv_sge into = entry(in->mr, 0, LENGTH), from = entry(out->mr, 0, round % 2 ? 40 : LENGTH);
		struct ibv_send_wr wr = request(IBV_WR_SEND, &from, 1, (struct end){ 0 });
		post_receive(qp, (uintptr_t)in, &into, 1);
		*(char *)out->mr->addr = round;
		wr.wr_id = (uintptr_t)out;
		wr.send_flags |= round % 2 ? IBV_SEND_INLINE : 0;
		post(qp, wr);
	}
	join(completer);
	meet();
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(spec.send_cq) && !ibv_destroy_comp_channel(events));
}

/* The server makes no call meanwhile, and hears over TCP that its memory has been written. */
static void access_a_sleeping_peer(void)
{
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	struct ibv_mr *mr = unwritten_region();
	struct end peer = connect_across(qp, mr);
	for (int part = 0; part < ROUNDS; part++, peer.address += 200) {
		char *bytes = (char *)mr->addr + part * 200;
		struct ibv_sge list = entry(mr, part * 200, 200), word = entry(mr, LENGTH - 8, 8);
		if (!serving) {
			memset(bytes, part, 200);
			GOOD(run(qp, request(IBV_WR_RDMA_WRITE, &list, 1, peer)));
			GOOD(run(qp, request(IBV_WR_RDMA_READ, &list, 1, peer)));
			GOOD(run(qp, request(IBV_WR_ATOMIC_FETCH_AND_ADD, &word, 1, peer)));
		}
		meet();
		CHECK(bytes[0] == part + serving && all_bytes(bytes + 1, 199, part));
		memset(bytes, 0, 200);
	}
	meet();
	/* As in rdma_disconnect, only the member that the mask names is set. */
	struct ibv_qp_attr *only_state = MADE(malloc(sizeof *only_state));
	only_state->qp_state = IBV_QPS_ERR;
	CHECK(!ibv_modify_qp(qp, only_state, IBV_QP_STATE) && !ibv_destroy_qp(qp));
	free(only_state), free_region(mr);
}

static void *make_and_destroy(void *unused)
{
	for (int round = 0; round < 4; round++) {
		struct ibv_device **list = MADE(ibv_get_device_list(NULL));
		struct ibv_context *own = MADE(ibv_open_device(list[0]));
		struct ibv_comp_channel *events = MADE(ibv_create_comp_channel(own));
		struct ibv_mr *mr = region(PAGE, ALL);
		CHECK(!munmap(mr->addr, PAGE) && !ibv_dereg_mr(mr) && !ibv_destroy_qp(new_qp(IBV_QPT_UD)));
		CHECK(!close(dup(events->fd)) && !ibv_destroy_comp_channel(events) && !ibv_close_device(own));
		ibv_free_device_list(list);
		CHECK(entries("/sys/class/infiniband") == 3 && !close(unbound()));
		EQUAL(close(open("/dev/infiniband/rdma_cm", O_RDWR)), 0);
	}
	return unused;
}

/* Takes a connection from its first event to its last. The main thread has left it a number. */
static void *follow_events(void *channel)
{
	struct rdma_conn_param param = { .retry_count = 7, .rnr_retry_count = 7 };
	struct ibv_qp_init_attr spec = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } };
	for (struct rdma_cm_event *event;;) {
		EQUAL(rdma_get_cm_event(channel, &event), 0);
		struct rdma_cm_id *id = event->id;
		enum rdma_cm_event_type type = event->event;
		CHECK(!rdma_ack_cm_event(event) && ++*(int *)id->context > 1);
		switch (type) {
		case RDMA_CM_EVENT_ADDR_RESOLVED: EQUAL(rdma_resolve_route(id, 20000), 0); break;
		case RDMA_CM_EVENT_ROUTE_RESOLVED: CHECK(!rdma_create_qp(id, NULL, &spec) && !rdma_connect(id, &param)); break;
		case RDMA_CM_EVENT_CONNECT_REQUEST: CHECK(!rdma_create_qp(id, NULL, &spec) && !rdma_accept(id, &param)); break;
		case RDMA_CM_EVENT_ESTABLISHED: CHECK(!serving || !rdma_disconnect(id)); break;
		default: EQUAL(type, RDMA_CM_EVENT_DISCONNECTED); return rdma_disconnect(id), rdma_destroy_qp(id), id;
		}
	}
}

static void connect_through_librdmacm(void)
{
	struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
	struct sockaddr_in at = address(serving ? "0.0.0.0" : peer_address, CM_PORT);
	struct rdma_cm_id *id, *ended;
	int number;
	EQUAL(rdma_create_id(channel, &id, &number, RDMA_PS_TCP), 0);
	pthread_t follower = start(follow_events, channel);
	number = 1;
	CHECK(!serving || (!rdma_bind_addr(id, (void *)&at) && !rdma_listen(id, 1)));
	meet();
	CHECK(serving || !rdma_resolve_addr(id, NULL, (void *)&at, 20000));
	EQUAL(pthread_join(follower, (void **)&ended), 0);
	meet();
	CHECK(!rdma_destroy_id(ended) && (!serving || !rdma_destroy_id(id)));
	rdma_destroy_event_channel(channel);
}

static void *free_what_is_sent(void *fd)
{
	int *number;
	EQUAL(read(*(int *)fd, &number, sizeof number), sizeof number);
	EQUAL(*number, 7);
	return free(number), NULL;
}

static void use_rds(void)
{
	struct sockaddr_in own, peer;
	int fd = meet_on(RDS_TRANS_IB, &own, &peer);
	pthread_t receiver = start(free_what_is_sent, &fd);
	int *number = MADE(malloc(sizeof *number));
	*number = 7;
	EQUAL(send_to(fd, &number, sizeof number, 0, own), sizeof number);
	join(receiver);

	char *source = memset(MADE(malloc(LENGTH)), 's', LENGTH), *sink = MADE(malloc(LENGTH));
	rds_rdma_cookie_t cookie;
	struct rds_get_mr_args offer = { { (uintptr_t)source, LENGTH }, (uintptr_t)&cookie, 0 };
	EQUAL(setsockopt(fd, SOL_RDS, RDS_GET_MR, &offer, sizeof offer), 0);
	swap(&cookie, sizeof cookie);
	struct rds_iovec vector = { (uintptr_t)sink, LENGTH };
	struct rds_rdma_args fetch = { cookie, { 0, LENGTH }, (uintptr_t)&vector, 1, RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT, 1 };
	CHECK(!SEND_WITH(fd, peer, "", CONTROL(RDS_CMSG_RDMA_ARGS, fetch)) && !status_of(fd, 1) && all_bytes(sink, LENGTH, 's'));
	meet();
	close(fd), free(source), free(sink);
}

static void correct(void)
{
	pthread_t bystander = start(make_and_destroy, NULL);
	send_between_threads();
	make_and_destroy(NULL);
	join(bystander);
	access_a_sleeping_peer();
	connect_through_librdmacm();
	use_rds();
	CHECK(!ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
}

/* What the program still has a pointer to at its end is no leak. */
static void left_open(void)
{
	static struct ibv_qp *volatile qp;
	static struct ibv_mr *volatile mr;
	qp = new_qp(IBV_QPT_RC), mr = unwritten_region();
	EQUAL(try_connect(qp, end_of(qp, NULL)), 0);
	struct ibv_sge word = entry(mr, 8, 8);
	GOOD(run(qp, request(IBV_WR_RDMA_WRITE, &word, 1, end_of(qp, mr))));

	static struct rdma_cm_id *id;
	static struct ibv_xrcd *volatile xrcd;
	struct sockaddr_in any = address("0.0.0.0", 0);
	CHECK(!rdma_create_id(MADE(rdma_create_event_channel()), &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (void *)&any));
	xrcd = ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){ IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT });
	CHECK(xrcd && unbound() >= 0 && open("/dev/infiniband/umad0", O_RDWR) >= 0);
}

static volatile int shared;

static void *tell_through_pipe(void *fd) { return shared = 1, (void *)write(*(int *)fd, "x", 1); }

/* ThreadSanitizer must see the calls that pass through our hooks. */
static void ordered_by_a_pipe(void)
{
	int fds[2];
	EQUAL(pipe(fds), 0);
	pthread_t teller = start(tell_through_pipe, &fds[1]);
	CHECK(read(fds[0], &(char){ 0 }, 1) == 1 && shared == 1);
	join(teller);
}

/* Bugs. */

static volatile size_t too_many = 12;

static void read_overflow(void)
{
	char *block = MADE(malloc(8));
	EQUAL(read(open("/dev/zero", O_RDONLY), block, too_many), 12);
	free(block);
}

static void inline_overflow(void)
{
	static struct ibv_qp *volatile qp;
	qp = new_qp(IBV_QPT_RC);
	EQUAL(try_connect(qp, end_of(qp, NULL)), 0);
	struct ibv_sge list = { (uintptr_t)MADE(calloc(1, 8)), 40, 0 };
	struct ibv_send_wr wr = request(IBV_WR_SEND, &list, 1, (struct end){ 0 });
	wr.send_flags |= IBV_SEND_INLINE;
	post(qp, wr);
	free((void *)list.addr);
}

static void use_after_destroy(void)
{
	struct ibv_qp *volatile qp = new_qp(IBV_QPT_RC);
	EQUAL(ibv_destroy_qp(qp), 0);
	shared = qp->qp_num;
}

/* There are several, since a pointer to the last may be left on the stack. */
static void leak(void) { for (int i = 0; i < 8; i++) region(PAGE, ALL); }

static void unwritten_bytes(void)
{
	struct ibv_mr *mr = unwritten_region();
	if (*(char *)mr->addr) puts("not zero");
	free_region(mr);
}

/* Neither thread gets a completion, so their calls do not order them. */
static void *count_between_calls(void *unused)
{
	struct ibv_wc wc;
	CHECK(!ibv_poll_cq(cq, 1, &wc) && ++shared && !ibv_poll_cq(cq, 1, &wc));
	return unused;
}

static void race(void)
{
	pthread_t other = start(count_between_calls, NULL);
	count_between_calls(NULL);
	join(other);
}

MAIN(CASE(correct), CASE(left_open), CASE(ordered_by_a_pipe), CASE(read_overflow), CASE(inline_overflow),
     CASE(use_after_destroy), CASE(leak), CASE(unwritten_bytes), CASE(race))
