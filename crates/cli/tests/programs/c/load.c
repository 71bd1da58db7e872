/* More work at once than a link or a socket buffer holds. It must all complete, with every byte in place. */
#include "common.h"
#include "pattern.h"

enum { KIB = 1024, MIB = 1024 * KIB, MAX_QPS = 4096 };

struct retries { uint8_t timeout, count; };

/* Half a second in all, which is what most programs ask for. */
static const struct retries USUAL = { 14, 7 };
/* One timeout of 17 seconds. Loss that nobody injected must be made good within it. */
static const struct retries NO_RETRY = { 22, 0 };
/* Hours, so that such a QP cannot get out of the way by failing. */
static const struct retries ENDLESS = { 31, 7 };

/* QPs to the other process, each with the end that it is connected to. */
struct connections { int count; struct ibv_qp *qps[MAX_QPS]; struct end peers[MAX_QPS]; };

static void use_large_cq(void) { cq = MADE(ibv_create_cq(context, 2 * MAX_QPS, NULL, NULL, 0)); }

static void connect_with(struct ibv_qp *qp, struct end peer, struct retries retries)
{
	struct ibv_qp_attr attributes = attributes_for(peer);
	attributes.timeout = retries.timeout, attributes.retry_cnt = retries.count;
	EQUAL(bring_up(qp, attributes, IBV_QPS_RTS), 0);
}

static struct connections *connect_many(int count, struct ibv_mr *mr, struct retries retries)
{
	/* Both ends write before they read, so what they swap at a time must fit a socket buffer. */
	enum { AT_A_TIME = 128 };
	struct connections *all = MADE(malloc(sizeof *all));
	struct ibv_qp_init_attr spec = qp_spec(IBV_QPT_RC);
	spec.cap = (struct ibv_qp_cap){ 16, 1, 1, 1, 0 };
	all->count = count;
	for (int i = 0; i < count; i++) all->peers[i] = end_of(all->qps[i] = MADE(ibv_create_qp(pd, &spec)), mr);
	for (int i = 0; i < count; i += AT_A_TIME) swap(&all->peers[i], (count - i < AT_A_TIME ? count - i : AT_A_TIME) * sizeof(struct end));
	for (int i = 0; i < count; i++) connect_with(all->qps[i], all->peers[i], retries);
	meet();
	return all;
}

/*
 * Messages of one length, and the region that they move between at each end. The region starts with the
 * source, in which message i starts at word i. Behind the source lie the buffers that messages arrive in.
 */
struct messages { int count; size_t length; struct ibv_mr *mr; };

static size_t source_offset(int i) { return i * WORD; }
static size_t buffer_offset(struct messages m, int i) { return source_offset(m.count) + m.length + i * m.length; }

static struct messages messages_with_buffers(int count, size_t length, int buffers)
{
	struct messages m = { count, length, NULL };
	m.mr = region(buffer_offset(m, buffers), ALL);
	fill_pattern(m.mr->addr, buffer_offset(m, 0), serving);
	return m;
}

static struct messages new_messages(int count, size_t length) { return messages_with_buffers(count, length, count); }

/* Posts the WRITE of our message i, or the READ of the peer's. */
static void post_message(struct connections *over, struct messages m, int i, enum ibv_wr_opcode opcode)
{
	bool reads = opcode == IBV_WR_RDMA_READ;
	struct ibv_sge local = entry(m.mr, reads ? buffer_offset(m, i) : source_offset(i), m.length);
	struct end remote = over->peers[i % over->count];
	remote.address += reads ? source_offset(i) : buffer_offset(m, i);
	post(over->qps[i % over->count], request(opcode, &local, 1, remote));
}

static void check_arrived(struct messages m, int i) { CHECK(has_pattern(m.mr->addr + buffer_offset(m, i), m.length, !serving, i)); }

static void await_successes(int count)
{
	for (int done = 0; done < count; done++) {
		struct ibv_wc wc = next_on(cq);
		if (wc.status) FAIL("after %d of %d requests: %s\n", done, count, ibv_wc_status_str(wc.status));
	}
}

