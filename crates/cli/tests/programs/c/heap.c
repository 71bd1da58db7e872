/* Ways in which the main heap comes to be shortened under a region. Each needs a heap of its own. */
#include "common.h"
#include <malloc.h>

enum { MIB = 1 << 20, BLOCK = 2 * MIB };
static char *volatile low, *volatile middle, *volatile high;
static struct ibv_qp *qp;
static struct ibv_mr *sink;

static void allocate(void)
{
	qp = new_qp(IBV_QPT_RC), sink = region(PAGE, ALL);
	connect_both(qp, new_qp(IBV_QPT_RC));
	CHECK(mallopt(M_TRIM_THRESHOLD, MIB) && mallopt(M_MMAP_THRESHOLD, 16 * MIB));
	/* Other allocations find room here, and do not come between the blocks and the end of the heap. */
	void *volatile room = malloc(BLOCK), *volatile fence = malloc(BLOCK);
	low = MADE(malloc(BLOCK)), middle = MADE(malloc(BLOCK)), high = MADE(malloc(BLOCK));
	free(room), (void)fence;
}

static struct ibv_mr *registered(char *start, char *end) { return MADE(ibv_reg_mr(pd, start, end - start, ALL)); }
static char *page_of(char *at) { return at - (uintptr_t)at % PAGE; }

/* The heap grows again over the region's last bytes, and a READ must not get the new ones. */
static void has_lost_its_end(struct ibv_mr *mr)
{
	char *end = (char *)mr->addr + mr->length, *volatile next;
	CHECK((char *)sbrk(0) < end - PAGE);
	next = MADE(malloc(4 * BLOCK));
	CHECK(next < end - 8 && end < next + 4 * BLOCK);
	struct end at = { .key = mr->rkey, .address = (uintptr_t)end - 8 };
	EQUAL(run(qp, request(IBV_WR_RDMA_READ, (struct ibv_sge[]){ entry(sink, 0, 8) }, 1, at)).status, IBV_WC_REM_ACCESS_ERR);
}

static void free_of_the_last_block(void)
{
	allocate();
	struct ibv_mr *mr = registered(high, high + BLOCK - 1);
	free(high);
	has_lost_its_end(mr);
}

static void free_of_a_block_whose_region_ends_with_a_page(void)
{
	allocate();
	struct ibv_mr *mr = registered(high, page_of(high + BLOCK));
	free(high);
	has_lost_its_end(mr);
}

static void realloc_that_shrinks_the_last_block(void)
{
	allocate();
	struct ibv_mr *mr = registered(high, high + BLOCK - 1);
	high = MADE(realloc(high, 16));
	has_lost_its_end(mr);
}

static void free_of_a_higher_block_whose_region_has_gone(void)
{
	allocate();
	struct ibv_mr *mr = registered(middle, middle + BLOCK - 1);
	EQUAL(ibv_dereg_mr(registered(high, high + 1)), 0);
	free(middle), free(high);
	has_lost_its_end(mr);
}

static void free_above_a_block_that_is_free_and_a_later_region(void)
{
	allocate();
	struct ibv_mr *mr = registered(middle, middle + BLOCK - 1);
	free(middle);
	registered(low, low + 1);
	free(high);
	has_lost_its_end(mr);
}

/* A registration cache merges neighbours, and rounds to pages. */
static void free_above_a_region_that_ends_in_free_memory(void)
{
	allocate();
	char *volatile end = page_of(middle + BLOCK);
	free(middle);
	struct ibv_mr *mr = registered(low, end);
	free(high);
	has_lost_its_end(mr);
}

MAIN(CASE(free_of_the_last_block), CASE(free_of_a_block_whose_region_ends_with_a_page), CASE(realloc_that_shrinks_the_last_block),
     CASE(free_of_a_higher_block_whose_region_has_gone), CASE(free_above_a_block_that_is_free_and_a_later_region),
     CASE(free_above_a_region_that_ends_in_free_memory))
