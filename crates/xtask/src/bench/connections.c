/*
 * Makes 1,000 connections between two processes with librdmacm, all open at once, and tears them
 * down. Prints the seconds that this takes. With an argument it goes on for more rounds, and prints
 * by how much the memory of both processes and the daemon grows for each connection.
 */
#include "../../../cli/tests/programs/c/cm.h"
#include <time.h>

/* The daemon keeps a closed connection's last answer for 20 seconds. */
enum { CONNECTIONS = 1000, ROUNDS = 5, LINGER = 22 };

static void round_trip(void)
{
	static struct rdma_cm_id *ids[CONNECTIONS];
	for (int i = 0; i < CONNECTIONS; i++) {
		if (serving)
			EQUAL(rdma_accept(with_qp(EXPECT(CONNECT_REQUEST)), offer(NULL, 0)), 0);
		else
			EQUAL(rdma_connect(routed_to("127.0.0.1", CM_PORT), offer(NULL, 0)), 0);
		ids[i] = EXPECT(ESTABLISHED);
	}
	meet();
	for (int i = 0; i < CONNECTIONS; i++) {
		if (!serving) EQUAL(rdma_disconnect(ids[i]), 0);
		struct rdma_cm_id *id = EXPECT(DISCONNECTED);
		if (serving) EQUAL(rdma_disconnect(id), 0);
		rdma_destroy_qp(id);
		EQUAL(rdma_destroy_id(id), 0);
	}
	meet();
}

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static long resident(int pid)
{
	char text[256];
	long kibibytes = 0;
	snprintf(text, sizeof text, "/proc/%d/status", pid);
	FILE *status = MADE(fopen(text, "r"));
	while (fgets(text, sizeof text, status) && sscanf(text, "RssAnon: %ld", &kibibytes) != 1) {}
	return fclose(status), kibibytes * 1024;
}

int main(int argc, char **argv)
{
	(void)argv;
	int ends[2], server;
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends) && (server = fork()) >= 0);
	serving = !server, side_channel = ends[serving];
	if (serving) listen_on("0.0.0.0", CM_PORT);
	meet();
	double start = now();
	round_trip();
	if (!serving) printf("seconds %f\n", now() - start);

	long after[2];
	for (int batch = 0; argc > 1 && batch < 2; batch++) {
		sleep(batch * LINGER);
		for (int round = 0; round < ROUNDS; round++) round_trip();
		if (!serving) after[batch] = resident(getpid()) + resident(server) + resident(daemon_pid());
		if (!serving && batch) printf("growth %f\n", (double)(after[1] - after[0]) / (ROUNDS * CONNECTIONS));
		meet();
	}
}
