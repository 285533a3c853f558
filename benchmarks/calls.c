// Prints the nanoseconds that some ordinary system calls take: the best of many short rounds, which load barely moves.
// With "leave" it first leaves root, and with "threads" it does so while it has a second thread.
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define MEASURE(name, call) do { \
    double best = 1e18, end = now() + 2e9; \
    for (int round = 0; round < 200 && now() < end; round++) { \
        double start = now(); \
        for (int i = 0; i < 200; i++) if ((call) == -1) return 1; \
        double took = (now() - start) / 200; \
        if (took < best) best = took; \
    } \
    printf("%s=%.0f ", name, best); \
} while (0)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void *idle(void *unused) {
    for (;;) pause();
    return unused;
}

int main(int count, char **words) {
    pthread_t thread;
    struct stat status;
    char byte;
    int zero = open("/dev/zero", O_RDONLY);
    if (count > 1 && !strcmp(words[1], "threads")) pthread_create(&thread, NULL, idle, NULL);
    if (count > 1 && (setgid(1000) || setuid(1000) || getuid() != 1000)) return 1;
    MEASURE("getppid", getppid());
    MEASURE("read", read(zero, &byte, 1));
    MEASURE("stat", stat("/dev/zero", &status));
    MEASURE("getuid", (int)getuid());
    puts("");
}
