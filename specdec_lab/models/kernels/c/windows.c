/* Zig would take minutes to compile a C library for Windows, so the DLL is linked without one.
 * `native.py` hands it the four functions that it needs, from the system's own. */
#include "kernels.h"

#ifdef _WIN32
static void *(*system_malloc)(size_t);
static void (*system_free)(void *);
static void *(*system_memmove)(void *, const void *, size_t);
static void *(*system_memset)(void *, int, size_t);

EXPORT void borrow_c_library(void *allocate, void *release, void *move, void *fill) {
    system_malloc = allocate;
    system_free = release;
    system_memmove = move;
    system_memset = fill;
}

void *malloc(size_t bytes) { return system_malloc(bytes); }
void free(void *memory) { system_free(memory); }
void *memcpy(void *to, const void *from, size_t bytes) { return system_memmove(to, from, bytes); }
void *memset(void *to, int value, size_t bytes) { return system_memset(to, value, bytes); }

int DllMainCRTStartup(void *module, unsigned reason, void *reserved) { return 1; }
#endif
