/*
 * A plan lists all that a copy must put into a checkpoint's folder at the destination. It follows from the
 * source alone, so an interrupted copy plans the same objects again, and can keep those that have arrived.
 */
#ifndef COPY_PLAN_H
#define COPY_PLAN_H

#include "restore/checkpoint.h"

/* An extent is a range of an object at the source. */
struct extent {
    uint64_t offset, size;
};

/* This is one object at the destination. */
struct outgoing_object {
    struct key key;
    uint64_t size;
    bool bulk;
    /* Its bytes are these extents of the object `source`, end to end, or if there are none, `content`. */
    struct key source;
    ARRAY(struct extent) extents;
    struct buffer content;
    bool suspect; /* What the destination holds of it has failed its check. */
};
typedef ARRAY(struct outgoing_object) outgoing_list;

/* It is empty when zeroed. Free it whatever happens. */
struct copy_plan {
    outgoing_list objects;
    struct commit_id id;
    struct buffer manifest;
    need_list needs; /* These are borrowed. The destination must hold them. */
};

/* Plans a copy of every object as it is. */
s3ckpt_status copy_plan_exact(struct copy_plan *plan, s3ckpt_checkpoint *checkpoint, const struct call *call);
/* Plans a copy that also holds what the checkpoint uses of earlier saves, and so needs none of them. */
s3ckpt_status copy_plan_alone(struct copy_plan *plan, s3ckpt_checkpoint *checkpoint, const struct call *call);
/* Returns the id of that copy. Its objects have other contents, so they must have other keys. */
struct commit_id copy_id_alone(const s3ckpt_checkpoint *checkpoint);
void copy_plan_free(struct copy_plan *plan);
void outgoing_free(outgoing_list *objects);

#endif
