/* Decides, for `auto`, whether the processors could compress all that the network takes away. */
#ifndef SAVE_GOVERNOR_H
#define SAVE_GOVERNOR_H

#include <stdbool.h>
#include <stdint.h>

/* Running totals. All but the first and the bytes are seconds of one processor. */
struct reading {
    double now;
    double machine_idle; /* negative if unknown */
    double process_busy;
    double compressing;
    uint64_t compressed_bytes, sent_bytes; /* both as they were before compression */
    uint64_t moved_bytes;                  /* as stored, of parts that have not ended too */
};

struct governor {
    bool raw; /* the verdict */
    bool measuring;
    uint64_t raw_parts; /* that it may make on a guess, before any part has ended */
    struct reading last;
    double sent_bytes, spare_seconds, compressed_bytes, compressing; /* lately */
};

/* How the uploads stand. With `enough` parts pending, every connection that can have a part has one. */
struct upload_queue {
    uint64_t pending, ended, enough;
};

/* For a save that has this many parts before compression. */
struct governor governor_begin(uint64_t parts, uint64_t connections);
/* Whether further parts should wait until one has ended, and there is a rate to judge by. */
bool governor_holds_back(const struct governor *governor, struct upload_queue queue);
/* Whether it wants a reading now. Otherwise its last verdict stands. */
bool governor_due(const struct governor *governor, struct upload_queue queue, double now);
/* `cpus` is the process's allowance, and `threads` may compress at once. */
void governor_update(struct governor *governor, struct upload_queue queue, const struct reading *reading,
                     int cpus, int threads);

#endif
