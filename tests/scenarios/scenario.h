// Many cases in one program, since each program costs a build. `./program NAME ok|bug` runs one.
// A scenario declares the kind of finding that it expects, and marks its line with `// <- NAME`.
#pragma once

#include <map>
#include <string>

#include "../cases/case.h"

inline std::map<std::string, void (*)(bool)> scenarios;

#define SCENARIO(name, kind)                                          \
    void run_##name(bool bug);                                        \
    bool added_##name = scenarios.emplace(#name, run_##name).second; \
    void run_##name(bool bug)

int main(int, char** argv) {
    scenarios.at(argv[1])(want_bug(2, argv + 1));
    CHECK(cudaDeviceSynchronize());
}
