/* The device in processes that adopt orphans, fork, change their user, lock their memory or end in unusual ways. */
#include "processes.h"
#include <pthread.h>
#include <rdma/ib_user_mad.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>

enum { NOBODY = 65534, MIB = 1 << 20 };

static void reap(int child)
{
	int status;
	EQUAL(waitpid(child, &status, 0), child);
	EQUAL(status, 0);
}

#define IN_CHILD(...) ({ int child_ = fork(); if (!child_) { __VA_ARGS__; exit(0); } child_; })

static void write_to_self(void)
{
	struct ibv_mr *mr = region(PAGE, ALL);
	struct ibv_qp *a = new_qp(IBV_QPT_RC), *b = new_qp(IBV_QPT_RC);
	connect_both(a, b);
	struct end target = end_of(b, mr);
	target.address += 64;
	memset(mr->addr, 7, 64);
	GOOD(run(a, request(IBV_WR_RDMA_WRITE, (struct ibv_sge[]){ entry(mr, 0, 64) }, 1, target)));
	CHECK(all_bytes(mr->addr, 128, 7));
	CHECK(!ibv_destroy_qp(a) && !ibv_destroy_qp(b) && !ibv_dereg_mr(mr));
}

/* Connects two ids of this process, by way of a listener that exists already. */
static void connect_to(int port)
{
	EQUAL(rdma_connect(routed_to("127.0.0.1", port), offer(NULL, 0)), 0);
	EQUAL(rdma_accept(with_qp(EXPECT(CONNECT_REQUEST)), offer(NULL, 0)), 0);
	EXPECT(ESTABLISHED);
	EXPECT(ESTABLISHED);
}

/* Adopting orphans */

static void use_both_servers(void)
{
	open_device();
	close(rds_socket(0));
}

static void adopt_orphans(void) { CHECK(getpid() == 1 || !prctl(PR_SET_CHILD_SUBREAPER, 1)); }

static void no_wait_finds_a_child(void)
{
	siginfo_t info;
	CHECK(wait(NULL) == -1 && errno == ECHILD);
	CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
	CHECK(wait3(NULL, 0, NULL) == -1 && errno == ECHILD);
	CHECK(wait4(-1, NULL, WUNTRACED, NULL) == -1 && errno == ECHILD);
	CHECK(waitid(P_ALL, 0, &info, WEXITED) == -1 && errno == ECHILD);
}

static void waits_for_its_workers(void)
{
	adopt_orphans();
	int status, gate[2], first = IN_CHILD(use_both_servers(), exit(3));
	EQUAL(wait(&status), first);
	EQUAL(WEXITSTATUS(status), 3);
	no_wait_finds_a_child();

	CHECK(!pipe(gate));
	int second = IN_CHILD(use_both_servers(), EQUAL(read(gate[0], &(char){0}, 1), 1));
	errno = EDOM;
	CHECK(waitpid(-1, NULL, WNOHANG) == 0 && errno == EDOM);
	EQUAL(write(gate[1], "", 1), 1);
	EQUAL(wait(NULL), second);

	signal(SIGCHLD, SIG_IGN);
	IN_CHILD(use_both_servers());
	no_wait_finds_a_child();
}

static void opens_the_device_and_waits(void)
{
	adopt_orphans();
	use_both_servers();
	no_wait_finds_a_child();
	waits_for_its_workers();
}

/* Idle servers leave after a second, the RDS service first. */
static void gets_no_sigchld(void)
{
	sigset_t child;
	sigemptyset(&child);
	sigaddset(&child, SIGCHLD);
	sigprocmask(SIG_BLOCK, &child, NULL);
	adopt_orphans();
	reap(IN_CHILD(use_both_servers()));
	EQUAL(sigwaitinfo(&child, NULL), SIGCHLD);
	CHECK(sigtimedwait(&child, NULL, &(struct timespec){ .tv_sec = 3 }) == -1 && errno == EAGAIN);
	use_both_servers();
	write_to_self();
}

/* pthread_exit */

static pthread_t main_thread;
static volatile bool worker_is_done;
static void on_exit_check(void) { puts(worker_is_done ? "passed" : "ended too early"); }

static void *work_after_main(void *unused)
{
	EQUAL(pthread_join(main_thread, NULL), 0);
	if (!context) use_both_servers();
	for (double start = seconds(); seconds() < start + 0.2;) write_to_self();
	worker_is_done = true;
	return unused;
}

static void the_last_thread_opens_the_device_and_ends_the_process(void)
{
	main_thread = pthread_self();
	atexit(on_exit_check);
	EQUAL(pthread_create(&(pthread_t){0}, NULL, work_after_main, NULL), 0);
	pthread_exit(NULL);
}

