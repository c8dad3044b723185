#include "commit/replicas.h"

#include <inttypes.h>

#include "base/random.h"

/* A tally sums up the claims on one box. */
struct replica_tally {
    uint64_t box_hash, digest, samples;
    uint64_t bytes, stored_bytes;
    uint32_t rank;       /* This is the lowest rank that holds the box. */
    uint32_t other_rank; /* This rank's copy conflicts with that one's, if any does. */
    enum terms terms;    /* These are the strictest terms that any rank gave. */
    bool differs;
    bool all_digested, all_sampled;
};

static bool comparable(const struct replica_tally *tally)
{
    return tally->all_digested || tally->all_sampled;
}

static bool at_odds(const struct replica_tally *tally)
{
    return tally->differs || !comparable(tally);
}

static bool disagree(uint64_t a, uint64_t b)
{
    return a && b && a != b;
}

static void fold(struct replica_tally *sum, const struct replica_tally *later)
{
    bool was_at_odds = at_odds(sum);
    bool clash = disagree(sum->digest, later->digest) || disagree(sum->samples, later->samples);
    sum->differs |= clash || later->differs;
    sum->all_digested &= later->all_digested;
    sum->all_sampled &= later->all_sampled;
    if (!was_at_odds)
        sum->other_rank = !clash && at_odds(later) ? later->other_rank : later->rank;
    sum->digest = sum->digest ? sum->digest : later->digest;
    sum->samples = sum->samples ? sum->samples : later->samples;
    sum->stored_bytes = MIN(sum->bytes, sum->stored_bytes + later->stored_bytes);
    sum->terms = MAX(sum->terms, later->terms);
}

static int compare_tallies(const void *left, const void *right)
{
    const struct replica_tally *a = left, *b = right;
    return a->box_hash != b->box_hash ? COMPARE(a->box_hash, b->box_hash) : COMPARE(a->rank, b->rank);
}

/* Merges the tallies so that each box has one. */
static void compact(tally_list *replicas)
{
    struct replica_tally *boxes = replicas->items;
    size_t kept = 0;
    sort_items(boxes, replicas->count, sizeof *boxes, compare_tallies);
    for (size_t i = 0; i < replicas->count; i++) {
        if (kept && boxes[kept - 1].box_hash == boxes[i].box_hash)
            fold(&boxes[kept - 1], &boxes[i]);
        else
            boxes[kept++] = boxes[i];
    }
    replicas->count = kept;
}

/* An entry that is not a tensor counts as one box, whatever its length. */
static uint64_t box_hash(const struct form *form, const struct box *box)
{
    uint64_t hash = 0;
    for (int d = 0; form->kind == S3CKPT_KIND_TENSOR && d < form->ndim; d++)
        hash = hash_mix(hash_mix(hash + (uint64_t)box->offset[d] + 1) + (uint64_t)box->extent[d]);
    return hash;
}

bool replicas_add(tally_list *replicas, const struct form *form, const struct claim *claim, uint32_t rank)
{
    if (replicas->count == replicas->capacity) {
        compact(replicas);
        if (!array_reserve(replicas, replicas->count / 2 + 1))
            return false;
    }
    replicas->items[replicas->count++] = (struct replica_tally){
        .box_hash = box_hash(form, &claim->copy.box),
        .digest = claim->digest,
        .samples = claim->samples,
        .bytes = (uint64_t)box_elements(form->ndim, &claim->copy.box) * s3ckpt_dtype_size(form->dtype),
        .stored_bytes = claim->stored_bytes,
        .rank = rank,
        .other_rank = rank,
        .terms = claim->terms,
        .all_digested = claim->digest != 0,
        .all_sampled = claim->samples != 0};
    return true;
}

s3ckpt_status replicas_comparable(tally_list *replicas, const char *name, s3ckpt_error *error)
{
    compact(replicas);
    FOR_EACH (const struct replica_tally, box, *replicas)
        if (!comparable(box) && box->terms >= TERMS_FAIL)
            return fail(
                error, S3CKPT_MISMATCH,
                "ranks %" PRIu32 " and %" PRIu32
                " hold replicas of \"%s\" that cannot be compared, since only one is in GPU memory or "
                "their settings differ; keep them in one kind of memory, or set differing_replicas to "
                "\"first\" on every rank",
                box->rank, box->other_rank, name);
    return S3CKPT_OK;
}

static s3ckpt_status refuse(const struct replica_tally *box, const char *name, s3ckpt_error *error)
{
    if (!box->differs)
        return fail(error, S3CKPT_MISMATCH,
                    "rank %" PRIu32
                    " holds a replica of a box of \"%s\" that the other replicas cut in another "
                    "way, so they cannot be compared; every replica must add the same boxes",
                    box->rank, name);
    return fail(error, S3CKPT_MISMATCH,
                "ranks %" PRIu32 " and %" PRIu32
                " are declared as replicas of \"%s\" but hold different data; if these are shards, give each "
                "its box (in Python, Shard), or a name of its own (Scoped or PerRank)%s",
                box->rank, box->other_rank, name,
                box->terms == TERMS_MUST_MATCH
                    ? ""
                    : "; to store the lowest rank's copy whole, set differing_replicas to \"first\" (in C, "
                      "S3CKPT_REPLICAS_FIRST)");
}

s3ckpt_status replicas_judge(const tally_list *replicas, const char *name, struct replica_verdict *verdict,
                             s3ckpt_error *error)
{
    *verdict = (struct replica_verdict){DIFFERENCE_NONE, {0, 0}};
    FOR_EACH (const struct replica_tally, box, *replicas) {
        /*
         * If its holders store less, the rest comes from ranks that cut the tensor differently and were never
         * compared.
         */
        bool stored_by_holders = box->stored_bytes >= box->bytes;
        if (stored_by_holders && !at_odds(box))
            continue;
        if (box->terms >= TERMS_FAIL)
            return refuse(box, name, error);
        /*
         * If one box's copies are lost, keeping those of the other boxes would make a tensor that no rank
         * held.
         */
        enum difference difference =
            stored_by_holders && box->terms == TERMS_KEEP ? DIFFERENCE_KEPT : DIFFERENCE_DROPPED;
        if (difference > verdict->difference)
            *verdict = (struct replica_verdict){difference, {box->rank, box->other_rank}};
    }
    return S3CKPT_OK;
}
