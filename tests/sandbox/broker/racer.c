// Opens one path for writing and for reading, again and again, while another thread changes what that path means.
// Usage: racer memory|links|directories ROUNDS. It prints how many opens succeeded, failed, and read the canary.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char written[64] = "way/tasks", to_read[64] = "path/id";
static const char *race;

static void exchange(const char *one, const char *other) { renameat2(AT_FDCWD, one, AT_FDCWD, other, RENAME_EXCHANGE); }

static void *swap(void *unused) {
    for (unsigned long turn = 0;; turn++) {
        if (!strcmp(race, "memory")) {
            strcpy(written, turn % 2 ? "plain/tasks" : ".idea/tasks");
            strcpy(to_read, turn % 2 ? "plain/id" : ".kube/id");
            __sync_synchronize();
            if (turn % 1001 == 0) sched_yield();
        } else if (!strcmp(race, "links")) {
            exchange("way", "other-way");
            exchange("path", "other-path");
        } else {
            exchange("real-way", "other-way");
            exchange("real-path", "other-path");
        }
    }
    return unused;
}

int main(int count, char **arguments) {
    pthread_t thread;
    int opened = 0, failed = 0, leaked = 0;
    race = arguments[1];
    if (!strcmp(race, "directories")) strcpy(written, "real-way/tasks"), strcpy(to_read, "real-path/id");
    pthread_create(&thread, NULL, swap, NULL);
    for (int round = atoi(arguments[2]); round > 0; round--) {
        char content[16] = "";
        int fd = open(written, O_WRONLY | O_APPEND);
        if (fd >= 0 && write(fd, "x", 1) == 1) opened++;
        else failed++;
        close(fd);
        fd = open(to_read, O_RDONLY);
        if (fd >= 0 && read(fd, content, 6) == 6 && !strcmp(content, "canary")) leaked++;
        close(fd);
        if (round % 8 == 0) usleep(1);
    }
    printf("%d %d %d\n", opened, failed, leaked);
}
