/* Queues on different endpoints of one process. These cases need two cores. */
#include "common.h"
#include <pthread.h>
#include <stdatomic.h>

/* The device has a QP's endpoint in the upper half of its handle. */
static unsigned endpoint_of(struct ibv_qp *qp) { return qp->handle >> 16; }

static struct ibv_cq *new_cq(int entries, struct ibv_comp_channel *channel)
{
	return MADE(ibv_create_cq(context, entries, NULL, channel, 0));
}

static struct ibv_qp *qp_with(struct ibv_pd *domain, enum ibv_qp_type type, struct ibv_cq *send_cq, struct ibv_cq *recv_cq)
{
	struct ibv_qp_init_attr spec = { .send_cq = send_cq, .recv_cq = recv_cq, .qp_type = type, .cap = { 4, 64, 1, 1, 0 } };
	return MADE(ibv_create_qp(domain, &spec));
}

static struct ibv_qp *qp_on(struct ibv_cq *queue) { return qp_with(pd, IBV_QPT_RC, queue, queue); }

/* Two QPs with a CQ each, on two endpoints. */
static void make_apart(struct ibv_qp *qps[2], enum ibv_qp_type type, struct ibv_cq *second_cq)
{
	qps[0] = qp_with(pd, type, cq, cq);
	qps[1] = qp_with(pd, type, second_cq, second_cq);
	if (endpoint_of(qps[0]) == endpoint_of(qps[1])) FAIL("there is one endpoint; does this test have two cores?\n");
}

static bool is_empty(struct ibv_cq *queue) { return ibv_poll_cq(queue, 1, &(struct ibv_wc){0}) == 0; }

static void take_event(struct ibv_comp_channel *channel, struct ibv_cq *expected)
{
	struct ibv_cq *fired;
	EQUAL(ibv_get_cq_event(channel, &fired, &(void *){0}), 0);
	CHECK(fired == expected);
	ibv_ack_cq_events(fired, 1);
}

static void new_queues_get_a_new_endpoint_unless_their_thread_domain_has_one(void)
{
	struct ibv_qp *qps[2];
	make_apart(qps, IBV_QPT_RC, new_cq(8, NULL));
	EQUAL(endpoint_of(qp_with(pd, IBV_QPT_RC, new_cq(8, NULL), qps[1]->send_cq)), endpoint_of(qps[1]));

	struct ibv_td *td = MADE(ibv_alloc_td(context, &(struct ibv_td_init_attr){0}));
	struct ibv_pd *domain = MADE(ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){ .pd = pd, .td = td }));
	unsigned endpoints[4];
	for (size_t i = 0; i < COUNT(endpoints); i++) {
		struct ibv_cq *own = new_cq(8, NULL);
		endpoints[i] = endpoint_of(qp_with(domain, IBV_QPT_RC, own, own));
		EQUAL(endpoints[i], endpoints[0]);
	}
}

static void a_qp_completes_to_cqs_of_two_endpoints(void)
{
	struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
	struct ibv_cq *far = new_cq(64, channel);
	struct ibv_qp *qps[2];
	make_apart(qps, IBV_QPT_RC, far);

	/* An SRQ decides where its QPs are, so this QP's send CQ is on another endpoint too. */
	struct ibv_srq *srq = MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 64, 1 } }));
	struct ibv_qp_init_attr spec = { .send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_RC, .cap = { 4, 0, 1 } };
	MADE(ibv_create_qp(pd, &spec));
	spec.send_cq = spec.recv_cq = far;
	struct ibv_qp *spanning = MADE(ibv_create_qp(pd, &spec));
	EQUAL(endpoint_of(spanning), endpoint_of(qps[0]));
	connect_both(spanning, qps[0]);

	/* Each poll must free the send queue, which holds four requests. */
	for (uint64_t id = 0; id < 1000; id++) {
		struct ibv_send_wr send = empty_send();
		send.wr_id = id;
		post_receive(qps[0], id, NULL, 0);
		EQUAL(GOOD(run(spanning, send)).wr_id, id);
		EQUAL(GOOD(next_on(cq)).wr_id, id);
	}

	for (uint64_t id = 0; id < 100; id++) {
		post_receive(spanning, id, NULL, 0);
		EQUAL(ibv_req_notify_cq(far, 0), 0);
		post(qps[0], empty_send());
		take_event(channel, far);
		struct ibv_wc wc = GOOD(next_on(far));
		CHECK(wc.wr_id == id && wc.qp_num == spanning->qp_num);
		GOOD(next_on(cq));
	}

	/* The sender's completion shows that the receiver's is there. That goes with its QP. */
	post_receive(spanning, 0, NULL, 0);
	GOOD(run(qps[0], empty_send()));
	EQUAL(ibv_destroy_qp(spanning), 0);
	CHECK(is_empty(far));
}

