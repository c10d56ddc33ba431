// One thread computes and one blocks, each under functions of its own, until standard input ends.

#include <pthread.h>
#include <unistd.h>

static volatile long work;

__attribute__((noinline)) void compute(void) {
    for (int i = 0; i < 1000000; i++) work++;
}

__attribute__((noinline)) void *train(void *unused) {
    for (;;) compute();
}

__attribute__((noinline)) void await_batch(void) {
    char batch[200];
    while (read(0, batch, sizeof batch) > 0) work++;
}

__attribute__((noinline)) void load(void) {
    await_batch();
    work++;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, train, NULL);
    load();
    return 0;
}
