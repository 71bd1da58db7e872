/* What a program finds when it asks for a function by name, or for the host's interfaces. */
#include "common.h"
#include <dlfcn.h>
#include <ifaddrs.h>
#include <net/if.h>

static bool is_in(void *function, const char *library)
{
	Dl_info info;
	return dladdr(function, &info) && strstr(info.dli_fname, library);
}

static void a_verb_found_by_name_is_the_devices(void)
{
	void *library = MADE(dlopen("libibverbs.so.1", RTLD_NOW)), *user = MADE(dlopen("librdmacm.so.1", RTLD_NOW));
	for (void **handle = (void *[]){ library, user, RTLD_DEFAULT, RTLD_NEXT }, **end = handle + 4; handle < end; handle++) {
		CHECK(is_in(dlsym(*handle, "ibv_alloc_pd"), "libanyverbs") && !dlerror());
		CHECK(is_in(dlvsym(*handle, "ibv_alloc_pd", "IBVERBS_1.1"), "libanyverbs") && !dlerror());
		CHECK(is_in(dlsym(*handle, "ibv_wc_status_str"), "libibverbs") && !dlerror());
	}
}

static void other_lookups_are_answered_as_before(void)
{
	void *verbs = MADE(dlopen("libibverbs.so.1", RTLD_NOW)), *libc = MADE(dlopen("libc.so.6", RTLD_NOW));
	CHECK(!dlsym(libc, "ibv_alloc_pd") && strstr(dlerror(), "ibv_alloc_pd"));
	CHECK(!dlsym(verbs, "ibv_no_such_verb") && strstr(dlerror(), "ibv_no_such_verb"));
	CHECK(!dlvsym(verbs, "ibv_alloc_pd", "IBVERBS_9") && strstr(dlerror(), "IBVERBS_9"));
	CHECK(is_in(dlsym(libc, "write"), "libc.so"));
	/* The library follows this program. Were it taken for the caller, the next would be libc's. */
	CHECK(is_in(dlsym(RTLD_NEXT, "write"), "libanyverbs"));
}

static void loopback_gets_an_alias_once_the_device_is_open(void)
{
	for (int round = 0; round < 2; round++) {
		struct ifaddrs *list;
		int found = 0;
		EQUAL(getifaddrs(&list), 0);
		for (struct ifaddrs *it = list; it; it = it->ifa_next) {
			if ((it->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
			EQUAL(ntohl(((struct sockaddr_in *)it->ifa_addr)->sin_addr.s_addr), INADDR_LOOPBACK);
			EQUAL(if_nametoindex(it->ifa_name), if_nametoindex("lo"));
			found++;
		}
		EQUAL(found, 1);
		freeifaddrs(list);
	}
}

/* They are looked up, since the installed headers may be older. */
static void recent_verbs_work(void)
{
	struct request { size_t length; int access; uint64_t given, iova; void *address; uint64_t rest[4]; };
	struct ibv_mr *(*reg_mr_ex)(struct ibv_pd *, struct request *) = MADE(dlsym(RTLD_DEFAULT, "ibv_reg_mr_ex"));
	int (*port_speed)(struct ibv_context *, uint32_t, uint64_t *) = MADE(dlsym(RTLD_DEFAULT, "ibv_query_port_speed"));
	uint64_t speed;
	CHECK(!port_speed(context, 1, &speed) && speed == 1000);
	EQUAL(port_speed(context, 2, &speed), EINVAL);

	enum { IOVA = 1, ADDRESS = 2, DESCRIPTOR = 4 };
	struct ibv_mr *from = region(PAGE, 0), *to = MADE(reg_mr_ex(pd, &(struct request){ PAGE, ALL, IOVA | ADDRESS, 1 << 20, pages(PAGE), {0} }));
	struct ibv_qp *a = new_qp(IBV_QPT_RC), *b = new_qp(IBV_QPT_RC);
	connect_both(a, b);
	memset(from->addr, 7, PAGE);
	GOOD(run(a, request(IBV_WR_RDMA_WRITE, (struct ibv_sge[]){ entry(from, 0, PAGE) }, 1, (struct end){ .key = to->rkey, .address = 1 << 20 })));
	CHECK(all_bytes(to->addr, PAGE, 7));
	CHECK(!reg_mr_ex(pd, &(struct request){ .length = PAGE, .given = DESCRIPTOR }) && errno == EOPNOTSUPP);
}

MAIN(CASE(a_verb_found_by_name_is_the_devices), CASE(other_lookups_are_answered_as_before),
     CASE(loopback_gets_an_alias_once_the_device_is_open), CASE(recent_verbs_work))
