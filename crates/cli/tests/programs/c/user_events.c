/* The calls that librdmacm has gained since Debian's release. This is built against rdma-core 65. */
#include "cm.h"

static void a_written_event_comes_back(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	EQUAL(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, -5, 0x1122334455667788), 0);
	CHECK(readable(channel->fd));
	struct rdma_cm_event *event;
	EQUAL(rdma_get_cm_event(channel, &event), 0);
	CHECK(event->id == id && event->event == RDMA_CM_EVENT_USER);
	EQUAL(event->status, -5);
	EQUAL(event->param.arg, 0x1122334455667788);
	EQUAL(rdma_ack_cm_event(event), 0);

	CHECK(rdma_write_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0) && errno == EINVAL);
	/* One that has not been taken goes with its id. */
	EQUAL(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 0, 0), 0);
	CHECK(!rdma_destroy_id(id) && !readable(channel->fd));
}

static void a_name_is_resolved_in_the_background(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_addrinfo *found;
	EQUAL(rdma_resolve_addrinfo(id, "127.0.0.1", "7471", NULL), 0);
	CHECK(EXPECT(ADDRINFO_RESOLVED) == id);
	EQUAL(rdma_query_addrinfo(id, &found), 0);
	struct sockaddr_in *dest = (void *)found->ai_dst_addr;
	CHECK(dest->sin_addr.s_addr == htonl(INADDR_LOOPBACK) && dest->sin_port == htons(7471));
}

MAIN(CASE(a_written_event_comes_back), CASE(a_name_is_resolved_in_the_background))
