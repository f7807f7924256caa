// A short program with the things that are hardest on return compression.
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static jmp_buf escape;

static void on_signal(int signal) { printf("signal %d\n", signal); }

static int compare(const void *a, const void *b) { return *(int *)a - *(int *)b; }

__attribute__((noinline)) static int descend(int depth, int escapes) {
    if (depth == 0 && escapes) longjmp(escape, 1);
    volatile int below = depth ? descend(depth - 1, escapes) : raise(SIGUSR1);
    return below + 1;
}

int main(void) {
    signal(SIGUSR1, on_signal);
    if (!setjmp(escape)) descend(10, 1);
    int numbers[100];
    for (int i = 0; i < 100; i++) numbers[i] = i * 37 % 101;
    qsort(numbers, 100, sizeof *numbers, compare);
    printf("%d %d\n", numbers[50], descend(200, 0));
    return 3;
}
