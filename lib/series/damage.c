#include "series/damage.h"

#include <stdlib.h>
#include <string.h>

#include "format/limits.h"
#include "series/needs.h"
#include "store/deletion.h"

/* A request about a flag may delay the reader's own result by this long. */
#define FLAG_SECONDS 10.0

/* Entries are only added until the root closes, so the list needs no lock. */
struct unwritten_flag {
    struct unwritten_flag *next;
    struct key key;
    atomic_bool settled; /* The flag has since been written or cleared. */
};

static struct unwritten_flag *find(struct series *series, const struct key *key)
{
    struct unwritten_flag *flag = atomic_load(&series->unwritten_flags);
    while (flag && strcmp(flag->key.text, key->text) != 0)
        flag = flag->next;
    return flag;
}

static void set_remembered(struct series *series, const struct key *key, bool remembered)
{
    struct unwritten_flag *flag = find(series, key);
    if (flag) {
        atomic_store(&flag->settled, !remembered);
    } else if (remembered && (flag = calloc(1, sizeof *flag))) {
        flag->key = *key;
        flag->next = atomic_load(&series->unwritten_flags);
        while (!atomic_compare_exchange_weak(&series->unwritten_flags, &flag->next, flag)) {
        }
    }
}

bool damage_is_remembered(struct series *series, const char *name, const char *save)
{
    struct key key = key_flag(name, save);
    struct unwritten_flag *flag = find(series, &key);
    return flag && !atomic_load(&flag->settled);
}

void damage_write(struct series *series, const char *name, const char *save, const struct call *call)
{
    const struct call *brief = BRIEF_CALL(FLAG_SECONDS, call->cancel, call->traffic);
    struct key key = key_flag(name, save);
    bool failed = store_put_bytes(series->store, key.text, "", 0, brief) != S3CKPT_OK;
    if (failed && !damage_is_remembered(series, name, save))
        log_print(series->log, S3CKPT_LOG_WARNING,
                  "%s could not be flagged as damaged, so other processes that prune will still count it: %s",
                  name, brief->error->message);
    set_remembered(series, &key, failed);
}

static bool lacks_a_need(struct series *series, const need_list *needs, const struct call *call)
{
    struct standing standings[LIMIT_BASES];
    size_t listed = needs_list(series, needs->items, needs->count, 0, standings, call) ? 0 : needs->count;
    for (size_t i = 0; i < listed; i++)
        if (need_check(series, &needs->items[i], &standings[i], NULL) == S3CKPT_NOT_FOUND)
            return true;
    return false;
}

void damage_flag(struct series *series, const char *name, const struct manifest *manifest,
                 const struct catalog *catalog, const struct call *call)
{
    const struct call *brief = BRIEF_CALL(FLAG_SECONDS, call->cancel, call->traffic);
    SCOPED(folder_free) struct folder folder = {0};
    const char *save = manifest->id.save;
    if (folder_list(series->store, name, &folder, brief) != S3CKPT_OK ||
        (!folder_has(&folder, save, KEY_FLAG) &&
         folder_check(&folder, manifest, catalog, NULL) == S3CKPT_OK &&
         !lacks_a_need(series, &manifest->needs, brief)))
        damage_write(series, name, save, call);
}

void damage_clear(struct series *series, const char *name, const char *save, const struct call *call)
{
    const struct call *brief = BRIEF_CALL(FLAG_SECONDS, call->cancel, call->traffic);
    struct key key = key_flag(name, save);
    set_remembered(series, &key, false);
    if (store_remove_key(series->store, key.text, brief))
        log_print(series->log, S3CKPT_LOG_WARNING, "%s is whole, but is still flagged as damaged: %s", name,
                  brief->error->message);
}

void damage_forget_all(struct series *series)
{
    for (struct unwritten_flag *flag = atomic_exchange(&series->unwritten_flags, NULL), *next; flag;
         flag = next) {
        next = flag->next;
        free(flag);
    }
}