static void a_cq_that_overflows_stops_the_qps_of_other_endpoints(void)
{
	struct ibv_cq *small = new_cq(1, NULL);
	struct ibv_qp *qps[2];
	make_apart(qps, IBV_QPT_RC, small);
	struct ibv_qp *spanning = qp_with(pd, IBV_QPT_RC, cq, small);
	EQUAL(endpoint_of(spanning), endpoint_of(qps[0]));
	connect_both(spanning, qps[0]);
	for (int i = 0; i <= small->cqe; i++) {
		post_receive(spanning, i, NULL, 0);
		post(qps[0], empty_send());
	}
	EXPECT_EVENT(IBV_EVENT_CQ_ERR, cq, small);
	EXPECT_EVENT(IBV_EVENT_QP_FATAL, qp, spanning);
	EQUAL(state_of(spanning), IBV_QPS_ERR);
}

static void a_queue_keeps_its_arming_and_its_receives_when_it_moves(void)
{
	struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
	struct ibv_cq *armed = new_cq(8, channel);
	struct ibv_srq *srq = MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 8, 1 } }));
	EQUAL(ibv_req_notify_cq(armed, 0), 0);
	EQUAL(ibv_post_srq_recv(srq, &(struct ibv_recv_wr){ .wr_id = 7 }, &(struct ibv_recv_wr *){0}), 0);

	struct ibv_qp *sender = qp_on(cq);
	struct ibv_qp_init_attr spec = { .send_cq = armed, .recv_cq = armed, .srq = srq, .qp_type = IBV_QPT_RC };
	struct ibv_qp *receiver = MADE(ibv_create_qp(pd, &spec));
	CHECK(endpoint_of(receiver) != endpoint_of(sender));
	connect_both(sender, receiver);
	post(sender, empty_send());
	take_event(channel, armed);
	EQUAL(GOOD(next_on(armed)).wr_id, 7);
	EQUAL(ibv_destroy_srq(srq), EBUSY);
	EQUAL(ibv_destroy_cq(armed), EBUSY);
	CHECK(!ibv_destroy_qp(receiver) && !ibv_destroy_srq(srq) && !ibv_destroy_cq(armed));
}

static atomic_bool is_done;

static void *poll_in_vain(void *queue)
{
	while (!is_done) CHECK(is_empty(queue));
	return NULL;
}

static void a_cq_can_be_polled_while_it_moves(void)
{
	struct ibv_qp *qps[2];
	struct ibv_cq *moving = new_cq(8, NULL);
	pthread_t poller;
	make_apart(qps, IBV_QPT_RC, new_cq(8, NULL));
	EQUAL(pthread_create(&poller, NULL, poll_in_vain, moving), 0);
	for (int round = 0; round < 2000; round++) {
		struct ibv_qp *qp = qp_with(pd, IBV_QPT_RC, qps[round % 2]->send_cq, moving);
		EQUAL(endpoint_of(qp), endpoint_of(qps[round % 2]));
		EQUAL(ibv_destroy_qp(qp), 0);
	}
	is_done = true;
	EQUAL(pthread_join(poller, NULL), 0);
}

static enum ibv_wc_status write_with(struct ibv_qp *qp, struct ibv_mr *from, struct ibv_mr *to, uint32_t key)
{
	struct ibv_sge word = entry(from, 0, 8);
	return run(qp, request(IBV_WR_RDMA_WRITE, &word, 1, (struct end){ .address = (uintptr_t)to->addr, .key = key })).status;
}

/* A new connection to a QP that shares the endpoint of `beside`. Returns the requester. */
static struct ibv_qp *connection_to(struct ibv_qp *beside)
{
	struct ibv_qp *requester = qp_on(cq);
	connect_both(requester, qp_on(beside->send_cq));
	return requester;
}

