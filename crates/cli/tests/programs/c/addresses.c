/* Binding and resolving addresses. The expected results are those of Linux 6.1 on Soft-RoCE.
 * Cases that need a network run on the client's end of the veth, 198.18.0.2. */
#include "cm.h"
#include <infiniband/ib.h>
#include <net/if.h>
#include <pthread.h>

#define OWN "198.18.0.2"
#define PEER "198.18.0.1"
#define ABSENT "198.18.0.77"
#define UNROUTED "198.51.100.7"

static int bind_errno(struct rdma_cm_id *id, void *to) { return rdma_bind_addr(id, to) ? errno : 0; }
static int bind_new(const char *text, int port) { return bind_errno(new_id(RDMA_PS_TCP), address(text, port)); }

static int resolve_errno(struct rdma_cm_id *id, const char *from, const char *to, int milliseconds)
{
	return rdma_resolve_addr(id, from ? address(from, 0) : NULL, address(to, CM_PORT), milliseconds) ? errno : 0;
}

static void the_ipoib_port_space_is_for_datagrams(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_IPOIB);
	EQUAL(id->qp_type, IBV_QPT_UD);
	EQUAL(bind_errno(id, address("0.0.0.0", CM_PORT)), 0);
	EQUAL(bind_errno(new_id(RDMA_PS_UDP), address("0.0.0.0", CM_PORT)), 0);
	EQUAL(bind_errno(new_id(RDMA_PS_IPOIB), address("0.0.0.0", CM_PORT)), EADDRNOTAVAIL);
}

static void af_ib_takes_its_port_and_refuses_to_connect(void)
{
	struct sockaddr_ib wildcard = { .sib_family = AF_IB, .sib_pkey = 0xffff, .sib_sid_mask = ~0ULL };
	wildcard.sib_sid = htobe64(RDMA_PS_TCP << 16 | CM_PORT);
	struct rdma_cm_id *id = new_id(RDMA_PS_IB);
	EQUAL(bind_errno(id, &wildcard), 0);
	EQUAL(rdma_get_local_addr(id)->sa_family, AF_IB);
	EQUAL(ntohs(rdma_get_src_port(id)), CM_PORT);
	EQUAL(bind_new("0.0.0.0", CM_PORT), EADDRNOTAVAIL);
	EQUAL(bind_errno(new_id(RDMA_PS_UDP), &wildcard), EPROTONOSUPPORT);

	struct sockaddr_ib gid = wildcard;
	EQUAL(ibv_query_gid(context, 1, 0, (void *)&gid.sib_addr), 0);
	EQUAL(bind_errno(new_id(RDMA_PS_IB), &gid), ENODEV);

	/* Linux lets these two succeed, though no connection can follow on RoCE. */
	CHECK(rdma_listen(id, 0) && errno == EAFNOSUPPORT);
	CHECK(rdma_resolve_addr(new_id(RDMA_PS_IB), NULL, (void *)&wildcard, 100) && errno == EAFNOSUPPORT);
}

static void a_low_port_needs_privilege(void)
{
	int expected = geteuid() ? EACCES : 0;
	EQUAL(bind_new("0.0.0.0", 1023), expected);
	EQUAL(bind_new("0.0.0.0", 1024), 0);
	int failed = rdma_resolve_addr(new_id(RDMA_PS_TCP), address("127.0.0.1", 80), address("127.0.0.1", CM_PORT), 100);
	EQUAL(failed ? errno : 0, expected);
}

static void vendor_options_reach_the_peer(void)
{
	struct ibv_ece asked = { .vendor_id = 0x123456, .options = 0x89abcdef }, granted = { 0x123456, 0x11223344, 0 }, seen;
	listen_on("0.0.0.0", CM_PORT);
	struct rdma_cm_id *client = new_id(RDMA_PS_TCP);
	EQUAL(resolve_errno(client, NULL, "127.0.0.1", 20000), 0);
	EXPECT(ADDR_RESOLVED);
	EQUAL(rdma_resolve_route(client, 20000), 0);
	EXPECT(ROUTE_RESOLVED);
	/* Programs that use these calls move their QPs themselves. */
	EQUAL(rdma_set_local_ece(client, &asked), 0);
	EQUAL(rdma_connect(client, &(struct rdma_conn_param){ .qp_num = 0x10001 }), 0);

	struct rdma_cm_id *server = EXPECT(CONNECT_REQUEST);
	CHECK(!rdma_get_remote_ece(server, &seen) && seen.vendor_id == asked.vendor_id && seen.options == asked.options);
	EQUAL(rdma_set_local_ece(server, &granted), 0);
	EQUAL(rdma_accept(server, &(struct rdma_conn_param){ .qp_num = 0x10002 }), 0);
	EXPECT(CONNECT_RESPONSE);
	CHECK(!rdma_get_remote_ece(client, &seen) && seen.vendor_id == granted.vendor_id && seen.options == granted.options);
}

