// Preloaded, it makes every folder act as a mount whose locks reach no other process.
// WEAK_MOUNT=1 also takes away exclusive renames, as NFS does, and 2 hard links as well.
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

int flock(int descriptor, int operation) { return 0; }

// The program makes these calls without the C library, so only a filter can fail them.
static void fail(int call, int error) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) abort();
}

__attribute__((constructor)) static void weaken(void) {
    int level = atoi(getenv("WEAK_MOUNT"));
    if (level >= 1) fail(SYS_renameat2, EINVAL);
    if (level >= 2) fail(SYS_linkat, EPERM);
}