enum traffic { CLIENT_READS, CLIENT_WRITES, BOTH_READ_AND_WRITE };

/* Posts all messages at once, spread over the QPs. A server that posts none sleeps meanwhile. */
static void transfer(enum traffic traffic, int qps, int count, size_t length, struct retries retries)
{
	use_large_cq();
	struct messages m = new_messages(count, length);
	struct connections *over = connect_many(qps, m.mr, retries);
	bool both = traffic == BOTH_READ_AND_WRITE;
	if (both || !serving) {
		for (int i = 0; i < count; i++) {
			bool reads = both ? i % 2 : traffic == CLIENT_READS;
			post_message(over, m, i, reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE);
		}
		await_successes(count);
	}
	meet();
	if (both || serving == (traffic == CLIENT_WRITES))
		for (int i = 0; i < count; i++) check_arrived(m, i);
}

static void many_qps_read(void) { transfer(CLIENT_READS, MAX_QPS, MAX_QPS, 32 * KIB, USUAL); }
static void many_qps_write(void) { transfer(CLIENT_WRITES, MAX_QPS, MAX_QPS, 32 * KIB, USUAL); }
static void many_qps_both_ways(void) { transfer(BOTH_READ_AND_WRITE, MAX_QPS, MAX_QPS, 32 * KIB, USUAL); }

/* At 100 Mbit/s, 16 MiB take more than twice as long as a QP's retries last. */
static void slow_link_read(void) { transfer(CLIENT_READS, 256, 256, 64 * KIB, USUAL); }
static void slow_link_write(void) { transfer(CLIENT_WRITES, 1024, 1024, 16 * KIB, USUAL); }
static void slow_link_one_qp(void) { transfer(CLIENT_WRITES, 1, 2, 8 * MIB, USUAL); }

static void one_write_without_retry(void) { transfer(CLIENT_WRITES, 1, 1, WORD, NO_RETRY); }
static void one_read_without_retry(void) { transfer(CLIENT_READS, 1, 1, WORD, NO_RETRY); }
static void streams_without_retry(void) { transfer(BOTH_READ_AND_WRITE, 4, 32, 64 * KIB, NO_RETRY); }

/* The client forks the senders, which use the side channel one after the other and then start together. */
static void incast_with(struct retries retries)
{
	enum { SENDERS = 16, EACH = 8 };
	if (serving) {
		struct messages m = new_messages(SENDERS * EACH, MIB);
		for (int sender = 0; sender < SENDERS; sender++) connect_many(1, m.mr, retries);
		meet();
		for (int i = 0; i < m.count; i++) check_arrived(m, i);
		return;
	}
	int connected[2], start[2];
	CHECK(!pipe(connected) && !pipe(start));
	for (int sender = 0; sender < SENDERS; sender++) {
		if (MADE(fork() + 1) > 1) {
			EQUAL(read(connected[0], &(char){0}, 1), 1);
			continue;
		}
		open_device();
		struct messages m = messages_with_buffers(SENDERS * EACH, MIB, 0);
		struct connections *over = connect_many(1, m.mr, retries);
		CHECK(write(connected[1], "", 1) == 1 && !close(start[1]) && !read(start[0], &(char){0}, 1));
		for (int i = 0; i < EACH; i++) post_message(over, m, sender * EACH + i, IBV_WR_RDMA_WRITE);
		await_successes(EACH);
		exit(0);
	}
	close(start[1]);
	int failed = 0;
	for (int status; wait(&status) > 0;) failed += status != 0;
	EQUAL(failed, 0);
	meet();
}

static void incast(void) { incast_with(USUAL); }
static void incast_without_retry(void) { incast_with(NO_RETRY); }

