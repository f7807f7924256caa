// Deeply inlined templates, and calls with and without a landing pad.
#include <algorithm>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

extern "C" __attribute__((noinline)) void may_throw(int value) {
    if (value == 77) throw value;
}

extern "C" __attribute__((noinline)) int guarded(int value) {
    may_throw(value);
    try {
        may_throw(value + 1);
    } catch (int) {
        asm volatile("in_handler: .globl in_handler");
        return 1;
    }
    return 0;
}

int main(int argc, char **argv) {
    std::map<std::string, std::vector<int>> positions;
    for (int index = 0; index < argc; index++) positions[argv[index]].push_back(index);
    for (auto &entry : positions) {
        std::sort(entry.second.begin(), entry.second.end(), [](int a, int b) { return a > b; });
        std::printf("%s %d\n", entry.first.c_str(), entry.second[0]);
    }
    return guarded(argc);
}
