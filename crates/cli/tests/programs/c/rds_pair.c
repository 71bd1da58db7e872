/* Two RDS sockets. The client always sends first. The cases up to `rdma` also run against Linux. */
#include "rds.h"

static int fd;
static struct sockaddr_in own, peer;
static unsigned char out[MIB + PAGE], in[MIB + PAGE];

static void open_ends(int transport)
{
	fd = meet_on(transport, &own, &peer);
	EQUAL(set(fd, SOL_SOCKET, SO_SNDBUFFORCE, 2 * MIB), 0);
}

static void paint(unsigned char *bytes, size_t length, uint64_t seed)
{
	for (size_t i = 0; i < length; i++) bytes[i] = (seed + i) * 2654435761u >> 13;
}

static bool painted(const unsigned char *bytes, size_t length, uint64_t seed)
{
	return paint(out, length, seed), !memcmp(bytes, out, length);
}

/* Runs `active` at the client and `passive` at the server, and then the other way round. */
static void both_ways(void (*active)(void), void (*passive)(void))
{
	for (int turn = 0; turn < 2; turn++) (turn == serving ? active : passive)(), meet();
}

static void nothing(void) {}

static void ping(void)
{
	struct sockaddr_in to = peer, from;
	to.sin_port = 0;
	EQUAL(send_to(fd, NULL, 0, 0, to), 0);
	EQUAL(recvfrom(fd, NULL, 0, 0, (void *)&from, &(socklen_t){ sizeof from }), 0);
	CHECK(from.sin_addr.s_addr == to.sin_addr.s_addr && from.sin_port == 0);
}

static const size_t sizes[] = { 0, 1, 47, 48, 4095, 4096, 4097, 0, 8192, 65536, MIB, 3, MIB - 1, 0 };

static void send_sizes(void)
{
	for (size_t i = 0; i < COUNT(sizes); i++) {
		paint(out, sizes[i], i);
		EQUAL(send_to(fd, out, sizes[i], 0, peer), sizes[i]);
	}
}

static void receive_sizes(void)
{
	for (size_t i = 0; i < COUNT(sizes); i++) {
		struct sockaddr_in from;
		EQUAL(recvfrom(fd, in, sizeof in, 0, (void *)&from, &(socklen_t){ sizeof from }), sizes[i]);
		CHECK(from.sin_addr.s_addr == peer.sin_addr.s_addr && from.sin_port == peer.sin_port && painted(in, sizes[i], i));
	}
}

/* On a socket of its own, since Linux remembers for ever at which ports one has met congestion. */
static void congest(void)
{
	struct sockaddr_in at = own;
	at.sin_port = 0;
	int sender = bound(&at, get(fd, SOL_RDS, SO_RDS_TRANSPORT));
	uint64_t sent = 0, cleared;
	EQUAL(set(sender, SOL_RDS, RDS_CONG_MONITOR, 1), 0);
	for (meet();;) {
		paint(out, PAGE, sent);
		if (send_to(sender, out, PAGE, MSG_DONTWAIT, peer) == PAGE) CHECK(++sent < 4000);
		else if (errno == ENOBUFS) break;
		else CHECK(errno == EAGAIN && events_of(sender, POLLOUT, -1));
	}
	swap(&sent, sizeof sent);
	do {
		CHECK(events_of(sender, POLLIN, -1) & POLLIN);
		expect_control(sender, "", RDS_CMSG_CONG_UPDATE, &cleared, sizeof cleared);
		EQUAL(cleared, RDS_CONG_MONITOR_MASK(ntohs(peer.sin_port)));
	} while (send_to(sender, "released", 8, MSG_DONTWAIT, peer) < 0 && errno == ENOBUFS);
}

static void be_congested(void)
{
	uint64_t sent = 0;
	EQUAL(set(fd, SOL_SOCKET, SO_RCVBUF, 4 * PAGE), 0);
	meet();
	swap(&sent, sizeof sent);
	CHECK(sent > 4);
	for (uint64_t i = 0; i < sent; i++) CHECK(read(fd, in, sizeof in) == PAGE && painted(in, PAGE, i));
	expect_text(fd, "released");
}

static void datagrams(int transport)
{
	open_ends(transport);
	both_ways(ping, nothing);
	both_ways(send_sizes, receive_sizes);
	both_ways(congest, be_congested);
}

static void datagrams_ib(void) { datagrams(RDS_TRANS_IB); }
static void datagrams_tcp(void) { datagrams(RDS_TRANS_TCP); }

