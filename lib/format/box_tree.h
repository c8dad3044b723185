/* A box tree finds which of many boxes overlap a given one, without looking at each. */
#ifndef FORMAT_BOX_TREE_H
#define FORMAT_BOX_TREE_H

#include "base/size.h"
#include "format/box.h"

/* Zero a tree and set `ndim`, add the boxes, build it, and then search it. */
struct box_tree {
    int ndim;
    ARRAY(struct box_node) nodes;
    size_t *found; /* These are the numbers of the boxes that the last search found. */
};

/* These two return false if memory runs out. The tree borrows the box. */
bool box_tree_add(struct box_tree *tree, const struct box *box, size_t number);
bool box_tree_build(struct box_tree *tree);
/* Fills `found`, in no particular order, and returns how many there are. */
size_t box_tree_search(struct box_tree *tree, const struct box *box);
void box_tree_free(struct box_tree *tree);

#endif
