#include "retain/plan.h"

#include <math.h>
#include <string.h>

#include "retain/dependents.h"

static int64_t to_ms(double seconds)
{
    return (int64_t)ceil(fmin(seconds * 1000, 0x1p60));
}

int64_t policy_grace_ms(const s3ckpt_policy *policy)
{
    if (policy->grace_seconds < 0)
        return 0;
    return to_ms(policy->grace_seconds > 0 ? policy->grace_seconds : DEFAULT_GRACE_SECONDS);
}

bool plan_is_idle(const struct rules *rules, int64_t changed_ms)
{
    if (!rules->sweep || !rules->policy)
        return false;
    int64_t grace_ms = policy_grace_ms(rules->policy);
    return !grace_ms || (changed_ms > 0 && changed_ms <= rules->now_ms - grace_ms);
}

/*
 * Returns why the policy does not apply to this save, or UNJUDGED if it is a whole checkpoint of the series.
 */
static enum verdict judge_outsider(const struct folder_summary *summary, const struct save *head,
                                   const struct rules *rules)
{
    if (head->soundness != SAVE_WHOLE)
        return KEEP_UNSOUND;
    if (save_is_copy(summary, head))
        return KEEP_COPY;
    if (!head->id.timeline)
        return KEEP_NAMED;
    if (summary->step == S3CKPT_NO_STEP ||
        (head->manifest && strcmp(head->manifest->name_template, rules->name_template) != 0))
        return KEEP_OTHER_SERIES;
    return UNJUDGED;
}

/* A member is a whole checkpoint of the series. */
struct member {
    const struct folder_summary *summary;
    struct save *save;
    double merit; /* This is its score, with the sign chosen so that higher is better. */
};
typedef ARRAY(struct member) member_list;

static int highest_first(const void *left, const void *right)
{
    const struct member *a = left, *b = right;
    int order = COMPARE(b->save->id.timeline, a->save->id.timeline);
    return order ? order : COMPARE(b->summary->step, a->summary->step);
}

static int latest_first(const void *left, const void *right)
{
    const struct save *a = ((const struct member *)left)->save, *b = ((const struct member *)right)->save;
    int order = COMPARE(save_committed_ms(b), save_committed_ms(a));
    return order ? order : highest_first(left, right);
}

static int best_first(const void *left, const void *right)
{
    const struct member *a = left, *b = right;
    int order = COMPARE(b->save->has_score, a->save->has_score);
    if (!order)
        order = COMPARE(b->merit, a->merit);
    return order ? order : highest_first(left, right);
}

/* Keeps the save. If it is already kept, the first reason stands. */
static void keep(struct save *save, enum verdict reason)
{
    if (save->verdict == UNJUDGED)
        save->verdict = reason;
}

/*
 * Keeps the first `places` members in this order. One that another deleter has marked is left to that
 * deleter, and does not count.
 */
static void keep_first(member_list *members, int (*order)(const void *, const void *), int64_t places,
                       enum verdict reason)
{
    array_sort(members, order);
    for (size_t i = 0; i < members->count && places > 0; i++) {
        struct save *save = members->items[i].save;
        if (reason == KEEP_BEST && !save->has_score)
            break;
        bool counts = !save_is_threatened(save);
        keep(save, counts ? reason : KEEP_MARKED);
        save->relied_on |= counts;
        places -= counts;
    }
}

static bool covers_too_new(const struct folder_summary *summary)
{
    for (size_t i = 1; i < summary->saves.count; i++)
        if (summary->saves.items[i].soundness == SAVE_TOO_NEW)
            return true;
    return false;
}

static enum verdict judge_alone(const struct member *member, const struct rules *rules)
{
    const s3ckpt_policy *policy = rules->policy;
    if (member->summary->pinned)
        return KEEP_PINNED;
    if (!policy || rules->sweep_only ||
        (rules->committed && strcmp(member->summary->name, rules->committed) == 0))
        return KEEP_LATEST_COMMIT;
    if (policy->keep_every && member->summary->step % policy->keep_every == 0)
        return KEEP_EVERY;
    if (policy->keep_within > 0 &&
        save_committed_ms(member->save) >= rules->now_ms - to_ms(policy->keep_within))
        return KEEP_WITHIN;
    return covers_too_new(member->summary) ? KEEP_COVER : DROP_OLD;
}

