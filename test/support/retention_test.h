/* What the retention tests share: one shelf, a client that sets it up, and one under test. */
#ifndef SUPPORT_RETENTION_TEST_H
#define SUPPORT_RETENTION_TEST_H

#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "codec/crc32c.h"
#include "forge.h"
#include "retain/retain.h"
#include "scene.h"
#include "series/damage.h"
#include "shelf.h"

static struct shelf shelf;
static struct client helper, client;
static s3ckpt_listing *listing; /* of the last prune or list */
static s3ckpt_error error;

static inline int set_up(void **unused)
{
    (void)unused;
    shelf_init(&shelf);
    client_open(&helper, &shelf, 1);
    client_open(&client, &shelf, 1);
    return 0;
}

static inline int tear_down(void **unused)
{
    (void)unused;
    s3ckpt_listing_free(listing);
    listing = NULL;
    damage_forget_all(&client.root.series);
    client_close(&client);
    client_close(&helper);
    shelf_free(&shelf);
    return 0;
}

#define TEST(name) static void name(void **unused __attribute__((unused)))
#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

#define assert_ok(status) assert_status(status, S3CKPT_OK, &error)

/* Each takes a second. */
#define SAVE(...) save_forgery(&(struct forgery){__VA_ARGS__})
static inline struct forged save_forgery(const struct forgery *forgery)
{
    struct forged forged;
    shelf.now_ms += 1000;
    assert_ok(forge(&helper.store, forgery, &forged, &(struct call){.error = &error}));
    return forged;
}

static inline void save_steps(int64_t first, int64_t last)
{
    for (int64_t step = first; step <= last; step++)
        SAVE(.step = step);
}

static inline s3ckpt_status try_prune(const s3ckpt_policy *policy, bool dry_run)
{
    s3ckpt_listing_free(listing);
    return s3ckpt_prune(&client.root, policy, dry_run, &listing, &error);
}
#define PRUNE(...) assert_ok(try_prune(&S3CKPT_POLICY(__VA_ARGS__), false))

static inline void list(bool quick)
{
    s3ckpt_listing_free(listing);
    assert_ok(s3ckpt_list(&client.root, quick, &listing, &error));
}

/* The listing's first item of that name. */
static inline const s3ckpt_item *item(const char *name)
{
    for (size_t i = 0; i < s3ckpt_listing_count(listing); i++)
        if (!strcmp(s3ckpt_listing_item(listing, i)->info->name, name))
            return s3ckpt_listing_item(listing, i);
    print_error("%s is not listed\n", name);
    abort();
}

static inline bool stored(struct key key)
{
    return shelf_find(&shelf, key.text) != NULL;
}

static inline bool whole(const struct forged *forged)
{
    return stored(forged->manifest) && stored(forged->catalog) && stored(forged->index) &&
           stored(forged->data);
}

/* The folders that hold anything, in the order of their keys. */
static inline const char *folders(void)
{
    static struct key all;
    all = (struct key){""};
    for (size_t i = 0; i < shelf.objects.count; i++) {
        const char *key = shelf.objects.items[i].key;
        size_t length = strcspn(key, "/");
        if (!i || strncmp(key, shelf.objects.items[i - 1].key, length + 1) != 0)
            all = key_format("%s%s%.*s", all.text, i ? " " : "", (int)length, key);
    }
    return all.text;
}
#define assert_folders(expected) assert_string_equal(folders(), expected)

/* As a deleter that was killed leaves it. */
static inline struct key mark(const struct forged *forged, const char *root_url)
{
    struct key key = key_mark(forged->name, forged->id.save, 7),
               text = key_format("%s/%s", root_url, key.text);
    shelf_put(&shelf, key.text, text.text, strlen(text.text));
    return key;
}

static inline void make_too_new(const struct forged *forged)
{
    const char *body = "{\n  \"format\": 9999";
    struct key text = key_format("%s,\n  \"crc32c\": \"%08x\"\n}\n", body, crc32c(0, body, strlen(body)));
    shelf_put(&shelf, forged->manifest.text, text.text, strlen(text.text));
}

/* A number below `bound`, from a seeded sequence. */
static inline int64_t draw(uint64_t *seed, int64_t bound)
{
    *seed += UINT64_C(0x9e3779b97f4a7c15);
    return (int64_t)(hash_mix(*seed) % (uint64_t)bound);
}

static inline uint64_t seeds(uint64_t usual)
{
    return testing_in_full() ? 10 * usual : usual;
}

#endif
