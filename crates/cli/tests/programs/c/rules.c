/* Where the answer is that of Linux's RDMA core or, if adapters disagree, of the specification. */
#include "common.h"

enum { GRH = 40, FLUSH_KEY = 0xff };

struct pair { struct ibv_qp *asker, *other; };

/* Each QP has a CQ of its own. */
static struct pair new_pair(enum ibv_qp_type type)
{
	struct ibv_qp *qps[2];
	for (int i = 0; i < 2; i++) cq = MADE(ibv_create_cq(context, 64, NULL, NULL, 0)), qps[i] = new_qp(type);
	connect_both(qps[0], qps[1]);
	return (struct pair){ qps[0], qps[1] };
}

static uint32_t bind_window(struct ibv_qp *qp)
{
	struct ibv_mr *mr = region(PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	struct ibv_mw *mw = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
	struct ibv_send_wr wr = request(IBV_WR_BIND_MW, NULL, 0, (struct end){0});
	wr.bind_mw = (typeof(wr.bind_mw)){ mw, ibv_inc_rkey(mw->rkey), { mr, (uintptr_t)mr->addr, 8, REMOTE | IBV_ACCESS_ZERO_BASED } };
	GOOD(run(qp, wr));
	return wr.bind_mw.rkey;
}

static enum ibv_wc_status reach(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t key, uint64_t address)
{
	struct ibv_sge own = entry(region(PAGE, ALL), 0, 8);
	return run(qp, request(opcode, &own, 1, (struct end){ .key = key, .address = address })).status;
}

static enum ibv_wc_status invalidate(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t key)
{
	struct ibv_send_wr wr = request(opcode, NULL, 0, (struct end){0});
	wr.invalidate_rkey = key;
	return run(qp, wr).status;
}

static void only_the_qp_that_bound_a_window_invalidates_it(void)
{
	struct pair owner = new_pair(IBV_QPT_RC), local = new_pair(IBV_QPT_RC), remote = new_pair(IBV_QPT_RC);
	uint32_t key = bind_window(owner.other);
	EQUAL(invalidate(local.other, IBV_WR_LOCAL_INV, key), IBV_WC_MW_BIND_ERR);
	post_receive(remote.other, 0, NULL, 0);
	invalidate(remote.asker, IBV_WR_SEND_WITH_INV, key);
	EQUAL(next_on(remote.other->recv_cq).status, IBV_WC_MW_BIND_ERR);
	EQUAL(reach(owner.asker, IBV_WR_RDMA_WRITE, key, 0), IBV_WC_SUCCESS);
	EQUAL(invalidate(owner.other, IBV_WR_LOCAL_INV, key), IBV_WC_SUCCESS);
	EQUAL(reach(owner.asker, IBV_WR_RDMA_WRITE, key, 0), IBV_WC_REM_ACCESS_ERR);
}

static void a_send_with_a_bad_key_to_invalidate_fails_at_the_receiver_only(void)
{
	struct pair pair = new_pair(IBV_QPT_RC);
	post_receive(pair.other, 0, NULL, 0);
	EQUAL(invalidate(pair.asker, IBV_WR_SEND_WITH_INV, bind_window(pair.other) ^ 1), IBV_WC_SUCCESS);
	EQUAL(next_on(pair.other->recv_cq).status, IBV_WC_MW_BIND_ERR);
	EQUAL(state_of(pair.other), IBV_QPS_ERR);
}

static void an_unreliable_message_that_is_too_long_leaves_its_receive(void)
{
	struct ibv_mr *mr = region(PAGE, ALL);
	for (int ud = 0; ud < 2; ud++) {
		struct pair pair = new_pair(ud ? IBV_QPT_UD : IBV_QPT_UC);
		struct ibv_ah_attr way = way_to(end_of(pair.other, NULL));
		post_receive(pair.other, 9, (struct ibv_sge[]){ entry(mr, 1024, ud * GRH + 100) }, 1);
		for (int length = 101; length >= 100; length--) {
			struct ibv_sge payload = entry(mr, 0, length);
			struct ibv_send_wr wr = request(IBV_WR_SEND, &payload, 1, (struct end){0});
			wr.wr.ud = (typeof(wr.wr.ud)){ MADE(ibv_create_ah(pd, &way)), pair.other->qp_num, QKEY };
			GOOD(run(pair.asker, wr));
		}
		struct ibv_wc wc = GOOD(next_on(pair.other->recv_cq));
		CHECK(wc.wr_id == 9 && wc.byte_len == ud * GRH + 100u);
	}
}

static void a_region_may_be_empty_and_an_iova_keeps_the_page_offset(void)
{
	char *memory = pages(2 * PAGE);
	struct ibv_mr *empty = MADE(ibv_reg_mr(pd, memory + 16, 0, ALL));
	EQUAL(reach(new_pair(IBV_QPT_RC).asker, IBV_WR_RDMA_WRITE, empty->rkey, (uintptr_t)empty->addr), IBV_WC_REM_ACCESS_ERR);
	EQUAL(ibv_dereg_mr(empty), 0);
	CHECK(!ibv_reg_mr_iova(pd, memory, PAGE, 0x10008, ALL) && errno == EINVAL);
	MADE(ibv_reg_mr_iova(pd, memory + 8, PAGE, 0x10008, ALL));
}

static void a_qp_in_reset_cannot_enter_the_error_state(void)
{
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	EQUAL(ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE), EINVAL);
	EQUAL(state_of(qp), IBV_QPS_RESET);
}

