// Functions whose names would be markup, an escape code, a separator and a count.
static volatile int sink;

void markup(void) __asm__("\"<script>&x</script>\"");
void escape(void) __asm__("\"red\033[31m\"");
void counted(void) __asm__("\"a;b, 12\"");

__attribute__((noinline)) void markup(void) { for (int i = 0; i < 9000; i++) sink++; }
__attribute__((noinline)) void escape(void) { for (int i = 0; i < 8000; i++) sink++; }
__attribute__((noinline)) void counted(void) { for (int i = 0; i < 7000; i++) sink++; }

int main(void) {
    void (*volatile functions[])(void) = {markup, escape, counted};
    for (int i = 0; i < 3; i++)
        functions[i]();
    return 0;
}