/* QPs that wait their turn behind others must not wait for ever when nobody answers. */
static void killed_peer(void)
{
	use_large_cq();
	struct messages m = new_messages(MAX_QPS, 32 * KIB);
	struct connections *over = connect_many(MAX_QPS, m.mr, USUAL);
	if (serving) raise(SIGKILL);
	CHECK(read(side_channel, &(char){0}, 1) <= 0);
	for (int i = 0; i < m.count; i++) post_message(over, m, i, IBV_WR_RDMA_WRITE);
	for (int i = 0; i < m.count; i++) EQUAL(next_on(cq).status, IBV_WC_RETRY_EXC_ERR);
	for (int i = 0; i < over->count; i++) EQUAL(state_of(over->qps[i]), IBV_QPS_ERR);
	exit(puts("passed") < 0);
}

/* Requests that will never be answered go first, and healthy QPs to the same process follow. */
static void wrong_qp_numbers(void)
{
	enum { STRAY = 512, HEALTHY = 64 };
	struct messages m = new_messages(STRAY, 64 * KIB);
	struct connections *healthy = connect_many(HEALTHY, m.mr, USUAL);
	struct ibv_cq *healthy_cq = cq;
	use_large_cq();
	struct connections *stray = connect_many(STRAY, m.mr, ENDLESS);
	struct ibv_cq *stray_cq = cq;
	cq = healthy_cq;
	for (int i = 0; serving && i < STRAY; i++) EQUAL(ibv_destroy_qp(stray->qps[i]), 0);
	meet();
	if (!serving) {
		for (int i = 0; i < m.count; i++) post_message(stray, m, i, i % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE);
		for (int i = 0; i < m.count; i++) post_message(healthy, m, i, i % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE);
		await_successes(m.count);
		for (struct ibv_wc wc; ibv_poll_cq(stray_cq, 1, &wc);) EQUAL(wc.status, IBV_WC_RETRY_EXC_ERR);
	}
	meet();
	for (int i = !serving; i < m.count; i += 2) check_arrived(m, i);
}

static void send_numbered(struct ibv_qp *qp, struct ibv_sge bytes, uint32_t number)
{
	struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM, &bytes, 1, (struct end){0});
	wr.imm_data = number;
	GOOD(run(qp, wr));
}

/* UC may lose what a stopped peer has no room for, but its SENDs complete, and the QP works afterwards. */
static void uc_to_stopped_peer(void)
{
	enum { SENDS = 64, LAST = SENDS };
	struct messages m = new_messages(SENDS + 1, 256 * KIB);
	struct ibv_qp_init_attr spec = qp_spec(IBV_QPT_UC);
	spec.cap.max_recv_wr = m.count;
	struct ibv_qp *qp = MADE(ibv_create_qp(pd, &spec));
	pid_t peer = getpid();
	swap(&peer, sizeof peer);
	connect_across(qp, NULL);
	if (serving) {
		for (int i = 0; i < m.count; i++) post_receive(qp, i, (struct ibv_sge[]){ entry(m.mr, buffer_offset(m, i), m.length) }, 1);
		raise(SIGSTOP);
		for (struct ibv_wc wc = {0}; wc.imm_data != LAST;) {
			wc = GOOD(next_on(cq));
			EQUAL(wc.byte_len, wc.imm_data == LAST ? WORD : m.length);
			CHECK(has_pattern(m.mr->addr + buffer_offset(m, wc.wr_id), wc.byte_len, !serving, wc.imm_data));
		}
		return;
	}
	await_state(peer, 'T');
	for (int i = 0; i < SENDS; i++) send_numbered(qp, entry(m.mr, source_offset(i), m.length), i);
	CHECK(!kill(peer, SIGCONT));
	/* This may be lost too, until the peer has caught up. The peer then goes on to the last meeting. */
	do send_numbered(qp, entry(m.mr, source_offset(LAST), WORD), LAST);
	while (!poll(&(struct pollfd){ side_channel, POLLIN, 0 }, 1, 10));
}

MAIN(CASE(many_qps_read), CASE(many_qps_write), CASE(many_qps_both_ways), CASE(slow_link_read), CASE(slow_link_write),
     CASE(slow_link_one_qp), CASE(one_write_without_retry), CASE(one_read_without_retry), CASE(streams_without_retry),
     CASE(incast), CASE(incast_without_retry), CASE(killed_peer), CASE(wrong_qp_numbers), CASE(uc_to_stopped_peer))