static const size_t transfers[] = { 1, 5000, 65536, MIB };
enum { SKEW = 104 };

static void lend(void *memory, size_t length, uint64_t flags, rds_rdma_cookie_t *cookie)
{
	struct rds_get_mr_args map = { { (uintptr_t)memory, length }, (uintptr_t)cookie, flags };
	EQUAL(SEND_WITH(fd, peer, "map", CONTROL(RDS_CMSG_RDMA_MAP, map)), 3);
}

static rds_rdma_cookie_t borrow(void)
{
	rds_rdma_cookie_t cookie;
	expect_control(fd, "map", RDS_CMSG_RDMA_DEST, &cookie, sizeof cookie);
	return cookie;
}

/* Locally in two pieces, with a byte between them that must stay. */
static void transfer(rds_rdma_cookie_t cookie, size_t offset, size_t length, uint64_t flags, const char *text)
{
	struct rds_iovec local[] = { { (uintptr_t)in, length - length / 3 }, { (uintptr_t)in + length - length / 3 + 1, length / 3 } };
	struct rds_rdma_args args = { cookie, { offset, length }, (uintptr_t)local, length < 3 ? 1 : 2, flags, length };
	EQUAL(SEND_WITH(fd, peer, text, CONTROL(RDS_CMSG_RDMA_ARGS, args)), strlen(text));
}

static void use_memory(void)
{
	for (size_t i = 0; i < COUNT(transfers); i++) {
		size_t length = transfers[i], gap = length - length / 3;
		in[gap] = 0x5a;
		transfer(borrow(), 0, length, RDS_RDMA_NOTIFY_ME | RDS_RDMA_FENCE, "read");
		EQUAL(status_of(fd, length), RDS_RDMA_SUCCESS);
		paint(out, length, i);
		CHECK(!memcmp(in, out, gap) && in[gap] == 0x5a && !memcmp(in + gap + 1, out + gap, length - gap));
		meet();
		transfer(borrow(), 0, length, RDS_RDMA_NOTIFY_ME | RDS_RDMA_READWRITE, "wrote");
		EQUAL(status_of(fd, length), RDS_RDMA_SUCCESS);
		meet();
	}
}

static void own_memory(void)
{
	for (size_t i = 0; i < COUNT(transfers); i++) {
		size_t length = transfers[i], skew = length < MIB ? SKEW : 0;
		unsigned char *source = (unsigned char *)pages(length + skew) + skew, *target = (unsigned char *)pages(length + skew + 1) + skew;
		struct rds_free_mr_args kept = { 0 }, once = { 0 };
		paint(source, length, i);
		lend(source, length, 0, &kept.cookie);
		EQUAL(kept.cookie >> 32, skew);
		expect_text(fd, "read");
		EQUAL(setsockopt(fd, SOL_RDS, RDS_FREE_MR, &kept, sizeof kept), 0);
		meet();
		lend(target, length, RDS_RDMA_USE_ONCE, &once.cookie);
		expect_text(fd, "wrote");
		CHECK(painted(target, length, i) && !target[length]);
		REFUSED(setsockopt(fd, SOL_RDS, RDS_FREE_MR, &once, sizeof once), EINVAL);
		meet();
	}
}

static void rdma(void)
{
	open_ends(RDS_TRANS_IB);
	/* Linux can register nothing before it is connected. */
	both_ways(ping, nothing);
	both_ways(use_memory, own_memory);
}

static rds_rdma_cookie_t cookie;

/* Returns the old value. */
static uint64_t atomic(int type, struct rds_atomic_args args, int status)
{
	uint64_t old = 0;
	args.cookie = cookie, args.local_addr = (uintptr_t)&old, args.user_token = type;
	args.flags = RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT;
	EQUAL(SEND_WITH(fd, peer, "", CONTROL(type, args)), 0);
	EQUAL(status_of(fd, type), status);
	return old;
}
#define ATOMIC(type, ...) atomic(RDS_CMSG_##type, (struct rds_atomic_args){ __VA_ARGS__ }, RDS_RDMA_SUCCESS)

