// Signals of every kind, and what their handlers see.
#include "scenario.h"
#include <setjmp.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <time.h>
#include <ucontext.h>

#define REGISTER(context, name) ((ucontext_t *)(context))->uc_mcontext.gregs[REG_##name]

static volatile long count;
static sigjmp_buf escape;

static void set_timer(long microseconds) {
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    setitimer(ITIMER_REAL, &timer, NULL);
}

static void on_count(int signal, siginfo_t *info, void *context) {
    mark();
    count++;
}

static void on_escape(int signal, siginfo_t *info, void *context) {
    mark();
    siglongjmp(escape, 1);
}

static void *make_system_calls(void *unused) {
    while (count < 1500) {
        CHECK(syscall(SYS_getpid) > 0);
        munmap(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
        for (volatile int i = 0; i < 300; i++) {}
    }
    return NULL;
}

// Signals strike anywhere in the runtime, and in other handlers' returns.
static void timer(void) {
    handle(SIGALRM, on_count, 0);
    pthread_t thread = start(make_system_calls, NULL);
    set_timer(300);
    make_system_calls(NULL);
    pthread_join(thread, NULL);
    set_timer(0);
    signal(SIGALRM, SIG_IGN);
}

// The timer is faster than the recorder can deliver its signals.
static void fast_timer(void) {
    handle(SIGALRM, on_count, SA_RESTART);
    set_timer(20);
    for (volatile long i = 0; i < 1000000; i++) {}
    sigset_t mask;
    for (int i = 0; i < 20; i++) {
        sigprocmask(SIG_BLOCK, NULL, &mask);
        CHECK(!sigismember(&mask, SIGALRM));
        pause();
    }
    set_timer(0);
    signal(SIGALRM, SIG_IGN);
}

static char *page;
extern char store[], illegal[], divide[], after_trap[], skipped[];

static void on_store(int signal, siginfo_t *info, void *context) {
    mark();
    printf("exact: rip %d, address %d, r11 %llx, rcx %llx\n", REGISTER(context, RIP) == (long)store,
           info->si_addr == page, REGISTER(context, R11), REGISTER(context, RCX));
    mprotect(page, 4096, PROT_READ | PROT_WRITE);
}

static void on_bad_target(int signal, siginfo_t *info, void *context) {
    mark();
    printf("code %d, at the page: rip %d, address %d\n", info->si_code,
           REGISTER(context, RIP) == (long)page, info->si_addr == page);
    mprotect(page, 4096, PROT_READ | PROT_EXEC);
}

static void resumed_faults(void) {
    page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    handle(SIGSEGV, on_store, 0);
    asm volatile("mov $0xc3, %%r11d; mov $7, %%ecx; store: mov %%r11, (%0)" ::"r"(page)
                 : "r11", "rcx", "memory");
    handle(SIGSEGV, on_bad_target, 0);
    ((void (*)(void))page)();
    totals->generated_instructions++;
    // And again, now that it has been translated.
    mprotect(page, 4096, PROT_READ);
    ((void (*)(void))page)();
    totals->generated_instructions++;
}

static char *expected;

static void on_skip(int signal, siginfo_t *info, void *context) {
    mark();
    printf("signal %d, code %d, rip %d, address %d\n", signal, info->si_code,
           REGISTER(context, RIP) == (long)expected, info->si_addr == expected);
    REGISTER(context, RIP) += signal == SIGTRAP ? 0 : 2;
    REGISTER(context, R11) = 1000 + signal;
    REGISTER(context, EFL) |= 1;
}

#define PROVOKE(label, code) \
    do { \
        long value; \
        expected = label; \
        asm volatile("xor %%ecx, %%ecx; " code "; adc $0, %%r11; mov %%r11, %0" : "=r"(value) \
                     :: "rax", "rcx", "rdx", "r11", "memory"); \
        printf("r11 and carry: %ld\n", value); \
    } while (0)

static void rewritten_context(void) {
    handle(SIGILL, on_skip, 0);
    handle(SIGFPE, on_skip, 0);
    handle(SIGTRAP, on_skip, 0);
    PROVOKE(illegal, "illegal: ud2");
    PROVOKE(skipped, "skipped: .byte 0x06, 0x06");
    PROVOKE(divide, "divide: div %%ecx");
    PROVOKE(after_trap, "int3; after_trap:");
}

static int ends[2];

static void on_fill_pipe(int signal, siginfo_t *info, void *context) {
    mark();
    if (++count == 3) CHECK(write(ends[1], "x", 1) == 1);
}

static void restarts(void) {
    char byte;
    CHECK(pipe(ends) == 0);
    handle(SIGALRM, on_fill_pipe, SA_RESTART);
    set_timer(2000);
    printf("restarted: %zd\n", read(ends[0], &byte, 1));
    handle(SIGALRM, on_count, 0);
    printf("not restarted: %zd\n", read(ends[0], &byte, 1));
    printf("errno %d\n", errno);
    printf("sleep: %d\n", sleep(100) > 0);
    set_timer(0);
    signal(SIGALRM, SIG_IGN);
}

// A traced thread is woken even by signals that it ignores.
static void ignored_signals(void) {
    signal(SIGALRM, SIG_IGN);
    set_timer(2000);
    struct epoll_event event;
    printf("epoll_wait: %d\n", epoll_wait(epoll_create1(0), &event, 1, 30));
    sigset_t none;
    sigemptyset(&none);
    struct timespec timeout = {0, 30000000};
    sigtimedwait(&none, NULL, &timeout);
    printf("sigtimedwait: errno %d\n", errno);
    printf("nanosleep: %d\n", nanosleep(&timeout, NULL));
}

static int recurse(volatile char *outer) {
    volatile char inner[256] = {0};
    return outer ? recurse(inner) + inner[0] : 0;
}

static void stack_overflow(void) {
    stack_t stack = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    CHECK(sigaltstack(&stack, NULL) == 0);
    handle(SIGSEGV, on_escape, SA_ONSTACK);
    for (int i = 0; i < 2; i++) {
        if (!sigsetjmp(escape, 1)) recurse("");
        puts("escaped");
    }
}

static void on_value(int signal, siginfo_t *info, void *context) {
    mark();
    printf("signal %d, value %d\n", signal, info->si_value.sival_int);
}

// Several are delivered at once, one on top of the other, with SIGTRAP blocked all along.
static void masks_and_queues(void) {
    sigset_t all, none, now;
    sigfillset(&all);
    sigemptyset(&none);
    handle(SIGTRAP, on_value, 0);
    sigprocmask(SIG_BLOCK, &all, NULL);
    for (int i = 0; i < 9; i++) {
        handle(SIGRTMIN + i % 3, on_value, 0);
        sigqueue(getpid(), SIGRTMIN + i % 3, (union sigval){i});
    }
    raise(SIGCHLD);
    sigaddset(&none, SIGTRAP);
    printf("sigsuspend: %d\n", sigsuspend(&none));
    sigprocmask(SIG_SETMASK, &none, &now);
    printf("blocked again: %d\n", sigismember(&now, SIGRTMIN));
    struct sigaction action;
    sigaction(SIGTRAP, NULL, &action);
    printf("SIGTRAP keeps its handler: %d\n", action.sa_sigaction == on_value);
}

static void stopped_child(void) {
    pid_t child = fork();
    if (child == 0) {
        raise(SIGSTOP);
        mark();
        _exit(7);
    }
    printf("stopped: %x\n", status_of(child));
    usleep(20000);
    printf("marks while stopped: %ld\n", totals->marks);
    kill(child, SIGCONT);
    printf("ended: %x\n", status_of(child));
}

#define CHANGE_FLAGS(how) asm volatile("sub $128, %%rsp; pushf; " how ", (%%rsp); popf; add $128, %%rsp" ::: "memory")

static void on_unaligned(int signal, siginfo_t *info, void *context) {
    CHANGE_FLAGS("andl $~(1 << 18)");
    on_escape(signal, info, context);
}

// With the flag set, the program's unaligned accesses fault, and the recorder's must not.
static void alignment_check(void) {
    static char bytes[16] __attribute__((aligned(8)));
    handle(SIGBUS, on_unaligned, 0);
    if (!sigsetjmp(escape, 1)) {
        CHANGE_FLAGS("orl $1 << 18");
        for (volatile int i = 0; i < 5; i++) mark();
        *(volatile int *)(bytes + 1) = 1;
    }
    CHANGE_FLAGS("andl $~(1 << 18)");
    printf("marks: %ld\n", totals->marks);
}

static void crash(void) {
    asm volatile("xor %eax, %eax; .globl before_crash; before_crash: nop; mov (%rax), %eax");
}

// Says that it is ready, and echoes a line. It tidies up before it stops, as editors do.
static void on_suspend(int number, siginfo_t *info, void *context) {
    CHECK(write(1, "suspending\n", 11) == 11);
    signal(SIGTSTP, SIG_DFL);
    raise(SIGTSTP);
}

static void suspendable(void) {
    char line[16];
    handle(SIGTSTP, on_suspend, SA_RESTART);
    printf("%d\n", getpid());
    fputs(fgets(line, sizeof line, stdin), stdout);
}

SCENARIOS(SCENARIO(timer), SCENARIO(fast_timer),
          SCENARIO(resumed_faults), SCENARIO(rewritten_context),
          SCENARIO(restarts), SCENARIO(ignored_signals), SCENARIO(stack_overflow),
          SCENARIO(masks_and_queues), SCENARIO(stopped_child), SCENARIO(alignment_check),
          SCENARIO(crash), SCENARIO(suspendable))
