// Preloaded, sets the wall clock ahead by the seconds that the link `clock` names at that moment.
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    char seconds[32] = {0};
    int result = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME && readlink("clock", seconds, sizeof seconds - 1) > 0) time->tv_sec += atol(seconds);
    return result;
}
