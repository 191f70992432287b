#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>

#include "job.h"

enum { MOST_THREADS = 256 };

typedef struct {
    void (*work)(void *);
    void *argument;
    fenv_t environment;
} Call;

/* Each thread has its own setting for flushing denormals; all must use the caller's. */
static void run_call(void *argument) {
    const Call *call = argument;
    fenv_t own;
    fegetenv(&own);
    fesetenv(&call->environment);
    call->work(call->argument);
    fesetenv(&own);
}

static void *run_thread(void *call) {
    run_call(call);
    return NULL;
}

/* torch's OpenMP threads spin for a while after each operator, and would fight ours for the cores. So we
 * borrow them, through the entry point that GNU's, LLVM's and Intel's runtimes export, and link none. */
static void (*openmp_parallel)(void (*)(void *), void *, unsigned, unsigned);

static void find_openmp(void) { *(void **)&openmp_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel"); }

void distopt_parallel(void (*work)(void *), void *argument, int threads, int openmp) {
    if (threads <= 1) {
        work(argument);
        return;
    }
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_openmp);
    Call call = {.work = work, .argument = argument};
    fegetenv(&call.environment);
    if (openmp && openmp_parallel) {
        openmp_parallel(run_call, &call, threads, 0);
        return;
    }
    /* The work is taken from a queue, so a thread that fails to start only costs time. */
    pthread_t others[MOST_THREADS];
    int started = 0;
    for (; started < threads - 1 && started < MOST_THREADS; started++)
        if (pthread_create(&others[started], NULL, run_thread, &call)) break;
    work(argument);
    while (started) pthread_join(others[--started], NULL);
}