/* The server's word, to which the client gets the cookie. */
static volatile uint64_t *share_word(void)
{
	uint64_t *word = (uint64_t *)pages(PAGE) + 1;
	open_ends(RDS_TRANS_IB);
	if (!serving) return cookie = borrow(), NULL;
	struct rds_get_mr_args args = { { (uintptr_t)word, 16 }, (uintptr_t)&cookie, 0 };
	EQUAL(setsockopt(fd, SOL_RDS, RDS_GET_MR, &args, sizeof args), 0);
	EQUAL(SEND_WITH(fd, peer, "map", CONTROL(RDS_CMSG_RDMA_DEST, cookie)), 3);
	return word;
}

static void atomics(void)
{
	volatile uint64_t *word = share_word();
	if (serving) {
		/* The silent ones have sent no datagram. */
		expect_text(fd, "both");
		EQUAL(word[0], 0xAB00000005);
		EQUAL(word[1], 0x0707070707070707);
		return;
	}
	EQUAL(ATOMIC(ATOMIC_FADD, .fadd = { -1 }), 0);
	EQUAL(ATOMIC(ATOMIC_FADD, .fadd = { 8 }), -1);
	EQUAL(ATOMIC(ATOMIC_CSWP, .cswp = { 6, 1 }), 7);
	EQUAL(ATOMIC(ATOMIC_CSWP, .cswp = { 7, 0x1FFFFFFFF }), 7);
	EQUAL(ATOMIC(MASKED_ATOMIC_FADD, .m_fadd = { 1, 0x80000000 }), 0x1FFFFFFFF);
	EQUAL(ATOMIC(MASKED_ATOMIC_CSWP, .m_cswp = { 1, -1, 0xFF, -1 }), 0x100000000);
	EQUAL(ATOMIC(MASKED_ATOMIC_CSWP, .m_cswp = { 0x7700, 0xABCCCCCCCC, 0xFF, 0xFF00000000 }), 0x100000000);

	uint64_t old = 0, sevens = 0x0707070707070707;
	struct rds_iovec local = { (uintptr_t)&sevens, 8 };
	struct rds_rdma_args write = { cookie, { 8, 8 }, (uintptr_t)&local, 1, RDS_RDMA_READWRITE, 1 };
	struct rds_atomic_args add = { cookie, (uintptr_t)&old, 0, .fadd = { 5 }, RDS_RDMA_NOTIFY_ME, 2 };
	EQUAL(SEND_WITH(fd, peer, "both", CONTROL(RDS_CMSG_ATOMIC_FADD, add), CONTROL(RDS_CMSG_RDMA_ARGS, write)), 4);
	EQUAL(status_of(fd, 2), RDS_RDMA_SUCCESS);
	EQUAL(old, 0xAB00000000);
	EQUAL(rds_counter(fd, "atomic_fadd"), 4);
	EQUAL(rds_counter(fd, "atomic_cswp"), 4);
}

/* A failed operation takes its datagram with it, and leaves those around it alone. */
static void failures(void)
{
	share_word();
	if (serving) return expect_text(fd, "before"), expect_text(fd, "after");
	EQUAL(send_to(fd, "before", 6, 0, peer), 6);
	transfer(cookie + 1, 0, 8, RDS_RDMA_NOTIFY_ME | RDS_RDMA_READWRITE, "wrong key");
	EQUAL(status_of(fd, 8), RDS_RDMA_REMOTE_ERROR);
	transfer(cookie, -16, 9, RDS_RDMA_NOTIFY_ME, "wraps");
	EQUAL(status_of(fd, 9), RDS_RDMA_REMOTE_ERROR);
	atomic(RDS_CMSG_ATOMIC_FADD, (struct rds_atomic_args){ .remote_addr = 4 }, RDS_RDMA_OTHER_ERROR);
	atomic(RDS_CMSG_MASKED_ATOMIC_FADD, (struct rds_atomic_args){ .remote_addr = PAGE }, RDS_RDMA_REMOTE_ERROR);
	EQUAL(set(fd, SOL_RDS, RDS_RECVERR, 1), 0);
	transfer(cookie, 0, 1, RDS_RDMA_SILENT, "");
	transfer(cookie, 0, PAGE, RDS_RDMA_READWRITE, "too long");
	EQUAL(send_to(fd, "after", 5, 0, peer), 5);
	EQUAL(status_of(fd, PAGE), RDS_RDMA_REMOTE_ERROR);
}

