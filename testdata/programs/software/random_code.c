// Runs generated code, and prints the data that it leaves: its registers and flags among them.
//
// random_code ROUNDS [writable] [signals]
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

struct generated {
    void (*run)(void);
    char *end;
    unsigned long *data, *data_end;
};
extern struct generated generated;

static timer_t timer;
static volatile int is_armed;

static void on_timer(int signal) { is_armed = 0; }

int main(int count, char **arguments) {
    int has_signals = !strcmp(arguments[count - 1], "signals");
    if (count > 2 && !strcmp(arguments[2], "writable")) {
        size_t size = generated.end - (char *)generated.run;
        if (mprotect(generated.run, size, PROT_READ | PROT_WRITE | PROT_EXEC)) return 1;
    }
    signal(SIGALRM, on_timer);
    timer_create(CLOCK_MONOTONIC, NULL, &timer);
    raise(SIGURG);
    for (int round = 0; round < atoi(arguments[1]); round++) {
        // One at a time, so that the program gets on however long each takes.
        if (has_signals && !is_armed) {
            is_armed = 1;
            timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 5000 + rand() % 20000}, NULL);
        }
        generated.run();
    }
    raise(SIGURG);
    signal(SIGALRM, SIG_IGN);
    for (unsigned long *word = generated.data; word < generated.data_end; word++) printf("%lx\n", *word);
}
