/* Two ends, of which one does wrong or dies. The server is the target. */
#include "common.h"
#include <sys/resource.h>

static const enum ibv_wr_opcode ONE_SIDED[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD };
enum { LENGTH = 4 * PAGE };

enum fault { KEY, STALE_KEY, OTHER_DOMAIN, BEFORE_START, PAST_END, TOP_OF_SPACE, NO_RIGHT, UNMAPPED, PROTECTED, FAULTS };

/* Registers the middle of `memory`, and spoils it or the way that it is named. */
static struct ibv_sge spoil(char *memory, enum fault fault, uint32_t length, int rights)
{
	struct ibv_pd *domain = fault == OTHER_DOMAIN ? MADE(ibv_alloc_pd(context)) : pd;
	/* Any other region reaches its pages whatever their protection. */
	int on_demand = fault == PROTECTED ? IBV_ACCESS_ON_DEMAND : 0;
	struct ibv_mr *mr = MADE(ibv_reg_mr(domain, memory + LENGTH, LENGTH, (fault == NO_RIGHT ? rights : ALL) | on_demand));
	struct ibv_sge named = entry(mr, 0, length);
	switch (fault) {
	case KEY: named.lkey ^= 1; break;
	case STALE_KEY: EQUAL(ibv_dereg_mr(mr), 0); break;
	case BEFORE_START: named.addr -= 8; break;
	case PAST_END: named.addr += LENGTH - length + 8; break;
	case TOP_OF_SPACE: named.addr = -8ull; break;
	case UNMAPPED: EQUAL(unmap_unseen(memory + LENGTH, LENGTH), 0); break;
	case PROTECTED: EQUAL(mprotect(memory + LENGTH, LENGTH, PROT_NONE), 0); break;
	default: break;
	}
	return named;
}

static char *marked(void) { return memset(pages(3 * LENGTH), 0x5a, 3 * LENGTH); }

static void check_unchanged(char *memory, enum fault fault)
{
	if (fault == PROTECTED) EQUAL(mprotect(memory + LENGTH, LENGTH, PROT_READ), 0);
	for (int part = 0; part < 3; part++)
		CHECK((fault == UNMAPPED && part == 1) || all_bytes(memory + part * LENGTH, LENGTH, 0x5a));
}

static void bad_remote_memory(void)
{
	struct ibv_mr *local = region(LENGTH, ALL);
	for (int round = 0; round < 3 * FAULTS; round++) {
		enum ibv_wr_opcode opcode = ONE_SIDED[round % 3];
		uint32_t length = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 3 * PAGE;
		struct ibv_qp *qp = new_qp(IBV_QPT_RC);
		connect_across(qp, NULL);
		char *memory = marked();
		struct ibv_sge named = spoil(memory, round / 3, length, IBV_ACCESS_LOCAL_WRITE), own = entry(local, 0, length);
		swap(&named, sizeof named);
		if (serving) {
			EXPECT_EVENT(IBV_EVENT_QP_ACCESS_ERR, qp, qp);
			check_unchanged(memory, round / 3);
		} else {
			struct end at = { .address = named.addr, .key = named.lkey };
			EQUAL(run(qp, request(opcode, &own, 1, at)).status, IBV_WC_REM_ACCESS_ERR);
			CHECK(all_bytes(local->addr, LENGTH, 0));
		}
		EQUAL(state_of(qp), IBV_QPS_ERR);
	}
}

static void bad_local_memory(void)
{
	struct ibv_mr *target = region(LENGTH, ALL);
	for (int round = 0; round < 2 * FAULTS; round++) {
		enum ibv_wr_opcode opcode = ONE_SIDED[round % 2];
		/* Reading one's own memory needs no right. */
		if (round / 2 == NO_RIGHT && opcode == IBV_WR_RDMA_WRITE) continue;
		struct ibv_qp *qp = new_qp(IBV_QPT_RC);
		struct end peer = connect_across(qp, target);
		if (!serving) {
			char *memory = marked();
			struct ibv_sge own = spoil(memory, round / 2, 3 * PAGE, 0);
			EQUAL(run(qp, request(opcode, &own, 1, peer)).status, IBV_WC_LOC_PROT_ERR);
			check_unchanged(memory, round / 2);
		}
		meet();
		CHECK(all_bytes(target->addr, LENGTH, 0));
	}
}

