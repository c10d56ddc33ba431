// Preloaded in front of the shim. For each name that the runtime asks of cuGetProcAddress, prints the symbol
// that the driver answers with, and whether the runtime got that, the shim's hook for it, or something else.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

typedef void *Dlsym(void *, const char *);
typedef int LookUp(const char *, void **, int, unsigned long, int *);

static Dlsym *glibc_dlsym, *shim_dlsym;
static void *driver;

static int look_up(const char *name, void **function, int version, unsigned long flags, int *status) {
    void *real = NULL;
    int real_status = 0, own_status = 0;
    int expected = ((LookUp *)glibc_dlsym(driver, "cuGetProcAddress_v2"))(name, &real, version, flags, &real_status);
    int result = ((LookUp *)shim_dlsym(driver, "cuGetProcAddress_v2"))(name, function, version, flags, &own_status);
    Dl_info found = {0};
    const char *symbol = real && dladdr(real, &found) && found.dli_sname ? found.dli_sname : "-";
    const char *verdict = result != expected || own_status != real_status ? "wrong"
                          : *function == real                             ? "unchanged"
                          : *function == shim_dlsym(driver, symbol)       ? "hooked"
                                                                          : "wrong";
    printf("%s %s %s\n", *name ? name : "-", symbol, verdict);
    if (status) *status = own_status;
    if (!strcmp(symbol, "cuGetProcAddress_v2")) *function = look_up;
    return result;
}

void *dlsym(void *handle, const char *name) {
    if (!glibc_dlsym) glibc_dlsym = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    if (!glibc_dlsym) glibc_dlsym = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
    shim_dlsym = glibc_dlsym(RTLD_NEXT, "dlsym");
    if (strcmp(name, "cuGetProcAddress_v2")) return shim_dlsym(handle, name);
    driver = handle;
    return look_up;
}
