/*
 * Runs its arguments with every request for another size of socket buffer ignored. The buffers keep the
 * default of 212,992 bytes, much as where net.core.rmem_max and wmem_max have that common value.
 */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(member) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, member))
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define ALLOW_UNLESS(value) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 1, 0), ALLOW
/* With an errno of 0, the call succeeds without being made. */
#define IGNORE_IF(value) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO)

int main(int, char **argv)
{
	struct sock_filter rules[] = {
		LOAD(nr), ALLOW_UNLESS(SYS_setsockopt),
		LOAD(args[1]), ALLOW_UNLESS(SOL_SOCKET),
		LOAD(args[2]), IGNORE_IF(SO_RCVBUF), IGNORE_IF(SO_SNDBUF),
		ALLOW,
	};
	struct sock_fprog filter = { sizeof rules / sizeof *rules, rules };
	if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) execvp(argv[1], argv + 1);
	perror("default_buffers");
	return 1;
}