static void bad_receive(void)
{
	struct ibv_mr *source = region(LENGTH, 0);
	for (enum fault fault = 0; fault < FAULTS; fault++) {
		struct ibv_qp *qp = new_qp(IBV_QPT_RC);
		struct end peer = connect_across(qp, NULL);
		if (!serving) {
			struct ibv_sge own = entry(source, 0, 100);
			EQUAL(run(qp, request(IBV_WR_SEND, &own, 1, peer)).status, IBV_WC_REM_OP_ERR);
			continue;
		}
		char *memory = marked();
		struct ibv_sge own = spoil(memory, fault, 100, 0);
		post_receive(qp, 0, &own, 1);
		EQUAL(next_on(cq).status, IBV_WC_LOC_PROT_ERR);
		check_unchanged(memory, fault);
	}
}

/* One request waits for a receive when the peer dies, and another QP posts only afterwards. */
static void killed_peer(void)
{
	struct ibv_qp *waiting = new_qp(IBV_QPT_RC), *late = new_qp(IBV_QPT_RC);
	connect_across(waiting, NULL);
	connect_across(late, NULL);
	if (!serving) {
		post(waiting, empty_send());
		post(waiting, empty_send());
	}
	meet();
	if (serving) raise(SIGKILL);
	EQUAL(next_on(cq).status, IBV_WC_RETRY_EXC_ERR);
	EQUAL(next_on(cq).status, IBV_WC_WR_FLUSH_ERR);
	EQUAL(run(late, empty_send()).status, IBV_WC_RETRY_EXC_ERR);
	exit(puts("passed") < 0);
}

/* A local peer in a debugger is no timeout: the request outlasts the failure of one that is. */
static void stopped_peer(void)
{
	struct ibv_qp *qp = new_qp(IBV_QPT_RC), *deaf = new_qp(IBV_QPT_RC), *clock = new_qp(IBV_QPT_RC);
	connect_across(qp, NULL);
	post_receive(qp, 0, NULL, 0);
	pid_t peer = getpid();
	swap(&peer, sizeof peer);
	if (!serving) {
		EQUAL(try_connect(clock, end_of(deaf, NULL)), 0);
		EQUAL(kill(peer, SIGSTOP), 0);
		post(qp, empty_send());
		int failures = 0, successes = 0;
		post(clock, empty_send());
		while (!failures) {
			struct ibv_wc wc = next_on(cq);
			EQUAL(wc.status, wc.qp_num == qp->qp_num ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
			wc.status ? failures++ : successes++;
		}
		EQUAL(kill(peer, SIGCONT), 0);
		if (successes) return;
	}
	GOOD(next_on(cq));
}

/* The ring to the peer is never empty, which must not pass for the peer being slow. */
static void deaf_qp_beside_a_stream(void)
{
	struct ibv_qp *stream = new_qp(IBV_QPT_RC), *other = new_qp(IBV_QPT_RC);
	struct ibv_mr *mr = region(16 << 20, ALL);
	struct end peer = connect_across(stream, mr), deaf = end_of(other, NULL);
	swap(&deaf, sizeof deaf);
	if (serving) return;
	EQUAL(try_connect(other, deaf), 0);
	post(other, empty_send());
	struct ibv_sge all = entry(mr, 0, mr->length);
	struct ibv_wc wc;
	for (int i = 0; i < 8; i++) post(stream, request(IBV_WR_RDMA_WRITE, &all, 1, peer));
	while ((wc = next_on(cq)).qp_num == stream->qp_num && !wc.status) post(stream, request(IBV_WR_RDMA_WRITE, &all, 1, peer));
	CHECK(wc.qp_num == other->qp_num && wc.status == IBV_WC_RETRY_EXC_ERR);
}

/* The server cannot take the descriptors of the shared memory. */
static void peer_without_descriptors(void)
{
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	if (serving) EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, 3 }), 0);
	connect_across(qp, NULL);
	if (!serving) EQUAL(run(qp, empty_send()).status, IBV_WC_RETRY_EXC_ERR);
}

MAIN(CASE(bad_remote_memory), CASE(bad_local_memory), CASE(bad_receive), CASE(killed_peer), CASE(stopped_peer),
     CASE(deaf_qp_beside_a_stream), CASE(peer_without_descriptors))
