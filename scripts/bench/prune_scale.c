/*
 * Lists and prunes roots of 1,000 and of 10,000 checkpoints, times SCALE, under the URL in S3CKPT_TEST_S3.
 * The small root is measured before and after the large one, since a server's speed drifts.
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/size.h"
#include "root.h"
#include "test/support/forge.h"

enum { KEEP = 3, GROWTH = 10, TARGET = 15 };

struct times {
    double list, prune;
};

static s3ckpt_status forge_step(void *user, size_t index, const struct call *call)
{
    struct forged forged;
    return forge(user, &(struct forgery){.step = (int64_t)index}, &forged, call);
}

static s3ckpt_status time_list(s3ckpt_root *root, size_t expected, double *seconds, s3ckpt_error *error)
{
    s3ckpt_listing *listing;
    double began = clock_now();
    TRY(s3ckpt_list(root, false, &listing, error));
    *seconds = clock_now() - began;
    size_t count = s3ckpt_listing_count(listing);
    s3ckpt_listing_free(listing);
    return count == expected ? S3CKPT_OK
                             : fail(error, S3CKPT_MISMATCH, "listed %zu of %zu checkpoints", count, expected);
}

static s3ckpt_status time_root(s3ckpt_root *root, size_t count, struct times *times, s3ckpt_error *error)
{
    TRY(workers_each(root->engine.network, count, forge_step, root->series.store,
                     &(struct call){.error = error}));
    TRY(time_list(root, count, &times->list, error));
    double began = clock_now(), unused;
    TRY(s3ckpt_prune(root, &S3CKPT_POLICY(.keep = KEEP), false, NULL, error));
    times->prune = clock_now() - began;
    printf("| %zu | %.2f s | %.2f s |\n", count, times->list, times->prune);
    fflush(stdout);
    return time_list(root, KEEP, &unused, error);
}

static struct times measure(const char *place, const char *name, size_t count)
{
    s3ckpt_root *root;
    s3ckpt_error error;
    struct times times = {0};
    if (s3ckpt_open(&root, key_format("%s/%s", place, name).text, NULL, &error) ||
        time_root(root, count, &times, &error) || s3ckpt_close(root, &error)) {
        fprintf(stderr, "prune_scale: %s\n", error.message);
        exit(1);
    }
    return times;
}

int main(void)
{
    const char *place = getenv("S3CKPT_TEST_S3"), *scale = getenv("SCALE");
    if (!place) {
        fprintf(stderr, "usage: scripts/s3-server build/bench/prune_scale\n");
        return 2;
    }
    double wanted = 1000 * (scale ? strtod(scale, NULL) : 1);
    size_t small = (size_t)MAX(wanted, 10);
    puts("### Listing and pruning on MinIO\n\n| checkpoints | list | prune to 3 |\n|---|---|---|");
    struct times before = measure(place, "before", small), large = measure(place, "large", GROWTH * small);
    struct times after = measure(place, "after", small);
    printf(
        "\n%d times the checkpoints take %.1f× as long to list, and %.1f× to prune. The target is ≤ %d×.\n",
        GROWTH, 2 * large.list / (before.list + after.list), 2 * large.prune / (before.prune + after.prune),
        TARGET);
    return 0;
}