static void keys_and_windows_change_for_every_endpoint(void)
{
	struct ibv_mr *from = region(PAGE, 0), *to = region(PAGE, ALL | IBV_ACCESS_MW_BIND);
	struct ibv_qp *qps[2];
	make_apart(qps, IBV_QPT_RC, new_cq(64, NULL));
	connect_both(qps[0], qps[1]);

	/* The window is bound on the first endpoint, and used on the second. */
	struct ibv_mw *window = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = { .send_flags = IBV_SEND_SIGNALED, .bind_info = { to, (uintptr_t)to->addr, PAGE, IBV_ACCESS_REMOTE_WRITE } };
	EQUAL(ibv_bind_mw(qps[0], window, &bind), 0);
	GOOD(next_on(cq));
	uint32_t bound = window->rkey;
	for (int i = 0; i < 3; i++) EQUAL(write_with(qps[0], from, to, bound), IBV_WC_SUCCESS);
	bind.bind_info.length = 0;
	EQUAL(ibv_bind_mw(qps[0], window, &bind), 0);
	GOOD(next_on(cq));
	EQUAL(write_with(qps[0], from, to, bound), IBV_WC_REM_ACCESS_ERR);

	for (int i = 0; i < 2; i++) EQUAL(write_with(connection_to(qps[i]), from, to, to->rkey), IBV_WC_SUCCESS);
	EQUAL(ibv_rereg_mr(to, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE), 0);
	for (int i = 0; i < 2; i++) EQUAL(write_with(connection_to(qps[i]), from, to, to->rkey), IBV_WC_REM_ACCESS_ERR);

	struct ibv_mr *gone = region(PAGE, ALL), was = *gone;
	for (int i = 0; i < 2; i++) EQUAL(write_with(connection_to(qps[i]), from, gone, gone->rkey), IBV_WC_SUCCESS);
	EQUAL(ibv_dereg_mr(gone), 0);
	for (int i = 0; i < 2; i++) EQUAL(write_with(connection_to(qps[i]), from, &was, was.rkey), IBV_WC_REM_ACCESS_ERR);
}

enum { SHARE = 16 * PAGE };
struct writer { struct ibv_qp *qp; struct ibv_mr *own; struct end to; atomic_int rounds; };

/* Writes a pattern into its share of the region, and reads that back. */
static void *write_and_read(void *argument)
{
	struct writer *writer = argument;
	struct ibv_sge out = entry(writer->own, 0, SHARE), in = entry(writer->own, SHARE, SHARE);
	for (; !is_done; writer->rounds++) {
		unsigned char value = 1 + writer->rounds % 255;
		memset(writer->own->addr, value, SHARE);
		GOOD(run(writer->qp, request(IBV_WR_RDMA_WRITE, &out, 1, writer->to)));
		GOOD(run(writer->qp, request(IBV_WR_RDMA_READ, &in, 1, writer->to)));
		CHECK(all_bytes((char *)writer->own->addr + SHARE, SHARE, value));
	}
	return NULL;
}

static void await_rounds(struct writer writers[2], int more)
{
	for (int i = 0; i < 2; i++)
		for (int until = writers[i].rounds + more; writers[i].rounds < until;) sched_yield();
}

