/* Sockets of RDMA netlink, with no library in between. */
#include "common.h"
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>

static int new_socket(void) { return socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA); }

static void ask_for_dump(int fd, int command)
{
	struct { struct nlmsghdr header; struct nlattr attribute; uint32_t index; } request = {
		{ sizeof request, RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, command), NLM_F_REQUEST | NLM_F_DUMP, 7, 0 },
		{ 8, RDMA_NLDEV_ATTR_DEV_INDEX }, ibv_get_device_index(context->device),
	};
	EQUAL(write(fd, &request, sizeof request), sizeof request);
}

#define EACH_ATTRIBUTE(it, start, end) for (struct nlattr *it = (void *)(start); (char *)it < (char *)(end); it = (void *)it + NLA_ALIGN(it->nla_len))

/* Reads a dump to its end, and counts its messages, or with `table` the entries of those tables. */
static int read_dump(int fd, uint32_t port_id, int table)
{
	for (int count = 0;;) {
		struct nlmsghdr message[256];
		struct sockaddr_nl from;
		socklen_t length = sizeof from;
		EQUAL(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 0), 1);
		ssize_t size = recv(fd, NULL, 0, MSG_PEEK | MSG_TRUNC);
		EQUAL(recvfrom(fd, message, sizeof message, 0, (void *)&from, &length), size);
		CHECK(length == sizeof from && from.nl_family == AF_NETLINK && from.nl_pid == 0);
		CHECK(message->nlmsg_len == size && message->nlmsg_seq == 7 && message->nlmsg_pid == port_id);
		if (message->nlmsg_type == NLMSG_DONE) return count;
		count += !table;
		EACH_ATTRIBUTE(outer, message + 1, (char *)message + size)
			if (outer->nla_type == table)
				EACH_ATTRIBUTE(entry, outer + 1, (char *)outer + outer->nla_len) count++;
	}
}

static void a_socket_has_linuxs_addresses_and_refusals(void)
{
	CHECK(socket(AF_NETLINK, SOCK_STREAM, NETLINK_RDMA) == -1 && errno == ESOCKTNOSUPPORT);
	int fd = new_socket(), value;
	struct sockaddr_nl own = { AF_NETLINK, 0, 4711, 0 }, other = { AF_NETLINK, 0, 4712, 0 }, seen;
	CHECK(bind(fd, (void *)&(struct sockaddr_nl){ AF_NETLINK, 0, 0, 1 }, sizeof own) && errno == EPERM);
	CHECK(!bind(fd, (void *)&own, sizeof own) && bind(fd, (void *)&other, sizeof other) && errno == EINVAL);
	CHECK(!getsockname(fd, (void *)&seen, &(socklen_t){ sizeof seen }) && !memcmp(&seen, &own, sizeof own));
	CHECK(!getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &value, &(socklen_t){ sizeof value }) && value == NETLINK_RDMA);
	CHECK(sendto(fd, "", 1, 0, (void *)&other, sizeof other) == -1 && errno == EPERM);
	CHECK(send(fd, pages(1 << 20), 1 << 20, 0) == -1 && errno == EMSGSIZE);
	CHECK(recv(fd, &value, sizeof value, MSG_DONTWAIT) == -1 && errno == EAGAIN);
	ask_for_dump(fd, RDMA_NLDEV_CMD_GET);
	EQUAL(read_dump(fd, 4711, 0), 1);
}

static void a_dump_that_exceeds_the_sockets_buffer_arrives_whole(void)
{
	enum { QPS = 3000 };
	struct ibv_qp_init_attr spec = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC };
	for (int i = 0; i < QPS; i++) MADE(ibv_create_qp(pd, &spec));
	int fd = new_socket();
	EQUAL(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){ 1 }, sizeof(int)), 0);
	ask_for_dump(fd, RDMA_NLDEV_CMD_RES_QP_GET);
	EQUAL(read_dump(fd, getpid(), RDMA_NLDEV_ATTR_RES_QP), QPS);
}

static void a_socket_works_after_dup_and_fork(void)
{
	int first = new_socket(), copy = dup(first), parent = getpid(), status;
	ask_for_dump(first, RDMA_NLDEV_CMD_GET);
	close(first);
	if (!fork()) {
		EQUAL(read_dump(copy, parent, 0), 1);
		ask_for_dump(copy, RDMA_NLDEV_CMD_RES_PD_GET);
		exit(0);
	}
	CHECK(wait(&status) > 0 && !status);
	EQUAL(read_dump(copy, parent, RDMA_NLDEV_ATTR_RES_PD), 1);
}

MAIN(CASE(a_socket_has_linuxs_addresses_and_refusals), CASE(a_dump_that_exceeds_the_sockets_buffer_arrives_whole),
     CASE(a_socket_works_after_dup_and_fork))
