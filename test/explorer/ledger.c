#include "test/explorer/ledger.h"

#include <stdlib.h>
#include <string.h>

#include "test/explorer/history.h"
#include "test/explorer/scheduler.h"

enum { ID_LENGTH = 50 };

struct ledger ledger;

void ledger_reset(void)
{
    ledger.saves.count = 0;
}

enum role ledger_role(const char *key)
{
    const char *rest = strchr(key, '/');
    if (key[0] == '.' || !rest++)
        return ROLE_OTHER;
    if (strncmp(rest, "manifest-", strlen("manifest-")) == 0)
        return ROLE_MANIFEST;
    if (strncmp(rest, "deleting-", strlen("deleting-")) == 0)
        return ROLE_MARK;
    if (strcmp(rest, "pin") == 0)
        return ROLE_PIN;
    return strcspn(rest, "/") == ID_LENGTH && rest[ID_LENGTH] ? ROLE_CONTENT : ROLE_OTHER;
}

static struct save *save_of(const char *key, enum role role)
{
    size_t name_length = strcspn(key, "/");
    const char *id = role == ROLE_MANIFEST
                         ? key + strlen(key) - strlen(".json") - ID_LENGTH
                         : key + name_length + strlen(role == ROLE_MARK ? "/deleting-" : "/");
    for (size_t i = 0; i < ledger.saves.count; i++)
        if (strncmp(ledger.saves.items[i]->id, id, ID_LENGTH) == 0)
            return ledger.saves.items[i];
    struct save *save = NEW(struct save);
    memcpy(save->name, key, name_length);
    memcpy(save->id, id, ID_LENGTH);
    if (!array_push(&ledger.saves, save))
        abort();
    return save;
}

static void read_manifest_key(struct save *save, struct object *manifest)
{
    char *at = strchr(manifest->key, '-');
    save->manifest = manifest;
    save->generation = strtoll(at + 1, &at, 10);
    save->place.timeline = strtoll(at + 1, NULL, 10);
    save->place.step = strtoll(save->name, NULL, 10);
    save->landed_at = scheduler_now();
}

static void recount(struct save *save)
{
    save->marks = 0;
    save->missing = save->broken = save->rotten = false;
    for (size_t i = 0; i < bucket.objects.count; i++) {
        const struct object *object = bucket.objects.items[i];
        if (object->save != save)
            continue;
        enum role role = ledger_role(object->key);
        bool read_by_pruners = role == ROLE_MANIFEST || strstr(object->key, "/catalog-");
        save->marks += role == ROLE_MARK && object->present;
        save->missing |= role == ROLE_CONTENT && !object->present;
        save->broken |= object->damage == DAMAGE_SHORTENED || (object->damage && read_by_pruners);
        save->rotten |= object->damage != DAMAGE_NONE;
    }
}

void ledger_update(struct object *object)
{
    enum role role = ledger_role(object->key);
    if (role == ROLE_OTHER || role == ROLE_PIN)
        return;
    if (!object->save)
        object->save = save_of(object->key, role);
    if (role == ROLE_MANIFEST && !object->save->manifest)
        read_manifest_key(object->save, object);
    recount(object->save);
    if (object->save->manifest)
        ledger_rank();
}

struct save *ledger_head(const char *name)
{
    struct save *head = NULL;
    for (size_t i = 0; i < ledger.saves.count; i++) {
        struct save *save = ledger.saves.items[i];
        if (!save->manifest || !save->manifest->present || strcmp(save->name, name) != 0)
            continue;
        if (!head || save->generation > head->generation ||
            (save->generation == head->generation && strcmp(save->id, head->id) > 0))
            head = save;
    }
    return head;
}

bool ledger_is_pinned(const char *name)
{
    char key[64];
    memcpy(mempcpy(key, name, strcspn(name, "/")), "/pin", sizeof "/pin");
    return bucket_find(key) != NULL;
}

void ledger_rank(void)
{
    for (size_t i = 0; i < ledger.saves.count; i++) {
        struct save *save = ledger.saves.items[i];
        bool stood = save->stands;
        save->is_head = save->manifest && save->manifest->present && ledger_head(save->name) == save;
        save->stands = save->is_head && !save->missing && !save->broken && !save->known_damaged;
        if (save->stands || stood)
            save->stood_until = save->stands ? FOREVER : scheduler_now();
    }
}

bool place_below(struct place a, struct place b)
{
    return a.timeline != b.timeline ? a.timeline < b.timeline : a.step < b.step;
}

struct place ledger_top(void)
{
    struct place top = {0};
    for (size_t i = 0; i < ledger.saves.count; i++)
        if (ledger.saves.items[i]->stands && place_below(top, ledger.saves.items[i]->place))
            top = ledger.saves.items[i]->place;
    return top;
}
