/* Processes on one host, called ranks, that connect to each other. Their parent only watches them. */
#include "processes.h"
#include "pattern.h"
#include <pthread.h>
#include <sys/prctl.h>

enum { MAX_RANKS = 201 };

static struct {
	pthread_barrier_t barrier;
	pid_t pids[MAX_RANKS];
	/* ends[a][b] is rank a's end of its connection to rank b. */
	struct end ends[MAX_RANKS][MAX_RANKS];
	/* For whatever the ranks add up. */
	_Atomic long sum;
} *mesh;

static int rank, ranks;
static struct ibv_qp *qp_to[MAX_RANKS];
/* A piece for each rank. A rank's own piece is what it sends, and the others are where its peers WRITE. */
static struct ibv_mr *pieces;
static size_t piece_length;

static inline void barrier(void) { pthread_barrier_wait(&mesh->barrier); }

static inline char *piece_of(int owner) { return (char *)pieces->addr + owner * piece_length; }

static inline void open_rank(size_t length)
{
	open_device();
	/* Ranks that spun would take the cores from the daemon and from each other. */
	cq = MADE(ibv_create_cq(context, MAX_RANKS, NULL, MADE(ibv_create_comp_channel(context)), 0));
	pieces = region(ranks * (piece_length = length), ALL);
	fill_pattern(piece_of(rank), length, rank);
}

/* Runs `body` in each of `count` new processes, and fails as soon as one of them does. */
static inline void run_ranks(int count, void (*body)(void))
{
	pthread_barrierattr_t shared;
	mesh = mmap(NULL, sizeof *mesh, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK((ranks = count) <= MAX_RANKS && mesh != MAP_FAILED && !pthread_barrierattr_init(&shared));
	CHECK(!pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED) && !pthread_barrier_init(&mesh->barrier, &shared, count));
	for (rank = 0; rank < count; rank++) {
		if (MADE(fork() + 1) > 1) continue;
		CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
		mesh->pids[rank] = getpid();
		body();
		exit(0);
	}
	for (int status; wait(&status) > 0;) EQUAL(status, 0);
}

static inline void create_qp_to(int peer) { mesh->ends[rank][peer] = end_of(qp_to[peer] = new_qp(IBV_QPT_RC), pieces); }

static inline void connect_to(int peer)
{
	struct ibv_qp_attr attributes = attributes_for(mesh->ends[peer][rank]);
	attributes.timeout = 14;
	EQUAL(bring_up(qp_to[peer], attributes, IBV_QPS_RTS), 0);
}

#define FOR_EACH_PEER(peer) for (int peer = 0; peer < ranks; peer++) if (peer != rank)

static inline void connect_all_to_all(void)
{
	FOR_EACH_PEER(peer) create_qp_to(peer);
	barrier();
	FOR_EACH_PEER(peer) connect_to(peer);
	barrier();
}

static inline void write_piece_to(int peer)
{
	struct ibv_sge piece = entry(pieces, rank * piece_length, piece_length);
	struct end target = mesh->ends[peer][rank];
	target.address += rank * piece_length;
	post(qp_to[peer], request(IBV_WR_RDMA_WRITE, &piece, 1, target));
}

static inline void await_completions(int count)
{
	for (bool armed = false; count;) {
		struct ibv_wc wc;
		if (ibv_poll_cq(cq, 1, &wc)) {
			GOOD(wc), count--;
		} else if ((armed = !armed)) {
			EQUAL(ibv_req_notify_cq(cq, 0), 0);
		} else {
			EQUAL(ibv_get_cq_event(cq->channel, &(struct ibv_cq *){0}, &(void *){0}), 0);
			ibv_ack_cq_events(cq, 1);
		}
	}
}

static inline void write_to_all(void)
{
	FOR_EACH_PEER(peer) write_piece_to(peer);
	await_completions(ranks - 1);
}

static inline void check_piece_of(int peer) { CHECK(has_pattern(piece_of(peer), piece_length, peer, 0)); }
