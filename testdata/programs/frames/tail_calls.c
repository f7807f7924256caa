#include "mark.h"

FUNCTION void direct(void) { mark(); }
FUNCTION void indirect(void) { mark(); }
void (*volatile pointer)(void) = indirect;

// stack: 3 main jumper direct
// stack: 3 main jumper indirect
FUNCTION void jumper(int odd) {
    if (odd) direct(); else pointer();
}

// stack: 1 main conditional direct
void conditional(int taken);
__asm__(".text; .type conditional, @function\n"
        "conditional: .cfi_startproc; test %edi, %edi; jnz direct; ret; .cfi_endproc\n"
        ".size conditional, . - conditional");

// A loop of tail calls reuses its frames.
// calls: 100001 ping
// calls: 100000 pong
// stack: 1 main ping pong ping direct
void ping(int rounds);
__asm__(".text; .type ping, @function; .type pong, @function\n"
        "ping: .cfi_startproc; test %edi, %edi; jz direct; jmp pong; .cfi_endproc\n"
        ".size ping, . - ping\n"
        "pong: .cfi_startproc; dec %edi; jmp ping; .cfi_endproc\n"
        ".size pong, . - pong");

// GCC moves the unlikely branch to `with_cold_part.cold`.
// calls: 4 with_cold_part
// stack: 2 main with_cold_part unlikely
// stack: 4 main with_cold_part
__attribute__((cold)) FUNCTION void unlikely(void) { mark(); }
FUNCTION void with_cold_part(int value) {
    if (value == 2) {
        unlikely();
        unlikely();
    }
    mark();
    NO_TAIL_CALL();
}

// stack: 1 main
int main(void) {
    for (int round = 0; round < 6; round++) jumper(round & 1);
    conditional(0);
    conditional(1);
    ping(100000);
    for (int round = 0; round < 4; round++) with_cold_part(round);
    mark();
    return 0;
}
