#include "save/role.h"

#include <ctype.h>

#include "base/random.h"

/* More writers than this would give a restore more indexes to fetch, and save little time. */
enum { MOST_SHARERS = 16 };
enum { SAMPLE_BYTES = 64, BYTES_PER_SAMPLE = 8192, FEWEST_SAMPLES = 64, MOST_SAMPLES = 1024 };

/* Cuts along the outermost dimension that divides about evenly, so a share is usually one run of memory. */
static bool take_share(const struct view *view, int replica, int sharers, struct box *share)
{
    int along = 0;
    for (int d = 0; d < view->ndim; d++) {
        int64_t extent = view->box.extent[d];
        bool even = extent % sharers == 0 || extent >= INT64_C(16) * sharers;
        if (even || extent > view->box.extent[along])
            along = d;
        if (even)
            break;
    }
    int64_t each = view->box.extent[along] / sharers, spare = view->box.extent[along] % sharers;
    *share = view->box;
    share->offset[along] += each * replica + MIN(replica, spare);
    share->extent[along] = each + (replica < spare);
    return replica < sharers && share->extent[along] > 0;
}

/*
 * Returns the replica that stores every box of this name. Names that differ only in a number, as a model's
 * layers do, take turns, which shares the bytes more evenly than a hash alone would.
 */
static int sole_writer(const char *name, int sharers)
{
    uint64_t hash = HASH_START, turn = 0, count = (uint64_t)sharers;
    for (; *name; name++) {
        if (!isdigit((unsigned char)*name)) {
            hash = hash_bytes(hash, name, 1);
            continue;
        }
        uint64_t number = (uint64_t)(*name - '0');
        while (isdigit((unsigned char)name[1]))
            number = 10 * number + (uint64_t)(*++name - '0');
        turn += number % count;
        hash = hash_mix(hash + number / count);
    }
    return (int)((hash_mix(hash) % count + turn) % count);
}

static struct probe samples_of(const struct view *view)
{
    int64_t elements = box_elements(view->ndim, &view->box);
    int64_t length = MIN(SAMPLE_BYTES / (int64_t)view->item_size, elements);
    int64_t count = elements / (BYTES_PER_SAMPLE / (int64_t)view->item_size);
    count = MIN(MIN(MAX(count, FEWEST_SAMPLES), MOST_SAMPLES), elements / length);
    return (struct probe){count, length, count > 1 ? (elements - length) / (count - 1) : 0};
}

/*
 * Only copies whose every byte is compared may share the writing of a box. Comparing all of a box in GPU
 * memory would take it over PCIe on every rank, so one replica stores it whole, and samples are compared.
 */
static void arrange_large(struct save_role *role, const struct item *item, bool on_device, bool from_first)
{
    int sharers = MIN(item->replicas, MOST_SHARERS);
    bool shared = !on_device && !from_first;
    bool stores = shared ? take_share(&item->view, item->replica, sharers, &role->piece)
                         : item->replica == (from_first ? 0 : sole_writer(item->name, sharers));
    role->storing = stores ? STORES_PIECE : STORES_NOTHING;
    role->digesting = on_device ? DIGESTS_NOTHING : stores && !shared ? DIGESTS_CHUNKS : DIGESTS_SCAN;
    if (!shared)
        role->probe = samples_of(&item->view);
}

static void arrange_whole(struct save_role *role, const struct item *item)
{
    role->storing = item->replica == 0          ? STORES_PIECE
                    : role->terms == TERMS_KEEP ? STORES_COPY
                                                : STORES_NOTHING;
    role->digesting = role->storing ? DIGESTS_CHUNKS : DIGESTS_PROBE;
    if (!role->storing)
        role->probe = (struct probe){1, box_elements(item->view.ndim, &item->view.box), 0};
}

struct save_role role_choose(const struct item *item, bool on_device, const s3ckpt_options *options)
{
    bool replicated = item->replicas > 1, large = replicated && item->large;
    bool from_first =
        (item->flags & S3CKPT_MAY_DIFFER) || options->differing_replicas == S3CKPT_REPLICAS_FIRST;
    struct save_role role = {.piece = item->view.box,
                             .terms = item->flags & S3CKPT_MUST_MATCH ? TERMS_MUST_MATCH
                                      : !large                        ? TERMS_KEEP
                                      : from_first                    ? TERMS_FIRST
                                                                      : TERMS_FAIL};
    role.loose = item->form.kind != S3CKPT_KIND_TENSOR && !(item->flags & S3CKPT_PER_RANK) &&
                 !(replicated && role.terms >= TERMS_FAIL);
    role.claims = role.loose ? options->world_size > 1 : replicated && !item->empty;
    if (!role.claims)
        role.storing = item->replica == 0 && (!item->empty || role.loose) ? STORES_PIECE : STORES_NOTHING;
    else if (large)
        arrange_large(&role, item, on_device, from_first);
    else
        arrange_whole(&role, item);
    return role;
}
