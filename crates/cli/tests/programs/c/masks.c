/* Structures in which only the members that the mask names have a value. Run it under valgrind. */
#include "common.h"

/* The compiler may not know that the memory is uninitialised, or it would warn. */
#define UNSET(type) ({ struct type *volatile unset_ = MADE(malloc(sizeof(struct type))); unset_; })

static void set_address(struct ibv_ah_attr *to, struct end peer)
{
	to->is_global = 1, to->port_num = 1, to->grh.dgid = peer.gid;
	to->grh.sgid_index = to->grh.flow_label = to->grh.traffic_class = 0, to->grh.hop_limit = 1;
}

/* Each call gets a new structure. */
static void modify(struct ibv_qp *qp, struct end peer, int state, int mask)
{
	struct ibv_qp_attr *given = UNSET(ibv_qp_attr), all = attributes_for(peer);
	if (mask & IBV_QP_STATE) given->qp_state = state;
	if (mask & IBV_QP_AV) set_address(&given->ah_attr, peer);
#define SET(bit, member) if (mask & IBV_QP_##bit) given->member = all.member
	SET(PKEY_INDEX, pkey_index); SET(PORT, port_num); SET(QKEY, qkey); SET(ACCESS_FLAGS, qp_access_flags);
	SET(PATH_MTU, path_mtu); SET(DEST_QPN, dest_qp_num); SET(RQ_PSN, rq_psn); SET(SQ_PSN, sq_psn);
	SET(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic); SET(MAX_QP_RD_ATOMIC, max_rd_atomic);
	SET(MIN_RNR_TIMER, min_rnr_timer); SET(TIMEOUT, timeout); SET(RETRY_CNT, retry_cnt); SET(RNR_RETRY, rnr_retry);
	EQUAL(ibv_modify_qp(qp, given, mask), 0);
	free(given);
}

static void make_ready_to_receive(struct ibv_qp *qp, struct end peer)
{
	modify(qp, peer, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	modify(qp, peer, 0, IBV_QP_ACCESS_FLAGS);
	modify(qp, peer, IBV_QPS_RTR, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
	       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
}

static void queues(void)
{
	struct ibv_cq_init_attr_ex *cq_spec = UNSET(ibv_cq_init_attr_ex);
	cq_spec->cqe = 8, cq_spec->cq_context = cq_spec->channel = NULL;
	cq_spec->comp_vector = cq_spec->wc_flags = cq_spec->comp_mask = 0;
	cq = ibv_cq_ex_to_cq(MADE(ibv_create_cq_ex(context, cq_spec)));

	struct ibv_srq_init_attr_ex *srq_spec = UNSET(ibv_srq_init_attr_ex);
	srq_spec->attr.max_wr = 8, srq_spec->attr.max_sge = 1, srq_spec->comp_mask = IBV_SRQ_INIT_ATTR_PD, srq_spec->pd = pd;
	struct ibv_srq *srq = MADE(ibv_create_srq_ex(context, srq_spec));
	struct ibv_srq_attr *sizes = UNSET(ibv_srq_attr);
	sizes->max_wr = 16;
	EQUAL(ibv_modify_srq(srq, sizes, IBV_SRQ_MAX_WR), 0);

	/* With an SRQ, the sizes of the receive queue are ignored. */
	struct ibv_qp_init_attr_ex *spec = UNSET(ibv_qp_init_attr_ex);
	spec->comp_mask = IBV_QP_INIT_ATTR_PD, spec->pd = pd, spec->qp_type = IBV_QPT_RC, spec->sq_sig_all = 0;
	spec->send_cq = spec->recv_cq = cq, spec->srq = srq;
	spec->cap.max_send_wr = spec->cap.max_send_sge = 1, spec->cap.max_inline_data = 0;
	struct ibv_qp *qp = MADE(ibv_create_qp_ex(context, spec));
	struct end self = end_of(qp, NULL);
	make_ready_to_receive(qp, self);
	modify(qp, self, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
	       IBV_QP_MAX_QP_RD_ATOMIC);

	struct ibv_send_wr *wr = UNSET(ibv_send_wr), *bad;
	wr->wr_id = 1, wr->next = NULL, wr->num_sge = 0, wr->opcode = IBV_WR_SEND, wr->send_flags = IBV_SEND_SIGNALED;
	post_receive(qp, 0, NULL, 0);
	EQUAL(ibv_post_send(qp, wr, &bad), 0);
	GOOD(next_on(cq)), GOOD(next_on(cq));
	modify(qp, self, IBV_QPS_ERR, IBV_QP_STATE);
	modify(qp, self, IBV_QPS_RESET, IBV_QP_STATE);
}

static void datagrams(void)
{
	struct ibv_qp *qp = new_qp(IBV_QPT_UD);
	struct end self = end_of(qp, NULL);
	modify(qp, self, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
	modify(qp, self, IBV_QPS_RTR, IBV_QP_STATE);
	modify(qp, self, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN);
	struct ibv_ah_attr *address = UNSET(ibv_ah_attr);
	set_address(address, self);
	MADE(ibv_create_ah(pd, address));
}

static void xrc(void)
{
	struct ibv_qp_init_attr_ex *spec = UNSET(ibv_qp_init_attr_ex);
	spec->comp_mask = IBV_QP_INIT_ATTR_XRCD, spec->qp_type = IBV_QPT_XRC_RECV;
	spec->xrcd = MADE(ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){ IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT }));
	struct ibv_qp *made = MADE(ibv_create_qp_ex(context, spec));

	struct ibv_qp_open_attr *wanted = UNSET(ibv_qp_open_attr);
	wanted->comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
	wanted->qp_num = made->qp_num, wanted->xrcd = spec->xrcd, wanted->qp_type = IBV_QPT_XRC_RECV;
	make_ready_to_receive(MADE(ibv_open_qp(context, wanted)), end_of(made, NULL));
	EQUAL(state_of(made), IBV_QPS_RTR);
}

static void all(void) { queues(), datagrams(), xrc(); }

MAIN(CASE(all))