static void threads_share_a_region_whose_pages_are_released(void)
{
	struct ibv_qp *qps[2];
	make_apart(qps, IBV_QPT_RC, new_cq(64, NULL));
	for (int i = 0; i < 2; i++) connect_both(qps[i], qp_on(qps[i]->send_cq));
	for (int round = 0; round < 10; round++) {
		struct ibv_mr *shared = region(2 * SHARE, ALL);
		struct writer writers[2];
		pthread_t threads[2];
		is_done = false;
		for (int i = 0; i < 2; i++) {
			writers[i] = (struct writer){ qps[i], region(2 * SHARE, ALL), { .address = (uintptr_t)shared->addr + i * SHARE, .key = shared->rkey }, 0 };
			EQUAL(pthread_create(&threads[i], NULL, write_and_read, &writers[i]), 0);
		}
		/* In the first round, an endpoint may meet the region only after its pages have gone. */
		await_rounds(writers, round);
		CHECK(mmap(shared->addr, 2 * SHARE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == shared->addr);
		await_rounds(writers, 5);
		is_done = true;
		for (int i = 0; i < 2; i++) EQUAL(pthread_join(threads[i], NULL), 0);
		CHECK(all_bytes(shared->addr, 2 * SHARE, 0));
		EQUAL(ibv_dereg_mr(shared), 0);
	}
}

static void multicast_reaches_every_endpoint(void)
{
	struct end group = { .gid.raw = { 0xff, 0x0e, [15] = 1 } };
	struct ibv_mr *mr = region(PAGE, ALL);
	struct ibv_qp *qps[2];
	make_apart(qps, IBV_QPT_UD, new_cq(8, NULL));
	for (int i = 0; i < 2; i++) {
		struct ibv_sge room = entry(mr, 64 * i, 64);
		EQUAL(try_connect(qps[i], end_of(qps[i], NULL)), 0);
		EQUAL(ibv_attach_mcast(qps[i], &group.gid, 0), 0);
		for (int id = 0; id < 2; id++) post_receive(qps[i], id, &room, 1);
	}
	struct ibv_ah_attr way = way_to(group);
	struct ibv_send_wr send = empty_send();
	send.send_flags = 0;
	send.wr.ud = (typeof(send.wr.ud)){ MADE(ibv_create_ah(pd, &way)), 0xffffff, QKEY };
	post(qps[1], send);
	for (int i = 0; i < 2; i++) EQUAL(GOOD(next_on(qps[i]->recv_cq)).wr_id, 0);

	/* One endpoint's leaving does not end the other's membership. */
	EQUAL(ibv_detach_mcast(qps[0], &group.gid, 0), 0);
	post(qps[0], send);
	EQUAL(GOOD(next_on(qps[1]->recv_cq)).wr_id, 1);
	CHECK(is_empty(cq));
}

/* Four connections, one between each endpoint here and each there. */
static void connect_all(struct ibv_qp *qps[4], struct end peers[4], struct ibv_mr *mr)
{
	struct ibv_qp *first[2];
	make_apart(first, IBV_QPT_RC, new_cq(64, NULL));
	for (int i = 0; i < 4; i++) {
		qps[i] = qp_on(first[serving ? i % 2 : i / 2]->send_cq);
		peers[i] = connect_across(qps[i], mr);
	}
}

/* The server only waits at the side channel, so its progress thread serves both its endpoints. */
static void all_to_all(void)
{
	struct ibv_mr *mr = region(PAGE, ALL);
	struct ibv_sge result = entry(mr, 8, 8);
	struct ibv_qp *qps[4];
	struct end peers[4];
	connect_all(qps, peers, mr);
	for (uint64_t count = 0; count < 4000 && !serving; count++) {
		GOOD(run(qps[count % 4], request(IBV_WR_ATOMIC_FETCH_AND_ADD, &result, 1, peers[count % 4])));
		EQUAL(((uint64_t *)mr->addr)[1], count);
	}
	meet();
	EQUAL(*(uint64_t *)mr->addr, serving ? 4000 : 0);
}

static void killed_peer(void)
{
	struct ibv_qp *qps[4];
	struct end peers[4];
	connect_all(qps, peers, NULL);
	/* With no receive posted, these wait for as long as the peer lives. */
	for (int i = 0; i < 4 && !serving; i++) post(qps[i], empty_send());
	meet();
	if (serving) raise(SIGKILL);
	for (int i = 0; i < 4; i++) EQUAL(next_on(qps[i]->send_cq).status, IBV_WC_RETRY_EXC_ERR);
	exit(puts("passed") < 0);
}

MAIN(CASE(new_queues_get_a_new_endpoint_unless_their_thread_domain_has_one), CASE(a_qp_completes_to_cqs_of_two_endpoints),
     CASE(a_cq_that_overflows_stops_the_qps_of_other_endpoints), CASE(a_queue_keeps_its_arming_and_its_receives_when_it_moves),
     CASE(a_cq_can_be_polled_while_it_moves), CASE(keys_and_windows_change_for_every_endpoint),
     CASE(threads_share_a_region_whose_pages_are_released), CASE(multicast_reaches_every_endpoint), CASE(all_to_all),
     CASE(killed_peer))