static void the_last_thread_ends_the_process(void)
{
	use_both_servers();
	listen_on("127.0.0.1", 0);
	the_last_thread_opens_the_device_and_ends_the_process();
}

static void write_at_exit(void) { write_to_self(), puts("passed"); }

static void exit_handlers_can_use_the_device_after_pthread_exit(void)
{
	atexit(write_at_exit);
	open_device();
	pthread_exit(NULL);
}

/* Closed streams */

static void closed_standard_streams_stay_closed(void)
{
	int output = dup(1);
	CHECK(!close(0) && !close(1) && !close(2));
	open_device();
	MADE(ibv_create_comp_channel(context));
	write_to_self();
	listen_on("127.0.0.1", CM_PORT);
	connect_to(CM_PORT);
	/* The program's own descriptor takes the lowest number, as on Linux. */
	int own = rds_socket(4000);
	EQUAL(own, 0);
	rds_send(own, 4000);
	rds_receive(own);
	CHECK(!close(own));
	for (int fd = 0; fd < 3; fd++) CHECK(fcntl(fd, F_GETFD) == -1 && errno == EBADF);
	EQUAL(dup2(output, 1), 1);
}

/* setuid */

static void become_nobody(void) { CHECK(!setgid(NOBODY) && !setuid(NOBODY)); }

static void open_umad(void)
{
	int fd = open("/dev/infiniband/umad0", O_RDWR);
	CHECK(fd >= 0);
	EQUAL(ioctl(fd, IB_USER_MAD_REGISTER_AGENT2, &(struct ib_user_mad_reg_req2){ .qpn = 1, .mgmt_class = 4, .mgmt_class_version = 1 }), 0);
}

/* Each of these would go through in a fabric of nobody's own, where the port is free. */
static void is_still_in_roots_fabric(void)
{
	channel = NULL;
	CHECK(rdma_bind_addr(new_id(RDMA_PS_TCP), address("127.0.0.1", CM_PORT)) && errno == EADDRNOTAVAIL);
	int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
	CHECK(bind(fd, address("127.0.0.1", 4000), sizeof(struct sockaddr_in)) && errno == EADDRINUSE);
}

static void goes_on_after_setuid(void)
{
	int ready[2], done[2];
	CHECK(!pipe(ready) && !pipe(done));
	int holder = IN_CHILD(listen_on("127.0.0.1", CM_PORT), close(done[1]), EQUAL(write(ready[1], "", 1), 1), EQUAL(read(done[0], &(char){0}, 1), 0));
	EQUAL(read(ready[0], &(char){0}, 1), 1);
	open_device();
	int own = rds_socket(4000);
	become_nobody();

	is_still_in_roots_fabric();
	write_to_self();
	open_umad();
	EQUAL(rds_register(own), 0);
	reap(IN_CHILD(closefrom(own + 1), is_still_in_roots_fabric(), rds_send(own, 4000), cq = MADE(ibv_create_cq(context, 8, NULL, NULL, 0)), write_to_self()));
	rds_receive(own);
	close(done[1]);
	reap(holder);
}

static void goes_on_after_chroot(void)
{
	use_both_servers();
	int own = rds_socket(4000);
	rdma_free_devices(MADE(rdma_get_devices(NULL)));
	CHECK(!chroot(getenv("EMPTY")) && !chdir("/"));
	become_nobody();
	write_to_self();
	rds_send(rds_socket(0), 4000);
	rds_receive(own);
	EQUAL(rds_register(own), 0);
	listen_on("127.0.0.1", CM_PORT);
	connect_to(CM_PORT);
	open_umad();
	reap(IN_CHILD(cq = MADE(ibv_create_cq(context, 8, NULL, NULL, 0)), write_to_self()));
}

/* mlockall */

static void limit_locked_memory(void) { CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 8 * MIB, 8 * MIB })); }

static void works_with_locked_memory(void)
{
	reap(IN_CHILD(use_both_servers(), write_to_self()));
	write_to_self();
	listen_on("127.0.0.1", CM_PORT);
	connect_to(CM_PORT);
	int own = rds_socket(4000);
	rds_send(own, 4000);
	rds_receive(own);
	long before = resident(getpid(), "VmLck");
	CHECK(before > 2 * MIB);
	pages(MIB);
	CHECK(resident(getpid(), "VmLck") >= before + MIB);
}

static void mlockall_without_rdma(void)
{
	limit_locked_memory();
	EQUAL(mlockall(MCL_CURRENT), 0);
	CHECK(resident(getpid(), "VmLck") > 2 * MIB);
}

static void mlockall_before_opening(void)
{
	limit_locked_memory();
	EQUAL(mlockall(MCL_CURRENT | MCL_FUTURE), 0);
	open_device();
	works_with_locked_memory();
}

