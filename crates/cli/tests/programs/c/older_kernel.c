/* Runs its arguments with what Linux has gained since 4.18 refused, as that kernel refuses it. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/mman.h>
#include <linux/seccomp.h>
#include <linux/udp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(member) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, member))
#define REFUSE_IF(test, value, error) BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error)
#define REFUSE_ARGUMENT(call, index, ...) \
	LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3), LOAD(args[index]), REFUSE_IF(__VA_ARGS__)

int main(int, char **argv)
{
	struct sock_filter rules[] = {
		LOAD(nr), REFUSE_IF(BPF_JGT, SYS_rseq, ENOSYS),
		REFUSE_ARGUMENT(SYS_mremap, 3, BPF_JSET, MREMAP_DONTUNMAP, EINVAL),
		REFUSE_ARGUMENT(SYS_madvise, 2, BPF_JGE, MADV_COLD, EINVAL),
		REFUSE_ARGUMENT(SYS_setsockopt, 2, BPF_JEQ, UDP_GRO, ENOPROTOOPT),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = { sizeof rules / sizeof *rules, rules };
	if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) execvp(argv[1], argv + 1);
	perror("older_kernel");
	return 1;
}
