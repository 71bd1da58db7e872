/* Pages that are released under a live region. The region goes on with them, as on an adapter,
 * or its accesses fail. Whatever has their address next is never touched. The server releases. */
#include "rds.h"
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/shm.h>

enum { LENGTH = 16 * PAGE, RW = PROT_READ | PROT_WRITE, OLD = 'o', NEW = 'n', WRITTEN = 'w' };
/* glibc gives a block of the first size a mapping of its own, and one of the second none. */
enum { MAPPED_BLOCK = 64 * MIB, HEAP_BLOCK = 2 * MIB, HEAP_BLOCKS = 4 };

static char *map_at(void *at, size_t length, int flags, int fd)
{
	char *mapped = mmap(at, length, RW, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
	CHECK(mapped != MAP_FAILED && (!at || mapped == at));
	return mapped;
}

static char *refill(char *at)
{
	size_t offset = (uintptr_t)at % PAGE;
	return map_at(at - offset, offset + LENGTH, MAP_PRIVATE | MAP_FIXED_NOREPLACE, -1) + offset;
}

static int new_file(void)
{
	int fd = memfd_create("pages", 0);
	CHECK(fd >= 0 && !ftruncate(fd, LENGTH));
	return fd;
}

/* Ways to get memory. */

static char *private_pages(void) { return pages(LENGTH); }
static char *shared_pages(void) { return map_at(NULL, LENGTH, MAP_SHARED, new_file()); }
static char *private_file(void) { return map_at(NULL, LENGTH, MAP_PRIVATE, new_file()); }

static char *mixed_pages(void)
{
	char *at = pages(LENGTH);
	map_at(at + 3 * PAGE, 2 * PAGE, MAP_SHARED | MAP_FIXED, new_file());
	return at;
}

static char *locked_pages(void)
{
	char *at = pages(LENGTH);
	EQUAL(mlock(at, LENGTH), 0);
	return at;
}

static char *segment(void)
{
	int id = shmget(IPC_PRIVATE, LENGTH, 0600);
	char *at = shmat(id, NULL, 0);
	CHECK(at != (void *)-1 && !shmctl(id, IPC_RMID, NULL));
	return at;
}

static char *above_the_break(void)
{
	sbrk(-(uintptr_t)sbrk(0) % PAGE);
	return sbrk(LENGTH);
}

static char *volatile block;
static char *whole_page_in(char *at) { return at + PAGE - (uintptr_t)at % PAGE; }
static char *mapped_block(void) { return whole_page_in(block = MADE(malloc(MAPPED_BLOCK))); }
/* glibc's own header of the block is in the first of these pages. */
static char *start_of_mapped_block(void) { return block = MADE(malloc(MAPPED_BLOCK)); }
static char *start_of_aligned_block(void) { return block = MADE(aligned_alloc(64, MAPPED_BLOCK)); }
static char *end_of_mapped_block(void) { return mapped_block() + MAPPED_BLOCK / 2; }

static char *volatile blocks[HEAP_BLOCKS];

static char *heap_block(void)
{
	CHECK(mallopt(M_TRIM_THRESHOLD, MIB) && mallopt(M_MMAP_THRESHOLD, 16 * MIB));
	/* Other allocations find room here, and do not come between the blocks and the end of the heap. */
	void *volatile room = malloc(HEAP_BLOCK), *volatile fence = malloc(HEAP_BLOCK);
	for (int i = 0; i < HEAP_BLOCKS; i++) blocks[i] = MADE(malloc(HEAP_BLOCK));
	free(room), (void)fence;
	return whole_page_in(blocks[HEAP_BLOCKS - 2]);
}

static void *in_thread(void *(*body)(void *))
{
	pthread_t thread;
	void *result;
	CHECK(!pthread_create(&thread, NULL, body, NULL) && !pthread_join(thread, &result));
	return result;
}

/* The arena of a thread that has ended goes to the next one. */
static void *allocate_blocks(void *unused) { return (void)unused, heap_block(); }
static char *block_of_a_thread(void) { return in_thread(allocate_blocks); }

static void *library;
static char *data_of_a_library(void)
{
	library = MADE(dlopen(MADE(getenv("LIBRARY")), RTLD_NOW));
	return whole_page_in(MADE(dlsym(library, "data")));
}

/* Ways to release it. Each returns what has the address afterwards. */

static char *unmap(char *at) { return CHECK(!munmap(at, LENGTH)), refill(at); }
static char *replace(char *at) { return map_at(at, LENGTH, MAP_PRIVATE | MAP_FIXED, -1); }
static char *discard(char *at) { return CHECK(!madvise(at, LENGTH, MADV_DONTNEED)), at; }
static char *free_lazily(char *at) { return CHECK(!madvise(at, LENGTH, MADV_FREE)), at; }
static char *punch_out(char *at) { return CHECK(!madvise(at, LENGTH, MADV_REMOVE)), at; }
static char *detach(char *at) { return CHECK(!shmdt(at)), refill(at); }
static char *lower_the_break(char *at) { return CHECK(!brk(at)), sbrk(LENGTH); }
static char *free_block(char *at) { return free(block), refill(at); }
static char *realloc_to_nothing(char *at) { return CHECK(!realloc(block, 0)), refill(at); }
static char *shrink_block(char *at) { return CHECK(realloc(block, MAPPED_BLOCK / 4) == block), refill(at); }
static char *unload(char *at) { return CHECK(!dlclose(library)), refill(at); }
static char *unmap_by_system_call(char *at) { return CHECK(!unmap_unseen(at, LENGTH)), refill(at); }

static char *unmap_in_steps(char *at)
{
	CHECK(!munmap(at + 5 * PAGE, 8 * PAGE) && !munmap(at + PAGE, PAGE));
	return unmap(at);
}

static char *protect_and_unmap(char *at) { return CHECK(!mprotect(at, LENGTH, PROT_NONE)), unmap(at); }

static char *move_away(char *at)
{
	CHECK(mremap(at, LENGTH, LENGTH, MREMAP_MAYMOVE | MREMAP_FIXED, pages(LENGTH)) != MAP_FAILED);
	return refill(at);
}

static char *move_onto(char *at) { return mremap(pages(LENGTH), LENGTH, LENGTH, MREMAP_MAYMOVE | MREMAP_FIXED, at); }

static char *cut_short(char *at)
{
	CHECK(mremap(at, LENGTH, PAGE, 0) == at);
	return unmap(at);
}

static char *grow_block(char *at)
{
	/* With the next page taken, the block has to move. */
	mmap(whole_page_in(block + MAPPED_BLOCK), PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
	CHECK(MADE(realloc(block, 2 * MAPPED_BLOCK)) != block);
	return refill(at);
}

static void free_blocks(int count) { for (int i = 0; i < count; i++) free(blocks[i]); }

/* The heap grows again, by a block that has the address of the registered one. */
static void *regrow(void *unused) { return (void)unused, block = MADE(malloc(HEAP_BLOCKS * HEAP_BLOCK)); }
static char *within_block(char *at) { return CHECK(block < at && at + LENGTH < block + HEAP_BLOCKS * HEAP_BLOCK), at; }

/* The block itself is not the one whose `free` shortens the heap. */
static char *shorten_the_heap(char *at) { return free_blocks(HEAP_BLOCKS), regrow(NULL), within_block(at); }
static char *shorten_a_threads_heap(char *at) { return free_blocks(HEAP_BLOCKS), in_thread(regrow), within_block(at); }
static char *trim(char *at) { return free_blocks(HEAP_BLOCKS - 1), CHECK(malloc_trim(0)), block = MADE(malloc((HEAP_BLOCKS - 1) * HEAP_BLOCK)), within_block(at); }

static const struct way { char *(*get)(void), *(*release)(char *); bool lost; } WAYS[] = {
	{ heap_block, shorten_the_heap, true }, { block_of_a_thread, shorten_a_threads_heap, true },
	{ heap_block, trim, true }, { data_of_a_library, unload, true }, { private_pages, unmap_by_system_call, true },
	{ mapped_block, free_block, false }, { mapped_block, grow_block, false }, { end_of_mapped_block, shrink_block, false },
	{ start_of_mapped_block, free_block, false }, { start_of_aligned_block, free_block, false },
	{ start_of_mapped_block, realloc_to_nothing, false }, { start_of_mapped_block, grow_block, false },
	{ above_the_break, lower_the_break, false }, { private_pages, move_away, false }, { private_pages, move_onto, false },
	{ private_pages, cut_short, false }, { private_pages, free_lazily, false }, { shared_pages, punch_out, false },
	/* Valgrind can do those from here on. It has no MREMAP_DONTUNMAP, like a kernel before 5.7. */
#define FOR_VALGRIND 18
	{ private_pages, unmap, false }, { private_pages, replace, false }, { private_pages, discard, false },
	{ private_pages, unmap_in_steps, false }, { private_file, unmap, false }, { private_file, discard, false },
	{ locked_pages, unmap, false },
#define END_FOR_VALGRIND 25
	{ private_pages, protect_and_unmap, false }, { shared_pages, unmap, false }, { shared_pages, protect_and_unmap, false },
	{ mixed_pages, unmap, false }, { segment, detach, false },
};

static enum ibv_wc_status access_remote(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct ibv_mr *own, struct end peer)
{
	struct ibv_sge all = entry(own, 0, opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : LENGTH);
	return run(qp, request(opcode, &all, 1, peer)).status;
}

/* The peer's region holds OLD, and is left with WRITTEN, plus one in its first word. */
static void read_write_and_add(struct ibv_qp *qp, struct ibv_mr *own, struct end peer)
{
	EQUAL(access_remote(qp, IBV_WR_RDMA_READ, own, peer), IBV_WC_SUCCESS);
	CHECK(all_bytes(own->addr, LENGTH, OLD));
	memset(own->addr, WRITTEN, LENGTH);
	EQUAL(access_remote(qp, IBV_WR_RDMA_WRITE, own, peer), IBV_WC_SUCCESS);
	EQUAL(access_remote(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, own, peer), IBV_WC_SUCCESS);
}

static bool is_written(const char *at) { return at[0] == WRITTEN + 1 && all_bytes(at + 1, LENGTH - 1, WRITTEN); }

/* Leaves the client with a grant to store directly, since the server sleeps. */
static void write_until_direct(struct ibv_qp *qp, struct ibv_mr *own, struct end peer)
{
	memset(own->addr, OLD, LENGTH);
	for (int i = 0; i < 4 && !serving; i++, usleep(1000)) EQUAL(access_remote(qp, IBV_WR_RDMA_WRITE, own, peer), IBV_WC_SUCCESS);
	meet();
}

static void release_under_regions(size_t first, size_t end)
{
	struct ibv_mr *own = region(LENGTH, ALL);
	for (const struct way *way = WAYS + first; way < WAYS + end; way++) {
		fprintf(stderr, "way %td\n", way - WAYS);
		struct ibv_qp *qp = new_qp(IBV_QPT_RC);
		struct ibv_mr *mr = serving ? MADE(ibv_reg_mr(pd, memset(way->get(), OLD, LENGTH), LENGTH, ALL)) : own;
		struct end peer = connect_across(qp, mr);
		write_until_direct(qp, own, peer);
		char *next = serving ? memset(way->release(mr->addr), NEW, LENGTH) : NULL;
		meet();
		if (way->lost && !serving) {
			EQUAL(access_remote(qp, IBV_WR_RDMA_WRITE, own, peer), IBV_WC_REM_ACCESS_ERR);
		} else if (!serving) {
			read_write_and_add(qp, own, peer);
			memset(own->addr, 0, LENGTH);
		}
		meet();
		/* As a source too, it has the old pages. */
		if (serving && !way->lost) EQUAL(access_remote(qp, IBV_WR_RDMA_WRITE, mr, peer), IBV_WC_SUCCESS);
		meet();
		CHECK(serving ? next == mr->addr && all_bytes(next, LENGTH, NEW) : way->lost || is_written(own->addr));
		CHECK(!ibv_destroy_qp(qp) && (!serving || !ibv_dereg_mr(mr)));
	}
}

static void every_release(void) { release_under_regions(0, COUNT(WAYS)); }
static void releases_that_copy(void) { release_under_regions(FOR_VALGRIND, END_FOR_VALGRIND); }

/* What is done to the pages, and where the program sees them afterwards. */
static char *protect(char *at) { return CHECK(!mprotect(at, LENGTH, PROT_NONE)), at; }
static char *protect_a_part(char *at) { return CHECK(!mprotect(at + PAGE, PAGE, PROT_READ)), at; }
static char *relocate(char *at) { return mremap(at, LENGTH, 2 * LENGTH, MREMAP_MAYMOVE | MREMAP_FIXED, pages(2 * LENGTH)); }
static char *fail_to_discard(char *at) { return REFUSED(madvise(at, LENGTH, MADV_DONTNEED), EINVAL), at; }
static char *fail_to_free(char *at) { return REFUSED(madvise(at, LENGTH, MADV_FREE), EINVAL), at; }
static char *fail_to_unmap(char *at) { return REFUSED(munmap(at + 1, LENGTH), EINVAL), at; }
static char *fail_to_replace(char *at) { return REFUSED((long)mmap(at, LENGTH, RW, MAP_PRIVATE | MAP_FIXED, -1, 0), EBADF), at; }
static char *fail_to_cut(char *at) { return REFUSED((long)mremap(at, LENGTH, PAGE, MREMAP_FIXED, NULL), EINVAL), at; }

static char *unmap_one_of_two(char *at)
{
	char *other = mremap(at, 0, LENGTH, MREMAP_MAYMOVE);
	return unmap(at), other;
}

/* Registration caches count on this. */
static char *free_and_allocate_again(char *at)
{
	free(blocks[HEAP_BLOCKS - 2]);
	while (whole_page_in(block = MADE(malloc(HEAP_BLOCK))) != at) CHECK(block < at);
	return at;
}

static void pages_that_stay_are_shared(void)
{
	static const struct way STAYS[] = {
		{ heap_block, free_and_allocate_again, false }, { private_pages, protect, false }, { shared_pages, protect, false },
		{ mixed_pages, protect, false }, { private_pages, protect_a_part, false }, { private_pages, relocate, false },
		{ shared_pages, discard, false }, { shared_pages, unmap_one_of_two, false }, { locked_pages, fail_to_discard, false },
		{ private_file, fail_to_free, false }, { private_pages, fail_to_unmap, false }, { private_pages, fail_to_replace, false },
		{ private_pages, fail_to_cut, false },
	};
	struct ibv_mr *own = region(LENGTH, ALL);
	for (const struct way *way = STAYS; way < STAYS + COUNT(STAYS); way++) {
		fprintf(stderr, "way %td\n", way - STAYS);
		struct ibv_qp *qp = new_qp(IBV_QPT_RC);
		struct ibv_mr *mr = serving ? MADE(ibv_reg_mr(pd, memset(way->get(), OLD, LENGTH), LENGTH, ALL)) : own;
		struct end peer = connect_across(qp, mr);
		write_until_direct(qp, own, peer);
		char *view = serving ? way->release(mr->addr) : NULL;
		meet();
		if (!serving) read_write_and_add(qp, own, peer);
		meet();
		CHECK(!serving || (!mprotect(view, LENGTH, RW) && is_written(view)));
	}
}

/* Each region is unmapped while WRITEs to it are under way: a stream, or direct ones. */
static void release_amid_traffic(void)
{
	struct ibv_mr *own = region(LENGTH, ALL);
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	connect_across(qp, NULL);
	memset(own->addr, WRITTEN, LENGTH);
	for (int round = 0; round < 200; round++) {
		struct ibv_mr *mr = region(LENGTH, ALL);
		struct end peer = end_of(qp, mr);
		swap(&peer, sizeof peer);
		char *next = NULL;
		if (serving) {
			while (!((volatile char *)mr->addr)[LENGTH - 1]) sched_yield();
			next = unmap(mr->addr);
		} else {
			do EQUAL(access_remote(qp, IBV_WR_RDMA_WRITE, own, peer), IBV_WC_SUCCESS);
			while (round % 2 ? !readable(side_channel) : poll(&(struct pollfd){ side_channel, POLLIN, 0 }, 1, 1) < 1);
		}
		meet();
		CHECK(!ibv_dereg_mr(mr) && (!serving || all_bytes(next, LENGTH, 0)));
	}
}

static void overlapping_regions_share_kept_pages_until_the_last_goes(void)
{
	enum { LARGE = 32 * MIB };
	struct ibv_qp *a = new_qp(IBV_QPT_RC), *b = new_qp(IBV_QPT_RC);
	connect_both(a, b);
	struct ibv_mr *own = region(LENGTH, ALL);
	long before = resident(getpid(), "RssAnon");
	struct ibv_mr *all = region(LARGE, ALL), *part = MADE(ibv_reg_mr(pd, (char *)all->addr + 100, LENGTH, ALL));
	struct end in_all = end_of(b, all);
	in_all.address += 100;
	EQUAL(munmap(all->addr, LARGE), 0);
	memset(own->addr, WRITTEN, LENGTH);
	EQUAL(access_remote(a, IBV_WR_RDMA_WRITE, own, in_all), IBV_WC_SUCCESS);
	CHECK(resident(getpid(), "RssAnon") - before > LARGE / 2 && !ibv_dereg_mr(all));
	CHECK(resident(getpid(), "RssAnon") - before < LARGE / 4);
	memset(own->addr, 0, LENGTH);
	EQUAL(access_remote(a, IBV_WR_RDMA_READ, own, end_of(b, part)), IBV_WC_SUCCESS);
	CHECK(all_bytes(own->addr, LENGTH, WRITTEN));
}

static void a_region_on_demand_follows_its_address(void)
{
	struct ibv_qp *a = new_qp(IBV_QPT_RC), *b = new_qp(IBV_QPT_RC);
	connect_both(a, b);
	struct ibv_mr *own = region(LENGTH, ALL), *mr = region(LENGTH, ALL | IBV_ACCESS_ON_DEMAND);
	char *next = memset(unmap(mr->addr), OLD, LENGTH);
	read_write_and_add(a, own, end_of(b, mr));
	CHECK(is_written(next));
}

static void *churn(void *stop)
{
	while (!__atomic_load_n((bool *)stop, __ATOMIC_RELAXED)) {
		struct ibv_mr *mr = MADE(ibv_reg_mr(pd, MADE(malloc(MIB)), MIB, ALL));
		free(mr->addr);
		EQUAL(ibv_dereg_mr(mr), 0);
	}
	return NULL;
}

/* For an allocator that discards the pages of a large block as soon as it is freed. */
static void an_allocator_discards_pages_under_regions(void)
{
	struct ibv_qp *a = new_qp(IBV_QPT_RC), *b = new_qp(IBV_QPT_RC);
	struct ibv_mr *own = region(LENGTH, ALL);
	pthread_t other;
	bool stop = false;
	connect_both(a, b);
	EQUAL(pthread_create(&other, NULL, churn, &stop), 0);
	for (int round = 0; round < 200; round++) {
		block = MADE(malloc(MIB));
		struct ibv_mr *mr = MADE(ibv_reg_mr(pd, memset(whole_page_in(block), OLD, LENGTH), LENGTH, ALL));
		free(block);
		block = memset(MADE(malloc(MIB)), NEW, MIB);
		read_write_and_add(a, own, end_of(b, mr));
		CHECK(all_bytes(block, MIB, NEW) && !ibv_dereg_mr(mr));
		free(block);
	}
	__atomic_store_n(&stop, true, __ATOMIC_RELAXED);
	EQUAL(pthread_join(other, NULL), 0);
}

static int rds_transfer(int fd, struct sockaddr_in to, rds_rdma_cookie_t cookie, char *local, int flags, bool waits)
{
	struct rds_iovec vector = { (uintptr_t)local, LENGTH };
	struct rds_rdma_args args = { cookie, { 0, LENGTH }, (uintptr_t)&vector, 1, flags | RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT, 7 };
	EQUAL(SEND_WITH(fd, to, "", CONTROL(RDS_CMSG_RDMA_ARGS, args)), 0);
	return waits ? status_of(fd, 7) : 0;
}

static rds_rdma_cookie_t rds_register(int fd, char *memory)
{
	rds_rdma_cookie_t cookie;
	struct rds_get_mr_args args = { { (uintptr_t)memory, LENGTH }, (uintptr_t)&cookie, 0 };
	EQUAL(setsockopt(fd, SOL_RDS, RDS_GET_MR, &args, sizeof args), 0);
	return cookie;
}

static void rds_cookies(void)
{
	struct sockaddr_in own, peer;
	int fd = meet_on(RDS_TRANS_IB, &own, &peer);
	char *local = pages(LENGTH);
	for (const struct way *way = WAYS; way < WAYS + COUNT(WAYS); way++) {
		/* The RDS service cannot write to shared pages that are protected. */
		if (way->get == shared_pages && way->release == protect_and_unmap) continue;
		fprintf(stderr, "way %td\n", way - WAYS);
		char *memory = serving ? memset(way->get(), OLD, LENGTH) : NULL;
		rds_rdma_cookie_t cookie = serving ? rds_register(fd, memory) : 0;
		if (serving) memset(way->release(memory), NEW, LENGTH);
		swap(&cookie, sizeof cookie);
		if (!serving) {
			int status = way->lost ? RDS_RDMA_REMOTE_ERROR : RDS_RDMA_SUCCESS;
			EQUAL(rds_transfer(fd, peer, cookie, memset(local, 0, LENGTH), 0, true), status);
			CHECK(all_bytes(local, LENGTH, way->lost ? 0 : OLD));
			EQUAL(rds_transfer(fd, peer, cookie, local, RDS_RDMA_READWRITE, true), status);
		}
		meet();
		CHECK(!serving || all_bytes(memory, LENGTH, NEW));
	}
}

/* The service is stopped, so the transfers are sure to come after the release. */
static void rds_keeps_the_local_pages_of_a_transfer(void)
{
	struct sockaddr_in own = address("127.0.0.1", 0);
	int fd = bound(&own, RDS_TRANS_IB), service = service_pid();
	char *remote = pages(LENGTH), *source = memset(pages(LENGTH), OLD, LENGTH), *sink = pages(LENGTH);
	rds_rdma_cookie_t cookie = rds_register(fd, remote);
	EQUAL(rds_transfer(fd, own, cookie, sink, 0, true), RDS_RDMA_SUCCESS);
	EQUAL(kill(service, SIGSTOP), 0);
	await_state(service, 'T');
	rds_transfer(fd, own, cookie, source, RDS_RDMA_READWRITE, false);
	rds_transfer(fd, own, cookie, sink, 0, false);
	memset(unmap(source), NEW, LENGTH);
	memset(unmap(sink), NEW, LENGTH);
	EQUAL(kill(service, SIGCONT), 0);
	for (int i = 0; i < 2; i++) EQUAL(status_of(fd, 7), RDS_RDMA_SUCCESS);
	CHECK(all_bytes(remote, LENGTH, OLD) && all_bytes(sink, LENGTH, NEW));
}

/* UCX and libfabric overwrite the code that they find so. It must be libc's, which `free` runs too. */
static void a_memory_hook_in_the_program_finds_libc(void)
{
	Dl_info found;
	CHECK(dladdr(MADE(dlsym(RTLD_NEXT, "munmap")), &found) && strstr(found.dli_fname, "/libc.so"));
}

MAIN(CASE(every_release), CASE(releases_that_copy), CASE(pages_that_stay_are_shared), CASE(release_amid_traffic),
     CASE(overlapping_regions_share_kept_pages_until_the_last_goes), CASE(a_region_on_demand_follows_its_address),
     CASE(an_allocator_discards_pages_under_regions), CASE(rds_cookies),
     CASE(rds_keeps_the_local_pages_of_a_transfer), CASE(a_memory_hook_in_the_program_finds_libc))
