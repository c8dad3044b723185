#include "retain/recorded.h"

#include <string.h>

enum { MOST_NAMED = 10 };

static bool is_in_series(const struct series *series, const struct folder_summary *summary)
{
    const struct save *head = summary_head(summary);
    return head && head->id.timeline && summary->step != S3CKPT_NO_STEP && !save_is_copy(summary, head) &&
           (!head->manifest || strcmp(head->manifest->name_template, series->name_template) == 0);
}

/* A manifest that is too new to read may hold a policy, so it hides those of earlier checkpoints. */
static bool may_have_policy(const struct save *head)
{
    return head->manifest ? head->manifest->has_policy : head->soundness == SAVE_TOO_NEW;
}

static bool comes_after(const struct folder_summary *a, const struct folder_summary *b)
{
    int order = COMPARE(summary_head(a)->id.timeline, summary_head(b)->id.timeline);
    return order ? order > 0 : a->step > b->step;
}

static const struct folder_summary *find_recorder(const struct series *series,
                                                  const struct inventory *inventory)
{
    const struct folder_summary *latest = NULL;
    FOR_EACH (const struct folder_summary, summary, inventory->folders)
        if (is_in_series(series, summary) && may_have_policy(summary_head(summary)) &&
            (!latest || comes_after(summary, latest)))
            latest = summary;
    return latest;
}

static const s3ckpt_policy *policy_of(const struct folder_summary *recorder)
{
    const struct manifest *manifest = recorder ? summary_head(recorder)->manifest : NULL;
    return manifest ? manifest->policy : NULL;
}

bool recorded_policy(const struct series *series, const struct inventory *inventory, s3ckpt_policy *policy,
                     struct buffer *warnings)
{
    const struct folder_summary *recorder = find_recorder(series, inventory);
    const s3ckpt_policy *recorded = policy_of(recorder);
    if (recorded)
        *policy = *recorded;
    else if (recorder)
        log_warn(series->log, warnings,
                 "%s is left alone, since this release cannot read the policy of %s; upgrade s3ckpt",
                 series->store->url, recorder->name);
    else if (!inventory_is_empty(inventory))
        log_warn(series->log, warnings,
                 "%s is left alone, since no checkpoint of the series %s records a policy; give the trainer "
                 "`keep`, or give the prune a rule such as --keep 3",
                 series->store->url, series->name_template);
    return recorded != NULL;
}

s3ckpt_status recorded_plan(struct inventory *inventory, const struct rules *rules, s3ckpt_error *error)
{
    if (rules->policy->keep_best)
        TRY(inventory_score(inventory, rules->policy->metric, error));
    return plan_make(&inventory->folders, rules, error);
}

static bool is_dropped_as_old(const struct folder_summary *summary)
{
    const struct save *head = summary_head(summary);
    return head && head->verdict == DROP_OLD;
}

static int by_step(const void *left, const void *right)
{
    return COMPARE(((const struct folder_summary *)left)->step, ((const struct folder_summary *)right)->step);
}

s3ckpt_status recorded_compare(const struct series *series, struct inventory *inventory,
                               const struct rules *rules, struct buffer *warnings, s3ckpt_error *error)
{
    array_sort(&inventory->folders, by_step);
    const struct folder_summary *recorder = find_recorder(series, inventory);
    const summary_list *folders = &inventory->folders;
    struct rules own = *rules;
    own.policy = policy_of(recorder);
    if (!own.policy)
        return S3CKPT_OK;
    SCOPED(array_free) bool *kept = allocate(folders->count, sizeof *kept);
    if (!kept)
        return fail_memory(error);
    TRY(recorded_plan(inventory, &own, error));
    for (size_t i = 0; i < folders->count; i++)
        kept[i] = !is_dropped_as_old(&folders->items[i]);
    TRY(recorded_plan(inventory, rules, error));

    SCOPED(buffer_free) struct buffer names = {0};
    size_t count = 0;
    for (size_t i = 0; i < folders->count; i++)
        if (kept[i] && is_dropped_as_old(&folders->items[i]) && count++ < MOST_NAMED)
            buffer_print(&names, "%s%s", names.size ? ", " : "", folders->items[i].name);
    if (count > MOST_NAMED)
        buffer_print(&names, " and %zu more", count - MOST_NAMED);
    if (count)
        log_warn(series->log, warnings,
                 "the rules given do not keep %s in %s, which the policy recorded in %s would keep; a prune "
                 "with no rule applies that policy",
                 buffer_text(&names), series->store->url, recorder->name);
    return S3CKPT_OK;
}
