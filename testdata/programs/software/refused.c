// What the software recorder cannot follow.
#include "scenario.h"
#include <asm/prctl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <setjmp.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>

static void sets_gs(void) { syscall(SYS_arch_prctl, ARCH_SET_GS, &totals); }

static void reads_through_gs(void) { asm volatile("mov %%gs:(%0), %%eax" ::"r"(&totals) : "rax"); }

// Code that is only near what runs is no reason to refuse.
static void avoids_gs(void) {
    asm volatile("test %0, %0; jnz 1f; mov %%gs:0, %%eax; 1:" ::"r"(totals) : "rax");
}

static void traces_child(void) {
    pid_t child = fork();
    if (child == 0) _exit(ptrace(PTRACE_TRACEME, 0, 0, 0));
    status_of(child);
    pause();
}

static void calls_as_32_bit(void) { asm volatile("mov $20, %%eax; int $0x80" ::: "rax"); }

static void steps_itself(void) { asm volatile("pushf; orl $0x100, (%rsp); popf; nop; nop"); }

static void returns_far(void) { asm volatile("push $0x33; lea 1f(%%rip), %%rax; push %%rax; lretq; 1:" ::: "rax"); }

static void calls_vsyscall(void) { ((long (*)(long *))0xffffffffff600400)(NULL); }

static void sets_strict_seccomp(void) { prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT); }

static void calls_strict_seccomp(void) { syscall(SYS_seccomp, SECCOMP_SET_MODE_STRICT, 0, NULL); }

static void dispatches_system_calls(void) {
    static char selector;
    enum { SET_SYSCALL_USER_DISPATCH = 59 };
    prctl(SET_SYSCALL_USER_DISPATCH, 1, 0, 0, &selector);
}

static void turns_tsc_off(void) { prctl(PR_SET_TSC, PR_TSC_SIGSEGV); }

// Unmaps the first of the recorder's mappings, which is its lookup table.
static void unmaps_recorder(void) {
    char line[4096];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "memfd:ptprof")) munmap((void *)strtoul(line, NULL, 16), 4096);
}

// A push with APX's REX2 prefix.
static void runs_apx(void) { asm volatile(".byte 0xd5, 0x10, 0x50"); }

static sigjmp_buf without_transactions;

static void on_illegal(int signal, siginfo_t *info, void *context) {
    CHECK(!memcmp(info->si_addr, "\xc7\xf8", 2));
    siglongjmp(without_transactions, 1);
}

// Reaches `mark` by committing, by aborting, or by SIGILL on a processor without transactions.
static void begins_transaction(void) {
    handle(SIGILL, on_illegal, 0);
    if (!sigsetjmp(without_transactions, 1)) asm volatile("xbegin 1f; xend; 1:" ::: "rax", "memory");
    mark();
}

// Runs $COMMAND as a container without ptrace would.
static void forbids_ptrace(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ptrace, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}) == 0);
    execl("/bin/sh", "sh", "-c", getenv("COMMAND"), NULL);
}

SCENARIOS(SCENARIO(sets_gs), SCENARIO(reads_through_gs), SCENARIO(avoids_gs),
          SCENARIO(traces_child), SCENARIO(calls_as_32_bit), SCENARIO(steps_itself),
          SCENARIO(returns_far), SCENARIO(forbids_ptrace), SCENARIO(calls_vsyscall),
          SCENARIO(sets_strict_seccomp), SCENARIO(calls_strict_seccomp),
          SCENARIO(dispatches_system_calls), SCENARIO(turns_tsc_off), SCENARIO(unmaps_recorder),
          SCENARIO(runs_apx), SCENARIO(begins_transaction))
