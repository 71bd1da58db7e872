/* Hooked functions whose versions differ. With -DOLD the program imports the first version of each. */
#include "common.h"
#include <ftw.h>
#include <glob.h>
#include <gnu/libc-version.h>
#include <spawn.h>
#include <sys/stat.h>

#ifdef OLD
__asm__(".symver realpath,realpath@GLIBC_2.2.5\n.symver nftw,nftw@GLIBC_2.2.5\n"
	".symver glob,glob@GLIBC_2.2.5\n.symver posix_spawn,posix_spawn@GLIBC_2.2.5");
#endif

static int stop(const char *path, const struct stat *status, int kind, struct FTW *at) { return 1; }

/* Prints what each function does where its versions differ. */
int main(void)
{
	char folder[] = "/tmp/anyverbs-versions-XXXXXX";
	glob_t matches;
	pid_t child;
	CHECK(mkdtemp(folder) && !chdir(folder) && !symlink("none", "dangling"));
	CHECK(!close(open("script", O_WRONLY | O_CREAT, 0700)));
	fputs(gnu_get_libc_version(), stderr);
	printf("realpath %d\n", !!realpath("/", NULL));
	printf("nftw %d\n", nftw(".", stop, 4, 1 << 20));
	printf("glob %d", glob("dangling", 0, NULL, &matches));
	matches = (glob_t){ .gl_stat = stat, .gl_lstat = lstat };
	printf(" %d\n", glob("dangling", GLOB_ALTDIRFUNC, NULL, &matches));
	printf("posix_spawn %d\n", posix_spawn(&child, "script", NULL, NULL, (char *[]){ "script", NULL }, environ));
	wait(NULL);
	CHECK(!unlink("dangling") && !unlink("script") && !rmdir(folder));
}
