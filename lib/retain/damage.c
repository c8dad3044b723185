#include "retain/damage.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "survey/folder.h"

/* How long a request about a flag may hold up the reader's own result. */
#define FLAG_SECONDS 10.0

/* The root's list only grows until it closes, so it needs no lock. */
struct unwritten_flag {
    struct unwritten_flag *next;
    struct key key;
    atomic_bool settled; /* written since, or cleared */
};

struct aside {
    struct cancel cancel;
    s3ckpt_error error;
    struct call call;
};

/* A brief call that leaves the caller's error alone. */
static const struct call *aside_of(struct aside *aside, const struct call *call)
{
    aside->cancel = (struct cancel){.deadline = clock_now() + FLAG_SECONDS, .parent = call->cancel};
    aside->call = (struct call){&aside->cancel, call->traffic, &aside->error};
    return &aside->call;
}

static struct unwritten_flag *find(s3ckpt_root *root, const struct key *key)
{
    struct unwritten_flag *flag = atomic_load(&root->unwritten_flags);
    while (flag && strcmp(flag->key.text, key->text) != 0)
        flag = flag->next;
    return flag;
}

static void set_remembered(s3ckpt_root *root, const struct key *key, bool remembered)
{
    struct unwritten_flag *flag = find(root, key);
    if (flag) {
        atomic_store(&flag->settled, !remembered);
    } else if (remembered && (flag = calloc(1, sizeof *flag))) {
        flag->key = *key;
        flag->next = atomic_load(&root->unwritten_flags);
        while (!atomic_compare_exchange_weak(&root->unwritten_flags, &flag->next, flag)) {
        }
    }
}

bool damage_is_remembered(s3ckpt_root *root, const char *name, const char *save)
{
    struct key key = key_flag(name, save);
    struct unwritten_flag *flag = find(root, &key);
    return flag && !atomic_load(&flag->settled);
}

void damage_write(s3ckpt_root *root, const char *name, const char *save, const struct call *call)
{
    struct aside aside;
    struct key key = key_flag(name, save);
    bool failed = store_put_bytes(root->store, key.text, "", 0, aside_of(&aside, call)) != S3CKPT_OK;
    if (failed && !damage_is_remembered(root, name, save))
        log_print(&root->log, S3CKPT_LOG_WARNING,
                  "%s could not be flagged as damaged, so other processes that prune will still count it: %s",
                  name, aside.error.message);
    set_remembered(root, &key, failed);
}

void damage_flag(s3ckpt_root *root, const char *name, const struct manifest *manifest,
                 const struct catalog *catalog, const struct call *call)
{
    struct aside aside;
    struct folder folder = {0};
    const char *save = manifest->id.save;
    if (folder_list(root->store, name, &folder, aside_of(&aside, call)) != S3CKPT_OK ||
        (!folder_find(&folder, key_flag(name, save).text) &&
         folder_check(&folder, manifest, catalog, NULL) == S3CKPT_OK))
        damage_write(root, name, save, call);
    folder_free(&folder);
}

void damage_clear(s3ckpt_root *root, const char *name, const char *save, const struct call *call)
{
    struct aside aside;
    struct key key = key_flag(name, save);
    set_remembered(root, &key, false);
    if (root->store->ops->remove(root->store, (const char *const[]){key.text}, 1, aside_of(&aside, call)))
        log_print(&root->log, S3CKPT_LOG_WARNING, "%s is whole, but is still flagged as damaged: %s", name,
                  aside.error.message);
}

void damage_forget_all(s3ckpt_root *root)
{
    for (struct unwritten_flag *flag = atomic_exchange(&root->unwritten_flags, NULL), *next; flag;
         flag = next) {
        next = flag->next;
        free(flag);
    }
}
