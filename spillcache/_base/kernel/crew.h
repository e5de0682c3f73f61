// Sharing one call's work with threads that are started for it.
//
// They share nothing with another call's, so a fork has no state to inherit. The caller waits only for those
// that have begun: on a busy machine, a new thread may get its first turn long after the work is done.
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "common.h"

// The last step of another thread usually ends sooner than a sleeping one would wake.
enum { EAGER_LOOKS = 100000, NAP_MICROSECONDS = 50 };

// It takes steps until none is left. `member` is 0 for the caller, and differs for each thread.
typedef void Work(void *job, size_t member);

// It outlives the call if a thread comes late. `job` does not.
typedef struct {
    Work *work;
    void *job;
    atomic_size_t holders, members, working;
    atomic_bool closed;
} Crew;

static void let_go(Crew *self) {
    if (atomic_fetch_sub(&self->holders, 1) == 1) free(self);
}

static void *help(void *crew) {
    Crew *self = crew;
    atomic_fetch_add(&self->working, 1);  // first, so that the caller sees this or this sees `closed`
    if (!atomic_load(&self->closed)) self->work(self->job, 1 + atomic_fetch_add(&self->members, 1));
    atomic_fetch_sub(&self->working, 1);
    let_go(self);
    return NULL;
}

// Does the work on up to `threads` threads, of which the caller's is one. Fewer do if no more can be had.
static void share(Work *work, void *job, size_t threads) {
    Crew *crew = threads > 1 ? malloc(sizeof *crew) : NULL;
    if (!crew) {
        work(job, 0);
        return;
    }
    *crew = (Crew){.work = work, .job = job, .holders = threads};
    for (size_t i = 1; i < threads; i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, help, crew)) atomic_fetch_sub(&crew->holders, 1);
        else pthread_detach(thread);
    }
    work(job, 0);
    atomic_store(&crew->closed, true);
    for (size_t looks = 0; atomic_load(&crew->working); looks++)
        if (looks > EAGER_LOOKS) usleep(NAP_MICROSECONDS);
    let_go(crew);
}
