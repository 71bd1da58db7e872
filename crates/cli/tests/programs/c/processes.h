/* What the programs about processes, users and failing devices share. */
#include "cm.h"
#include <linux/rds.h>

static inline int rds_socket(int port)
{
	int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
	CHECK(fd >= 0 && !bind(fd, address("127.0.0.1", port), sizeof(struct sockaddr_in)));
	return fd;
}

static inline void rds_send(int fd, int port) { EQUAL(sendto(fd, "rds", 3, 0, address("127.0.0.1", port), sizeof(struct sockaddr_in)), 3); }
static inline void rds_receive(int fd) { EQUAL(recv(fd, (char[8]){0}, 8, 0), 3); }

static inline int rds_register(int fd)
{
	static char memory[64];
	static uint64_t cookie;
	struct rds_get_mr_args args = { { (uintptr_t)memory, sizeof memory }, (uintptr_t)&cookie, 0 };
	return setsockopt(fd, SOL_RDS, RDS_GET_MR, &args, sizeof args);
}

/* As MAIN, for cases that start with the device closed. */
#define MAIN_UNOPENED(...) \
	int main(int argc, char **argv) \
	{ \
		struct test_case cases[] = { __VA_ARGS__ }; \
		setvbuf(stdout, NULL, _IONBF, 0); \
		for (size_t i = 0; i < COUNT(cases); i++) { \
			if (argc < 2 || strcmp(argv[1], cases[i].name)) continue; \
			cases[i].body(); \
			return puts("passed") < 0; \
		} \
		FAIL("no such case\n"); \
	}