static void mlockall_after_opening(void)
{
	limit_locked_memory();
	open_device();
	write_to_self();
	void *too_much = pages(8 * MIB);
	CHECK(mlockall(MCL_CURRENT) == -1 && errno == ENOMEM);
	EQUAL(resident(getpid(), "VmLck"), 0);
	CHECK(!munmap(too_much, 8 * MIB) && !mlockall(MCL_CURRENT | MCL_FUTURE));
	works_with_locked_memory();
}

/* fork */

/* Returns in a child, once its parent has ended. The first process passes the child's status on. */
#define DAEMONIZE(...) ({ \
	adopt_orphans(); \
	if (fork()) { \
		int status_, reaped_ = 0; \
		for (; wait(&status_) > 0; reaped_++) EQUAL(status_, 0); \
		EQUAL(reaped_, 2); \
		exit(0); \
	} \
	__VA_ARGS__; \
	int parent_ = getpid(); \
	if (fork()) exit(0); \
	while (getppid() == parent_) sched_yield(); })

static void a_daemon_goes_on_with_its_parents_domains(void)
{
	struct ibv_pd *alias;
	DAEMONIZE(open_device(), alias = MADE(ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){ .pd = pd })));
	cq = MADE(ibv_create_cq(context, 8, NULL, NULL, 0));
	write_to_self();
	struct ibv_ah_attr way = way_to(end_of(new_qp(IBV_QPT_UD), NULL));
	MADE(ibv_create_ah(pd, &way));
	MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } }));
	EQUAL(ibv_dealloc_pd(pd), EBUSY);

	/* A parent domain is still the same domain. */
	struct ibv_mr *mr = MADE(ibv_reg_mr(alias, pages(PAGE), PAGE, ALL));
	CHECK(mr->pd == alias);
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	EQUAL(try_connect(qp, end_of(qp, NULL)), 0);
	GOOD(run(qp, request(IBV_WR_RDMA_READ, (struct ibv_sge[]){ entry(mr, 8, 8) }, 1, end_of(qp, mr))));
}

static void a_daemon_goes_on_with_librdmacms_domain(void)
{
	DAEMONIZE(listen_on("127.0.0.1", 0));
	channel = NULL;
	listen_on("127.0.0.1", CM_PORT);
	connect_to(CM_PORT);
}

/* The test reads what each refusal prints. */
static void a_child_is_told_why_other_objects_fail(void)
{
	open_device();
	struct ibv_comp_channel *events = MADE(ibv_create_comp_channel(context));
	struct ibv_srq *srq = MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } }));
	struct ibv_mr *mr = region(PAGE, ALL);
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	struct ibv_qp_init_attr spec = qp_spec(IBV_QPT_RC);
#define NEW_CQ (cq = MADE(ibv_create_cq(context, 8, NULL, NULL, 0)))
	reap(IN_CHILD(CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}) < 0)));
	reap(IN_CHILD(EQUAL(ibv_post_recv(qp, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}), EIO)));
	reap(IN_CHILD(CHECK(!ibv_create_cq(context, 8, NULL, events, 0) && errno == EIO)));
	/* The child's own CQ has the number that the parent's has there. */
	reap(IN_CHILD(NEW_CQ, CHECK(!ibv_create_qp(pd, &spec) && errno == EIO)));
	reap(IN_CHILD(NEW_CQ, spec = qp_spec(IBV_QPT_RC), spec.srq = srq, CHECK(!ibv_create_qp(pd, &spec) && errno == EIO)));
	reap(IN_CHILD(NEW_CQ, qp = new_qp(IBV_QPT_RC), EQUAL(try_connect(qp, end_of(qp, NULL)), 0),
		      EQUAL(run(qp, request(IBV_WR_SEND, (struct ibv_sge[]){ entry(mr, 0, 8) }, 1, end_of(qp, NULL))).status, IBV_WC_LOC_PROT_ERR)));
}

MAIN_UNOPENED(CASE(waits_for_its_workers), CASE(opens_the_device_and_waits), CASE(gets_no_sigchld),
	      CASE(the_last_thread_ends_the_process), CASE(the_last_thread_opens_the_device_and_ends_the_process),
	      CASE(exit_handlers_can_use_the_device_after_pthread_exit), CASE(closed_standard_streams_stay_closed),
	      CASE(goes_on_after_setuid), CASE(goes_on_after_chroot), CASE(mlockall_without_rdma), CASE(mlockall_before_opening),
	      CASE(mlockall_after_opening), CASE(a_daemon_goes_on_with_its_parents_domains),
	      CASE(a_daemon_goes_on_with_librdmacms_domain), CASE(a_child_is_told_why_other_objects_fail))