static void attributes_wider_than_their_fields_are_taken(void)
{
	struct ibv_qp *qp = new_qp(IBV_QPT_RC), *deaf = new_qp(IBV_QPT_RC), *unlucky = new_qp(IBV_QPT_RC);
	struct ibv_qp_attr attributes = attributes_for(end_of(qp, NULL));
	attributes.retry_cnt = 10, attributes.rnr_retry = 255, attributes.min_rnr_timer = 32 + 1, attributes.timeout = 12;
	attributes.dest_qp_num |= 1 << 24;
	EQUAL(bring_up(qp, attributes, IBV_QPS_RTS), 0);
	post(qp, empty_send());

	/* The other QP's eleven timeouts outlast 255 RNR waits of 10 us. */
	attributes.dest_qp_num = deaf->qp_num;
	EQUAL(bring_up(unlucky, attributes, IBV_QPS_RTS), 0);
	EQUAL(run(unlucky, empty_send()).status, IBV_WC_RETRY_EXC_ERR);
	post_receive(qp, 0, NULL, 0);
	GOOD(next_on(cq)), GOOD(next_on(cq));
}

static void checksum_offload_is_refused(void)
{
	struct ibv_send_wr *bad, wr = empty_send();
	wr.send_flags |= IBV_SEND_IP_CSUM;
	EQUAL(ibv_post_send(new_pair(IBV_QPT_RC).asker, &wr, &bad), EOPNOTSUPP);
}

static void flush_key(void)
{
	struct { enum ibv_wr_opcode opcode; uint64_t address; } refused[] = {
		{ IBV_WR_RDMA_READ, 1 }, { IBV_WR_RDMA_READ, -4 }, { IBV_WR_RDMA_WRITE, 0 }, { IBV_WR_ATOMIC_FETCH_AND_ADD, 0 },
	};
	for (size_t i = 0; i < COUNT(refused); i++) {
		pd = MADE(ibv_alloc_pd(context));
		struct ibv_qp *qp = new_qp(IBV_QPT_RC);
		struct ibv_mr *mr = region(PAGE, ALL);
		connect_across(qp, NULL);
		if (serving) continue;
		struct ibv_sge into = entry(mr, 0, 8);
		memset(mr->addr, 1, PAGE);
		GOOD(run(qp, request(IBV_WR_RDMA_READ, &into, 1, (struct end){ .key = FLUSH_KEY })));
		CHECK(all_bytes(mr->addr, 8, 0) && all_bytes(mr->addr + 8, PAGE - 8, 1));
		EQUAL(reach(qp, refused[i].opcode, FLUSH_KEY, refused[i].address), IBV_WC_REM_ACCESS_ERR);
	}
}

static void uc_to_a_stopped_peer(void)
{
	enum { LENGTH = 1 << 16 };
	struct ibv_qp *qp = new_qp(IBV_QPT_UC);
	struct ibv_mr *mr = region(LENGTH, ALL);
	struct end target = connect_across(qp, mr);
	pid_t peer = getpid();
	post_receive(qp, 0, NULL, 0);
	swap(&peer, sizeof peer);
	if (serving) return GOOD(next_on(cq)), meet();
	EQUAL(kill(peer, SIGSTOP), 0);
	await_state(peer, 'T');
	struct ibv_sge all = entry(mr, 0, LENGTH);
	for (int i = 0; i < 200; i++) GOOD(run(qp, request(IBV_WR_RDMA_WRITE, &all, 1, target)));
	EQUAL(kill(peer, SIGCONT), 0);
	/* The connection still works. Until the peer has caught up, a message may be lost. */
	do GOOD(run(qp, empty_send()));
	while (!poll(&(struct pollfd){ side_channel, POLLIN, 0 }, 1, 10));
	meet();
}

MAIN(CASE(only_the_qp_that_bound_a_window_invalidates_it), CASE(a_send_with_a_bad_key_to_invalidate_fails_at_the_receiver_only),
     CASE(an_unreliable_message_that_is_too_long_leaves_its_receive), CASE(a_region_may_be_empty_and_an_iova_keeps_the_page_offset),
     CASE(a_qp_in_reset_cannot_enter_the_error_state), CASE(attributes_wider_than_their_fields_are_taken),
     CASE(checksum_offload_is_refused), CASE(flush_key), CASE(uc_to_a_stopped_peer))
