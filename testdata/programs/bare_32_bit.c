// A 32-bit program that needs no 32-bit C library (build with -m32 -nostdlib -static). It calls
// `narrow` 100 times.
static volatile unsigned sink;

__attribute__((noipa)) void narrow(void) { sink += sink & 1 ? 3 : 1; }

void _start(void) {
    for (int i = 0; i < 100; i++)
        narrow();
    __asm__ volatile("int $0x80" : : "a"(1), "b"(0));
}