static void loopback_is_a_wildcard(void)
{
	struct rdma_cm_id *listener = listen_on("127.0.0.1", CM_PORT);
	EQUAL(bind_new(OWN, CM_PORT), EADDRNOTAVAIL);
	EQUAL(rdma_connect(routed_to(OWN, CM_PORT), offer(NULL, 0)), 0);
	EXPECT(CONNECT_REQUEST);
	CHECK(last.listen_id == listener);

	EQUAL(bind_new(OWN, CM_PORT + 1), 0);
	EQUAL(bind_new(OWN, CM_PORT + 1), EADDRINUSE);
	EQUAL(bind_new("0.0.0.0", CM_PORT + 1), EADDRNOTAVAIL);
}

/* Runs under `--address 127.0.0.2`. */
static void a_host_within_the_host_has_loopback(void)
{
	struct rdma_cm_id *listener = listen_on("127.0.0.1", CM_PORT);
	const char *names[] = { "127.0.0.1", "127.0.0.2" };
	for (size_t i = 0; i < COUNT(names); i++) {
		EQUAL(rdma_connect(routed_to(names[i], CM_PORT), offer(NULL, 0)), 0);
		EXPECT(CONNECT_REQUEST);
		CHECK(last.listen_id == listener);
	}
	EQUAL(bind_new("127.0.0.3", 0), EADDRNOTAVAIL);
}

static void link_local_addresses_have_a_scope(void)
{
	EQUAL(bind_new("fe80::2", 0), EINVAL);
	EQUAL(bind_new("fe80::2%roce0", 0), 0);
	EQUAL(resolve_errno(new_id(RDMA_PS_TCP), NULL, "fe80::1%lo", 100), ENETUNREACH);
	EQUAL(resolve_errno(new_id(RDMA_PS_TCP), NULL, "fe80::1234", 100), 0);
	EXPECT(ADDR_ERROR);
	EQUAL(resolve_errno(new_id(RDMA_PS_TCP), NULL, "fe80::1%roce0", 20000), 0);
	EXPECT(ADDR_RESOLVED);
}

static void resolving_needs_a_route_and_an_answer(void)
{
	EQUAL(resolve_errno(new_id(RDMA_PS_TCP), NULL, UNROUTED, 100), ENETUNREACH);
	EQUAL(resolve_errno(new_id(RDMA_PS_TCP), NULL, "2001:db8::1", 100), ENETUNREACH);
	const char *silent[][2] = { { OWN, UNROUTED }, { NULL, "fd00:4791::77" }, { NULL, ABSENT } };
	for (size_t i = 0; i < COUNT(silent); i++) {
		EQUAL(resolve_errno(new_id(RDMA_PS_TCP), silent[i][0], silent[i][1], 100), 0);
		EXPECT(ADDR_ERROR);
		EQUAL(last.status, -ETIMEDOUT);
	}
	/* The id can try again. */
	EQUAL(resolve_errno(last.id, NULL, PEER, 20000), 0);
	EXPECT(ADDR_RESOLVED);

	/* The call itself does not wait, and an id that does can be destroyed. */
	struct rdma_cm_id *waiting = new_id(RDMA_PS_TCP);
	EQUAL(resolve_errno(waiting, NULL, ABSENT, 1000000), 0);
	EQUAL(resolve_errno(waiting, NULL, PEER, 100), EINVAL);
	CHECK(!readable(channel->fd) && !rdma_destroy_id(waiting));
}

