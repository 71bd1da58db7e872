/*
 * One thread READs from a QP of its own process, whose CQ it never polls. Prints the seconds of a READ.
 */
#include "../../../cli/tests/programs/c/common.h"

static struct ibv_qp *qp_with_own_cq(void)
{
	cq = MADE(ibv_create_cq(context, 16, NULL, NULL, 0));
	struct ibv_qp_init_attr spec = qp_spec(IBV_QPT_RC);
	return MADE(ibv_create_qp(pd, &spec));
}

int main(void)
{
	open_device();
	struct ibv_qp *responder = qp_with_own_cq(), *requester = qp_with_own_cq();
	connect_both(requester, responder);
	struct ibv_mr *source = region(PAGE, ALL), *sink = region(PAGE, ALL);
	memset(source->addr, 0x5a, 8);
	struct ibv_sge to = entry(sink, 0, 8);
	struct ibv_send_wr read = request(IBV_WR_RDMA_READ, &to, 1, end_of(responder, source)), *bad;
	long count = 0;
	double began = seconds();
	for (; count % 64 || seconds() < began + 0.5; count++) {
		struct ibv_wc done;
		int polled;
		EQUAL(ibv_post_send(requester, &read, &bad), 0);
		while (!(polled = ibv_poll_cq(requester->send_cq, 1, &done))) {}
		CHECK(polled == 1 && done.status == IBV_WC_SUCCESS);
	}
	printf("seconds %.12f\n", (seconds() - began) / count);
	CHECK(all_bytes(sink->addr, 8, 0x5a));
}
