/*
 * Connects 100 RC queue pairs to a second process, then does nothing for a second and prints
 * what that cost. Each QP first carries one message each way, so that whatever a device sets up
 * only on first use is counted too.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, strerror(errno)); \
            exit(1); \
        } \
    } while (0)

enum { QPS = 100, DEPTH = 128, PORT = 1, GID_INDEX = 0 };

struct address {
    union ibv_gid gid;
    uint32_t qpn[QPS];
};

/* Sends `size` bytes to the other process, and waits for as many from it. */
static void exchange(int channel, const void *ours, void *theirs, ssize_t size)
{
    CHECK(send(channel, ours, size, 0) == size);
    CHECK(recv(channel, theirs, size, MSG_WAITALL) == size);
}

static void meet(int channel)
{
    char byte = 0;
    exchange(channel, &byte, &byte, 1);
}

static void connect_qp(struct ibv_qp *qp, union ibv_gid gid, uint32_t qpn)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = PORT,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qpn,
        .ah_attr = {
            .is_global = 1,
            .port_num = PORT,
            .grh = {.dgid = gid, .sgid_index = GID_INDEX, .hop_limit = 1},
        },
        .max_dest_rd_atomic = 1,
        .max_rd_atomic = 1,
        .min_rnr_timer = 12,
        .timeout = 14,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                             IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void connect_and_greet(int channel)
{
    static uint64_t buffer[2];
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    struct ibv_mr *mr = ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE);
    CHECK(mr);
    struct ibv_cq *cq = ibv_create_cq(context, 2 * QPS, NULL, NULL, 0);
    CHECK(cq);

    struct ibv_qp *qps[QPS];
    struct address ours, theirs;
    CHECK(!ibv_query_gid(context, PORT, GID_INDEX, &ours.gid));
    for (int i = 0; i < QPS; i++) {
        struct ibv_qp_init_attr init = {
            .qp_type = IBV_QPT_RC,
            .send_cq = cq,
            .recv_cq = cq,
            .sq_sig_all = 1,
            .cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
        };
        qps[i] = ibv_create_qp(pd, &init);
        CHECK(qps[i]);
        ours.qpn[i] = qps[i]->qp_num;
    }
    exchange(channel, &ours, &theirs, sizeof ours);

    struct ibv_sge in = {(uintptr_t)&buffer[0], sizeof buffer[0], mr->lkey};
    struct ibv_sge out = {(uintptr_t)&buffer[1], sizeof buffer[1], mr->lkey};
    for (int i = 0; i < QPS; i++) {
        struct ibv_recv_wr request = {.sg_list = &in, .num_sge = 1}, *bad;
        connect_qp(qps[i], theirs.gid, theirs.qpn[i]);
        CHECK(!ibv_post_recv(qps[i], &request, &bad));
    }
    meet(channel);
    for (int i = 0; i < QPS; i++) {
        struct ibv_send_wr request = {.opcode = IBV_WR_SEND, .sg_list = &out, .num_sge = 1}, *bad;
        CHECK(!ibv_post_send(qps[i], &request, &bad));
    }
    for (int left = 2 * QPS; left > 0;) {
        struct ibv_wc completion;
        int polled = ibv_poll_cq(cq, 1, &completion);
        CHECK(polled == 0 || (polled == 1 && completion.status == IBV_WC_SUCCESS));
        left -= polled;
    }
    meet(channel);
}

static double seconds(clockid_t clock)
{
    struct timespec now;
    CHECK(!clock_gettime(clock, &now));
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Pages of files are left out: every process that maps a library shares them. */
static long own_bytes(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status);
    char line[256];
    long total = 0, kib;
    while (fgets(line, sizeof line, status))
        if (sscanf(line, "RssAnon: %ld", &kib) == 1 || sscanf(line, "RssShmem: %ld", &kib) == 1)
            total += kib * 1024;
    fclose(status);
    return total;
}

int main(void)
{
    int channel[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    pid_t child = fork();
    CHECK(child >= 0);
    int own_end = child == 0;
    /* So that either process notices the other's death. */
    close(channel[!own_end]);
    connect_and_greet(channel[own_end]);

    if (child) {
        double cpu = seconds(CLOCK_PROCESS_CPUTIME_ID), wall = seconds(CLOCK_MONOTONIC);
        sleep(1);
        cpu = seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu;
        wall = seconds(CLOCK_MONOTONIC) - wall;
        printf("core_share %f\nown_bytes %ld\n", cpu / wall, own_bytes());
    }
    meet(channel[own_end]);
    int status = 0;
    CHECK(!child || (waitpid(child, &status, 0) == child && status == 0));
    return 0;
}