/* The test gives the peer this address once it has seen the line. */
static void a_late_answer_resolves(void)
{
	EQUAL(resolve_errno(new_id(RDMA_PS_TCP), NULL, ABSENT, 50000), 0);
	CHECK(!readable(channel->fd));
	puts("waiting");
	EXPECT(ADDR_RESOLVED);
}

/* The attributes for a peer, from our first address of its kind. */
static struct ibv_qp_attr attributes_to(const char *text)
{
	struct end peer = { .qp = 0x10001 };
	CHECK(inet_pton(AF_INET6, text, &peer.gid));
	struct ibv_qp_attr attributes = attributes_for(peer);
	attributes.ah_attr.grh.sgid_index = !IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&peer.gid);
	return attributes;
}

static int rtr_errno(struct ibv_qp *qp, const char *peer) { return bring_up(qp, attributes_to(peer), IBV_QPS_RTR); }

static int ah_errno(const char *peer)
{
	struct ibv_qp_attr attributes = attributes_to(peer);
	return ibv_create_ah(pd, &attributes.ah_attr) ? 0 : errno;
}

static void *fail_at_rtr(void *qp)
{
	EQUAL(rtr_errno(qp, "::ffff:" ABSENT), ETIMEDOUT);
	return NULL;
}

static void verbs_need_a_route_and_an_answer(void)
{
	EQUAL(rtr_errno(new_qp(IBV_QPT_RC), "::ffff:" UNROUTED), ETIMEDOUT);
	EQUAL(rtr_errno(new_qp(IBV_QPT_UC), "2001:db8::1"), ENETUNREACH);
	EQUAL(ah_errno("2001:db8::1"), ENETUNREACH);
	EQUAL(ah_errno("fd00:4791::77"), ETIMEDOUT);
	EQUAL(ah_errno("fd00:4791::1"), 0);

	/* While one thread waits its second, another makes a thousand handles for a known neighbour. */
	pthread_t thread;
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	EQUAL(pthread_create(&thread, NULL, fail_at_rtr, qp), 0);
	while (state_of(qp) != IBV_QPS_INIT) sched_yield();
	for (int i = 0; i < 1000; i++) EQUAL(ah_errno("::ffff:" PEER), 0);
	EQUAL(pthread_tryjoin_np(thread, NULL), EBUSY);
	EQUAL(pthread_join(thread, NULL), 0);
	EQUAL(state_of(qp), IBV_QPS_INIT);
	EQUAL(rtr_errno(qp, "::ffff:" PEER), 0);
}

/* Prints what a QP keeps for the other end, and what a datagram arrives with from there. */
static void hop_limits(void)
{
	struct ibv_qp *connected = new_qp(IBV_QPT_RC), *datagrams = new_qp(IBV_QPT_UD);
	struct ibv_qp_attr kept;
	connect_across(connected, NULL);
	EQUAL(ibv_query_qp(connected, &kept, IBV_QP_AV, &(struct ibv_qp_init_attr){0}), 0);

	struct ibv_mr *mr = region(PAGE, ALL);
	struct ibv_sge room = entry(mr, 0, PAGE);
	struct end peer = connect_across(datagrams, NULL);
	post_receive(datagrams, 0, &room, 1);
	meet();
	struct ibv_ah_attr way = way_to(peer);
	struct ibv_send_wr send = empty_send();
	send.wr.ud = (typeof(send.wr.ud)){ MADE(ibv_create_ah(pd, &way)), peer.qp, QKEY };
	GOOD(run(datagrams, send));
	GOOD(next_on(cq));
	/* An IPv4 header fills the second half of the GRH. */
	printf("kept %d arrived %d\n", kept.ah_attr.grh.hop_limit, ((unsigned char *)mr->addr)[28]);
}

MAIN(CASE(the_ipoib_port_space_is_for_datagrams), CASE(af_ib_takes_its_port_and_refuses_to_connect),
     CASE(a_low_port_needs_privilege), CASE(vendor_options_reach_the_peer), CASE(loopback_is_a_wildcard),
     CASE(a_host_within_the_host_has_loopback), CASE(link_local_addresses_have_a_scope),
     CASE(resolving_needs_a_route_and_an_answer), CASE(a_late_answer_resolves),
     CASE(verbs_need_a_route_and_an_answer), CASE(hop_limits))
