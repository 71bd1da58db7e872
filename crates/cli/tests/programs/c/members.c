/* Members of a fabric that the tests run as two users, or whose servers or devices they make fail. */
#include "processes.h"

static void rds_server(void)
{
	int own = rds_socket(4000);
	puts("ready");
	rds_receive(own);
	printf("registration: %s\n", rds_register(own) ? "refused" : "accepted");
	rds_send(own, 4001);
}

static void rds_client(void)
{
	int own = rds_socket(4001);
	printf("registration: %s\n", rds_register(own) ? "refused" : "accepted");
	rds_send(own, 4000);
	rds_receive(own);
}

static void waits_for_both_servers_to_end(void)
{
	open_device();
	int own = rds_socket(0);
	puts("ready");
	EXPECT_EVENT(IBV_EVENT_DEVICE_FATAL, qp, NULL);
	EQUAL(recv(own, (char[8]){0}, 8, 0), -1);
}

static void has_failed_in_good_order(struct rdma_cm_id *id)
{
	context = id->verbs;
	EXPECT_EVENT(IBV_EVENT_DEVICE_FATAL, qp, NULL);
	struct ibv_wc flushed = next_on(cq);
	CHECK(flushed.status == IBV_WC_WR_FLUSH_ERR && flushed.wr_id == 9);
	EQUAL(state_of(id->qp), IBV_QPS_ERR);
	CHECK(!ibv_alloc_pd(context) && errno == EIO);
	/* The test ends this process only after the peer has noticed. */
	puts("failed");
	pause();
}

static struct rdma_cm_id *accept_one(void)
{
	listen_on("0.0.0.0", CM_PORT);
	puts("ready");
	struct rdma_cm_id *id = with_qp(EXPECT(CONNECT_REQUEST));
	post_receive(id->qp, 9, NULL, 0);
	EQUAL(rdma_accept(id, offer(NULL, 0)), 0);
	EXPECT(ESTABLISHED);
	puts("connected");
	return id;
}

static void its_thread_panics(void) { has_failed_in_good_order(accept_one()); }

static void a_verb_panics(void)
{
	struct rdma_cm_id *id = accept_one();
	EQUAL(ibv_resize_cq(cq, 2000), EIO);
	has_failed_in_good_order(id);
}

static void sees_its_peer_fail(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	EQUAL(rdma_resolve_addr(id, NULL, address(getenv("PEER"), CM_PORT), 20000), 0);
	EXPECT(ADDR_RESOLVED);
	EQUAL(rdma_resolve_route(id, 20000), 0);
	EXPECT(ROUTE_RESOLVED);
	EQUAL(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ 12 }, 1), 0);
	EQUAL(rdma_connect(with_qp(id), offer(NULL, 0)), 0);
	EXPECT(ESTABLISHED);
	EXPECT(DISCONNECTED);
	CHECK(run(id->qp, empty_send()).status != IBV_WC_SUCCESS);
}

MAIN_UNOPENED(CASE(rds_server), CASE(rds_client), CASE(waits_for_both_servers_to_end), CASE(its_thread_panics), CASE(a_verb_panics),
	      CASE(sees_its_peer_fail))
