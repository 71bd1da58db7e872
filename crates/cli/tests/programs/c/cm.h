/* What the programs that use librdmacm share. */
#include "common.h"
#include <netdb.h>
#include <rdma/rdma_cma.h>

enum { CM_PORT = 7174 };

static struct rdma_event_channel *channel;
/* The last event, and its private data. */
static struct rdma_cm_event last;
static unsigned char told[256];

static inline struct sockaddr *address(const char *text, int port)
{
	/* A few are in use at a time. */
	static struct sockaddr_storage kept[16];
	static unsigned next;
	struct addrinfo *found;
	EQUAL(getaddrinfo(text, NULL, &(struct addrinfo){ .ai_flags = AI_NUMERICHOST }, &found), 0);
	((struct sockaddr_in *)found->ai_addr)->sin_port = htons(port);
	struct sockaddr *copy = memcpy(&kept[next++ % COUNT(kept)], found->ai_addr, found->ai_addrlen);
	return freeaddrinfo(found), copy;
}

static inline struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	if (!channel) channel = MADE(rdma_create_event_channel());
	EQUAL(rdma_create_id(channel, &id, NULL, space), 0);
	return id;
}

static inline enum rdma_cm_event_type next_event_on(struct rdma_event_channel *from)
{
	struct rdma_cm_event *event;
	EQUAL(rdma_get_cm_event(from, &event), 0);
	last = *event;
	if (last.param.conn.private_data_len) memcpy(told, last.param.conn.private_data, last.param.conn.private_data_len);
	EQUAL(rdma_ack_cm_event(event), 0);
	return last.event;
}

#define EXPECT(type) ({ EQUAL(next_event_on(channel), RDMA_CM_EVENT_##type); last.id; })

static inline struct rdma_cm_id *listen_on(const char *text, int port)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	CHECK(!rdma_bind_addr(id, address(text, port)) && !rdma_listen(id, 0));
	return id;
}

/* Gives an id a QP. All share one completion queue. */
static inline struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
	static struct ibv_cq *shared;
	if (!shared) cq = shared = MADE(ibv_create_cq(id->verbs, 1024, NULL, NULL, 0));
	struct ibv_qp_init_attr spec = qp_spec(id->qp_type);
	spec.cap = (struct ibv_qp_cap){ 4, 4, 1, 1, 0 };
	EQUAL(rdma_create_qp(id, NULL, &spec), 0);
	return id;
}

/* An id that is ready to connect. */
static inline struct rdma_cm_id *routed_to(const char *text, int port)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	EQUAL(rdma_resolve_addr(id, NULL, address(text, port), 20000), 0);
	EXPECT(ADDR_RESOLVED);
	EQUAL(rdma_resolve_route(id, 20000), 0);
	EXPECT(ROUTE_RESOLVED);
	return with_qp(id);
}

static inline struct rdma_conn_param *offer(const void *data, int length)
{
	static struct rdma_conn_param param = { .retry_count = 7, .rnr_retry_count = 7 };
	param.private_data = data;
	param.private_data_len = length;
	return &param;
}
