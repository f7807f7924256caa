// deep_and_wide DEPTH THREADS ROUNDS
// Recurses DEPTH deep, leaves a fault by siglongjmp, then has THREADS threads call `spin` ROUNDS
// times each. `descend` is called DEPTH times, and `on_fault` once.

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>

static volatile unsigned sink;
static unsigned *volatile nowhere;
static sigjmp_buf recovery;
static long depth, rounds;

__attribute__((noipa)) void descend(long left) {
    if (left > 1)
        descend(left - 1);
    sink++;
}

__attribute__((noipa)) unsigned spin(unsigned state) {
    state = state * 1664525 + 1013904223;
    for (unsigned turn = 0; turn < state >> 30; turn++)
        sink = turn;
    return state;
}

static void on_fault(int signal) { siglongjmp(recovery, signal); }

static void *deep(void *unused) {
    descend(depth);
    return unused;
}

static void *wide(void *seed) {
    unsigned state = (long)seed;
    for (long round = 0; round < rounds; round++)
        state = spin(state);
    return seed;
}

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    depth = atol(argv[1]), rounds = atol(argv[3]);
    long count = atol(argv[2]);
    pthread_t *threads = calloc(count + 1, sizeof *threads);
    pthread_attr_t stack;
    pthread_attr_init(&stack);
    pthread_attr_setstacksize(&stack, depth * 64 + (1 << 20));
    pthread_create(&threads[count], &stack, deep, 0);
    pthread_join(threads[count], 0);

    signal(SIGSEGV, on_fault);
    if (!sigsetjmp(recovery, 1))
        sink = *nowhere;

    pthread_attr_setstacksize(&stack, 1 << 18);
    for (long index = 0; index < count; index++)
        if (pthread_create(&threads[index], &stack, wide, (void *)index))
            return 1;
    for (long index = 0; index < count; index++)
        pthread_join(threads[index], 0);
    return 0;
}
