#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef LIBRARY
void from_a_library(void) {
    nvtxRangePushA("library");
    nvtxRangePop();
}
#else
void from_a_library(void);

static void *end_range(void *range) {
    nvtxRangeEnd(*(nvtxRangeId_t *)range);
    return NULL;
}

int main(void) {
    nvtxEventAttributes_t registered = {.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE};
    nvtxEventAttributes_t wide = registered;
    nvtxDomainHandle_t domain = nvtxDomainCreateA("domain");
    registered.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
    registered.message.registered = nvtxDomainRegisterStringA(domain, "registered");
    wide.messageType = NVTX_MESSAGE_TYPE_UNICODE;
    wide.message.unicode = L"wide \u03c0";

    printf("%d ", nvtxRangePushA("outer"));
    printf("%d ", nvtxDomainRangePushEx(domain, &registered));
    printf("%d ", nvtxRangePushW(L"inner"));
    from_a_library();
    printf("%d ", nvtxDomainRangePop(nvtxDomainCreateW(L"domain")));
    printf("%d ", nvtxRangePop());

    nvtxRangeId_t across = nvtxRangeStartA("across threads");
    nvtxDomainRangeEnd(domain, nvtxDomainRangeStartEx(domain, &wide));
    if (!fork()) {
        nvtxRangeEnd(across);
        nvtxRangePop();
        _exit(0);
    }
    wait(NULL);
    pthread_t thread;
    pthread_create(&thread, NULL, end_range, &across);
    pthread_join(thread, NULL);
    nvtxRangeEnd(across);
    nvtxMarkA("not a range");

    for (int i = 0; i < 500; i++) nvtxRangePushA("deep");
    for (int i = 0; i < 500; i++) nvtxRangePop();
    printf("%d ", nvtxRangePop());
    printf("%d", nvtxRangePop());
}
#endif
