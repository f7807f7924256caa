#include <sys/resource.h>

#include "mark.h"

// stack: 1 main descend*1000000
// calls: 1000000 descend
FUNCTION void descend(int levels) {
    if (levels == 1) mark(); else descend(levels - 1);
    NO_TAIL_CALL();
}

// stack: 1 main
int main(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_STACK, &limit);
    limit.rlim_cur = 100 << 20;
    if (setrlimit(RLIMIT_STACK, &limit)) return 1;
    descend(1000000);
    mark();
    return 0;
}
