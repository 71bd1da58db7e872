/* Each program here makes one classic mistake. Its first comment gives the options to run it with,
 * and the lines that anyverbs must then print, in which `*` stands for any text. A program that
 * names no exit status hangs. */
#include "../common.h"

/* Two QPs in reset, what would connect each to the other, and a page that allows everything. */
static struct ibv_qp *a, *b;
static struct ibv_qp_attr for_a, for_b;
static struct ibv_mr *mr;

static inline void prepare(enum ibv_qp_type type)
{
	open_device();
	a = new_qp(type), b = new_qp(type), mr = region(PAGE, ALL);
	for_a = attributes_for(end_of(b, NULL)), for_b = attributes_for(end_of(a, NULL));
	for_a.timeout = 12, for_a.retry_cnt = 1;
}

static inline void join(void)
{
	EQUAL(bring_up(a, for_a, IBV_QPS_RTS), 0);
	EQUAL(bring_up(b, for_b, IBV_QPS_RTS), 0);
}

static inline void connected(enum ibv_qp_type type) { prepare(type), join(); }

/* Posts request 7 to `a`. A one-sided one goes to the start of `target`, plus `offset`. */
static inline void ask(enum ibv_wr_opcode opcode, struct ibv_sge own, struct ibv_mr *target, int offset)
{
	struct end at = end_of(b, target);
	at.address += offset;
	struct ibv_send_wr wr = request(opcode, &own, 1, at);
	wr.wr_id = 7;
	post(a, wr);
}

static inline void send_bytes(struct ibv_sge own) { ask(IBV_WR_SEND, own, NULL, 0); }

static inline void send_datagram(struct ibv_sge own, uint32_t qkey)
{
	struct ibv_send_wr wr = request(IBV_WR_SEND, &own, 1, (struct end){0});
	wr.wr.ud = (typeof(wr.wr.ud)){ MADE(ibv_create_ah(pd, &for_a.ah_attr)), b->qp_num, qkey };
	wr.wr_id = 7;
	post(a, wr);
}

/* Posts receive 9 to `b`. */
static inline void expect(struct ibv_sge into) { post_receive(b, 9, &into, 1); }

/* Polls until request 7 has completed, and returns whether its status is other than `status`. */
static inline int ends_with(enum ibv_wc_status status)
{
	struct ibv_wc wc;
	while ((wc = next_on(cq)).wr_id != 7) {}
	return wc.status != status;
}

static inline int hang(void) { return pause(); }
