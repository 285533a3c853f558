/* Usage: storm server|client COUNT. See test_switch.py. The handler lacks SA_RESTART. */
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) do { if (!(condition)) { perror(#condition); exit(1); } } while (0)
#define RETRY(result, call) do { result = (call); } while (result < 0 && errno == EINTR)

static struct sockaddr_in server;

static void ignore(int number) { (void)number; }

static int check_names(int fd, int serving) {
    struct sockaddr_in local, peer;
    socklen_t size = sizeof local;
    CHECK(getsockname(fd, (struct sockaddr *)&local, &size) == 0);
    CHECK(getpeername(fd, (struct sockaddr *)&peer, &size) == 0);
    CHECK(memcmp(serving ? &local : &peer, &server, 8) == 0);
    CHECK((serving ? peer : local).sin_addr.s_addr == inet_addr("10.244.0.3"));
    return ntohs((serving ? peer : local).sin_port);
}

static void serve(int count) {
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1, fd;
    CHECK(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0);
    CHECK(bind(listener, (struct sockaddr *)&server, sizeof server) == 0 && listen(listener, 16) == 0);
    puts("ready");
    while (count--) {
        RETRY(fd, accept(listener, NULL, NULL));
        CHECK(fd >= 0 && dprintf(fd, "%d", check_names(fd, 1)) > 0);
        close(fd);
    }
}

static void call(int count) {
    while (count--) {
        int fd = socket(AF_INET, SOCK_STREAM | (count % 2 ? SOCK_NONBLOCK : 0), 0), result;
        struct pollfd readable = {fd, POLLIN, 0};
        char answer[16] = "";
        /* As POSIX says, an interrupted connect goes on by itself. */
        CHECK(connect(fd, (struct sockaddr *)&server, sizeof server) == 0 || errno == (count % 2 ? EINPROGRESS : EINTR));
        RETRY(result, poll(&readable, 1, -1));
        CHECK(read(fd, answer, sizeof answer - 1) > 0 && atoi(answer) == check_names(fd, 0));
        close(fd);
    }
}

int main(int argc, char **argv) {
    struct sigaction action = {.sa_handler = ignore};
    server = (struct sockaddr_in){AF_INET, htons(8080), {inet_addr("10.244.0.2")}, {0}};
    CHECK(argc == 3 && sigaction(SIGUSR1, &action, NULL) == 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("armed");
    (strcmp(argv[1], "server") ? call : serve)(atoi(argv[2]));
    return 0;
}
