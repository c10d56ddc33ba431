// Launches on a thread that any system call would kill, and prints how often those launches allocated.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int cuLaunchKernel();
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

static __thread int allocations;
static _Atomic int counted = -1;

void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }
void *realloc(void *old, size_t bytes) { return allocations++, __libc_realloc(old, bytes); }

static void launch(int times) {
    while (times--) cuLaunchKernel(&counted, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
}

// Where the kernel has no vDSO clock, reading the time is a system call.
static int forbid_system_calls(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

static void *launcher(void *unused) {
    launch(SETTLING);
    if (!allocations || forbid_system_calls()) _exit(2);
    allocations = 0;
    launch(WATCHED);
    counted = allocations;
    for (;;) {}
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, launcher, NULL);
    while (counted < 0) usleep(1000);
    printf("%d allocations", counted);
}
