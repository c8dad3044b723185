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
    if (strncmp(rest, "hold-", strlen("hold-")) == 0)
        return ROLE_HOLD;
    if (strcmp(rest, "pin") == 0)
        return ROLE_PIN;
    return strcspn(rest, "/") == ID_LENGTH && rest[ID_LENGTH] ? ROLE_CONTENT : ROLE_OTHER;
}

static struct save *find_save(const char *id)
{
    for (size_t i = 0; i < ledger.saves.count; i++)
        if (strncmp(ledger.saves.items[i]->id, id, ID_LENGTH) == 0)
            return ledger.saves.items[i];
    return NULL;
}

static struct save *save_of(const char *key, enum role role)
{
    size_t name_length = strcspn(key, "/");
    const char *id = role == ROLE_MANIFEST
                         ? key + strlen(key) - strlen(".json") - ID_LENGTH
                         : key + name_length + strlen(role == ROLE_MARK ? "/deleting-" : "/");
    struct save *save = find_save(id);
    if (save)
        return save;
    save = NEW(struct save);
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
    const char *need = strstr(manifest->data, "\"needs\"");
    while (need && (need = strstr(need, "\"save\": \""))) {
        need += strlen("\"save\": \"");
        if (save->need_count == COUNT_OF(save->needs) || !(save->needs[save->need_count++] = find_save(need)))
            abort();
    }
}

static void add_harm(struct harm *harm, const struct object *object)
{
    enum role role = ledger_role(object->key);
    bool read_by_pruners = role == ROLE_MANIFEST || strstr(object->key, "/catalog-");
    harm->missing |= role == ROLE_CONTENT && !object->present;
    harm->broken |= object->damage == DAMAGE_SHORTENED || (object->damage && read_by_pruners);
    harm->rotten |= object->damage != DAMAGE_NONE;
}

static void recount(struct save *save)
{
    save->marks = 0;
    save->own = save->of_data = (struct harm){0};
    for (size_t i = 0; i < bucket.objects.count; i++) {
        const struct object *object = bucket.objects.items[i];
        if (object->save != save)
            continue;
        save->marks += ledger_role(object->key) == ROLE_MARK && object->present;
        add_harm(&save->own, object);
        if (strstr(object->key, "/data/"))
            add_harm(&save->of_data, object);
    }
}

/* Any damage to a base may get it flagged, and so count against those that need it. */
static void inherit_harm(struct save *save)
{
    save->missing = save->own.missing;
    save->broken = save->own.broken;
    save->rotten = save->own.rotten;
    for (int i = 0; i < save->need_count; i++) {
        save->missing |= save->needs[i]->of_data.missing;
        save->broken |= save->needs[i]->of_data.broken;
        save->rotten |= save->needs[i]->rotten;
    }
}

void ledger_update(struct object *object)
{
    enum role role = ledger_role(object->key);
    if (role == ROLE_OTHER || role == ROLE_PIN || role == ROLE_HOLD)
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
        inherit_harm(save);
        save->is_head = save->manifest && save->manifest->present && ledger_head(save->name) == save;
        save->stands = save->is_head && !save->missing && !save->broken && !save->known_damaged;
        if (save->stands || stood)
            save->stood_until = save->stands ? FOREVER : scheduler_now();
    }
}

bool ledger_needs(const struct save *dependent, const struct save *base)
{
    for (int i = 0; i < dependent->need_count; i++)
        if (dependent->needs[i] == base)
            return dependent->manifest->present;
    return false;
}

bool ledger_may_be_needed(const char *name)
{
    for (size_t i = 0; i < ledger.saves.count; i++) {
        const struct save *save = ledger.saves.items[i];
        if (!save->manifest || !save->manifest->present)
            continue;
        if (history.conditions.incremental > 0 && save->manifest->damage &&
            save->place.step > strtoll(name, NULL, 10))
            return true;
        for (int j = 0; j < save->need_count; j++)
            if (strcmp(save->needs[j]->name, name) == 0)
                return true;
    }
    return false;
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