static void counting(void)
{
	enum { PROCESSES = 8, EACH = 10000, WINDOW = 16 };
	volatile uint64_t *word = share_word();
	if (serving) {
		meet();
		EQUAL(*word, PROCESSES * EACH);
		return;
	}
	uint64_t *old = mmap(NULL, PROCESSES * EACH * 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	memset(old, 0xff, PROCESSES * EACH * 8);
	for (int child = 0; child < PROCESSES; child++) {
		if (fork()) continue;
		own.sin_port = 0;
		fd = bound(&own, RDS_TRANS_IB);
		for (int i = 0; i < EACH + WINDOW; i++) {
			struct rds_atomic_args add = { cookie, (uintptr_t)&old[child * EACH + i], 0, .fadd = { 1 }, RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT, i };
			if (i >= WINDOW) EQUAL(status_of(fd, i - WINDOW), RDS_RDMA_SUCCESS);
			if (i < EACH) EQUAL(SEND_WITH(fd, peer, "", CONTROL(RDS_CMSG_ATOMIC_FADD, add)), 0);
		}
		_exit(0);
	}
	reap(PROCESSES);
	for (int i = 0; i < PROCESSES * EACH; i++) CHECK(old[i] < PROCESSES * EACH && !in[old[i]]++);
	EQUAL(rds_counter(fd, "atomic_fadd"), PROCESSES * EACH);
	meet();
}

/* Five times round the receive ring, starting off its beginning, each message with its own length. */
static void one_wakeup(void)
{
	enum { MESSAGES = 20 };
	open_ends(RDS_TRANS_IB);
	EQUAL(set(fd, SOL_SOCKET, SO_RCVBUF, 2 * MIB), 0);
	both_ways(ping, nothing);
	int alone = 0;
	for (int i = 0; i < MESSAGES; i++) {
		uint64_t wakeups = rds_counter(fd, "ib_rx_cq_wakeup"), completions = rds_counter(fd, "ib_rx_cq_event"), acks = rds_counter(fd, "ib_ack_received");
		meet();
		paint(out, MIB - i, i);
		if (!serving) EQUAL(send_to(fd, out, MIB - i, 0, peer), MIB - i);
		else CHECK(read(fd, in, sizeof in) == MIB - i && painted(in, MIB - i, i));
		/* An acknowledgement or a congestion map of the client's may fall into the time too. */
		alone += rds_counter(fd, "ib_rx_cq_event") - completions == 256 && rds_counter(fd, "ib_ack_received") == acks && rds_counter(fd, "ib_rx_cq_wakeup") - wakeups == 1;
		meet();
	}
	if (serving) printf("%d of %d messages took 256 completions and 1 event\n", alone, MESSAGES), CHECK(alone >= MESSAGES / 2);
}

/* The server's service is stopped, so the client's QP takes the bytes and nobody acknowledges them. */
static void send_limit(void)
{
	enum { SIZE = 1000, LIMIT = 10 };
	open_ends(RDS_TRANS_IB);
	both_ways(ping, nothing);
	EQUAL(set(fd, SOL_SOCKET, SO_SNDBUF, LIMIT * SIZE), 0);
	/* The second round shows that the first has left nothing in the account. */
	for (int round = 0; round < 2; round++) {
		if (serving) {
			int service = service_pid();
			EQUAL(kill(service, SIGSTOP), 0);
			await_state(service, 'T');
			meet(), meet();
			EQUAL(kill(service, SIGCONT), 0);
			for (int i = 0; i < LIMIT; i++) CHECK(read(fd, in, sizeof in) == SIZE && painted(in, SIZE, i));
			meet(), meet();
			continue;
		}
		/* The service answers this after it has settled the last ping. */
		EQUAL(rds_counter(fd, "conn_reset"), 0);
		meet();
		for (int sent = 0; sent < LIMIT; sent++) paint(out, SIZE, sent), EQUAL(send_to(fd, out, SIZE, 0, peer), SIZE);
		REFUSED(send_to(fd, out, SIZE, MSG_DONTWAIT, peer), EAGAIN);
		EQUAL(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){ 0, 20000 }, sizeof(struct timeval)), 0);
		REFUSED(send_to(fd, out, SIZE, 0, peer), ETIMEDOUT);
		EQUAL(events_of(fd, POLLOUT, 0), 0);
		EQUAL(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){ 0 }, sizeof(struct timeval)), 0);
		INTERRUPTED(send_to(fd, out, SIZE, 0, peer));
		meet(), meet();
		/* Its answer acknowledges all before it. */
		ping();
		meet();
	}
}

MAIN(CASE(datagrams_ib), CASE(datagrams_tcp), CASE(rdma), CASE(atomics), CASE(failures), CASE(counting), CASE(one_wakeup), CASE(send_limit))
