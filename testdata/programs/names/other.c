/* A second unit for shapes.c. */
#include <stdio.h>

extern volatile int sink;
__attribute__((cold)) void complain(int value);

__attribute__((noinline)) static int twin(int value) {
    int length = puts("second");
    if (value == 99) {
        complain(value);
        complain(length);
    }
    return length - value;
}

int other(int value) { return twin(value) + 1; }

/* Never called, and so long that its discarded lines overlap real code after --gc-sections. */
#define TEN(x) x x x x x x x x x x
void unused(void) { TEN(TEN(TEN(sink++;))) }
