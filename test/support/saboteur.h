/*
 * Numbers the operations on the process's one store, and makes one of them go wrong.
 *
 * The numbers are the same from run to run: heartbeats are left out, and a poll counts the first time and,
 * for a note, again when it finds it.
 */
#ifndef SUPPORT_SABOTEUR_H
#define SUPPORT_SABOTEUR_H

#include "store/store.h"

enum sabotage {
    SABOTAGE_NONE,
    SABOTAGE_FAIL,   /* it fails, with no effect */
    SABOTAGE_LOSE,   /* it takes effect, and fails */
    SABOTAGE_DELAY,  /* it fails, and takes effect at saboteur_land */
    SABOTAGE_OUTAGE, /* it fails, and so do all after it */
    SABOTAGE_KILL,   /* SIGKILL comes before it */
    SABOTAGE_FREEZE  /* SIGSTOP comes before it */
};

/* `seen` is told each numbered operation before it runs, one at a time. `at` counts from 1. Call it once. */
void saboteur_arm(struct store *store, enum sabotage sabotage, size_t at,
                  void (*seen)(const char *operation, const char *key, bool struck));
void saboteur_land(void);

#endif
