#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include "mark.h"

static sigjmp_buf place;
static volatile int ticks;

static inline __attribute__((always_inline)) void send(int signal) {
    long number = SYS_kill;
    __asm__ volatile("syscall" : "+a"(number) : "D"(getpid()), "S"(signal) : "rcx", "r11", "memory");
}

// stack: 5 main sender first second
FUNCTION void second(int signal) { mark(); }

// stack: 5 main sender first
FUNCTION void first(int signal) {
    send(SIGUSR2);
    mark();
}

// stack: 5 main sender
FUNCTION void sender(void) {
    send(SIGUSR1);
    mark();
}

// This handler never returns, and runs on a stack of its own.
// stack: 3 main guard fault escape
FUNCTION void escape(int signal) {
    mark();
    siglongjmp(place, 1);
}

int *volatile nowhere;
FUNCTION void fault(void) {
    marks++;
    *nowhere = 1;
}

// stack: 3 main guard
FUNCTION void guard(void) {
    if (sigsetjmp(place, 1)) mark(); else fault();
    NO_TAIL_CALL();
}

// A timer strikes anywhere, also between a call and its callee.
// calls: 20 tick
FUNCTION void tick(int signal) { ticks++; }
FUNCTION void busy(void) { marks++; }

// stack: 1 main spin
FUNCTION void spin(void) {
    for (int round = 0; round < 20; round++) {
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 500}, 0);
        while (ticks == round) busy();
    }
    mark();
}

// stack: 1 main sender_of_last last
FUNCTION void last(int signal) {
    mark();
    _exit(0);
}
FUNCTION void sender_of_last(void) { send(SIGTERM); }

int main(void) {
    stack_t stack = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    sigaltstack(&stack, 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = escape, .sa_flags = SA_ONSTACK}, 0);
    signal(SIGUSR1, first);
    signal(SIGUSR2, second);
    signal(SIGALRM, tick);
    signal(SIGTERM, last);
    for (int round = 0; round < 5; round++) sender();
    for (int round = 0; round < 3; round++) guard();
    spin();
    sender_of_last();
    return 1;
}
