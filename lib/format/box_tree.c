/* The tree lies in an array. The middle node of each range is its root, and holds the range's bounds. */
#include "format/box_tree.h"

#include <stdlib.h>

struct box_node {
    const struct box *box;
    size_t number;
    struct box bounds;
};

bool box_tree_add(struct box_tree *tree, const struct box *box, size_t number)
{
    return array_push(&tree->nodes, (struct box_node){.box = box, .number = number});
}

static int compare_offsets(const void *left, const void *right, void *user)
{
    const struct box_node *a = left, *b = right;
    int d = *(const int *)user;
    return COMPARE(a->box->offset[d], b->box->offset[d]);
}

/* Finds the bounds of the boxes, and returns the dimension along which the most of them lie side by side. */
static int measure(int ndim, const struct box_node *nodes, size_t count, struct box *bounds)
{
    int best = 0;
    double most = 0;
    for (int d = 0; d < ndim; d++) {
        int64_t start = INT64_MAX, end = 0;
        double extents = 1;
        for (size_t i = 0; i < count; i++) {
            start = MIN(start, nodes[i].box->offset[d]);
            end = MAX(end, nodes[i].box->offset[d] + nodes[i].box->extent[d]);
            extents += (double)nodes[i].box->extent[d];
        }
        bounds->offset[d] = start;
        bounds->extent[d] = end - start;
        if ((double)(end - start) / extents > most) {
            most = (double)(end - start) / extents;
            best = d;
        }
    }
    return best;
}

// NOLINTNEXTLINE(misc-no-recursion): the count halves at each level
static void build(int ndim, struct box_node *nodes, size_t count, int sorted_along)
{
    if (!count)
        return;
    struct box bounds = {0};
    int along = measure(ndim, nodes, count, &bounds);
    if (ndim && along != sorted_along)
        qsort_r(nodes, count, sizeof *nodes, compare_offsets, &along);
    size_t middle = count / 2;
    nodes[middle].bounds = bounds;
    build(ndim, nodes, middle, along);
    build(ndim, nodes + middle + 1, count - middle - 1, along);
}

bool box_tree_build(struct box_tree *tree)
{
    build(tree->ndim, tree->nodes.items, tree->nodes.count, -1);
    tree->found = allocate(tree->nodes.count, sizeof *tree->found);
    return tree->found != NULL;
}

// NOLINTNEXTLINE(misc-no-recursion): the count halves at each level
static size_t search(int ndim, const struct box_node *nodes, size_t count, const struct box *box,
                     size_t *found)
{
    size_t middle = count / 2, hits = 0;
    struct box common;
    if (!count || !box_intersect(ndim, &nodes[middle].bounds, box, &common))
        return 0;
    hits += search(ndim, nodes, middle, box, found);
    if (box_intersect(ndim, nodes[middle].box, box, &common))
        found[hits++] = nodes[middle].number;
    return hits + search(ndim, nodes + middle + 1, count - middle - 1, box, found + hits);
}

size_t box_tree_search(struct box_tree *tree, const struct box *box)
{
    return search(tree->ndim, tree->nodes.items, tree->nodes.count, box, tree->found);
}

void box_tree_free(struct box_tree *tree)
{
    free(tree->nodes.items);
    free(tree->found);
    *tree = (struct box_tree){0};
}
