// What the software recorder cannot follow.
#include "scenario.h"
#include <asm/prctl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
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
          SCENARIO(returns_far), SCENARIO(forbids_ptrace))
