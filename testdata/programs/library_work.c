// Puts the C library through its paces in `work`, by a path that does not depend on where the
// kernel, or Valgrind, placed the stack: string functions branch on the alignment of their data.
#include <pthread.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COUNT = 2000 };

static char stack[1 << 20] __attribute__((aligned(4096)));
static char words[COUNT][32];

static int by_text(const void *a, const void *b) { return strcmp(a, b); }

__attribute__((noipa)) void work(void) {
    for (int i = 0; i < COUNT; i++)
        snprintf(words[i], sizeof words[i], "%.*g", 3 + i % 9, rand() / 7e3);
    qsort(words, COUNT, sizeof words[0], by_text);

    regex_t pattern;
    regcomp(&pattern, "^(1|2[0-9])+\\.?[3-7]", REG_EXTENDED | REG_NOSUB);
    double sum = 0;
    for (int i = 0; i < COUNT; i++)
        if (regexec(&pattern, words[i], 0, 0, 0) == 0)
            sum += strtod(words[i], 0);
    regfree(&pattern);
    snprintf(words[0], sizeof words[0], "%f", sum);
}

static void *on_own_stack(void *unused) {
    // The first allocation maps an arena, which takes more steps at some addresses.
    void *volatile first = malloc(1);
    free(first);
    work();
    return unused;
}

int main(void) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, stack, sizeof stack);
    pthread_create(&thread, &attributes, on_own_stack, 0);
    pthread_join(thread, 0);
    puts(words[0]);
    return 0;
}
