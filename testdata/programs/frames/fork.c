/* A child's trace begins in mid-stack. Its outer frames show only when it returns to them. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "mark.h"

static volatile pid_t child = -1;

// Parent and child both mark, but only the parent made the calls.
// stack: 2 main outer inner*3
// calls: 3 inner
FUNCTION void inner(int levels) {
    if (levels > 1) {
        inner(levels - 1);
    } else {
        child = fork();
        mark();
    }
    NO_TAIL_CALL();
}

// stack: 2 main outer
// calls: 1 outer
FUNCTION void outer(void) {
    inner(3);
    mark();
    NO_TAIL_CALL();
}

// This child begins inside a signal handler.
// stack: 2 main interrupted ... handler
// calls: 1 handler
FUNCTION void handler(int signal) {
    child = fork();
    mark();
    NO_TAIL_CALL();
}

// stack: 2 main interrupted
// calls: 1 interrupted
FUNCTION void interrupted(void) {
    kill(getpid(), SIGUSR1);
    mark();
    NO_TAIL_CALL();
}

int main(void) {
    outer();
    if (child == 0) return 0;
    wait(0);
    signal(SIGUSR1, handler);
    interrupted();
    if (child != 0) wait(0);
    return 0;
}
