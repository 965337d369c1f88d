/* Preloaded in place of Yama: appends "TRACEE TRACER" to $STAND_IN_YAMA at each PR_SET_PTRACER. */
#include <linux/prctl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int prctl(int option, unsigned long a, unsigned long b, unsigned long c, unsigned long d) {
    if (option == PR_SET_PTRACER) {
        FILE *file = fopen(getenv("STAND_IN_YAMA"), "a");
        fprintf(file, "%d %lu\n", getpid(), a);
        fclose(file);
    }
    return syscall(SYS_prctl, option, a, b, c, d);
}
