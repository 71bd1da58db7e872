/* What a thread can rely on from ibv_poll_cq, whatever other threads and processes do meanwhile. */
#include "processes.h"
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/stat.h>

/*
 * The sender raises a flag once its SEND has completed, and the receiver looks at the flag whenever its CQ
 * is empty. A program that takes "empty, and the flag is up" for the end loses the message, as libfabric's
 * rxm would. On hardware that takes a preemption between the poll and the look, which no device can rule
 * out, so a few rounds are allowed for.
 */
static void empty_poll_is_not_stale(void)
{
	enum { ROUNDS = 200, PREEMPTED = 2 };
	struct { _Atomic int posted, sent; } *round = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int ends[2], stale = 0, status;
	CHECK(round != MAP_FAILED && !socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	bool sends = MADE(fork() + 1) == 1;
	side_channel = ends[sends];
	open_device();
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	struct ibv_wc wc;
	connect_across(qp, NULL);
	if (sends) {
		CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
		for (int i = 1; i <= ROUNDS; round->sent = i++) {
			while (round->posted != i) usleep(100);
			post(qp, empty_send());
			while (!ibv_poll_cq(cq, 1, &wc)) usleep(100);
			GOOD(wc);
		}
		exit(0);
	}
	for (int i = 1; i <= ROUNDS; i++) {
		bool missed = false;
		post_receive(qp, i, NULL, 0);
		round->posted = i;
		while (!ibv_poll_cq(cq, 1, &wc)) missed |= round->sent == i;
		EQUAL(GOOD(wc).wr_id, i);
		stale += missed;
	}
	CHECK(wait(&status) > 0 && !status);
	if (stale > PREEMPTED) FAIL("the CQ was empty after the SEND had completed in %d of %d rounds\n", stale, ROUNDS);
}

/* Whether a thread of this process is in a write to the pipe of which `end` is an end. */
static bool is_being_written(int end)
{
	struct stat wanted, written;
	bool found = false;
	CHECK(!fstat(end, &wanted));
	DIR *threads = MADE(opendir("/proc/self/task"));
	for (struct dirent *thread; !found && (thread = readdir(threads));) {
		char path[300];
		unsigned call, fd;
		snprintf(path, sizeof path, "/proc/self/task/%s/syscall", thread->d_name);
		FILE *file = thread->d_name[0] == '.' ? NULL : fopen(path, "r");
		if (!file) continue;
		found = fscanf(file, "%u %x", &call, &fd) == 2 && (call == SYS_write || call == SYS_writev) &&
			!fstat(fd, &written) && written.st_dev == wanted.st_dev && written.st_ino == wanted.st_ino;
		fclose(file);
	}
	return closedir(threads), found;
}

static void *send_with_a_wrong_key(void *qp)
{
	struct ibv_sge nowhere = { PAGE, 8, 1 };
	EQUAL(run(qp, request(IBV_WR_SEND, &nowhere, 1, (struct end){0})).status, IBV_WC_LOC_PROT_ERR);
	return NULL;
}

/*
 * Run with --explain. One thread's failure is explained into a full pipe, which is read only after another
 * thread's poll has returned and its message has crossed.
 */
static void full_stderr_stalls_no_other_thread(void)
{
	open_device();
	struct ibv_qp *failing = new_qp(IBV_QPT_RC);
	connect_both(failing, new_qp(IBV_QPT_RC));
	cq = MADE(ibv_create_cq(context, 4, NULL, NULL, 0));
	struct ibv_qp *a = new_qp(IBV_QPT_RC), *b = new_qp(IBV_QPT_RC);
	connect_both(a, b);

	int ends[2];
	CHECK(!pipe(ends));
	int capacity = fcntl(ends[1], F_SETPIPE_SZ, PAGE);
	char *text = pages(capacity + 1);
	EQUAL(write(ends[1], text, capacity), capacity);
	EQUAL(dup2(ends[1], STDERR_FILENO), STDERR_FILENO);
	/* From here on a failed check hangs too. The alarm ends either hang, and judges no speed. */
	alarm(30);

	pthread_t thread;
	CHECK(!pthread_create(&thread, NULL, send_with_a_wrong_key, failing));
	while (!is_being_written(ends[0])) usleep(1000);
	puts("the explanation is blocked");
	EQUAL(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}), 0);
	puts("the poll has returned");
	post_receive(b, 0, NULL, 0);
	GOOD(run(a, empty_send())), GOOD(next_on(cq));

	EQUAL(read(ends[0], text, capacity), capacity);
	CHECK(read(ends[0], text, capacity) > 0 && !pthread_join(thread, NULL));
	puts(text);
}

MAIN_UNOPENED(CASE(empty_poll_is_not_stale), CASE(full_stderr_stalls_no_other_thread))
