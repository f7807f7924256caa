// A program made of scenarios, of which the first argument picks one. Each prints the same
// whether it is recorded or not. At the end come totals, on standard error, for the trace to match.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(99)))

// Shared with forked children.
static struct {
    long marks;
    long generated_instructions;
} *totals;

static char *program;

__attribute__((noinline)) void mark(void) { __atomic_add_fetch(&totals->marks, 1, __ATOMIC_RELAXED); }

static void print_totals(void) {
    fflush(stdout);
    fprintf(stderr, "marks %ld\ngenerated %ld\n", totals->marks, totals->generated_instructions);
}

static inline void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
    CHECK(sigaction(signal, &action, NULL) == 0);
}

static inline pthread_t start(void *(*function)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, function, argument) == 0);
    return thread;
}

static inline int status_of(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, WUNTRACED) == child);
    return status;
}

struct scenario {
    const char *name;
    void (*run)(void);
};

#define SCENARIO(name) {#name, name}
#define SCENARIOS(...) \
    int main(int count, char **arguments) { \
        struct scenario scenarios[] = {__VA_ARGS__}; \
        program = arguments[0]; \
        totals = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0); \
        setvbuf(stdout, NULL, _IOLBF, 0); \
        for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) { \
            if (count > 1 && !strcmp(arguments[1], scenarios[i].name)) { \
                scenarios[i].run(); \
                print_totals(); \
                return 0; \
            } \
        } \
        return 98; \
    }
