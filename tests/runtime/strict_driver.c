// A driver in front of the CPU device that refuses what some real ones do. STRICT says what.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { kInvalidValue = 1, kUnsupportedPtx = 222, kTooLarge = 720 };
typedef uintptr_t Word;
typedef int Call(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

static int refuses(const char* what) { return strcmp(getenv("STRICT"), what) == 0; }
static Call* inner(const char* name) { return (Call*)dlsym(dlopen(DEVICE, RTLD_LAZY), name); }

static int is_held_to_its_registers;

// The program's own modules come through other calls, so this sees only twins.
int cuModuleLoadDataEx(Word module, const char* image, Word count, Word options, Word values) {
    const int is_text = memcmp(image, "\177ELF", 4) != 0;
    if (refuses("ptx") && is_text) return kUnsupportedPtx;
    is_held_to_its_registers = is_text && strstr(image, ".maxnreg");
    return inner(__func__)(module, (Word)image, count, options, values, 0, 0, 0, 0, 0);
}

int cuLaunchCooperativeKernel(Word f, Word x, Word y, Word z, Word w, Word h, Word d, Word shared, Word stream, Word p) {
    if (refuses("registers") && !is_held_to_its_registers) return kTooLarge;
    return inner(__func__)(f, x, y, z, w, h, d, shared, stream, p);
}

int cuMemHostRegister_v2(Word start, Word size, Word flags) {
    static int calls;
    if (refuses("shared pages") && calls++ == 0) return kInvalidValue;
    return inner(__func__)(start, size, flags, 0, 0, 0, 0, 0, 0, 0);
}
