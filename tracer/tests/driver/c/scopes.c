// Prints what look-ups find, which must be the same with and without the shim. Built with -DPLUGIN=N, it is
// a library that is loaded RTLD_LOCAL and brings a provider of its own; with -DPROVIDER=N, that provider.
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>

static void show(const char *scope, void *handle, const char *name) {
    errno = 77;
    int (*function)() = dlsym(handle, name);
    int kept = errno == 77, has_error = dlerror() != NULL;
    int result = function ? function(0, 0, 0, 0, 0, 0, 0) : -1;
    printf("%s %s: result %d, error %d, errno kept %d\n", scope, name, result, has_error, kept);
}

static void show_all(const char *scope, void *handle) {
    const char *names[] = {"cuCtxSynchronize", "ncclAllReduce", "cuLaunchRocket", "cube", "cuptiFinalize"};
    for (int i = 0; i < 5; i++) show(scope, handle, names[i]);
}

#if defined PROVIDER

int cuInit() { return 0; }
int ncclCommCount() { return 0; }
int cuCtxSynchronize() { return PROVIDER + 1; }
int ncclAllReduce() { return PROVIDER + 2; }
int cube() { return PROVIDER + 3; }

#elif defined NAMESAKE

int cuLaunchRocket() { return 42; }
double cuMemcpy(double x, int y) { return x * y; }

#elif defined WRAPPER

int cuCtxSynchronize() {
    int (*next)() = dlsym(RTLD_NEXT, "cuCtxSynchronize");
    return next ? 1000 + next() : -2;
}

#elif defined PLUGIN

int cuCtxSynchronize(), ncclAllReduce();

void run(void) {
    printf("plugin %d calls: %d %d\n", PLUGIN, cuCtxSynchronize(), ncclAllReduce(0, 0, 0, 0, 0, 0, 0));
    show_all("plugin default", RTLD_DEFAULT);
    show_all("plugin next", RTLD_NEXT);
    printf("origin: %d\n", dlopen("$ORIGIN/libprovider.so", RTLD_NOW) != NULL);
}

#else

double cuMemcpy(double, int);

static void show_global_scope(void) {
    show_all("default", RTLD_DEFAULT);
    show_all("next", RTLD_NEXT);
    show_all("program", dlopen(NULL, RTLD_NOW));
}

int main(void) {
    show_global_scope();
    printf("namesake: %g %g\n", cuMemcpy(1.5, 3), ((double (*)(double, int))dlsym(RTLD_DEFAULT, "cuMemcpy"))(2.5, 3));
    const char *plugins[] = {"./one/plugin.so", "./two/plugin.so"};
    for (int i = 0; i < 2; i++) {
        void *plugin = dlopen(plugins[i], RTLD_NOW | RTLD_LOCAL);
        ((void (*)(void))dlsym(plugin, "run"))();
        show_all("handle", plugin);
    }
    show_global_scope();
    dlopen("./two/libprovider.so", RTLD_NOW | RTLD_GLOBAL);
    show_global_scope();
}

#endif
