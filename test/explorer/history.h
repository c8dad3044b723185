/* One history: the conditions drawn for it, its memory, the record of what happened, and the verdict. */
#ifndef EXPLORER_HISTORY_H
#define EXPLORER_HISTORY_H

#include "base/error.h"

enum detail {
    DETAIL_NONE,
    DETAIL_STORY,   /* calls, faults, and changes to manifests, marks and pins */
    DETAIL_REQUESTS /* every request too */
};

/* Each history turns on only some kinds of trouble, since all at once would let nothing get far. */
struct conditions {
    /* The chance that a request meets each of these. */
    double failure, denial, garbling, stall, repeat, freeze, kill, interrupt;
    const char *weak_spot; /* requests whose key holds this text meet them far more often */
    double longest_stall;
    double latency;     /* of a usual request, at most */
    double pace;        /* the usual time between an actor's calls */
    bool paged;         /* a listing may take several requests, and so be no snapshot */
    bool coarse_times;  /* listings give whole seconds */
    bool wrong_clocks;  /* of the processes */
    bool silent_clock;  /* the store never tells its time, so each process must believe its own */
    double rewinding;   /* the chance that a launch goes back */
    double incremental; /* the chance that a launch saves incrementally */
};

struct history {
    enum detail detail;
    struct conditions conditions;
    uint64_t digest; /* of every request and its time */
    uint64_t requests, commits;
    const char *broken; /* the name of the first promise that was broken, or NULL */
    char how[512];
};

extern struct history history;

/* Draws the conditions. */
void history_begin(uint64_t seed, enum detail detail);
/* False if some process may go by a wrong clock, since the store never tells its own. */
bool history_clocks_agree(void);
/* Zeroed memory, which lasts until the next history begins. */
void *history_allocate(size_t size);
#define NEW(type) ((type *)history_allocate(sizeof(type)))

/* Prints a line, with the time and the running process, if the history is told in this much detail. */
void history_tell(enum detail detail, const char *format, ...) PRINTF_LIKE(2);
#define story(...) history_tell(DETAIL_STORY, __VA_ARGS__)
/* Tells how a call ended. */
void story_of_call(const char *call, const char *name, s3ckpt_status status, const s3ckpt_error *error);

/* Records a broken promise. The history runs on to its end, but nothing more is told. */
void history_fail(const char *promise, const char *format, ...) PRINTF_LIKE(2);

#endif
