// Preloaded, it caps socket buffers as Linux's stock net.core.rmem_max and wmem_max do.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/socket.h>

static const int STOCK_MAX = 212992;

int setsockopt(int fd, int level, int name, const void *value, socklen_t size) {
    __typeof__(setsockopt) *real = dlsym(RTLD_NEXT, "setsockopt");
    int is_buffer = level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF);
    if (is_buffer && *(const int *)value > STOCK_MAX) {
        value = &STOCK_MAX;
    }
    return real(fd, level, name, value, size);
}
