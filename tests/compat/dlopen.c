/* A program that is not linked with libibverbs, and finds each verb by its name and version, as NCCL does.
 * The client WRITEs a mebibyte to the server, which checks it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

static void *library;

/* Each exported verb that common.h calls becomes a lookup. */
#define VERB(name) ((__typeof__(&name))dlvsym(library, #name, "IBVERBS_1.1"))
#define ibv_get_device_list VERB(ibv_get_device_list)
#define ibv_free_device_list VERB(ibv_free_device_list)
#define ibv_open_device VERB(ibv_open_device)
#define ibv_alloc_pd VERB(ibv_alloc_pd)
#define ibv_create_cq VERB(ibv_create_cq)
#define ibv_create_qp VERB(ibv_create_qp)
#define ibv_modify_qp VERB(ibv_modify_qp)
#define ibv_query_gid VERB(ibv_query_gid)
#undef ibv_reg_mr
#define ibv_reg_mr VERB(ibv_reg_mr)
#undef ibv_query_port
#define ibv_query_port(context, port, out) VERB(ibv_query_port)(context, port, (void *)out)

#include "../../crates/cli/tests/programs/c/common.h"

enum { LENGTH = 1 << 20 };

int main(int argc, char **argv)
{
	CHECK(!dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD));
	library = MADE(dlopen("libibverbs.so.1", RTLD_NOW));
	open_device();
	find_peer(argc > 1 ? argv[1] : "serve");
	struct ibv_mr *mr = region(LENGTH, ALL);
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	struct end peer = connect_across(qp, mr);
	if (!serving) {
		struct ibv_sge all = entry(mr, 0, LENGTH);
		memset(mr->addr, 0xA5, LENGTH);
		GOOD(run(qp, request(IBV_WR_RDMA_WRITE, &all, 1, peer)));
	}
	meet();
	CHECK(all_bytes(mr->addr, LENGTH, 0xA5));
	return puts("passed") < 0;
}
