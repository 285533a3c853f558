/* The two ends of the network benchmarks. Usage: serve CPU PORT, or trips|connections|first CPU PORT ADDRESS SECONDS. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) do { if (!(condition)) { perror(#condition); exit(1); } } while (0)

static struct sockaddr_in address = {AF_INET};
static const int on = 1;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int new_socket(void) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    return fd;
}

/* Echoes bytes, for one client at a time. It hangs up first after a "q", so that TIME_WAIT uses no client's ports. */
static void serve(void) {
    int listener = new_socket();
    CHECK(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0);
    CHECK(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 128) == 0);
    for (char byte;;) {
        int fd = accept(listener, NULL, NULL);
        while (read(fd, &byte, 1) == 1 && write(fd, &byte, 1) == 1 && byte != 'q') {}
        close(fd);
    }
}

static int dial(void) {
    int fd = new_socket();
    CHECK(connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
    return fd;
}

static void echo(int fd, char byte) { CHECK(write(fd, &byte, 1) == 1 && read(fd, &byte, 1) == 1); }

static void hang_up(int fd) {
    char byte;
    echo(fd, 'q');
    CHECK(read(fd, &byte, 1) == 0);
    close(fd);
}

int main(int argc, char **argv) {
    cpu_set_t cpus = {0};
    CHECK(argc >= 4);
    CPU_SET(atoi(argv[2]), &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus); /* a site's cpuset may not allow it */
    address.sin_port = htons(atoi(argv[3]));
    if (!strcmp(argv[1], "serve")) serve();
    CHECK(argc == 6 && inet_aton(argv[4], &address.sin_addr));

    int fd = dial(), trips = !strcmp(argv[1], "trips");
    trips ? echo(fd, 'x') : hang_up(fd);
    double start = now();
    if (!strcmp(argv[1], "first")) return printf("%.6f\n", start) < 0;
    long count = 0;
    for (; now() - start < atof(argv[5]); count++) trips ? echo(fd, 'x') : hang_up(dial());
    return printf("%.3f\n", count / (now() - start)) < 0;
}
