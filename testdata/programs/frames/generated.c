/* Generates two versions of a function. As a JIT compiler does, it moves a running frame from the
 * first to the second by rewriting a return address. Prints the path of its perf map. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "mark.h"

/* push %rdi; call *%rdi; pop %rdi; push %rdi; call *%rdi; pop %rdi; ret */
static const char CALL_TWICE[] = "\x57\xff\xd7\x5f\x57\xff\xd7\x5f\xc3";

// stack: 2 main JS:slow replace
void replace(void);
__asm__(".text; .type replace, @function\n"
        "replace: push %rax; call *marker(%rip); pop %rax; orq $0x40, (%rsp); ret\n"
        ".size replace, . - replace");
void (*marker)(void) = mark;

// stack: 1 main
int main(void) {
    int protection = PROT_READ | PROT_WRITE | PROT_EXEC;
    char *code = mmap(0, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, CALL_TWICE, sizeof CALL_TWICE);
    memcpy(code + 0x40, CALL_TWICE, sizeof CALL_TWICE);
    char path[64];
    sprintf(path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    fprintf(map, "%p 9 JS:slow\n%p 9 JS:fast\n", code, code + 0x40);
    fclose(map);
    fputs(path, stdout);

    ((void (*)(void (*)(void)))code)(replace);
    mark();
    return 0;
}