static void judge_series(member_list *members, const struct rules *rules)
{
    const s3ckpt_policy *policy = rules->policy;
    bool unranked = false;
    if (policy && !rules->sweep_only && members->count) {
        keep_first(members, highest_first, policy->keep, KEEP_HIGHEST);
        keep_first(members, latest_first, 1, KEEP_LATEST_COMMIT);
        keep_first(members, best_first, policy->keep_best, KEEP_BEST);
        unranked = policy->keep_best && !members->items[0].save->has_score; /* The metric may be misspelt. */
    }
    FOR_EACH (const struct member, member, *members) {
        enum verdict verdict = judge_alone(member, rules);
        keep(member->save, verdict == DROP_OLD && unranked ? KEEP_UNRANKED : verdict);
    }
}

static enum verdict judge_replaced(const struct folder_summary *summary, const struct save *save)
{
    const struct save *head = summary_head(summary);
    if (save->soundness == SAVE_TOO_NEW)
        return KEEP_UNSOUND;
    if (head->verdict == DROP_OLD)
        return DROP_REPLACED;
    return head->soundness == SAVE_WHOLE && !save_is_threatened(head) && head->verdict != KEEP_COPY
               ? DROP_REPLACED
               : KEEP_FALLBACK;
}

bool plan_is_own_and_alive(const struct rules *rules, const char *save, const char *own_latest)
{
    return rules->own_run && same_run(save, rules->own_run) && strcmp(save, own_latest) > 0;
}

static enum verdict judge_unfinished(const struct save *save, const struct rules *rules,
                                     const char *own_latest)
{
    if (rules->abandoned && strcmp(save->id.save, rules->abandoned) == 0)
        return DROP_ABANDONED;
    if (save->half_deleted)
        return DROP_HALF_DELETED;
    if (!save->native)
        return save->flagged && !save->objects && !save->uploads && plan_is_idle(rules, save->changed_ms)
                   ? DROP_DEAD /* A release that knows nothing of flags has deleted the rest. */
                   : KEEP_COPIED_IN;
    if (plan_is_own_and_alive(rules, save->id.save, own_latest))
        return KEEP_ACTIVE;
    return plan_is_idle(rules, save->changed_ms) ? DROP_DEAD : KEEP_ACTIVE;
}

static void judge_rest(struct folder_summary *summary, const struct rules *rules, const char *own_latest)
{
    FOR_EACH (struct save, save, summary->saves) {
        bool unfinished = save->soundness == SAVE_UNFINISHED;
        save->orphan_uploads = !unfinished && save->native && plan_is_idle(rules, save->changed_ms);
        if (save == summary_head(summary))
            continue;
        if (summary->pinned)
            save->verdict = KEEP_PINNED;
        else
            save->verdict =
                unfinished ? judge_unfinished(save, rules, own_latest) : judge_replaced(summary, save);
    }
}

s3ckpt_status plan_make(summary_list *folders, const struct rules *rules, s3ckpt_error *error)
{
    SCOPED(array_free) member_list members = {0};
    const char *own_latest = "";
    if (!array_reserve(&members, folders->count))
        return fail_memory(error);
    FOR_EACH (const struct folder_summary, summary, *folders) {
        struct save *head = summary_head(summary);
        if (!head)
            continue;
        if (rules->own_run && same_run(head->id.save, rules->own_run) &&
            strcmp(head->id.save, own_latest) > 0)
            own_latest = head->id.save;
        head->relied_on = false;
        head->verdict = judge_outsider(summary, head, rules);
        double merit = rules->policy && rules->policy->maximize ? head->score : -head->score;
        if (head->verdict == UNJUDGED)
            members.items[members.count++] = (struct member){summary, head, merit};
    }
    judge_series(&members, rules);
    FOR_EACH (struct folder_summary, summary, *folders)
        judge_rest(summary, rules, own_latest);
    FOR_EACH (struct folder_summary, summary, *folders)
        dependents_judge_holds(summary, folders, rules, own_latest);
    return dependents_protect(folders, NULL, error);
}

void plan_removal(struct folder_summary *summary)
{
    const struct save *head = summary_head(summary);
    FOR_EACH (struct save, save, summary->saves) {
        /* An earlier attempt's manifest may yet land, and would bring the name back. */
        bool overtaken =
            head && save->native && save->changed_ms > 0 && save->changed_ms <= head->manifest_ms;
        bool goes = !head || save->soundness != SAVE_UNFINISHED || save->half_deleted || overtaken;
        save->verdict = goes ? DROP_ASKED : KEEP_ACTIVE;
    }
}
