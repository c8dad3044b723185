/*
 * What the bucket's objects amount to, by the rules of docs/format.md. It shares no code with the library, so
 * it also stands for the readers of earlier releases.
 */
#ifndef EXPLORER_LEDGER_H
#define EXPLORER_LEDGER_H

#include "test/explorer/bucket.h"

enum role { ROLE_OTHER, ROLE_MANIFEST, ROLE_CONTENT, ROLE_MARK, ROLE_PIN, ROLE_HOLD };

/* A place in the series. All zeros is below every checkpoint. */
struct place {
    int64_t timeline, step;
};

struct harm {
    bool missing; /* an object that it had is gone */
    bool broken;  /* it has damage that shows without reading its data */
    bool rotten;  /* it has damage of any kind */
};

/* The objects that share one save id. */
struct save {
    char name[32], id[51];
    int marks;
    struct harm own, of_data; /* to any of its objects, and to those of its data */
    /* These take in the saves that it needs. */
    bool missing, broken, rotten;

    /* From its manifest, once that has landed. */
    struct object *manifest;
    int64_t generation;
    struct place place; /* zeros for a named checkpoint */
    double landed_at;
    struct save *needs[16];
    int need_count;
    bool is_head;       /* its manifest is the highest under its name */
    bool stands;        /* it is the head and looks whole, and nobody knows of damage to it */
    double stood_until; /* the last time that it stood, FOREVER while it does, or 0 if it never has */

    /* The model's notes. */
    struct attempt *attempt;
    bool known_damaged, pinned, manifest_was_deleted, mark_was_misjudged;
    double pinned_at;
    bool revived;         /* before its commit, a repeated request stored again what a sweep had deleted */
    const char *swept_by; /* a pruner took it for the remains of a dead save */
};

struct ledger {
    ARRAY(struct save *) saves;
};

extern struct ledger ledger;

void ledger_reset(void);
enum role ledger_role(const char *key);
/* Takes in a change to the object, and sets its `save` if it has one. */
void ledger_update(struct object *object);
/* Works out again which saves are heads, and which stand. */
void ledger_rank(void);

struct save *ledger_head(const char *name);
/* It takes a name, or any key under that name. */
bool ledger_is_pinned(const char *name);
bool ledger_needs(const struct save *dependent, const struct save *base);
/* True if a manifest needs a save of this name, or is of a higher step and cannot be read. */
bool ledger_may_be_needed(const char *name);
/* The place of the highest checkpoint that stands. */
struct place ledger_top(void);
bool place_below(struct place a, struct place b);

#endif
