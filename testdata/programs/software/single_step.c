// single_step FILE all|between PROGRAM [ARGS]
//
// Writes the address of each instruction that a single-threaded program runs to FILE, as the
// processor reports them. With `between`, only those between its first two SIGURGs.
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t child;
static int status;

static void resume(enum __ptrace_request how, long signal) {
    ptrace(how, child, 0, signal);
    waitpid(child, &status, 0);
}

static unsigned long long position(void) {
    struct user_regs_struct registers;
    ptrace(PTRACE_GETREGS, child, 0, &registers);
    return registers.rip;
}

int main(int count, char **arguments) {
    FILE *out = fopen(arguments[1], "we");
    if ((child = fork()) == 0) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        execvp(arguments[3], arguments + 3);
        _exit(127);
    }
    waitpid(child, &status, 0);
    if (!strcmp(arguments[2], "between")) resume(PTRACE_CONT, 0);

    for (long signal = 0; WIFSTOPPED(status);) {
        unsigned long long address = position();
        unsigned char opcode = ptrace(PTRACE_PEEKTEXT, child, address, 0);
        resume(PTRACE_SINGLESTEP, signal);
        // Delivering a signal stops at the handler, and receiving one runs nothing either.
        int has_run = !signal;
        signal = WIFSTOPPED(status) && WSTOPSIG(status) != SIGTRAP ? WSTOPSIG(status) : 0;
        if (signal == SIGURG) {
            resume(PTRACE_CONT, 0);
            break;
        }
        // Each round of a `rep` is a step, and the trace has it once.
        int is_repeating = WIFSTOPPED(status) && (opcode | 1) == 0xf3 && position() == address;
        if (has_run && !signal && !is_repeating) fprintf(out, "%llx\n", address);
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
