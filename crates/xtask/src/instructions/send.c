/*
 * Signalled 8-byte SENDs between two QPs of one process, each with its receive and both its completions.
 * callgrind counts the instructions of `measured`. Its parts are functions, so that a profile names them.
 *
 *     send BATCH
 */
#include "../../../cli/tests/programs/c/common.h"

enum { MESSAGES = 9600, MAX_BATCH = 32 };

static struct ibv_qp *sender, *receiver;
static struct ibv_mr *mr;
static char bytes[64] = "payload";

__attribute__((noinline)) void post_one_receive(void)
{
	struct ibv_sge to = { (uintptr_t)bytes + 32, 8, mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &to, .num_sge = 1 }, *bad;
	CHECK(!ibv_post_recv(receiver, &wr, &bad));
}

__attribute__((noinline)) void post_one_send(void)
{
	struct ibv_sge from = { (uintptr_t)bytes, 8, mr->lkey };
	struct ibv_send_wr wr = { .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED }, *bad;
	CHECK(!ibv_post_send(sender, &wr, &bad));
}

static inline void poll_completions(struct ibv_cq *queue, int left)
{
	struct ibv_wc done[MAX_BATCH];
	for (int count; left > 0; left -= count) {
		CHECK((count = ibv_poll_cq(queue, left, done)) >= 0);
		CHECK(!count || done[0].status == IBV_WC_SUCCESS);
	}
}

__attribute__((noipa)) void poll_receiver(int count) { poll_completions(receiver->recv_cq, count); }
__attribute__((noipa)) void poll_sender(int count) { poll_completions(sender->send_cq, count); }

__attribute__((noipa)) void measured(int batch)
{
	for (int round = 0; round < MESSAGES / batch; round++) {
		for (int i = 0; i < batch; i++) post_one_receive();
		for (int i = 0; i < batch; i++) post_one_send();
		poll_receiver(batch);
		poll_sender(batch);
	}
}

static struct ibv_qp *qp_with_own_cq(void)
{
	cq = MADE(ibv_create_cq(context, 256, NULL, NULL, 0));
	struct ibv_qp_init_attr spec = qp_spec(IBV_QPT_RC);
	spec.cap = (struct ibv_qp_cap){ 128, 128, 1, 1, 0 };
	return MADE(ibv_create_qp(pd, &spec));
}

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_qp_attr attributes = attributes_for(end_of(peer, NULL));
	attributes.path_mtu = IBV_MTU_1024;
	/* Four seconds: a retry would be counted, and a program is slow under callgrind. */
	attributes.timeout = 20;
	EQUAL(bring_up(qp, attributes, IBV_QPS_RTS), 0);
}

int main(int argc, char **argv)
{
	int batch = argc == 2 ? atoi(argv[1]) : 0;
	CHECK(batch > 0 && batch <= MAX_BATCH && MESSAGES % batch == 0);
	/* Not open_device(), whose CQ would be a third. */
	context = MADE(ibv_open_device(MADE(ibv_get_device_list(NULL))[0]));
	pd = MADE(ibv_alloc_pd(context));
	mr = MADE(ibv_reg_mr(pd, bytes, sizeof bytes, IBV_ACCESS_LOCAL_WRITE));
	sender = qp_with_own_cq(), receiver = qp_with_own_cq();
	connect_to(sender, receiver), connect_to(receiver, sender);
	measured(batch);
	CHECK(!strcmp(bytes + 32, "payload"));
	printf("messages %d\n", MESSAGES);
}
