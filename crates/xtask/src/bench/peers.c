/*
 * What peers on the same host cost a process while they are idle.
 *
 *     peers poll COUNT    the seconds of an empty poll, in a process that has had a message from COUNT peers
 *     peers mesh COUNT    the shared memory of COUNT processes that have each READ 1 MiB from every other
 */
#include "../../../cli/tests/programs/c/mesh.h"

/* Long enough for the device to notice that a channel is idle. */
enum { REST_SECONDS = 2 };

static double empty_poll_seconds(void)
{
	enum { POLLS = 1000 };
	struct ibv_wc wc;
	long polls = 0;
	double start = seconds(), spent;
	for (; (spent = seconds() - start) < 0.25; polls += POLLS)
		for (int i = 0; i < POLLS; i++) EQUAL(ibv_poll_cq(cq, 1, &wc), 0);
	return spent / polls;
}

/* Rank 0 is connected to every other, and no others to each other. */
#define FOR_EACH_NEIGHBOUR(peer) FOR_EACH_PEER(peer) if (!rank || !peer)

static void star_rank(void)
{
	open_rank(PAGE);
	FOR_EACH_NEIGHBOUR(peer) create_qp_to(peer);
	barrier();
	FOR_EACH_NEIGHBOUR(peer) connect_to(peer);
	barrier();
	FOR_EACH_NEIGHBOUR(peer) write_piece_to(peer);
	await_completions(rank ? 1 : ranks - 1);
	barrier();
	FOR_EACH_NEIGHBOUR(peer) check_piece_of(peer);
	if (!rank) {
		/* The first run is the warm-up, in which the peers fall asleep. */
		empty_poll_seconds();
		printf("seconds %.12f\n", empty_poll_seconds());
	}
	barrier();
}

/* This process's share of the shared memory that it maps, so that the sum counts each page once. */
static long shared_bytes(void)
{
	FILE *totals = MADE(fopen("/proc/self/smaps_rollup", "r"));
	long kibibytes;
	char line[256];
	do CHECK(fgets(line, sizeof line, totals));
	while (sscanf(line, "Pss_Shmem: %ld", &kibibytes) != 1);
	return fclose(totals), kibibytes * 1024;
}

/* READs, since their responses touch more of a channel than WRITEs do. */
static void read_piece_from(int peer)
{
	struct ibv_sge piece = entry(pieces, peer * piece_length, piece_length);
	struct end source = mesh->ends[peer][rank];
	source.address += peer * piece_length;
	post(qp_to[peer], request(IBV_WR_RDMA_READ, &piece, 1, source));
}

static void mesh_rank(void)
{
	enum { PIECE = 64 << 10, TOTAL = 1 << 20 };
	open_rank(PIECE);
	connect_all_to_all();
	for (int moved = 0; moved < TOTAL; moved += PIECE) {
		FOR_EACH_PEER(peer) read_piece_from(peer);
		await_completions(ranks - 1);
	}
	barrier();
	FOR_EACH_PEER(peer) check_piece_of(peer);
	sleep(REST_SECONDS);
	barrier();
	mesh->sum += shared_bytes();
	barrier();
	if (!rank) printf("bytes %ld\n", mesh->sum);
}

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	if (!strcmp(argv[1], "poll")) run_ranks(atoi(argv[2]) + 1, star_rank);
	else run_ranks(atoi(argv[2]), mesh_rank);
}
