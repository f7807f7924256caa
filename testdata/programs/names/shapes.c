/* Functions in the shapes that make naming hard: aliases, cold parts, inlining, IFUNC. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

volatile int sink;
int other(int value);

__attribute__((cold, noinline)) void complain(int value) { printf("%d\n", value); }

static inline __attribute__((always_inline)) void inner(int value) {
    sink = value * 3; /* line of inner */
}

static inline __attribute__((always_inline)) void outer(int value) {
    inner(value + 1); /* line of outer */
    sink = 0;
}

__attribute__((noinline)) void inlines(int value) {
    outer(value); /* line of inlines */
    sink = 1;
}

/* other.c has a function of the same name. */
__attribute__((noinline)) static int twin(int value) {
    int length = puts("first");
    if (value == 77) {
        complain(length);
        complain(value);
    }
    return length + value;
}

__attribute__((noinline)) int __impl_count(const char *text) { return strlen(text) + 1; }
int count(const char *) __attribute__((weak, alias("__impl_count")));

static int chosen(void) { return 4; }
static int (*choose(void))(void) { return chosen; }
int dispatched(void) __attribute__((ifunc("choose")));

int main(int argc, char **argv) {
    inlines(argc);
    return twin(argc) + other(argc) + count(argv[0]) + dispatched() == 0;
}
